//! The models. Each [family](families) reads its `config.json` into a [`description`], and one
//! [`decoder`] runs them all. It sees a [`Step`] of flat tokens, and knows nothing of sequences.

mod architecture;
mod config;
mod decoder;
mod description;
mod embeddings;
mod families;
mod load;
mod narrow;
mod recurrent;
mod rope;
mod weights;

use std::sync::Arc;

pub use architecture::Architecture;
use decoder::Decoder;
use narrow::NarrowCopy;

use crate::backend::{Backend, CacheShape, Logits, Meter};
use crate::error::{Result, fail};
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
    /// Whether all of its narrow copy has been made.
    fn has_narrow_copy(&self) -> bool;
    /// Makes a further part of that copy.
    fn grow_narrow_copy(&self) -> Result<()>;
}

/// Runs one step, and gives the logits of its `logit_rows`.
pub type Forward = Box<dyn FnMut(&Step) -> Result<Logits> + Send>;

struct Loaded<B: Backend> {
    backend: B,
    shape: Shape,
    decoder: Decoder<B>,
    narrow_copy: Option<NarrowCopy<B>>,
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
            let narrow_copy = self.narrow_copy.as_ref().filter(|_| step.is_for_narrow_copy);
            let backend = narrow_copy.map_or(&self.backend, |copy| &copy.backend);
            let logits = backend.run_to_completion(|| {
                backend.prepare_cache(&mut cache, step)?;
                self.decoder.forward(backend, &mut cache, step)
            });
            backend.meter().switch_to(None);
            Ok(logits?.unwrap_or_else(|| Box::new([])))
        })
    }

    fn has_narrow_copy(&self) -> bool {
        self.narrow_copy.as_ref().is_some_and(|copy| copy.is_whole(&self.decoder))
    }

    fn grow_narrow_copy(&self) -> Result<()> {
        let Some(copy) = &self.narrow_copy else { fail!(Device, "this device makes no narrow copy of these weights") };
        copy.grow(&self.decoder)
    }
}
