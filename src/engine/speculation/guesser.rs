//! Guesses by a cheaper model: whether they pay, and how many to make.
//!
//! The sequences guess in *rounds*, each of which is one pass of the cheaper model. A sequence goes on while its next
//! guess is likely to save more time than it takes, so a doubtful guess is its last.

use std::collections::HashMap;
use std::time::Duration;

use super::estimates::{Accuracy, Batch, Estimates};
use super::{EngineParts, Occupancy, SampleId, Sequence};
use crate::backend::Logits;
use crate::decode::choosers::Pick;
use crate::decode::{Draft, LONGEST_DRAFT};
use crate::error::Result;
use crate::step::Step;

/// `auto` guesses only if it expects to save this share of the time, since its estimates are rough.
const LEAST_GAIN: f64 = 0.05;
/// Once it has stopped it wants more, since a draft model must catch up at each new start.
const LEAST_GAIN_TO_RESUME: f64 = 0.2;
/// An output is not expected to go on for more tokens than this, whatever its limit.
const HORIZON: usize = 256;
/// After a match of so many tokens, copying earlier text is better than a model's guesses.
const BETTER_MATCH: usize = 5;
/// After this many steps in which guessing seemed not to pay, it gets another try. The wait grows fourfold each time.
const FIRST_WAIT: usize = 16;
const LONGEST_WAIT: usize = 512;
/// Before such a try, a draft model may take the time of this many steps to catch up, and this share of the wait.
const RETRY_STEPS: f64 = 4.0;
const RETRY_SHARE: f64 = 0.02;
/// Stands for a guess that the filters could not make. If the output goes on, it counts as a confident miss.
const NO_GUESS: Pick = Pick { token: u32::MAX, margin: 0.5 };

/// What a [`Guesser`] needs of a cheaper model and its cache.
pub trait CheaperModel {
    const ACCURACY: Accuracy;

    /// Called before each step, with every sample that the engine has.
    fn release_finished(&mut self, _sequences: &[Sequence]) {}

    /// Called when guessing would pay. Does some of the work that must come first, and says whether all of it is done.
    fn prepare(&mut self, _prospect: &Prospect, _engine: &EngineParts) -> bool {
        true
    }

    /// How many of the sequence's tokens it must read before it can guess.
    fn unread(&self, _sequence: &Sequence) -> usize {
        1
    }

    /// Adds the sequence's unread tokens to `step`, as far as there is room. True if that gives a row of logits.
    fn read(&mut self, sequence: &mut Sequence, step: &mut Step, engine: &mut EngineParts) -> bool;

    fn forward(&mut self, step: &Step, engine: &mut EngineParts) -> Result<Logits>;

    /// Called after the last round, with each sequence that was [read](Self::read).
    fn finish(&mut self, _sequence: &mut Sequence, _engine: &mut EngineParts) {}
}

/// What guessing is expected to bring from now on.
pub struct Prospect {
    /// Whether a sample has asked for this guesser by name.
    pub is_demanded: bool,
    /// A pass of the model without guesses, in seconds.
    pub step_time: f64,
    /// The seconds that guessing would save in the rest of the outputs.
    pub saving: f64,
}

pub struct Guesser<M> {
    model: M,
    /// Its bytes over those of the exact model.
    size_ratio: f64,
    /// `None` until a pass of the exact model has been timed.
    estimates: Option<Estimates>,
    /// The steps since the last guess in which guessing seemed not to pay.
    idle_steps: usize,
    /// How many idle steps must pass before the next try.
    wait: usize,
    /// Each sample's guesses in the last step, and the position of the first.
    unchecked: HashMap<SampleId, (usize, Vec<Pick>)>,
}

/// One sequence's progress through the rounds of a step.
struct Run<'a, 'b> {
    sequence: &'a mut Sequence<'b>,
    /// The chance that one of its guesses is right, before its margin is known.
    usual_chance: f64,
    /// The chance that all its guesses so far are right.
    chance_so_far: f64,
    most_guesses: usize,
    picks: Vec<Pick>,
    is_over: bool,
}

impl Run<'_, '_> {
    /// Under `--draft self`, the first guess of a step is made whatever it costs.
    fn must_guess(&self) -> bool {
        self.sequence.draft.mode() == Draft::NarrowCopy && self.picks.is_empty()
    }

    fn next_chance(&self) -> f64 {
        self.chance_so_far * self.usual_chance
    }
}

impl<M: CheaperModel> Guesser<M> {
    pub fn new(model: M, size_ratio: f64) -> Self {
        Self { model, size_ratio, estimates: None, idle_steps: 0, wait: FIRST_WAIT, unchecked: HashMap::new() }
    }

    pub fn observe_model(&mut self, rows: usize, time: Duration) {
        let seconds = time.max(Duration::from_nanos(1)).as_secs_f64();
        match &mut self.estimates {
            Some(estimates) => estimates.model.observe(rows, seconds),
            None => self.estimates = Some(Estimates::first(rows, seconds, self.size_ratio, M::ACCURACY)),
        }
    }

    /// Guesses for those of `sequences` whose mode it serves.
    pub fn draft(
        &mut self,
        sequences: &mut [Sequence],
        is_served: impl Fn(Draft) -> bool,
        occupancy: Occupancy,
        engine: &mut EngineParts,
    ) -> Result<()> {
        self.model.release_finished(sequences);
        self.check_last_guesses(sequences);
        let Some(mut estimates) = self.estimates else { return Ok(()) };
        let mut runs = Vec::new();
        for sequence in sequences.iter_mut().filter(|sequence| is_served(sequence.draft.mode())) {
            if sequence.draft.mode() == Draft::Auto {
                sequence.draft.copy_earlier_text(BETTER_MATCH, occupancy.spare_rows);
            }
            runs.extend(start(sequence, &estimates, occupancy, engine));
        }
        let Some(token_time) = self.keep_what_pays(&mut runs, &estimates, occupancy, engine) else { return Ok(()) };

        while end_what_does_not_pay(&mut runs, &estimates, token_time) {
            self.guess_once(&mut runs, &mut estimates, token_time, engine)?;
        }
        self.estimates = Some(estimates);
        for Run { sequence, picks, .. } in runs {
            self.model.finish(sequence, engine);
            let first = sequence.draft.tokens().len() - sequence.draft.guesses();
            self.unchecked.insert(sequence.id, (first, picks));
        }
        Ok(())
    }

    /// Learns from the guesses up to the first wrong one. Those after it followed another text.
    fn check_last_guesses(&mut self, sequences: &[Sequence]) {
        let unchecked = std::mem::take(&mut self.unchecked);
        let Some(Estimates { accuracy, .. }) = &mut self.estimates else { return };
        for sequence in sequences {
            let Some((first, picks)) = unchecked.get(&sequence.id) else { continue };
            for (pick, &token) in picks.iter().zip(&sequence.draft.tokens()[*first..]) {
                accuracy.observe(pick.margin, pick.token == token);
                if pick.token != token {
                    break;
                }
            }
        }
    }

    /// Drops the runs of `auto` that would not repay their cost. If any run can begin, gives the seconds that a token is
    /// expected to take.
    fn keep_what_pays(
        &mut self,
        runs: &mut Vec<Run>,
        estimates: &Estimates,
        occupancy: Occupancy,
        engine: &EngineParts,
    ) -> Option<f64> {
        let chances: Vec<_> = runs.iter().map(|run| run.usual_chance).collect();
        let most_guesses = runs.iter().map(|run| run.most_guesses).max()?;
        let batch = Batch { sequences: occupancy.sequences, chances: &chances, most_guesses };
        let plain = estimates.token_time(&batch, 0);
        let best = estimates.best_token_time(&batch);

        let saving = |run: &Run| (plain - best) * run.sequence.draft.room().min(HORIZON) as f64;
        let step_time = estimates.model.of(occupancy.sequences);
        let least_gain = if self.idle_steps == 0 { LEAST_GAIN } else { LEAST_GAIN_TO_RESUME };
        let pays = best < (1.0 - least_gain) * plain;
        let mut least_catching_up = f64::INFINITY;
        runs.retain(|run| {
            let catching_up = estimates.catching_up(self.model.unread(run.sequence) - 1);
            least_catching_up = least_catching_up.min(catching_up);
            run.must_guess() || (pays && saving(run) > catching_up)
        });
        if runs.is_empty() {
            self.count_idle_step(least_catching_up / step_time);
            return None;
        }
        let prospect = Prospect {
            is_demanded: runs.iter().any(Run::must_guess),
            step_time,
            saving: runs.iter().map(saving).sum(),
        };
        self.model.prepare(&prospect, engine).then_some(best)
    }

    /// Nothing is learnt without guesses, so now and then the estimates start afresh. `catching_up` is the time, in steps,
    /// that the guesser would first need to read the tokens that it has missed.
    fn count_idle_step(&mut self, catching_up: f64) {
        self.idle_steps += 1;
        if self.idle_steps > self.wait && catching_up < RETRY_STEPS + RETRY_SHARE * self.idle_steps as f64 {
            self.estimates = None;
            self.idle_steps = 0;
            self.wait = LONGEST_WAIT.min(4 * self.wait);
        }
    }

    /// Runs one pass of the cheaper model, which gives each run that goes on one more guess.
    fn guess_once(
        &mut self,
        runs: &mut [Run],
        estimates: &mut Estimates,
        token_time: f64,
        engine: &mut EngineParts,
    ) -> Result<()> {
        let started = (engine.options.clock)();
        let mut step = Step::default();
        for run in runs.iter_mut().filter(|run| !run.is_over) {
            run.is_over = !self.model.read(run.sequence, &mut step, engine);
        }
        if step.tokens.is_empty() {
            return Ok(());
        }
        let logits = self.model.forward(&step, engine)?;
        let logits: &[f32] = (*logits).as_ref();
        let Some(vocabulary) = logits.len().checked_div(step.logit_rows.len()) else { return Ok(()) };

        let guessing = runs.iter_mut().filter(|run| !run.is_over).zip(logits.chunks(vocabulary));
        engine.cpu.pool.for_each(guessing, |(run, logits)| {
            let Some(pick) = run.sequence.draft.guess_from(logits) else {
                run.picks.push(NO_GUESS);
                run.is_over = true;
                return;
            };
            run.chance_so_far *= estimates.accuracy.chance(pick.margin);
            if run.chance_so_far * token_time < estimates.model.per_row && !run.must_guess() {
                run.sequence.draft.retract();
                run.is_over = true;
            }
            run.picks.push(pick);
        });
        self.idle_steps = 0;
        // After a step whose guesses all held, a draft model has two tokens to read. More than that is catching up.
        if step.tokens.len() <= 2 * step.logit_rows.len() {
            estimates.guesser.observe(step.logit_rows.len(), ((engine.options.clock)() - started).as_secs_f64());
        }
        Ok(())
    }
}

/// `None` unless the sequence is decoding, has no guess yet, and the step has room for one.
fn start<'a, 'b>(
    sequence: &'a mut Sequence<'b>,
    estimates: &Estimates,
    occupancy: Occupancy,
    engine: &EngineParts,
) -> Option<Run<'a, 'b>> {
    let Sequence { draft, table, .. } = &*sequence;
    let rows = match draft.mode() {
        Draft::Auto if occupancy.has_prefill => 0,
        Draft::Auto => occupancy.spare_rows,
        _ => (engine.options.step_logits.min(engine.options.step_tokens) / occupancy.sequences).saturating_sub(1),
    };
    let most_guesses = rows.min(LONGEST_DRAFT).min(estimates.accuracy.longest_trusted_draft()).min(draft.room());
    if most_guesses == 0 || draft.guesses() > 0 || table.cached() + 1 != draft.tokens().len() {
        return None;
    }
    let chances = draft.margins().map(|margin| estimates.accuracy.chance(margin));
    let usual_chance = chances.sum::<f64>() / draft.margins().len() as f64;
    Some(Run { sequence, usual_chance, chance_so_far: 1.0, most_guesses, picks: Vec::new(), is_over: false })
}

/// Ends each run whose next guess is worth less than its rows, and all of them if together they do not repay the
/// guesser's pass. False if none goes on.
fn end_what_does_not_pay(runs: &mut [Run], estimates: &Estimates, token_time: f64) -> bool {
    let Estimates { model, guesser, .. } = estimates;
    let worth = |run: &Run| run.next_chance() * token_time - model.per_row;
    for run in runs.iter_mut() {
        run.is_over |= run.picks.len() == run.most_guesses || (worth(run) < guesser.per_row && !run.must_guess());
    }
    let going_on = || runs.iter().filter(|run| !run.is_over);
    let pays = going_on().map(worth).sum::<f64>() > guesser.of(going_on().count());
    runs.iter_mut().for_each(|run| run.is_over |= !pays && !run.must_guess());
    runs.iter().any(|run| !run.is_over)
}
