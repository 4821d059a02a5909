//! Which sequences of a step attend together, and which blocks and positions each of their queries reads.

use candle_core::{Device, Result, Tensor};

use super::ids;
use crate::backend::Attention;
use crate::kv::{BLOCK_TOKENS, BlockId, blocks_for};
use crate::step::Span;

/// Bounds the memory that gathering takes.
const MOST_GATHERED_BLOCKS: usize = 1024;

/// Neighbouring sequences with equally many queries, padded to one length so that they share each launch.
pub struct Batch {
    pub sequences: usize,
    /// Of all its sequences.
    pub queries: usize,
    pub blocks: Tensor,
    /// `[1, queries, 1, padded length]`: 1 where a query may look, and 0 elsewhere.
    pub mask: Tensor,
}

struct Sequence<'a> {
    /// Its rows that attend.
    rows: &'a [usize],
    /// The blocks that they read, and the position at which the first of those starts.
    blocks: Vec<BlockId>,
    start: usize,
}

pub fn plan(attention: Attention, device: &Device) -> Result<Vec<Batch>> {
    let sequence = |span: &Span| {
        let [first, end] = [span.rows.start, span.rows.end].map(|row| attention.rows.partition_point(|&at| at < row));
        let rows = &attention.rows[first..end];
        let read = attention.visible(*rows.first()?).start / BLOCK_TOKENS..blocks_for(span.start + span.rows.len());
        let start = read.start * BLOCK_TOKENS;
        let blocks = read.map(|block| span.blocks[attention.layer.group].at(block * BLOCK_TOKENS)).collect();
        Some(Sequence { rows, blocks, start })
    };
    let sequences: Vec<_> = attention.step.spans.iter().filter_map(sequence).collect();
    let alike = sequences.chunk_by(|a, b| a.rows.len() == b.rows.len());
    let bounded = alike.flat_map(|alike| alike.chunks(MOST_GATHERED_BLOCKS.div_ceil(most_blocks(alike))));
    bounded.map(|sequences| batch(attention, sequences, device)).collect()
}

fn most_blocks(sequences: &[Sequence]) -> usize {
    sequences.iter().map(|sequence| sequence.blocks.len()).max().unwrap_or(1)
}

fn batch(attention: Attention, sequences: &[Sequence], device: &Device) -> Result<Batch> {
    let padded = most_blocks(sequences);
    let blocks = sequences.iter().flat_map(|sequence| sequence.blocks.iter().copied().cycle().take(padded));
    let (queries, length) = (sequences.len() * sequences[0].rows.len(), padded * BLOCK_TOKENS);
    let mut mask = vec![0u8; queries * length];
    let rows = sequences.iter().flat_map(|sequence| sequence.rows.iter().map(|&row| (row, sequence.start)));
    for (mask, (row, start)) in mask.chunks_mut(length).zip(rows) {
        let visible = attention.visible(row);
        mask[visible.start - start..visible.end - start].fill(1);
    }
    let mask = Tensor::from_vec(mask, (1, queries, 1, length), device)?;
    Ok(Batch { sequences: sequences.len(), queries, blocks: ids(blocks, device)?, mask })
}
