//! What the engine asks of a request at each step. Samples, beams and scoring are strategies.

use std::ops::Range;

use super::{Drafting, Event, Timings};
use crate::error::Result;
use crate::kv::Footprint;
use crate::step::Shortlist;

/// One sequence's tokens, and the logits that its strategy needs for them.
#[derive(Clone, Copy)]
pub struct Need<'a> {
    pub tokens: &'a [u32],
    /// The logits of every position from this one on are wanted. At `tokens.len()`, the sequence is waiting. Anything
    /// cached from this position on came from a wrong guess, and must be dropped.
    pub logits_from: usize,
}

impl Need<'_> {
    pub fn is_waiting(&self) -> bool {
        self.logits_from == self.tokens.len()
    }
}

/// How many tokens two sequences have in common at their start.
pub fn common_length(one: &[u32], other: &[u32]) -> usize {
    one.iter().zip(other).take_while(|(a, b)| a == b).count()
}

/// The logits of one position of one sequence.
#[derive(Clone, Copy)]
pub struct Row<'a> {
    pub sequence: usize,
    pub logits: &'a [f32],
}

pub type Task<'a> = Box<dyn FnOnce() + Send + 'a>;

/// What one step did for a request.
#[derive(Default)]
pub struct Report {
    pub events: Vec<Event>,
    /// One for each sequence that had guesses.
    pub drafts: Vec<CheckedDraft>,
}

pub struct CheckedDraft {
    pub drafted: usize,
    pub accepted: usize,
}

/// A strategy starts with one sequence, and ends when it has none.
pub trait Strategy: Send {
    fn need(&self, sequence: usize) -> Need<'_>;

    fn footprint(&self) -> Footprint;

    /// The lengths to which the sequence may be cut back later. A model with a running state saves that at each of them.
    fn cuts(&self, _sequence: usize) -> Range<usize> {
        0..0
    }

    /// Set if only a few of the highest logits in a row can affect the result. `row` counts this sequence's rows in the step.
    fn shortlist(&self, _sequence: usize, _row: usize) -> Option<Shortlist> {
        None
    }

    /// Called before each step. If the strategy takes guesses, it gives an empty draft for each sequence.
    fn drafts(&mut self) -> Vec<Drafting<'_>> {
        Vec::new()
    }

    /// Gives the work that these rows call for, which the engine spreads over its threads.
    fn read<'a>(&'a mut self, rows: &[Row<'a>]) -> Vec<Task<'a>>;

    /// Called when those tasks are done. Gives the parent of each sequence that goes on: a sequence without a child is
    /// released, and one with several is forked.
    fn advance(&mut self, report: &mut Report) -> Result<Vec<usize>>;

    /// Called once no sequence is left. Gives the last event.
    fn finish(self: Box<Self>, timings: Timings) -> Event;
}
