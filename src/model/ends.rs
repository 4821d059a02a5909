//! The two ends of a model: the table of token vectors, and the last norm with the output head.

use crate::backend::{Backend, Logits, Normed, Part};
use crate::checkpoint::tensors::{HEAD, Tensor, Tensors};
use crate::error::Result;
use crate::step::Step;

use super::Shape;

pub struct Ends<B: Backend> {
    /// `None` when the head's vectors are also the embeddings.
    own_embeddings: Option<B::Table>,
    norm: B::Norm,
    head: B::Table,
}

impl<B: Backend> Ends<B> {
    /// Tied tables may be saved under either name or both. If both are there and differ, transformers unties them.
    pub fn load(
        backend: &B,
        tensors: &Tensors,
        shape: Shape,
        (embeddings, tied): (&str, bool),
        norm: B::Norm,
    ) -> Result<Self> {
        let get = |name| tensors.get(name, &[shape.vocabulary, shape.width]);
        let (head, own) = match (tied, tensors.contains(HEAD), tensors.contains(embeddings)) {
            (true, false, _) => (get(embeddings)?, None),
            (true, true, false) => (get(HEAD)?, None),
            _ => (get(HEAD)?, Some(get(embeddings)?)),
        };
        let own_embeddings = match own {
            Some(own) if !(tied && is_copy(&own, &head)?) => Some(backend.load_table(own)?),
            _ => None,
        };
        Ok(Self { head: backend.load_head(head, &norm, own_embeddings.is_none())?, own_embeddings, norm })
    }

    pub fn embeddings(&self) -> &B::Table {
        self.own_embeddings.as_ref().unwrap_or(&self.head)
    }

    pub fn logits(&self, backend: &B, x: &B::Rows, step: &Step) -> Result<Logits> {
        backend.begin(Part::Head)?;
        backend.logits(&self.head, Normed(&self.norm, x), step.shortlists.as_deref())
    }
}

/// Comparing reads both tables, so the answer is kept with the packed weights.
fn is_copy(embeddings: &Tensor, head: &Tensor) -> Result<bool> {
    Ok(embeddings.derived_values("equals the head", || vec![embeddings.equals(head).into()])? == [1.0])
}
