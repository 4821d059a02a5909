//! The one loop. A step guesses ahead, plans, runs one forward pass, lets each request's strategy choose, and emits events.
//!
//! A sequence is its tokens and how many of them are cached. Prefill and decode are both just the gap between the two.

mod fairness;
mod options;
mod request;
mod scheduler;
mod speculation;
mod stopwatch;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use fairness::Fairness;
pub use options::EngineOptions;
use request::{Kept, Request};
use scheduler::Scheduler;
pub use speculation::Guessers;
use speculation::{EngineParts, Speculation};
use stopwatch::Stopwatch;

use crate::backend::Meter;
use crate::decode::{Event, Need, Row, Strategy, Timings, common_length};
use crate::error::{Result, byte_size, fail};
use crate::kernels::Cpu;
use crate::kv::{BLOCK_TOKENS, BlockPool, BlockTable, Footprint, PromptMarks};
use crate::model::{Forward, Network};

/// Names a request for as long as it stays in an engine. Slots count up from 0, and none is used twice.
pub type Slot = u64;

/// Requests of one group are served oldest first, and groups share the steps and the cache equally.
pub type GroupId = u64;

/// A request that was taken out of an engine. It holds no cache block, and any engine of its model can resume it.
pub struct Suspended(Request);

impl Suspended {
    pub fn timings(&self) -> Timings {
        self.0.stopwatch.read()
    }
}

pub struct Engine {
    network: Arc<dyn Network>,
    forward: Forward,
    cpu: Arc<Cpu>,
    vocabulary: usize,
    block_bytes: usize,
    options: EngineOptions,
    blocks: BlockPool,
    /// Oldest first.
    requests: VecDeque<Request>,
    fairness: Fairness,
    speculation: Speculation,
    kept: Kept,
    /// Only under a sliding window, or with a running state.
    last_prompt: Vec<u32>,
    next_id: Slot,
    sampling: Duration,
}

impl Engine {
    pub fn new(network: &Arc<dyn Network>, cpu: &Arc<Cpu>, options: EngineOptions) -> Self {
        let cache = &network.shape().cache;
        let block_bytes = cache.bytes_per_block();
        let limits = options.limits(cache);
        Self {
            network: Arc::clone(network),
            forward: Arc::clone(network).start(limits.capacity),
            cpu: Arc::clone(cpu),
            vocabulary: network.shape().vocabulary,
            block_bytes,
            blocks: BlockPool::new(cache.groups.clone(), limits, options.prefix_cache && options.keep_cache),
            speculation: Speculation::new(network, &options),
            options,
            requests: VecDeque::new(),
            fairness: Fairness::default(),
            kept: Kept::default(),
            last_prompt: Vec::new(),
            next_id: 0,
            sampling: Duration::ZERO,
        }
    }

    /// Drops every request, and the cache.
    pub fn restart(&mut self) {
        *self = Self::new(&self.network, &self.cpu, self.options.clone());
    }

    /// Refuses a request that would not fit in the cache even alone.
    pub fn check_room(&self, footprint: Footprint) -> Result<()> {
        let blocks = footprint.sharing(self.options.keep_cache).blocks(self.blocks.groups());
        if blocks > self.blocks.capacity() {
            let [need, budget] = [blocks * self.block_bytes, self.options.cache_bytes].map(byte_size);
            fail!(Memory, "one prompt needs {need} of KV cache, but the budget is {budget}; raise `cache_size`");
        }
        Ok(())
    }

    pub fn submit(&mut self, group: GroupId, strategy: Box<dyn Strategy>) -> Result<Slot> {
        self.check_room(strategy.footprint())?;
        let footprint = strategy.footprint().sharing(self.options.keep_cache);
        let mut request = Request {
            id: self.next_id,
            group,
            prompt: self.mark_prompt(strategy.need(0)),
            strategy,
            tables: vec![BlockTable::default()],
            footprint,
            steps_without_room: 0,
            stopwatch: Stopwatch::start((self.options.clock)()),
        };
        request.inherit(std::mem::take(&mut self.kept), &mut self.blocks);
        Ok(self.enqueue(request))
    }

    /// Notes where a prompt parts from the one before it. The next is likely to part there too, and then needs the window
    /// before that point, or a snapshot at it.
    fn mark_prompt(&mut self, need: Need) -> PromptMarks {
        let prompt = &need.tokens[..need.logits_from];
        let mut branch_point = common_length(&self.last_prompt, prompt);
        if !self.blocks.groups().can_be_cut_anywhere() {
            prompt.clone_into(&mut self.last_prompt);
        }
        if let Some(before) = self.requests.back_mut().filter(|before| before.prompt.branch_point < BLOCK_TOKENS) {
            before.prompt.branch_point = branch_point;
        }
        if self.blocks.groups().have_a_state() {
            // Keys and values outlast snapshots, and so show where this prompt parts from older ones too.
            branch_point = branch_point.max(self.blocks.tokens_with_keys(prompt));
        }
        PromptMarks { tokens: prompt.len(), branch_point }
    }

    /// The request goes on where it stopped, in a new slot. It recomputes what the prefix cache no longer has.
    pub fn resume(&mut self, suspended: Suspended) -> Slot {
        self.enqueue(suspended.0)
    }

    fn enqueue(&mut self, request: Request) -> Slot {
        let id = self.next_id;
        self.next_id += 1;
        self.requests.push_back(Request { id, ..request });
        id
    }

    pub fn suspend(&mut self, id: Slot) -> Option<Suspended> {
        let mut request = self.requests.remove(self.requests.iter().position(|request| request.id == id)?)?;
        if self.options.hand_over {
            self.kept = request.keep(&mut self.blocks);
        }
        request.tables.iter_mut().for_each(|table| self.blocks.release(table));
        Some(Suspended(request))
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

    /// It counts the model's passes in this engine and in any other.
    pub fn meter(&self) -> &Meter {
        self.network.meter()
    }

    pub fn cpu(&self) -> &Arc<Cpu> {
        &self.cpu
    }

    /// Changes [`EngineOptions::pause_at`].
    pub fn pause_at(&mut self, tokens: usize) {
        self.options.pause_at = tokens;
    }

    /// Whether every sequence has reached [`EngineOptions::pause_at`].
    pub fn is_paused(&self) -> bool {
        self.requests.iter().flat_map(|request| &request.tables).all(|table| table.cached() >= self.options.pause_at)
    }

    /// After an error the cache holds blocks that were never written, so the engine must [`restart`](Self::restart).
    pub fn step(&mut self) -> Result<Vec<(Slot, Event)>> {
        let requests = self.requests.make_contiguous();
        let parts = EngineParts {
            forward: &mut self.forward,
            blocks: &mut self.blocks,
            cpu: &self.cpu,
            options: &self.options,
        };
        self.speculation.draft(requests, parts)?;
        let (step, owners) = Scheduler::plan(requests, &mut self.blocks, &mut self.fairness, &self.options);
        if step.tokens.is_empty() {
            return Ok(Vec::new());
        }
        let before_pass = (self.options.clock)();
        let logits = (self.forward)(&step)?;
        self.blocks.end_step();

        let started = (self.options.clock)();
        let mut rows = vec![Vec::new(); requests.len()];
        for (owner, logits) in owners.iter().zip((*logits).as_ref().chunks(self.vocabulary)) {
            rows[owner.request].push(Row { sequence: owner.sequence, logits });
        }
        let readers = requests.iter_mut().zip(&rows).filter(|(_, rows)| !rows.is_empty());
        self.cpu.pool.for_each(readers.flat_map(|(request, rows)| request.strategy.read(rows)), |task| task());

        let mut events = Vec::new();
        let kept = requests.first().filter(|_| self.options.hand_over).map(|request| request.keep(&mut self.blocks));
        let advanced: Vec<_> = (requests.iter_mut().zip(&rows))
            .map(|(request, rows)| {
                (!rows.is_empty()).then(|| request.advance(&mut self.blocks, self.options.keep_cache, &mut events))
            })
            .collect();
        let now = (self.options.clock)();
        self.sampling += now - started;
        self.speculation.observe(&step, now - before_pass);

        for (mut request, advanced) in std::mem::take(&mut self.requests).into_iter().zip(advanced) {
            if let Some(outcome) = advanced {
                request.stopwatch.lap(now, now - started);
                if request.tables.is_empty() {
                    let last = match outcome {
                        Ok(()) => request.strategy.finish(request.stopwatch.read()),
                        Err(why) => Event::Failed(why),
                    };
                    events.push((request.id, last));
                    continue;
                }
            }
            self.requests.push_back(request);
        }
        match kept {
            Some(kept) if self.requests.is_empty() => self.kept = kept,
            kept => kept.into_iter().for_each(|kept| kept.release(&mut self.blocks)),
        }
        Ok(events)
    }
}
