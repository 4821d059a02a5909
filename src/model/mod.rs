//! The architectures. A model sees a [`Step`] of flat tokens, and knows nothing of sequences.

mod config;
mod ends;
mod gpt2;
mod llama;

use std::sync::Arc;

use config::{Window, refuse_options, unused_options};

use crate::backend::{AttentionShape, Backend, KvFormat, Logits, Meter};
use crate::checkpoint::config::{Document, Json};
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
    fn meter(&self) -> &Meter;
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

    fn meter(&self) -> &Meter {
        self.backend.meter()
    }

    fn start(self: Arc<Self>, most_blocks: usize) -> Forward {
        let mut cache = self.backend.new_cache(self.shape.attention, most_blocks);
        Box::new(move |step| {
            let logits = self.backend.run_to_completion(|| {
                self.backend.prepare_cache(&mut cache, step)?;
                self.family.forward(&self.backend, &mut cache, step)
            });
            self.backend.meter().switch_to(None);
            Ok(logits?.unwrap_or_else(|| Box::new([])))
        })
    }
}

/// A `config.json` that we can run.
#[derive(Debug, Clone)]
pub struct Architecture {
    config: FamilyConfig,
    /// Set if it is shorter than the context, which then ends where the window would start to matter.
    window: Option<Window>,
    unused_options: Vec<&'static str>,
}

#[derive(Debug, Clone)]
enum FamilyConfig {
    Gpt2(gpt2::Config),
    Llama(Box<llama::Config>),
}

impl Architecture {
    pub fn of(Document { path, json }: &Document) -> Result<Self> {
        Self::parse(json.clone()).map_err(|why| fault!(Model, "{}: {why}", path.display()))
    }

    fn parse(json: Json) -> Result<Self> {
        const SUPPORTED: &str = "those that are supported: gpt2, llama, qwen2, qwen3";
        let Some(family) = json.get("model_type") else { fail!(Model, "there is no model_type; {SUPPORTED}") };
        let config = match family.as_str() {
            Some("gpt2") => FamilyConfig::Gpt2(gpt2::Config::parse(json.clone())?),
            Some("llama" | "qwen2" | "qwen3") => FamilyConfig::Llama(Box::new(llama::Config::parse(json.clone())?)),
            _ => fail!(Model, "model_type {family} is not supported; {SUPPORTED}"),
        };
        refuse_options(&json, &["quantization_config", "is_encoder_decoder", "per_layer_config", "kv_sharing_modes"])?;
        if json.get("is_causal").is_some_and(|causal| causal == false) {
            fail!(Model, "is_causal is false, so the model reads in both directions and does not generate text");
        }
        let mut architecture = Self { config, window: None, unused_options: unused_options(&json).collect() };

        // Qwen applies its window to every token. For the others it is only a limit on what transformers caches.
        let is_qwen = architecture.name().starts_with("qwen");
        let window = if is_qwen { llama::qwen_window(json)? } else { Window::of(&json)? };
        architecture.window = window.filter(|window| (1..architecture.shape().context).contains(&window.tokens));
        if is_qwen && architecture.window.is_some() {
            fail!(Model, "use_sliding_window with a sliding_window shorter than the context is not supported");
        }
        Ok(architecture)
    }

    /// What the user should know of how `config.json` was read.
    pub fn warnings(&self) -> impl Iterator<Item = String> {
        let unused = self.unused_options.iter();
        let unused = unused.map(|option| format!("config.json sets {option}, which has no effect, as in transformers"));
        unused.chain(self.window.map(|Window { option, tokens }| {
            format!("config.json sets {option}, which is not supported, so the context ends at {tokens} tokens")
        }))
    }

    pub fn name(&self) -> &str {
        match &self.config {
            FamilyConfig::Gpt2(_) => "gpt2",
            FamilyConfig::Llama(config) => &config.model_type,
        }
    }

    pub fn shape(&self) -> Shape {
        let shape = match &self.config {
            FamilyConfig::Gpt2(config) => config.shape(),
            FamilyConfig::Llama(config) => config.shape(),
        };
        Shape { context: self.window.map_or(shape.context, |window| window.tokens), ..shape }
    }

    pub fn load<B: Backend>(&self, backend: B, tensors: &Tensors, kv: KvFormat) -> Result<Arc<dyn Network>> {
        let family = backend.run_to_completion(|| -> Result<Box<dyn Family<B>>> {
            Ok(match &self.config {
                FamilyConfig::Gpt2(config) => Box::new(gpt2::Gpt2::load(config, &backend, tensors)?),
                FamilyConfig::Llama(config) => Box::new(llama::Llama::load(config, &backend, tensors)?),
            })
        })?;
        let mut shape = self.shape();
        shape.attention.kv = kv;
        Ok(Arc::new(Loaded { backend, shape, family }))
    }
}
