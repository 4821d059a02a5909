//! Speculation changes how many steps an output takes, and nothing else.

mod auto;
mod commands;
mod ngram;
mod same_bits;

use std::sync::Arc;
use std::time::Duration;

use nextok::internal::engine::{EngineOptions, Guessers};

use crate::support::fake::{Fake, Work, chaotic, numbered};

const VOCABULARY: usize = 40;

/// A model without an end token, whose logits are those of the exact one, times `factor`, plus so much noise.
fn distorted(factor: f32, noise: f32) -> Fake {
    let rule = move |history: &[u32]| {
        let errors = chaotic(&[history, &[7]].concat(), VOCABULARY);
        chaotic(history, VOCABULARY).iter().zip(errors).map(|(logit, error)| factor * logit + noise * error).collect()
    };
    Fake::new(numbered(VOCABULARY), rule).with_end_tokens(&[])
}

fn exact() -> Fake {
    distorted(1.0, 0.0)
}

fn always_wrong() -> Fake {
    distorted(-9.0, 0.0)
}

/// What passes cost, as shares of an exact pass of one row.
#[derive(Clone, Copy)]
struct Prices {
    further_row: f64,
    guess: f64,
}

const USUAL_PRICES: Prices = Prices { further_row: 0.08, guess: 0.28 };

/// An engine's options in which the copy of `model` may guess, and `draft_model` too. Their work winds the clock, by 10 ms
/// for an exact pass of one row.
fn with_guessers(model: &Fake, draft_model: Option<&Fake>, prices: Prices) -> EngineOptions {
    let guess = move |rows: usize| prices.guess * (0.75 + 0.25 * rows as f64);
    let (own_work, draft_work) = (model.work(), draft_model.map(Fake::work));
    let clock = move || {
        let own = own_work().into_iter().map(|work| match work {
            Work::Pass { rows } => 1.0 + prices.further_row * (rows - 1) as f64,
            Work::PassOfCopy { rows } => guess(rows),
            Work::PartOfCopy => 1.5,
        });
        let drafted = draft_work.iter().flat_map(|work| work()).map(|work| match work {
            Work::Pass { rows } => guess(rows),
            other => panic!("a draft model did {other:?}"),
        });
        Duration::from_secs_f64(0.01 * own.chain(drafted).sum::<f64>())
    };
    let guessers = Guessers {
        narrow_copy: Some(0.28),
        auto_makes_copy: true,
        draft_model: draft_model.map(|model| (model.network(), prices.guess.min(0.28))),
    };
    EngineOptions { guessers, clock: Arc::new(clock), ..EngineOptions::default() }
}
