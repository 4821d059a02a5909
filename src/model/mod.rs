//! The architectures. A model sees a [`Step`] of flat tokens, and knows nothing of sequences.

mod config;
mod ends;
mod gpt2;
mod llama;

use std::path::Path;
use std::sync::Arc;

use config::{Json, refuse_options};

use crate::backend::{AttentionShape, Backend, Effort, Logits};
use crate::checkpoint::config::read_json;
use crate::checkpoint::tensors::Tensors;
use crate::error::{Result, fail, fault};
use crate::step::Step;

#[derive(Debug, Clone, Copy)]
pub struct Shape {
    pub vocabulary: usize,
    pub context: usize,
    pub width: usize,
    pub attention: AttentionShape,
    pub parameters: usize,
}

/// A loaded model.
pub trait Network: Send + Sync {
    fn shape(&self) -> Shape;
    fn effort(&self) -> Effort;
    /// A forward pass with an empty cache of its own, which may grow to `most_blocks`.
    fn start(self: Arc<Self>, most_blocks: usize) -> Forward;
}

/// Runs one step, and gives the logits of its `logit_rows`.
pub type Forward = Box<dyn FnMut(&Step) -> Result<Logits> + Send>;

/// One architecture's weights on one backend.
trait Family<B: Backend>: Send + Sync + 'static {
    /// `None` if the step wants no logits.
    fn forward(&self, backend: &B, cache: &mut B::Cache, step: &Step) -> Result<Option<Logits>>;
}

struct Loaded<B> {
    backend: B,
    shape: Shape,
    family: Box<dyn Family<B>>,
}

impl<B: Backend> Network for Loaded<B> {
    fn shape(&self) -> Shape {
        self.shape
    }

    fn effort(&self) -> Effort {
        self.backend.effort()
    }

    fn start(self: Arc<Self>, most_blocks: usize) -> Forward {
        let mut cache = self.backend.new_cache(self.shape.attention, most_blocks);
        Box::new(move |step| {
            self.backend.prepare_cache(&mut cache, step)?;
            let logits = self.family.forward(&self.backend, &mut cache, step)?;
            // So that every clock in the engine times finished work, and the next step may run on another thread.
            self.backend.synchronize()?;
            Ok(logits.unwrap_or_else(|| Box::new([])))
        })
    }
}

/// A `config.json` that we can run.
#[derive(Debug, Clone)]
pub enum Architecture {
    Gpt2(gpt2::Config),
    Llama(Box<llama::Config>),
}

impl Architecture {
    pub fn read(path: &Path) -> Result<Self> {
        Self::parse(read_json(path)?).map_err(|why| fault!(Model, "{}: {why}", path.display()))
    }

    fn parse(config: Json) -> Result<Self> {
        const SUPPORTED: &str = "those that are supported: gpt2, llama, qwen2, qwen3";
        let Some(family) = config.get("model_type").cloned() else {
            fail!(Model, "there is no model_type; {SUPPORTED}")
        };
        let parse = match family.as_str() {
            Some("gpt2") => |config| gpt2::Config::parse(config).map(Self::Gpt2),
            Some("llama" | "qwen2" | "qwen3") => |config| llama::Config::parse(config).map(Box::new).map(Self::Llama),
            _ => fail!(Model, "model_type {family} is not supported; {SUPPORTED}"),
        };
        refuse_options(&config, &["quantization_config", "auto_map"])?;
        parse(config)
    }

    pub fn name(&self) -> &str {
        match self {
            Self::Gpt2(_) => "gpt2",
            Self::Llama(config) => &config.model_type,
        }
    }

    pub fn shape(&self) -> Shape {
        match self {
            Self::Gpt2(config) => config.shape(),
            Self::Llama(config) => config.shape(),
        }
    }

    pub fn load<B: Backend>(&self, backend: B, tensors: &Tensors) -> Result<Arc<dyn Network>> {
        let family: Box<dyn Family<B>> = match self {
            Self::Gpt2(config) => Box::new(gpt2::Gpt2::load(config, &backend, tensors)?),
            Self::Llama(config) => Box::new(llama::Llama::load(config, &backend, tensors)?),
        };
        backend.synchronize()?;
        Ok(Arc::new(Loaded { backend, shape: self.shape(), family }))
    }
}
