//! Collects a step's inputs and launches, and sends them to the device together.
//!
//! Whatever changes from token to token goes into the one upload, and the launches hold only its addresses. So one
//! decoding step has the very launches of the step before, and a graph of them is replayed.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::sync::Arc;

use bytemuck::Pod;

use super::driver::{Buffer, Driver, Graph};
use super::launch::{Address, Launch, RowOperation, RowOperations};
use crate::error::Result;

/// The kernels load up to this many bytes at once, from a multiple of it.
pub const PIECE_BYTES: usize = 16;
const FIRST_UPLOAD_BYTES: usize = 1 << 20;
/// Batches of different sizes have different launches, and a server moves among many.
const REMEMBERED_STEPS: usize = 128;
const MOST_FAILED_CAPTURES: usize = 8;

pub struct Queue {
    driver: Arc<dyn Driver>,
    launches: Vec<Launch>,
    /// How many rows the last launch has, if operations on them can be fused into it.
    fusable_rows: Option<usize>,
    /// The step's inputs. There are several uploads only in a step that outgrows the buffer of the steps before it.
    uploads: Vec<Upload>,
    /// The buffers for activations. One is free when nothing else refers to it.
    buffers: Vec<Arc<Buffer>>,
    /// The launches of recent steps, latest first.
    recent: VecDeque<SentStep>,
    failed_captures: usize,
}

struct SentStep {
    launches: Vec<Launch>,
    /// The graph is captured when the same launches are sent a second time.
    graph: Option<Box<dyn Graph>>,
}

struct Upload {
    buffer: Buffer,
    /// It has the buffer's capacity, so it never moves while the device reads it.
    bytes: Vec<u8>,
    sent: usize,
}

impl Queue {
    pub fn new(driver: Arc<dyn Driver>) -> Self {
        Self {
            driver,
            launches: Vec::new(),
            fusable_rows: None,
            uploads: Vec::new(),
            buffers: Vec::new(),
            recent: VecDeque::new(),
            failed_captures: 0,
        }
    }

    /// Forgets the last step's inputs, and any launches that it left unsent because it failed.
    pub fn begin_step(&mut self) {
        self.launches.clear();
        self.end_fusion();
        self.uploads.drain(..self.uploads.len().saturating_sub(1));
        for upload in &mut self.uploads {
            upload.bytes.clear();
            upload.sent = 0;
        }
    }

    /// Adds `values` to the upload, and gives the address that they will have until the step ends.
    pub fn stage<T: Pod>(&mut self, values: &[T]) -> Result<Address> {
        self.stage_in(values, values.len())
    }

    /// The same, followed by zeros up to `room` values. What is staged later then keeps its address as `values` grows.
    pub fn stage_in<T: Pod>(&mut self, values: &[T], room: usize) -> Result<Address> {
        let (address, bytes) = self.reserve(room * size_of::<T>())?;
        bytes[..size_of_val(values)].copy_from_slice(bytemuck::cast_slice(values));
        Ok(address)
    }

    /// Adds at least so many zero bytes to the upload, for the caller to fill. It also gives their address.
    pub fn reserve(&mut self, room: usize) -> Result<(Address, &mut [u8])> {
        let room = room.next_multiple_of(PIECE_BYTES);
        if self.uploads.last().is_none_or(|last| last.bytes.len() + room > last.buffer.bytes()) {
            let all: usize = self.uploads.iter().map(|upload| upload.buffer.bytes()).sum();
            let size = (all + room).max(FIRST_UPLOAD_BYTES).next_power_of_two();
            self.uploads.push(Upload {
                buffer: Buffer::new(&self.driver, size)?,
                bytes: Vec::with_capacity(size),
                sent: 0,
            });
        }
        let Upload { buffer, bytes, .. } = self.uploads.last_mut().expect("one was added");
        let start = bytes.len();
        bytes.resize(start + room, 0);
        Ok((buffer.address() + start as Address, &mut bytes[start..]))
    }

    /// Lends the first free buffer for so many rows. Steps of one shape get the same buffers in the same order.
    pub fn lend(&mut self, rows: usize, row_bytes: usize) -> Result<Arc<Buffer>> {
        // The last launch may be reading this buffer for its earlier owner. An operation that was fused into it would
        // write to some rows while other blocks still read them.
        self.end_fusion();
        // Rounding up lets steps of similar sizes use the same buffers.
        let bytes = rows.next_power_of_two() * row_bytes;
        let free = self.buffers.iter().position(|buffer| buffer.bytes() == bytes && Arc::strong_count(buffer) == 1);
        if free.is_none() {
            self.buffers.push(Arc::new(Buffer::new(&self.driver, bytes)?));
        }
        Ok(Arc::clone(&self.buffers[free.unwrap_or(self.buffers.len() - 1)]))
    }

    /// With `fusable_rows`, the launch's arguments end in a list of operations, which it runs on that many rows.
    pub fn launch(&mut self, launch: Launch, fusable_rows: Option<usize>) {
        self.launches.push(launch);
        self.fusable_rows = fusable_rows;
    }

    /// Changes each of so many rows in place. The operation is fused into the last launch if it can be.
    pub fn for_each_row(&mut self, rows: usize, operation: RowOperation) {
        let last = self.launches.last_mut().filter(|_| self.fusable_rows == Some(rows));
        if !last.is_some_and(|last| last.row_operations().push(operation)) {
            let mut operations = RowOperations::default();
            operations.push(operation);
            self.launch(Launch::new("rowwise", [rows, 1], operations), Some(rows));
        }
    }

    /// Keeps the next operation out of the last launch.
    pub fn end_fusion(&mut self) {
        self.fusable_rows = None;
    }

    /// A capture is spoiled if another thread of the process waits for the whole device just then, as it does when it
    /// opens a model. The step can do without its graph, so only many failures in a row are an error.
    fn capture(&mut self, launches: &[Launch]) -> Result<Option<Box<dyn Graph>>> {
        let graph = Arc::clone(&self.driver).capture(launches);
        self.failed_captures = if graph.is_ok() { 0 } else { self.failed_captures + 1 };
        if self.failed_captures > MOST_FAILED_CAPTURES { graph.map(Some) } else { Ok(graph.ok()) }
    }

    /// Sends all that is queued. With `may_replay`, launches that have come before go as a graph.
    pub fn send(&mut self, may_replay: bool) -> Result<()> {
        self.end_fusion();
        for Upload { buffer, bytes, sent } in self.uploads.iter_mut().filter(|upload| upload.sent < upload.bytes.len())
        {
            // SAFETY: the bytes fit the buffer, and stay until the next step, which begins once this has finished.
            unsafe { self.driver.upload(&bytes[*sent..], buffer.address() + *sent as Address) }?;
            *sent = bytes.len();
        }
        let launches = std::mem::take(&mut self.launches);
        if launches.is_empty() {
            return Ok(());
        }
        let known = self.recent.iter().position(|earlier| may_replay && earlier.launches == launches);
        let mut graph = match known.and_then(|index| self.recent.remove(index)) {
            Some(SentStep { graph: None, .. }) => self.capture(&launches)?,
            Some(SentStep { graph, .. }) => graph,
            None => None,
        };
        // SAFETY: the launches were made in this step, from the model's weights, the step's cache and this queue's
        // buffers, none of which is freed before the step ends. A graph has the same launches, address for address.
        unsafe {
            match &mut graph {
                Some(graph) => graph.replay(),
                None => launches.iter().try_for_each(|launch| self.driver.launch(launch)),
            }
        }?;
        if may_replay {
            self.recent.truncate(REMEMBERED_STEPS - 1);
            self.recent.push_front(SentStep { launches, graph });
        }
        Ok(())
    }
}
