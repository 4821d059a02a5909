//! The model's narrow copy as a guesser, and when that copy is made.
//!
//! The copy reads the model's own cache, so it needs no prefill. It writes rough keys and values past the end of a
//! sequence, where no other can find them, and the exact pass then overwrites them. It works on a copy of a running
//! state, so the exact one stays as it was.

use std::sync::Arc;
use std::time::Duration;

use super::estimates::Accuracy;
use super::guesser::{CheaperModel, Prospect};
use super::{EngineParts, Sequence};
use crate::backend::Logits;
use crate::error::Result;
use crate::model::Network;
use crate::step::Step;

/// Making the copy takes as long as four to ten steps without guesses, so it must be expected to save this many.
const STEPS_TO_SAVE: f64 = 15.0;
/// Many outputs end early, so `auto` lets this many steps pass in which the copy would have paid.
const STEPS_BEFORE_MAKING: usize = 16;
/// After this many such steps it is made however little of the present outputs is left, since its cost is small by then.
const STEPS_OF_A_LONG_RUN: usize = 256;
/// The copy is made in pauses of about this length between steps, so that the text keeps coming.
const PAUSE: Duration = Duration::from_millis(20);

pub struct SelfDraft {
    network: Arc<dyn Network>,
    auto_makes_it: bool,
    steps_without_it: usize,
    state: State,
}

#[derive(PartialEq)]
enum State {
    NotBegun,
    Growing,
    OutOfMemory,
}

impl SelfDraft {
    pub fn new(network: &Arc<dyn Network>, auto_makes_it: bool) -> Self {
        Self { network: Arc::clone(network), auto_makes_it, steps_without_it: 0, state: State::NotBegun }
    }

    fn is_worth_making(&self, prospect: &Prospect) -> bool {
        let repays = prospect.saving > STEPS_TO_SAVE * prospect.step_time;
        let wait = if repays { STEPS_BEFORE_MAKING } else { STEPS_OF_A_LONG_RUN };
        prospect.is_demanded || (self.auto_makes_it && self.steps_without_it >= wait)
    }
}

impl CheaperModel for SelfDraft {
    const ACCURACY: Accuracy = Accuracy::OF_NARROW_COPY;

    fn prepare(&mut self, prospect: &Prospect, engine: &EngineParts) -> bool {
        self.steps_without_it += 1;
        if self.state == State::NotBegun && self.is_worth_making(prospect) {
            self.state = State::Growing;
        }
        let pause_ends = (engine.options.clock)() + PAUSE.max(Duration::from_secs_f64(prospect.step_time));
        while self.state == State::Growing && !self.network.has_narrow_copy() && (engine.options.clock)() < pause_ends {
            if self.network.grow_narrow_copy().is_err() {
                self.state = State::OutOfMemory;
            }
        }
        self.network.has_narrow_copy()
    }

    fn read(
        &mut self,
        Sequence { draft, table, .. }: &mut Sequence,
        step: &mut Step,
        engine: &mut EngineParts,
    ) -> bool {
        let tokens = draft.tokens();
        let exact = tokens.len() - draft.guesses() - 1;
        engine.blocks.expect_cuts(table, exact..exact + 1);
        // The exact pass reads the guess too, so there must be room for one more token.
        let end = tokens.len() + 1;
        let free = engine.blocks.available();
        if engine.blocks.needed(table, end) > free || engine.blocks.step_end(table, end, free) < end {
            return false;
        }
        let growth = engine.blocks.extend_privately(table, tokens.len());
        step.push(&tokens[tokens.len() - 1..], table, growth, 1);
        step.is_for_narrow_copy = true;
        true
    }

    fn forward(&mut self, step: &Step, engine: &mut EngineParts) -> Result<Logits> {
        (engine.forward)(step).inspect(|_| engine.blocks.end_step())
    }

    fn finish(&mut self, Sequence { draft, table, .. }: &mut Sequence, engine: &mut EngineParts) {
        engine.blocks.truncate(table, draft.tokens().len() - draft.guesses() - 1);
    }
}
