//! What decoding knows of a model.

use super::{Grammar, Grammars, Settings};
use crate::error::{Result, fail, fault};
use crate::kernels::simd::Isa;
use crate::text::Vocabulary;

pub struct Language {
    pub vocabulary: Vocabulary,
    pub context: usize,
    pub start_token: Option<u32>,
    pub end_tokens: Vec<u32>,
    /// From `generation_config.json`, or from `config.json` if there is no such file.
    pub defaults: Settings,
    pub isa: Isa,
    pub grammars: Grammars,
}

impl Language {
    /// Starts an empty prompt from the start token, and refuses tokens that the model lacks.
    pub fn check_prompt(&self, mut prompt: Vec<u32>) -> Result<Vec<u32>> {
        if prompt.is_empty() {
            let start =
                self.start_token.ok_or_else(|| fault!(Input, "this model has no start token, so give a prompt"));
            prompt.push(start?);
        }
        if let Some(token) = prompt.iter().find(|&&token| token as usize >= self.vocabulary.size()) {
            let size = self.vocabulary.size();
            fail!(Input, "the text has token {token}, but the model has only {size}; use the model's own tokenizer");
        }
        Ok(prompt)
    }

    pub fn check_token_ids(&self, settings: &Settings) -> Result<()> {
        let biased = settings.logit_bias.iter().flatten().map(|&(token, _)| ("logit_bias", token));
        let mut named = biased.chain(settings.stop_token_ids.iter().flatten().map(|&token| ("stop_token_ids", token)));
        if let Some((option, token)) = named.find(|&(_, token)| token as usize >= self.vocabulary.size()) {
            fail!(Settings, "`{option}` names token {token}, but the ids end at {}", self.vocabulary.size() - 1);
        }
        Ok(())
    }

    /// The settings' JSON schema, regular expression or grammar, if they have one.
    pub fn compile(&self, settings: &Settings) -> Result<Option<Grammar>> {
        settings.constraint().map(|(option, source)| self.grammars.get(option, source, &self.vocabulary)).transpose()
    }
}
