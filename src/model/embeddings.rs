//! From tokens and their positions to the first rows of the residual stream.

use crate::backend::{Activation, Backend, Normed};
use crate::checkpoint::tensors::Tensor;
use crate::error::Result;
use crate::step::Step;

/// An [`Embedding`](super::description::Embedding) with its weights on one backend.
pub struct Embeddings<B: Backend> {
    pub tokens: TokenTable<B>,
    pub scale: f32,
    pub projection: Option<B::Linear>,
    pub positions: Option<(B::Table, u32)>,
}

pub enum TokenTable<B: Backend> {
    /// The head's vectors are also the embeddings.
    Head,
    Own(B::Table),
    Mapped(MappedTable),
}

impl<B: Backend> Embeddings<B> {
    pub fn look_up(&self, b: &B, head: &B::Table, step: &Step) -> Result<B::Rows> {
        let mut x = match &self.tokens {
            TokenTable::Head => b.look_up(head, &step.tokens),
            TokenTable::Own(table) => b.look_up(table, &step.tokens),
            TokenTable::Mapped(table) => table.look_up(b, &step.tokens),
        }?;
        if self.scale != 1.0 {
            b.scale(self.scale, &mut x)?;
        }
        if let Some(projection) = &self.projection {
            x = b.project(projection, Normed(None, &x), Activation::Identity)?;
        }
        if let Some((table, first_row)) = &self.positions {
            let rows: Vec<_> = step.positions.iter().map(|position| first_row + position).collect();
            b.add(1.0, &b.look_up(table, &rows)?, &mut x)?;
        }
        Ok(x)
    }
}

/// A table that stays in the model's file, as that stores it. A token reads only its own vector, so a copy of the table
/// would take memory and gain no speed.
pub struct MappedTable(pub Tensor);

impl MappedTable {
    pub fn look_up<B: Backend>(&self, b: &B, ids: &[u32]) -> Result<B::Rows> {
        self.0.refuse_if_rewritten()?;
        let size = self.0.shape[1];
        let mut vectors = vec![0.0; ids.len() * size];
        for (vector, &id) in vectors.chunks_mut(size).zip(ids) {
            self.0.read(id as usize * size, vector);
        }
        b.rows_from(vectors, size)
    }
}
