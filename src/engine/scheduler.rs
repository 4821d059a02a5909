//! Decides what one step computes.
//!
//! Sequences are served oldest first until the step is full. One that is under way and lacks room takes the blocks of
//! the youngest, which are recomputed later; one that has not started waits. The oldest request always fits, so
//! every step makes progress.

use super::{EngineOptions, Request};
use crate::decode::Need;
use crate::kv::{BlockPool, blocks_for};
use crate::step::Step;

/// The indexes of a request and of one of its sequences.
#[derive(Debug, Clone, Copy)]
pub struct Owner {
    pub request: usize,
    pub sequence: usize,
}

pub struct Scheduler<'a> {
    requests: &'a mut [Request],
    blocks: &'a mut BlockPool,
    options: &'a EngineOptions,
    step: Step,
    owners: Vec<Owner>,
    /// An older sequence is waiting for room, so no younger one may start.
    queue_is_held: bool,
}

impl<'a> Scheduler<'a> {
    /// Gives the step, and the owner of each of its rows of logits.
    pub fn plan(
        requests: &'a mut [Request],
        blocks: &'a mut BlockPool,
        options: &'a EngineOptions,
    ) -> (Step, Vec<Owner>) {
        let prefill_only = options.prefill_first && requests.iter().any(|request| !request.stopwatch.has_prefilled());
        let order: Vec<_> = (requests.iter().enumerate())
            .flat_map(|(request, Request { tables, .. })| {
                (0..tables.len()).map(move |sequence| Owner { request, sequence })
            })
            .collect();
        let mut this =
            Self { requests, blocks, options, step: Step::default(), owners: Vec::new(), queue_is_held: false };
        for (at, &owner) in order.iter().enumerate() {
            if this.step.tokens.len() >= options.step_tokens || this.owners.len() >= options.step_logits {
                break;
            }
            if !(prefill_only && this.requests[owner.request].stopwatch.has_prefilled()) {
                this.serve(owner, &order[at + 1..]);
            }
        }
        let mut needs = this.owners.iter().map(|owner| this.requests[owner.request].strategy.only_best());
        this.step.only_best = needs.try_fold(1, |most, best| Some(best?.max(most)));
        (this.step, this.owners)
    }

    fn serve(&mut self, owner: Owner, mut younger: &[Owner]) {
        let is_first = self.step.tokens.is_empty();
        let request = &mut self.requests[owner.request];
        let Need { tokens, logits_from } = request.strategy.need(owner.sequence);
        let is_starting = request.tables[owner.sequence].blocks().is_empty();
        if logits_from == tokens.len() || (is_starting && self.queue_is_held) {
            return;
        }
        request.catch_up(owner.sequence, self.blocks);
        let (tokens, table) = (request.strategy.need(owner.sequence).tokens, &mut request.tables[owner.sequence]);
        // Starting without room for the whole prompt, and for those under way to grow, would be work thrown away.
        let headroom = self.step.spans.len();
        let before = table.cached();
        self.blocks.reuse_prefix(table, &tokens[..logits_from]);
        let (start, reused) = (table.cached(), table.cached() - before);
        if is_starting
            && !is_first
            && blocks_for(tokens.len()) - table.blocks().len() + headroom > self.blocks.available()
        {
            self.blocks.release(table);
            self.queue_is_held = true;
            return;
        }

        let end = (tokens.len())
            .min(start.saturating_add(self.options.step_tokens - self.step.tokens.len()))
            .min(logits_from.saturating_add(self.options.step_logits - self.owners.len()));
        while self.blocks.needed(&self.requests[owner.request].tables[owner.sequence], end) > self.blocks.available() {
            let Some((victim, rest)) = younger.split_last() else {
                self.queue_is_held = true;
                return;
            };
            self.blocks.release(&mut self.requests[victim.request].tables[victim.sequence]);
            younger = rest;
        }

        let Request { strategy, tables, stopwatch, .. } = &mut self.requests[owner.request];
        let (tokens, table) = (&strategy.need(owner.sequence).tokens[..end], &mut tables[owner.sequence]);
        let logits = end.saturating_sub(logits_from);
        self.step.copies.extend(self.blocks.extend(table, tokens));
        self.step.push(&tokens[start..], start, table.blocks(), logits);
        self.owners.extend(std::iter::repeat_n(owner, logits));
        stopwatch.count(reused, end - start);
    }
}
