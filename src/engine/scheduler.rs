//! Decides what one step computes.
//!
//! Two orders matter. The step is filled group by group, in the turns that [`Fairness`] gives, and oldest first within a
//! group. Cache blocks go by *rank*: first the sequences that are guaranteed room, then the others, each oldest first.
//! With one group, both orders are simply oldest first.
//!
//! A sequence that is under way and lacks room preempts those of the lowest rank, which are recomputed later. One that
//! has not started waits, unless it is guaranteed room. The request of the highest rank always fits, so every step
//! makes progress.

use std::collections::BTreeMap;

use super::fairness::{Fairness, Work, split_by_guarantee};
use super::request::Owner;
use super::{EngineOptions, GroupId, Request};
use crate::kv::BlockPool;
use crate::step::Step;

pub struct Scheduler<'a> {
    requests: &'a mut [Request],
    blocks: &'a mut BlockPool,
    options: &'a EngineOptions,
    /// Every sequence, highest rank first. A rank is an index into this.
    ranked: Vec<Owner>,
    /// The blocks that each guaranteed sequence still lacks. No other sequence may take them.
    reservations: Vec<usize>,
    /// By rank. A sequence that is in the step cannot be preempted.
    is_in_step: Vec<bool>,
    /// The highest rank that is waiting for room. No lower one may start.
    first_waiting: usize,
    prefill_only: bool,
    step: Step,
    owners: Vec<Owner>,
    given: BTreeMap<GroupId, Work>,
}

impl<'a> Scheduler<'a> {
    /// Gives the step, and the owner of each of its rows of logits.
    pub fn plan(
        requests: &'a mut [Request],
        blocks: &'a mut BlockPool,
        fairness: &mut Fairness,
        options: &'a EngineOptions,
    ) -> (Step, Vec<Owner>) {
        requests.iter_mut().for_each(|request| request.drop_stale_blocks(blocks));
        let turns = fairness.turns(requests, options);
        let (guaranteed, others) = split_by_guarantee(requests, turns.len(), blocks);
        let ranked = [&guaranteed[..], &others].concat();
        let mut order: Vec<_> = (0..ranked.len()).collect();
        order.sort_by_cached_key(|&rank| turns[&requests[ranked[rank].request].group]);

        let mut this = Self {
            reservations: guaranteed.iter().map(|at| requests[at.request].lacks(at.sequence, blocks)).collect(),
            is_in_step: vec![false; ranked.len()],
            first_waiting: usize::MAX,
            prefill_only: options.prefill_first && requests.iter().any(|request| !request.stopwatch.has_prefilled()),
            step: Step::default(),
            owners: Vec::new(),
            given: BTreeMap::new(),
            requests,
            blocks,
            options,
            ranked,
        };
        this.preempt_until_free(this.reservations.iter().sum(), guaranteed.len());
        for rank in order {
            if this.step.tokens.len() >= options.step_tokens || this.owners.len() >= options.step_logits {
                break;
            }
            this.serve(rank);
        }
        fairness.settle(&this.given, options);
        if let Some(oldest) = this.requests.first_mut() {
            oldest.steps_without_room += usize::from(oldest.tables.iter().all(|table| table.cached() == 0));
        }
        let rows = this.owners.chunk_by(PartialEq::eq).flat_map(|own| own.iter().enumerate());
        let shortlist =
            |(row, owner): (_, &Owner)| this.requests[owner.request].strategy.shortlist(owner.sequence, row);
        this.step.shortlists = rows.map(shortlist).collect();
        (this.step, this.owners)
    }

    fn serve(&mut self, rank: usize) {
        let owner = self.ranked[rank];
        let request = &mut self.requests[owner.request];
        let is_guaranteed = rank < self.reservations.len();
        let is_starting = request.tables[owner.sequence].cached() == 0;
        if request.strategy.need(owner.sequence).is_waiting()
            || (self.prefill_only && request.stopwatch.has_prefilled())
            || (is_starting && rank > self.first_waiting)
        {
            return;
        }
        request.catch_up(owner.sequence, self.blocks);
        let need = request.strategy.need(owner.sequence);
        let (length, logits_from) = (need.tokens.len(), need.logits_from);
        let table = &mut request.tables[owner.sequence];
        self.blocks.reuse_prefix(table, &need.tokens[..logits_from]);
        let start = table.cached();
        if start >= self.options.pause_at {
            return;
        }

        // Starting without room for the whole prompt, and for those under way to grow, would be work thrown away.
        let reserved: usize = if is_guaranteed { 0 } else { self.reservations.iter().sum() };
        let to_grow = self.step.spans.len() * self.blocks.groups().windows.len();
        let to_start = self.blocks.lacks(table, length) + to_grow + reserved;
        let must_run = self.step.tokens.is_empty() && (owner.request == self.ranked[0].request || self.prefill_only);
        if is_starting && !is_guaranteed && !must_run && to_start > self.blocks.available() {
            self.blocks.release(table);
            self.first_waiting = rank;
            return;
        }

        let end = length
            .min(self.options.pause_at)
            .min(start.saturating_add(self.options.step_tokens - self.step.tokens.len()))
            .min(logits_from.saturating_add(self.options.step_logits - self.owners.len()));
        let reserved_by_others = self.reservations.iter().sum::<usize>() - self.reservations.get(rank).unwrap_or(&0);
        let end = self.blocks.step_end(table, end, self.blocks.available().saturating_sub(reserved_by_others));
        if !self.make_room(rank, end, reserved) {
            self.first_waiting = self.first_waiting.min(rank);
            return;
        }

        let for_others = reserved_by_others + self.needed_by_others(rank);
        let request = &mut self.requests[owner.request];
        let tokens = &request.strategy.need(owner.sequence).tokens[..end];
        let table = &mut request.tables[owner.sequence];
        let logit_rows = end.saturating_sub(logits_from);
        let growth = self.blocks.extend(table, tokens, request.prompt, for_others);
        self.step.push(&tokens[start..], table, growth, logit_rows);
        self.owners.extend(std::iter::repeat_n(owner, logit_rows));
        self.is_in_step[rank] = true;
        request.stopwatch.count(start..end);
        if is_guaranteed {
            self.reservations[rank] = request.lacks(owner.sequence, self.blocks);
        }
        let given = self.given.entry(request.group).or_default();
        given.tokens += end - start;
        given.logit_rows += logit_rows;
    }

    /// What the other sequences that are under way need for their next token. Snapshots and other optional states
    /// must leave them those blocks.
    fn needed_by_others(&self, rank: usize) -> usize {
        if !self.blocks.groups().have_a_state() {
            return 0;
        }
        let to_serve = (0..self.ranked.len()).filter(|&other| other != rank && !self.is_in_step[other]);
        let tables = to_serve.map(|other| self.ranked[other]).map(|at| &self.requests[at.request].tables[at.sequence]);
        tables.filter(|table| table.cached() > 0).map(|table| self.blocks.needed(table, table.cached() + 1)).sum()
    }

    /// Preempts lower ranks until this one can grow to `tokens` and leave `reserved` blocks free. False if it cannot.
    fn make_room(&mut self, rank: usize, tokens: usize, reserved: usize) -> bool {
        let Owner { request, sequence } = self.ranked[rank];
        let mut victims = rank + 1..self.ranked.len();
        // The need is counted anew each time, since a victim may have shared the block that would have been copied.
        while self.blocks.needed(&self.requests[request].tables[sequence], tokens)
            > self.blocks.available().saturating_sub(reserved)
        {
            let Some(victim) = victims.next_back() else { return false };
            self.preempt(victim);
        }
        true
    }

    /// Preempts the ranks from `first_victim` on, lowest first, until so many blocks are free.
    fn preempt_until_free(&mut self, blocks: usize, first_victim: usize) {
        for victim in (first_victim..self.ranked.len()).rev() {
            if self.blocks.available() >= blocks {
                break;
            }
            self.preempt(victim);
        }
    }

    fn preempt(&mut self, rank: usize) {
        if !self.is_in_step[rank] {
            let Owner { request, sequence } = self.ranked[rank];
            self.blocks.release(&mut self.requests[request].tables[sequence]);
        }
    }
}
