//! The models. Each [family](families) reads its `config.json` into a [`description`], and one
//! [`decoder`] runs them all. It sees a [`Step`] of flat tokens, and knows nothing of sequences.

mod architecture;
mod config;
mod decoder;
mod description;
mod embeddings;
mod families;
mod load;
mod rope;
mod weights;

use std::sync::Arc;

pub use architecture::Architecture;
use decoder::Decoder;

use crate::backend::{Backend, CacheShape, Logits, Meter};
use crate::error::Result;
use crate::step::Step;

#[derive(Debug, Clone)]
pub struct Shape {
    pub vocabulary: usize,
    pub context: usize,
    pub hidden_size: usize,
    pub layers: usize,
    /// Of the queries.
    pub heads: usize,
    pub cache: CacheShape,
    pub parameters: usize,
}

/// A loaded model.
pub trait Network: Send + Sync {
    fn shape(&self) -> &Shape;
    fn meter(&self) -> &Meter;
    /// A forward pass with an empty cache of its own, which may grow to `most_blocks`.
    fn start(self: Arc<Self>, most_blocks: usize) -> Forward;
}

/// Runs one step, and gives the logits of its `logit_rows`.
pub type Forward = Box<dyn FnMut(&Step) -> Result<Logits> + Send>;

struct Loaded<B: Backend> {
    backend: B,
    shape: Shape,
    decoder: Decoder<B>,
}

impl<B: Backend> Network for Loaded<B> {
    fn shape(&self) -> &Shape {
        &self.shape
    }

    fn meter(&self) -> &Meter {
        self.backend.meter()
    }

    fn start(self: Arc<Self>, most_blocks: usize) -> Forward {
        let mut cache = self.backend.new_cache(&self.shape.cache, most_blocks);
        Box::new(move |step| {
            let logits = self.backend.run_to_completion(|| {
                self.backend.prepare_cache(&mut cache, step)?;
                self.decoder.forward(&self.backend, &mut cache, step)
            });
            self.backend.meter().switch_to(None);
            Ok(logits?.unwrap_or_else(|| Box::new([])))
        })
    }
}
