//! A loaded model.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::{Labels, Notice, Prepared, Prompt, Request, ScoreRequest, Session, SessionOptions, Stream, notice};
use crate::decode::{Completion, Event, Score, Settings};
use crate::error::Result;
use crate::runtime::{LoadOptions, Runtime};
use crate::text::Message;

/// A loaded model. Clones share its weights and threads, and each [`Session`] has a cache of its own.
#[derive(Clone)]
pub struct Model(pub(super) Arc<Runtime>);

/// Loading.
impl Model {
    /// Loads a folder, a GGUF file, a preset such as `gpt2`, or a hub id `owner/name[:TYPE][@revision]`, which is
    /// downloaded if need be. A LoRA adapter is merged into the base that it names.
    pub fn load(name: &str) -> Result<Self> {
        Self::load_with(name, &LoadOptions::default())
    }

    /// As [`load`](Self::load), with options.
    pub fn load_with(name: &str, options: &LoadOptions) -> Result<Self> {
        Ok(Self(Arc::new(Runtime::load(name, options)?)))
    }

    /// What the user should know of how the model was loaded. The library prints nothing itself.
    pub fn notices(&self) -> Vec<Notice> {
        notice::of_loading(&self.0)
    }

    /// Waits until any [packed copy](LoadOptions::packed_copies) that is being written is whole. Dropping the model
    /// does the same, so only a program that exits without dropping it needs this.
    pub fn wait_for_packed_copy(&self) {
        self.0.copy_writers().for_each(|writer| writer.wait());
    }
}

/// Running requests.
impl Model {
    /// Starts a request in a session of its own. The model runs as the stream is read.
    pub fn stream(&self, request: impl Into<Request>) -> Result<Stream> {
        Stream::start(self.session(), &self.prepare(request)?)
    }

    /// Runs a request to its end.
    pub fn generate(&self, request: impl Into<Request>) -> Result<Completion> {
        self.stream(request)?.finish()
    }

    /// Gives the log-probability of a given text.
    pub fn score(&self, request: ScoreRequest) -> Result<Score> {
        let mut session = self.session();
        session.submit_score(request)?;
        loop {
            match session.next_event()?.expect("a request ends with an event").1 {
                Event::Scored(score) => return Ok(score),
                Event::Failed(why) => return Err(why),
                _ => {}
            }
        }
    }

    /// Makes the answers for requests to [choose among](Request::labels). There must be at least two.
    pub fn labels(&self, names: impl IntoIterator<Item = impl Into<String>>) -> Result<Labels> {
        Labels::new(&self.0, names.into_iter().map(Into::into).collect())
    }

    /// A session, which runs many requests together.
    pub fn session(&self) -> Session {
        self.session_with(&SessionOptions::default())
    }

    /// As [`session`](Self::session), with options.
    pub fn session_with(&self, options: &SessionOptions) -> Session {
        Session::new(&self.0, &self.0.language, self.0.engine_with(options.for_engine(&self.0)), options.most_running())
    }

    /// Splits a request's prompt into tokens and settles its settings, without running it. Any thread may do this.
    pub fn prepare(&self, request: impl Into<Request>) -> Result<Prepared> {
        request.into().prepare(&self.0)
    }

    /// Refuses settings that no request could use with this model, and warns of those that would have no effect.
    /// Contradictions are left to [`Settings::check`], since a request may still override one side of them.
    pub fn check_settings(&self, settings: &Settings) -> Result<Vec<Notice>> {
        settings.check_ranges()?;
        self.0.language.check_token_ids(settings)?;
        self.0.language.compile(settings)?;
        // Tools compile only as part of a request, and any one token will do as its prompt.
        if settings.tools.is_some() {
            let alone = Settings {
                tools: settings.tools.clone(),
                tool_choice: settings.tool_choice.clone(),
                ..Settings::default()
            };
            self.prepare(Request::from(Prompt::ChatTokens(vec![0])).settings(alone))?.compile()?;
        }
        Ok(notice::of_settings(&self.0, settings))
    }
}

/// Tokens.
impl Model {
    /// The tokens that the model would see for this prompt.
    pub fn tokenize(&self, text: &str) -> Result<Vec<u32>> {
        self.0.encode(text)
    }

    /// The first `count` tokens of a text, which may be longer than any prompt. The rest of it costs no work.
    pub fn tokenize_first(&self, text: &str, count: usize) -> Result<Vec<u32>> {
        self.0.tokenizer.encode_first(text, count)
    }

    /// The tokens that the model would see for this conversation, up to where its reply begins.
    pub fn tokenize_chat(&self, messages: &[Message]) -> Result<Vec<u32>> {
        self.tokenize_chat_with(messages, &Settings::default())
    }

    /// As [`tokenize_chat`](Self::tokenize_chat), with the settings' tools, thinking, template arguments and prefill.
    pub fn tokenize_chat_with(&self, messages: &[Message], settings: &Settings) -> Result<Vec<u32>> {
        self.0.encode_chat(Settings::for_chat(&[settings])?.template_input(messages)?)
    }

    /// The text of these tokens.
    pub fn detokenize(&self, tokens: &[u32]) -> String {
        self.0.language.vocabulary.text(tokens)
    }

    /// A token's bytes, which may be part of a character. Empty for an id without text.
    pub fn token_bytes(&self, token: u32) -> &[u8] {
        self.0.language.vocabulary.bytes(token)
    }

    /// The source of the model's chat template, or why it has none that works.
    pub fn chat_template(&self) -> Result<&str> {
        Ok(&self.0.template()?.source)
    }
}

/// Facts.
impl Model {
    /// Its hub id, or the name of its folder or file.
    pub fn name(&self) -> &str {
        &self.0.checkpoint.name
    }

    /// Where it runs, as results name that: `cpu` or `cuda`, for example.
    pub fn device_name(&self) -> &str {
        self.0.processor.name()
    }

    /// How its weights are held, as results name that: `f32` or `Q4_K_M`, for example.
    pub fn weights_name(&self) -> &str {
        self.0.weights.name
    }

    /// How long loading took, without any download.
    pub fn load_time(&self) -> Duration {
        self.0.load_time
    }

    /// The most tokens that the model can read at once.
    pub fn context_length(&self) -> usize {
        self.0.language.context
    }

    /// The most bytes that one session's KV cache may grow to.
    pub fn cache_size(&self) -> usize {
        self.0.cache_bytes
    }

    /// The most tokens in one sequence that both the context and [`cache_size`](Self::cache_size) allow.
    pub fn longest_sequence(&self) -> usize {
        self.context_length().min(self.0.cache_budget().longest(1, 0))
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_tuple("Model").field(&self.name()).finish()
    }
}
