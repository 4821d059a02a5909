//! What is asked of a model: a prompt, and how to continue it.

use std::fmt;
use std::sync::Arc;

use serde::Serialize;

use super::{Labels, Prepared};
use crate::checkpoint::config::Json;
use crate::decode::{Chooser, Filter, Plan, Plugins, Settings, call_format};
use crate::error::{Result, fail, fault};
use crate::kv::Budget;
use crate::runtime::Runtime;
use crate::text::markup::Markup;
use crate::text::{Message, TemplateInput};

/// What the model is given.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub enum Prompt {
    /// A text to continue. An empty one starts from the model's start token.
    Text(String),
    /// A conversation to reply to, through the model's chat template.
    Messages(Vec<Message>),
    /// Tokens to continue.
    Tokens(Vec<u32>),
    /// A conversation to reply to, as [`Model::tokenize_chat_with`](crate::Model::tokenize_chat_with) gave it for the
    /// request's settings.
    ChatTokens(Vec<u32>),
}

impl Prompt {
    /// `chat` is the [effective settings](Settings::for_chat) of a conversation, and `variables` go to its template.
    pub(super) fn tokens(&self, runtime: &Runtime, chat: &Settings, variables: &Result<Json>) -> Result<Vec<u32>> {
        match self {
            Self::Text(text) => runtime.encode(text),
            Self::Messages(messages) => {
                runtime.encode_chat(TemplateInput { variables: variables.clone()?, ..chat.template_input(messages)? })
            }
            Self::Tokens(tokens) | Self::ChatTokens(tokens) => Ok(tokens.clone()),
        }
    }

    /// The start of the reply that the prompt ends with.
    fn prefill<'a>(&'a self, chat: &'a Settings) -> &'a str {
        match self {
            Self::Messages(messages) if chat.continue_final_message.is_some() => {
                messages.last().map_or("", |last| &last.content)
            }
            _ => chat.prefill.as_deref().unwrap_or_default(),
        }
    }
}

/// A prompt, and how to continue it. A `&str` is a request with the default settings.
#[derive(Clone)]
#[non_exhaustive]
pub struct Request {
    prompt: Prompt,
    settings: Settings,
    defaults: Settings,
    /// An error waits here until the request is prepared, so that the builder's methods cannot fail.
    template_variables: Result<Json>,
    ignores_cache_size: bool,
    labels: Option<Labels>,
    plugins: Plugins,
}

impl Request {
    /// An empty prompt starts from the model's start token.
    pub fn new(prompt: impl Into<String>) -> Self {
        Prompt::Text(prompt.into()).into()
    }

    /// Asks for the next message of a conversation, through the model's chat template.
    pub fn chat(messages: impl IntoIterator<Item = Message>) -> Self {
        Prompt::Messages(messages.into_iter().collect()).into()
    }

    /// Sets how tokens are chosen.
    pub fn settings(self, settings: Settings) -> Self {
        Self { settings, ..self }
    }

    /// Settings that apply where [`settings`](Self::settings) give none, as `batch`'s flags do for its rows. They give
    /// way without an error: a request may ask for beams although its defaults have a temperature.
    pub fn defaults(self, defaults: Settings) -> Self {
        Self { defaults, ..self }
    }

    /// Scores these answers instead of generating. The completion's text is the best, and its
    /// [`labels`](crate::Completion::labels) have each one's share. They are the model's own odds: no sampling option,
    /// filter or chooser changes them.
    pub fn labels(self, labels: &Labels) -> Self {
        Self { labels: Some(labels.clone()), ..self }
    }

    /// Gives the chat template a further variable, such as `enable_thinking`. Unlike one in
    /// [`Settings::template_arg`], it may hold control tokens, and it is not reported with the result.
    pub fn template_variable(mut self, name: &str, value: impl Serialize) -> Self {
        self.template_variables = self.template_variables.and_then(|mut variables| {
            let value = serde_json::to_value(value)
                .map_err(|why| fault!(Input, "the template variable {name} cannot be written as JSON: {why}"))?;
            variables.insert(name.into(), value);
            Ok(variables)
        });
        self
    }

    /// A reply normally ends where the KV cache is full. With this, one that could outgrow the cache is refused
    /// instead, so that no result depends on the machine's memory.
    pub fn independent_of_cache_size(self) -> Self {
        Self { ignores_cache_size: true, ..self }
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

    /// Log-probabilities then come only in [`Piece::compact_logprobs`](crate::Piece::compact_logprobs), without the
    /// tokens' texts. That takes about a fifteenth of the memory.
    pub fn compact_logprobs(mut self) -> Self {
        self.plugins.compact_logprobs = true;
        self
    }

    pub(super) fn prepare(self, runtime: &Runtime) -> Result<Prepared> {
        Prepared::new(self.plan(runtime)?, self.plugins)
    }

    fn plan(&self, runtime: &Runtime) -> Result<Arc<Plan>> {
        let is_chat = matches!(self.prompt, Prompt::Messages(_) | Prompt::ChatTokens(_));
        if let Some(option) = self.settings.chat_option().filter(|_| !is_chat) {
            fail!(Settings, "`{option}` needs a conversation, but the prompt is a plain text; send it as a message");
        }
        let defaults = if is_chat { &self.defaults } else { &self.defaults.without_chat_options() };
        let (language, given) = (&runtime.language, &[&self.settings, defaults]);
        let cache = if self.ignores_cache_size { Budget::UNLIMITED } else { runtime.cache_budget() };
        // The prompt is made from these options, so they are checked before the others.
        given.iter().try_for_each(|layer| layer.check_chat_options())?;
        let chat = Settings::for_chat(given)?;
        let markup = markup(runtime, &chat)?;
        let tokens = self.prompt.tokens(runtime, &chat, &self.template_variables)?;
        match &self.labels {
            Some(labels) => Plan::labelled(language, tokens, given, labels.for_language(language)?),
            None if is_chat => Plan::reply(language, tokens, given, cache, markup, self.prompt.prefill(&chat)),
            None => Plan::continuation(language, tokens, given, cache),
        }
    }
}

/// How the model marks the parts of a reply, if these settings need that. It refuses tools that the model cannot call.
fn markup(runtime: &Runtime, chat: &Settings) -> Result<Markup> {
    if chat.tools.is_none() && chat.think.is_none() {
        return Ok(Markup::default());
    }
    let markup = runtime.template()?.variant(chat.tools.is_some())?.markup();
    if chat.tools.is_some() {
        call_format(markup, &runtime.checkpoint.tokenizer_place().name)?;
    }
    Ok(markup)
}

impl fmt::Debug for Request {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Request")
            .field("prompt", &self.prompt)
            .field("settings", &self.settings)
            .finish_non_exhaustive()
    }
}

impl From<Prompt> for Request {
    fn from(prompt: Prompt) -> Self {
        Self {
            prompt,
            settings: Settings::default(),
            defaults: Settings::default(),
            template_variables: Ok(Json::new()),
            ignores_cache_size: false,
            labels: None,
            plugins: Plugins::default(),
        }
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
