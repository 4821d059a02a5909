//! All of a checkpoint but its weights: the tokenizer, the chat template, and what it says about decoding.

use super::generation_config::GenerationConfig;
use crate::checkpoint::Checkpoint;
use crate::checkpoint::config::{Document, Json};
use crate::checkpoint::source::SavedTokenizer;
use crate::decode::{Language, Settings};
use crate::error::{Error, ErrorKind, Result, contain, fail, fault};
use crate::kernels::simd::Isa;
use crate::model::Shape;
use crate::text::{Message, Template, Tokenizer};

/// What turns prompts and conversations into tokens.
pub struct Text {
    pub tokenizer: Tokenizer,
    /// A template that is missing or broken stops only chat.
    pub template: Result<Template>,
    pub warnings: Vec<String>,
}

impl Text {
    /// Reads no weights, and so works for a model of any architecture.
    pub fn load(checkpoint: &Checkpoint) -> Result<Self> {
        let saved = checkpoint.source.tokenizer()?;
        let model_config = match saved {
            SavedTokenizer::Files(_) => checkpoint.tokenizer_model_config()?.json,
            SavedTokenizer::List(_) => Json::new(),
        };
        let mut warnings = Vec::new();
        // The `tokenizers` crate panics on some damaged vocabularies.
        let tokenizer = contain(|| Tokenizer::load(&saved, &model_config, &mut warnings)).ok_or_else(|| {
            let place = checkpoint.tokenizer_place();
            fault!(Model, "the tokenizer of {} is damaged; {}", place.name, place.remedy)
        })??;
        let template = match Template::load(&checkpoint.tokenizer_place().name, &tokenizer.config) {
            // A failed read may be temporary, so it fails the load and is not kept as the template's error.
            Err(why) if why.kind() == ErrorKind::Io => return Err(why),
            template => template,
        };
        Ok(Self { tokenizer, template, warnings })
    }

    /// The tokens of a conversation, under those of the `settings` that the template reads.
    pub fn encode_chat(&self, messages: &[Message], settings: &Settings) -> Result<Vec<u32>> {
        let template = self.template.as_ref().map_err(Error::clone)?;
        super::encode_chat(&self.tokenizer, template, Settings::for_chat(&[settings])?.template_input(messages)?)
    }

    /// Also gives what decoding must know of the model that has this `config` and `shape`.
    pub fn load_for(checkpoint: &Checkpoint, config: &Document, shape: &Shape, isa: Isa) -> Result<(Self, Language)> {
        let generation = GenerationConfig::new(checkpoint.source.generation_config()?, config);
        let mut text = Self::load(checkpoint)?;
        text.warnings.splice(0..0, generation.warnings());
        if checkpoint.borrows_tokenizer() {
            text.check_fit(checkpoint, shape.vocabulary)?;
        }
        let Self { tokenizer, template, .. } = &text;

        let exists = |&token: &u32| (token as usize) < shape.vocabulary;
        let mut end_tokens: Vec<_> =
            generation.tokens("eos_token_id").chain(tokenizer.end_token).filter(exists).collect();
        end_tokens.sort_unstable();
        end_tokens.dedup();
        let mut vocabulary = tokenizer.vocabulary(shape.vocabulary);
        if vocabulary.sequence_start.is_empty() && template.as_ref().is_ok_and(|template| template.writes_start_token) {
            vocabulary.sequence_start.extend(tokenizer.start_token);
        }
        let language = Language {
            vocabulary,
            context: shape.context,
            start_token: generation.tokens("bos_token_id").chain(tokenizer.start_token).find(exists),
            end_tokens,
            defaults: generation.defaults()?,
            isa,
            grammars: Default::default(),
        };
        Ok((text, language))
    }

    /// A model's table is often padded a little, and a tokenizer may have a few tokens that the model never learnt.
    fn check_fit(&mut self, checkpoint: &Checkpoint, vocabulary: usize) -> Result<()> {
        let (size, name) = (self.tokenizer.size(), &checkpoint.tokenizer_place().name);
        let model = &checkpoint.places()[0].name;
        let mismatch = format!("the tokenizer of {name} has {size} tokens, but {model} has {vocabulary}");
        if size > vocabulary + vocabulary / 100 {
            fail!(Model, "{mismatch}; give `tokenizer` the one that the model was trained with");
        } else if size < vocabulary - vocabulary / 50 {
            self.warnings.push(format!("{mismatch}; if it is not the model's own, the output will be nonsense"));
        }
        Ok(())
    }
}
