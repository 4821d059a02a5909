//! A request made ready to run: its effective settings, its prompt fitted to the context, and its limits.

use std::sync::Arc;

use super::{Choice, Completion, Context, Draft, FinishReason, LabelSet, Language, ReplyForm, Settings, Timings};
use crate::error::{Cause, Result, fail, fault};
use crate::kv::{Budget, Footprint};
use crate::text::TextStream;
use crate::text::markup::Markup;

/// Where an output ends, unless it has ended before.
#[derive(Clone, Copy)]
pub struct Limit {
    pub tokens: usize,
    pub reason: FinishReason,
}

pub struct Plan {
    pub language: Arc<Language>,
    /// The effective settings, without the seed and the draft. `None` means off.
    pub settings: Settings,
    pub seed: u64,
    pub draft: Draft,
    pub prompt: Vec<u32>,
    pub truncated_tokens: usize,
    pub end_tokens: Arc<[u32]>,
    pub limit: Limit,
    /// If set, these are scored and nothing is generated.
    pub labels: Option<Arc<LabelSet>>,
    /// Set if the output is to be split into thinking, an answer and tool calls.
    pub reply_form: Option<Arc<ReplyForm>>,
    /// Whether the output starts a new text, as a reply without a prefill does. Otherwise it continues the prompt's.
    is_reply: bool,
}

impl Plan {
    pub const DEFAULT_MAX_TOKENS: usize = 128;

    /// A continuation. `given` is the user's layers of settings, highest precedence first.
    pub fn new(language: &Arc<Language>, prompt: Vec<u32>, given: &[&Settings]) -> Result<Arc<Self>> {
        Self::continuation(language, prompt, given, Budget::UNLIMITED)
    }

    /// As [`new`](Self::new), but [`Settings::UNTIL_FULL`] also ends where the cache's budget is spent.
    pub fn continuation(
        language: &Arc<Language>,
        prompt: Vec<u32>,
        given: &[&Settings],
        cache: Budget,
    ) -> Result<Arc<Self>> {
        let defaults = Settings { max_tokens: Some(Self::DEFAULT_MAX_TOKENS), ..language.defaults.clone() };
        let settings = Settings::resolve(given, &defaults)?;
        let longest = match settings.max_tokens {
            Some(Settings::UNTIL_FULL) => longest_sequence(language, cache, &settings, &prompt),
            _ => language.context,
        };
        Self::resolved(language, language.check_prompt(prompt)?, settings, longest).map(Arc::new)
    }

    /// A reply in a conversation. It may go on until the context is full, or the cache's budget is spent.
    /// `prefill` is the start of the reply, which the prompt ends with.
    pub fn reply(
        language: &Arc<Language>,
        prompt: Vec<u32>,
        given: &[&Settings],
        cache: Budget,
        markup: Markup,
        prefill: &str,
    ) -> Result<Arc<Self>> {
        let settings = Settings::resolve(given, &language.defaults)?;
        let longest = longest_sequence(language, cache, &settings, &prompt);
        let plan = Self::resolved(language, language.check_prompt(prompt)?, settings, longest)?;
        let form = ReplyForm::new(&plan.settings, markup, &plan.prompt, prefill, &language.vocabulary)?;
        Ok(Arc::new(Self { is_reply: prefill.is_empty(), reply_form: form.map(Arc::new), ..plan }))
    }

    /// A choice among labels. Of the settings, only those that shape the prompt have an effect.
    pub fn labelled(
        language: &Arc<Language>,
        prompt: Vec<u32>,
        given: &[&Settings],
        labels: &Arc<LabelSet>,
    ) -> Result<Arc<Self>> {
        let all = Settings::resolve(given, &Settings::default())?;
        all.check_beside_labels()?;
        let (longest, context) = (labels.longest(), language.context);
        let of_chat = Settings::for_chat(given)?;
        let settings = Settings { max_tokens: Some(longest), truncate: all.truncate, seed: all.seed, ..of_chat };
        let mut plan = Self::resolved(language, language.check_prompt(prompt)?, settings, context)?;
        if plan.limit.tokens < longest {
            let why = fault!(
                Input,
                "the prompt has {} tokens and the longest label {longest}, but the context holds {context}; \
                 shorten the prompt or use `truncate`",
                plan.prompt.len()
            );
            return Err(why.caused_by(Cause::PromptPastContext));
        }
        plan.settings.max_tokens = None;
        Ok(Arc::new(Self { labels: Some(Arc::clone(labels)), ..plan }))
    }

    /// A plan for filtering logits that the caller supplies. It cannot go to an engine.
    pub fn without_prompt(language: &Arc<Language>, given: &[&Settings]) -> Result<Arc<Self>> {
        Self::resolved(language, Vec::new(), Settings::resolve(given, &language.defaults)?, language.context)
            .map(Arc::new)
    }

    fn resolved(
        language: &Arc<Language>,
        mut prompt: Vec<u32>,
        mut settings: Settings,
        longest: usize,
    ) -> Result<Self> {
        language.check_token_ids(&settings)?;
        let (context, max_tokens) = (language.context, settings.max_tokens.unwrap_or(usize::MAX));

        let mut truncated_tokens = 0;
        if settings.truncate.is_some() {
            if max_tokens >= context {
                fail!(Settings, "`truncate` needs a `max_tokens` below the context of {context} tokens");
            }
            truncated_tokens = prompt.len().saturating_sub(context - max_tokens);
            // The start token stays, unless it would leave no room for any of the text.
            let start = &language.vocabulary.sequence_start;
            let kept = if prompt.starts_with(start) && start.len() < context - max_tokens { start.len() } else { 0 };
            prompt.drain(kept..kept + truncated_tokens);
        }
        if prompt.len() > context {
            let tokens = prompt.len();
            let why = fault!(
                Input,
                "the prompt has {tokens} tokens, but the context holds {context}; shorten it or use `truncate`"
            );
            return Err(why.caused_by(Cause::PromptPastContext));
        }
        // The last token is never read by the model, so it needs no room.
        let room = longest.saturating_sub(prompt.len()) + 1;
        let limit = match max_tokens <= room {
            true => Limit { tokens: max_tokens, reason: FinishReason::Length },
            false => Limit { tokens: room, reason: FinishReason::Context },
        };

        let own_ends = language.end_tokens.iter().filter(|_| settings.ignore_eos.is_none());
        let end_tokens = own_ends.chain(settings.stop_token_ids.iter().flatten()).copied().collect();
        let (seed, draft) = (settings.seed.take().unwrap_or_default(), settings.draft.take().unwrap_or_default());
        Ok(Self {
            language: Arc::clone(language),
            settings,
            seed,
            draft,
            prompt,
            truncated_tokens,
            end_tokens,
            limit,
            labels: None,
            reply_form: None,
            is_reply: false,
        })
    }

    pub fn completion(&self, choices: Vec<Choice>, timings: Timings) -> Completion {
        Completion {
            prompt_tokens: self.prompt.len(),
            truncated_tokens: self.truncated_tokens,
            seed: self.seed,
            settings: self.settings.clone(),
            choices,
            labels: Vec::new(),
            label_mass: None,
            timings,
        }
    }

    /// A new stream that turns an output's bytes into text and watches for the stop texts.
    pub fn text_stream(&self) -> TextStream {
        // Under a constraint, a first space is there because the constraint asks for it. A reader trims its parts itself.
        let is_free = self.settings.constraint().is_none() && self.reply_form.is_none();
        let drops_space = self.is_reply && is_free && self.language.vocabulary.drops_first_space;
        TextStream::new(self.settings.stop.as_deref().unwrap_or_default()).dropping_first_space(drops_space)
    }

    /// What the filters see for the token after `tokens`, which start with the prompt.
    pub fn context<'a>(&'a self, tokens: &'a [u32], sample: usize) -> Context<'a> {
        let Language { vocabulary, isa, .. } = &*self.language;
        Context { tokens, prompt_len: self.prompt.len(), seed: self.seed, sample, vocabulary, isa: *isa }
    }

    pub(super) fn choices(&self) -> usize {
        self.settings.samples.unwrap_or(1)
    }

    /// The room that the request needs in the cache. Samples can take turns there, but beams must be there together.
    pub fn footprint(&self) -> Footprint {
        let (sequences, shared_tokens) = (self.settings.beams.unwrap_or(1), self.prompt.len());
        Footprint { sequences, tokens: shared_tokens + self.limit.tokens - 1, shared_tokens }
    }
}

/// The most tokens in one sequence that both the context and the cache's budget allow.
fn longest_sequence(language: &Language, cache: Budget, settings: &Settings, prompt: &[u32]) -> usize {
    language.context.min(cache.longest(settings.beams.unwrap_or(1), prompt.len()))
}
