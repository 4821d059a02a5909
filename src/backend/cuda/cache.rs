//! The paged KV cache on the device. The kernels get each block's address, so the cache grows without a copy.
//!
//! A block is its [lanes](CacheShape), a lane is its heads, and a head is its keys and then its values. A thread that
//! computes a score takes one position, so neighbouring positions' keys lie together, in *pieces* of 16 bytes:
//!
//! ```text
//!  keys    │ piece 0 of positions 0 … 31 │ piece 1 of positions 0 … 31 │ …
//!  values  │ all of position 0 │ all of position 1 │ …
//! ```

use std::sync::Arc;

use super::driver::{Buffer, Driver};
use super::launch::{self, Address, BlockCopies, BlockCopy, Launch, RowPosition, THREADS};
use super::queue::{PIECE_BYTES, Queue};
use crate::backend::{CacheLayer, CacheShape, KvFormat, KvShape};
use crate::error::Result;
use crate::kv::BLOCK_TOKENS;
use crate::step::Step;

/// The fewest addresses that a step's tables have room for. The room doubles from there, and each size has its graph.
const LEAST_TABLE_ROOM: usize = 64;

pub struct Cache {
    pub kv: KvFormat,
    driver: Arc<dyn Driver>,
    lane_bytes: usize,
    block_bytes: usize,
    most_blocks: usize,
    buffers: Vec<Buffer>,
    blocks: Vec<Address>,
    /// For each group of layers, the position and the blocks of each of the step's rows, and where those are staged.
    row_positions: Vec<(Vec<RowPosition>, Address)>,
}

impl Cache {
    pub fn new(driver: &Arc<dyn Driver>, shape: &CacheShape, most_blocks: usize) -> Self {
        let layer_bytes = |&CacheLayer { shape: KvShape { kv_heads, head_size, .. }, .. }: &CacheLayer| {
            let padded_size = head_size.next_multiple_of(PIECE_BYTES / KvFormat::F16.bytes());
            2 * kv_heads * BLOCK_TOKENS * padded_size * shape.kv.bytes()
        };
        let lane_bytes = shape.layers.iter().map(layer_bytes).max().unwrap_or(0);
        Self {
            kv: shape.kv,
            driver: Arc::clone(driver),
            lane_bytes,
            block_bytes: shape.lanes * lane_bytes,
            most_blocks,
            buffers: Vec::new(),
            blocks: Vec::new(),
            row_positions: Vec::new(),
        }
    }

    pub fn prepare(&mut self, queue: &mut Queue, step: &Step) -> Result<()> {
        self.grow(step.blocks_needed())?;
        self.copy(queue, step)?;

        let tables: Vec<_> = step.block_ids().map(|id| self.blocks[id]).collect();
        let mut table = queue.stage_in(&tables, tables.len().next_power_of_two().max(LEAST_TABLE_ROOM))?;
        let mut row_positions = vec![Vec::new(); step.spans[0].blocks.len()];
        for span in &step.spans {
            for (run, row_positions) in span.blocks.iter().zip(&mut row_positions) {
                let at = |&position| RowPosition { blocks: table, first_block: run.first() as u32, position };
                row_positions.extend(step.positions[span.rows.clone()].iter().map(at));
                table += (run.ids().len() * size_of::<Address>()) as Address;
            }
        }
        let stage =
            |row_positions: Vec<RowPosition>| queue.stage(&row_positions).map(|address| (row_positions, address));
        self.row_positions = row_positions.into_iter().map(stage).collect::<Result<_>>()?;
        Ok(())
    }

    /// At least doubles the cache, up to its limit, since each allocation makes the device wait.
    fn grow(&mut self, needed: usize) -> Result<()> {
        if needed <= self.blocks.len() {
            return Ok(());
        }
        let added = (2 * self.blocks.len()).min(self.most_blocks).max(needed) - self.blocks.len();
        let buffer = Buffer::new(&self.driver, added * self.block_bytes)?;
        self.blocks.extend((0..added).map(|block| buffer.address() + (block * self.block_bytes) as Address));
        self.buffers.push(buffer);
        Ok(())
    }

    fn copy(&self, queue: &mut Queue, step: &Step) -> Result<()> {
        if step.copies.is_empty() {
            return Ok(());
        }
        let list = step.copies.iter().map(|copy| BlockCopy { from: self.blocks[copy.from], to: self.blocks[copy.to] });
        let list: Vec<_> = list.collect();
        // Beams make more copies in one step and fewer in the next. With room for the most, and for the null copy that
        // ends the list, all their steps have one graph.
        let room = list.len().max(step.spans.len() * step.spans[0].blocks.len()) + 1;
        let pieces = self.block_bytes / PIECE_BYTES;
        let copies = BlockCopies { copies: queue.stage_in(&list, room)?, pieces_per_block: pieces as u32, padding: 0 };
        queue.launch(Launch::new("block_copies", [pieces.div_ceil(THREADS), 1], copies), None);
        Ok(())
    }

    /// One layer, for all rows of the step.
    pub fn layer(&self, CacheLayer { shape, group, lane }: CacheLayer) -> launch::CacheLayer {
        launch::CacheLayer {
            rows: self.row_positions[group].1,
            offset: (lane * self.lane_bytes) as u32,
            kv_heads: shape.kv_heads as u32,
            head_size: shape.head_size as u32,
            is_f16: (self.kv == KvFormat::F16).into(),
        }
    }

    /// One layer, for these rows of the step.
    pub fn layer_for(&self, queue: &mut Queue, layer: CacheLayer, rows: &[usize]) -> Result<launch::CacheLayer> {
        let (all, all_staged) = &self.row_positions[layer.group];
        let staged = match rows.len() == all.len() {
            true => *all_staged,
            false => queue.stage(&Vec::from_iter(rows.iter().map(|&row| all[row])))?,
        };
        Ok(launch::CacheLayer { rows: staged, ..self.layer(layer) })
    }
}
