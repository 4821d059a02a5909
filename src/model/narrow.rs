//! A model's *narrow copy*: its largest matrices again at 8 bits, which guess its tokens at a fraction of the cost.
//!
//! The copy is the same [`Decoder`] on a second backend, so it shares the embeddings, the norms and the KV cache.

use parking_lot::Mutex;

use super::decoder::Decoder;
use crate::backend::Backend;
use crate::error::Result;

pub struct NarrowCopy<B> {
    pub backend: B,
    /// How many of its parts exist. Each layer is a part, and the head is the last.
    made: Mutex<usize>,
}

impl<B: Backend> NarrowCopy<B> {
    /// It takes no memory until it [grows](Self::grow).
    pub fn of(backend: &B) -> Option<Self> {
        Some(Self { backend: backend.narrowed()?, made: Mutex::new(0) })
    }

    /// False also while another thread is making a part, so that the caller never waits for that.
    pub fn is_whole(&self, decoder: &Decoder<B>) -> bool {
        self.made.try_lock().is_some_and(|made| *made > decoder.layers.len())
    }

    /// Makes the next part, so that a caller can go on decoding in between.
    pub fn grow(&self, decoder: &Decoder<B>) -> Result<()> {
        let mut made = self.made.lock();
        match decoder.layers.get(*made) {
            Some((layer, _)) => {
                let linears = [layer.mixer.body.input(), &layer.mixer.output, &layer.mlp.body.input, &layer.mlp.output];
                linears.into_iter().try_for_each(|linear| self.backend.narrow_linear(linear))?;
            }
            None => self.backend.narrow_head(&decoder.head)?,
        }
        *made += 1;
        Ok(())
    }
}
