//! What is asked of a model, and what comes back.

use std::fmt;

use serde::Serialize;

use crate::decode::{Choice, Chooser, Filter, Plan, Plugins, Settings};
use crate::engine::Timings;
use crate::text::Message;

#[derive(Debug, Clone, Serialize)]
pub enum Prompt {
    #[serde(rename = "prompt")]
    Text(String),
    #[serde(rename = "messages")]
    Messages(Vec<Message>),
}

/// A prompt, and how to continue it. A `&str` is a request with the default settings.
#[derive(Clone)]
#[non_exhaustive]
pub struct Request {
    pub(super) prompt: Prompt,
    pub(super) settings: Settings,
    pub(super) plugins: Plugins,
}

impl Request {
    /// An empty prompt starts from the model's start token.
    pub fn new(prompt: impl Into<String>) -> Self {
        Self { prompt: Prompt::Text(prompt.into()), settings: Settings::default(), plugins: Plugins::default() }
    }

    /// Asks for the next message of a conversation, through the model's chat template.
    pub fn chat(messages: impl IntoIterator<Item = Message>) -> Self {
        Self { prompt: Prompt::Messages(messages.into_iter().collect()), ..Self::new("") }
    }

    /// Sets how tokens are chosen.
    pub fn settings(self, settings: Settings) -> Self {
        Self { settings, ..self }
    }

    /// Adds a filter, after those added before.
    pub fn filter(mut self, filter: impl Filter + 'static) -> Self {
        self.plugins.filters.push(Box::new(filter));
        self
    }

    /// Gives each [`Piece`](crate::Piece) a [`Trace`](crate::Trace) with this many candidates. Beams have none.
    pub fn trace(mut self, candidates: usize) -> Self {
        self.plugins.trace = Some(candidates);
        self
    }

    /// Replaces the greedy choice or the random draw.
    pub fn chooser(mut self, chooser: impl Chooser + 'static) -> Self {
        self.plugins.chooser = Some(Box::new(chooser));
        self
    }
}

impl fmt::Debug for Request {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Request")
            .field("prompt", &self.prompt)
            .field("settings", &self.settings)
            .finish_non_exhaustive()
    }
}

impl From<&str> for Request {
    fn from(prompt: &str) -> Self {
        Self::new(prompt)
    }
}

impl From<String> for Request {
    fn from(prompt: String) -> Self {
        Self::new(prompt)
    }
}

/// The result of a request.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Completion {
    /// The prompt's tokens that the model read.
    pub prompt_tokens: usize,
    /// Those that `truncate` dropped from its start.
    #[serde(skip_serializing_if = "is_zero")]
    pub truncated_tokens: usize,
    /// The seed that was given, or the one that was drawn.
    pub seed: u64,
    /// The settings that shaped the output. Here `None` means off.
    pub settings: Settings,
    /// One for each sample; with beams, best first.
    pub choices: Vec<Choice>,
    /// Left out when serialised, so that equal runs are equal byte for byte.
    #[serde(skip)]
    pub timings: Timings,
}

fn is_zero(count: &usize) -> bool {
    *count == 0
}

impl Completion {
    pub(crate) fn new(plan: &Plan, choices: Vec<Choice>, timings: Timings) -> Self {
        let &Plan { seed, truncated_tokens, .. } = plan;
        Self {
            prompt_tokens: plan.prompt.len(),
            truncated_tokens,
            seed,
            settings: plan.settings.clone(),
            choices,
            timings,
        }
    }

    /// The text of the first choice.
    pub fn text(&self) -> &str {
        self.choices.first().map_or("", |choice| &choice.text)
    }
}
