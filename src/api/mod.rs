//! The public face: load a model, and stream from it.

mod generation_config;
mod guessers;
pub mod language;
pub mod load;
pub mod memory;
mod options;
mod packed;
pub mod pipeline;
pub mod processor;
pub mod record;
mod request;
pub mod runtime;
mod stream;

use std::sync::Arc;

pub use options::{Device, Kv, LoadOptions, Weights};
pub use request::{Completion, Prompt, Request};
use runtime::Runtime;
pub use stream::Stream;

use crate::error::Result;

/// A loaded model. Clones share its weights and threads, and each request has a cache of its own.
#[derive(Clone)]
pub struct Model(Arc<Runtime>);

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

    /// Starts a request. The model runs as the stream is read.
    pub fn stream(&self, request: impl Into<Request>) -> Result<Stream> {
        Stream::start(&self.0, request.into())
    }

    /// Runs a request to its end.
    pub fn generate(&self, request: impl Into<Request>) -> Result<Completion> {
        self.stream(request)?.finish()
    }

    /// The tokens that the model would see for this prompt.
    pub fn tokenize(&self, text: &str) -> Result<Vec<u32>> {
        self.0.encode(text)
    }

    /// The text of these tokens.
    pub fn detokenize(&self, tokens: &[u32]) -> String {
        self.0.language.vocabulary.text(tokens)
    }

    /// The most tokens that the model can read at once.
    pub fn context_length(&self) -> usize {
        self.0.language.context
    }
}

impl std::fmt::Debug for Model {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_tuple("Model").field(&self.0.checkpoint.name).finish()
    }
}
