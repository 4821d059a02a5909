//! The one loop. A step plans, runs one forward pass, lets each request's strategy choose, and emits events.
//!
//! A sequence is its tokens and how many of them are cached. Prefill and decode are both just the gap between the two.

mod in_order;
mod scheduler;
mod timings;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub use in_order::{Done, InOrder};
use scheduler::Scheduler;
pub use timings::Timings;

use crate::backend::Effort;
use crate::decode::{Choice, Footprint, Report, Row, Strategy};
use crate::encoding::byte_size;
use crate::error::{Result, fail};
use crate::kernels::Cpu;
use crate::kv::{BLOCK_TOKENS, BlockPool, BlockTable, blocks_for};
use crate::model::{Forward, Network};

/// The time since some fixed moment.
pub type Clock = Arc<dyn Fn() -> Duration + Send + Sync>;

#[derive(Clone)]
pub struct EngineOptions {
    pub cache_bytes: usize,
    /// The most tokens in one forward pass, which bounds the activations' memory.
    pub step_tokens: usize,
    /// The most rows of logits in one forward pass.
    pub step_logits: usize,
    pub prefix_cache: bool,
    /// Without it, every step computes each sequence from its start.
    pub keep_cache: bool,
    /// No request decodes while another has yet to read its prompt, so that the two phases can be timed apart.
    pub prefill_first: bool,
    pub clock: Clock,
}

impl Default for EngineOptions {
    fn default() -> Self {
        let origin = Instant::now();
        Self {
            cache_bytes: usize::MAX,
            step_tokens: 512,
            step_logits: 128,
            prefix_cache: true,
            keep_cache: true,
            prefill_first: false,
            clock: Arc::new(move || origin.elapsed()),
        }
    }
}

/// Counts up from 0.
pub type RequestId = u64;

#[derive(Debug)]
pub enum Event {
    Report(RequestId, Report),
    /// The last event of a request.
    Finished(RequestId, Result<(Vec<Choice>, Timings)>),
}

struct Request {
    id: RequestId,
    strategy: Box<dyn Strategy>,
    /// One for each of the strategy's sequences.
    tables: Vec<BlockTable>,
    /// The tables' first blocks, which are held only once.
    shared_blocks: usize,
    stopwatch: timings::Stopwatch,
}

pub struct Engine {
    network: Arc<dyn Network>,
    forward: Forward,
    cpu: Arc<Cpu>,
    vocabulary: usize,
    block_bytes: usize,
    options: EngineOptions,
    blocks: BlockPool,
    /// Oldest first, which is their order of priority.
    requests: VecDeque<Request>,
    next_id: RequestId,
    sampling: Duration,
}

impl Engine {
    pub fn new(network: &Arc<dyn Network>, cpu: &Arc<Cpu>, options: EngineOptions) -> Self {
        let block_bytes = BLOCK_TOKENS * network.shape().attention.cache_bytes_per_token();
        let most_blocks = options.cache_bytes / block_bytes;
        Self {
            network: Arc::clone(network),
            forward: Arc::clone(network).start(most_blocks),
            cpu: Arc::clone(cpu),
            vocabulary: network.shape().vocabulary,
            block_bytes,
            blocks: BlockPool::new(most_blocks, options.prefix_cache && options.keep_cache),
            options,
            requests: VecDeque::new(),
            next_id: 0,
            sampling: Duration::ZERO,
        }
    }

    pub fn submit(&mut self, strategy: Box<dyn Strategy>) -> Result<RequestId> {
        let Footprint { sequences, tokens, shared_tokens } = strategy.footprint();
        let shared_blocks = if self.options.keep_cache { shared_tokens / BLOCK_TOKENS } else { 0 };
        let blocks = shared_blocks + sequences * (blocks_for(tokens) - shared_blocks);
        if blocks > self.blocks.capacity() {
            let [need, budget] =
                [blocks * self.block_bytes, self.options.cache_bytes].map(|bytes| byte_size(bytes as u64));
            fail!(Memory, "one prompt needs {need} of KV cache, but the budget is {budget}; raise `cache_size`");
        }
        let (id, stopwatch) = (self.next_id, timings::Stopwatch::start((self.options.clock)()));
        self.next_id += 1;
        self.requests.push_back(Request {
            id,
            strategy,
            tables: vec![BlockTable::default()],
            shared_blocks,
            stopwatch,
        });
        Ok(id)
    }

    /// Drops a request without an event, and gives its timings so far.
    pub fn cancel(&mut self, id: RequestId) -> Option<Timings> {
        let mut request = self.requests.remove(self.requests.iter().position(|request| request.id == id)?)?;
        request.tables.iter_mut().for_each(|table| self.blocks.release(table));
        Some(request.stopwatch.read())
    }

    /// The requests that are not finished.
    pub fn requests(&self) -> usize {
        self.requests.len()
    }

    pub fn is_prefilling(&self) -> bool {
        self.requests.iter().any(|request| !request.stopwatch.has_prefilled())
    }

    pub fn cache_bytes_in_use(&self) -> usize {
        self.blocks.in_use() * self.block_bytes
    }

    /// The time spent choosing tokens so far.
    pub fn sampling_time(&self) -> Duration {
        self.sampling
    }

    /// The model's so far, in this engine and any other.
    pub fn effort(&self) -> Effort {
        self.network.effort()
    }

    /// After an error the cache holds blocks that were never written, so the engine must be dropped.
    pub fn step(&mut self) -> Result<Vec<Event>> {
        let requests = self.requests.make_contiguous();
        let (step, owners) = Scheduler::plan(requests, &mut self.blocks, &self.options);
        if step.tokens.is_empty() {
            return Ok(Vec::new());
        }
        let logits = (self.forward)(&step)?;

        let started = (self.options.clock)();
        let mut rows = vec![Vec::new(); requests.len()];
        for (owner, logits) in owners.iter().zip((*logits).as_ref().chunks(self.vocabulary)) {
            rows[owner.request].push(Row { sequence: owner.sequence, logits });
        }
        let readers = requests.iter_mut().zip(&rows).filter(|(_, rows)| !rows.is_empty());
        self.cpu.pool.for_each(readers.flat_map(|(request, rows)| request.strategy.read(rows)), |task| task());

        let mut events = Vec::new();
        let advanced: Vec<_> = (requests.iter_mut().zip(&rows))
            .map(|(request, rows)| {
                (!rows.is_empty()).then(|| request.advance(&mut self.blocks, self.options.keep_cache, &mut events))
            })
            .collect();
        let now = (self.options.clock)();
        self.sampling += now - started;

        for (mut request, advanced) in std::mem::take(&mut self.requests).into_iter().zip(advanced) {
            if let Some(outcome) = advanced {
                request.stopwatch.lap(now, now - started);
                if request.tables.is_empty() {
                    let result = outcome.map(|()| (request.strategy.into_choices(), request.stopwatch.read()));
                    events.push(Event::Finished(request.id, result));
                    continue;
                }
            }
            self.requests.push_back(request);
        }
        Ok(events)
    }
}

impl Request {
    /// A sequence that lost its blocks takes the prompt's from a sibling, so that they are never held twice.
    fn catch_up(&mut self, sequence: usize, blocks: &mut BlockPool) {
        let shared = |table: &BlockTable| self.shared_blocks.min(table.cached() / BLOCK_TOKENS);
        let own = shared(&self.tables[sequence]);
        if own < self.shared_blocks
            && let Some(ahead) =
                self.tables.iter().filter(|table| shared(table) > own).max_by_key(|table| shared(table))
        {
            let borrowed = blocks.fork_start(ahead, shared(ahead));
            blocks.release(&mut std::mem::replace(&mut self.tables[sequence], borrowed));
        }
    }

    /// Gives each sequence that goes on its parent's blocks. After an error there is none.
    fn advance(&mut self, blocks: &mut BlockPool, keep_cache: bool, events: &mut Vec<Event>) -> Result<()> {
        let parents = self.strategy.advance(&mut |report| events.push(Event::Report(self.id, report)));
        let inherit =
            |&parent: &usize| if keep_cache { blocks.fork(&self.tables[parent]) } else { BlockTable::default() };
        let children = parents.iter().flatten().map(inherit).collect();
        std::mem::replace(&mut self.tables, children).iter_mut().for_each(|table| blocks.release(table));
        parents.map(drop)
    }
}
