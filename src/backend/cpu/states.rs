//! Lets several tasks read and write running states, which lie across the cache's blocks.

use std::collections::HashMap;
use std::ops::Range;

use parking_lot::Mutex;

use crate::kv::{BlockId, State};

/// One lane of the blocks that hold some states.
pub struct States<'a> {
    /// Neighbouring parts may lie in one block, so each has a lock.
    lanes: HashMap<BlockId, Mutex<&'a mut [f32]>>,
    lane_len: usize,
}

impl<'a> States<'a> {
    pub fn new(lanes: impl Iterator<Item = (BlockId, &'a mut [f32])>, lane_len: usize) -> Self {
        Self { lanes: lanes.map(|(id, lane)| (id, Mutex::new(lane))).collect(), lane_len }
    }

    pub fn read(&self, state: &State, first: usize, into: &mut [f32]) {
        self.for_each_piece(state, first..first + into.len(), |at, piece| into[at].copy_from_slice(piece));
    }

    pub fn write(&self, state: &State, first: usize, values: &[f32]) {
        self.for_each_piece(state, first..first + values.len(), |at, piece| piece.copy_from_slice(&values[at]));
    }

    /// Cuts some of a state's values at the ends of its blocks. `task` gets each piece with its place among those values.
    fn for_each_piece(&self, state: &State, values: Range<usize>, mut task: impl FnMut(Range<usize>, &mut [f32])) {
        let mut start = values.start;
        while start < values.end {
            let (block, offset) = (state[start / self.lane_len], start % self.lane_len);
            let len = (self.lane_len - offset).min(values.end - start);
            task(start - values.start..start - values.start + len, &mut self.lanes[&block].lock()[offset..][..len]);
            start += len;
        }
    }
}
