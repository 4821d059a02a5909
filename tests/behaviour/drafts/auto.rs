//! What `auto` decides, on a clock that the fake models wind.

use serde_json::{Value, json};

use super::{Prices, USUAL_PRICES, always_wrong, distorted, exact, with_guessers};
use crate::support::fake::{COPY_PARTS, Fake, Work, run_together};

struct Outcome {
    /// Over the same requests without guesses.
    speed_up: f64,
    work: Vec<Work>,
}

impl Outcome {
    fn count(&self, is_counted: impl Fn(Work) -> bool) -> usize {
        self.work.iter().filter(|&&work| is_counted(work)).count()
    }

    fn parts_made(&self) -> usize {
        self.count(|work| work == Work::PartOfCopy)
    }

    fn passes_of_copy(&self) -> usize {
        self.count(|work| matches!(work, Work::PassOfCopy { .. }))
    }
}

/// So many requests run together.
fn run(model: &Fake, draft_model: Option<&Fake>, prices: Prices, requests: u32, mut options: Value) -> Outcome {
    let time = |options: &Value| {
        let (model, draft_model) = (model.twin(), draft_model.map(Fake::twin));
        let engine_options = with_guessers(&model, draft_model.as_ref(), prices);
        let clock = engine_options.clock.clone();
        let plans = Vec::from_iter((0..requests).map(|first| model.plan(&[first, 2], options.clone()).unwrap()));
        run_together(&mut model.engine(1, engine_options), &plans);
        (clock().as_secs_f64(), model.work()())
    };
    let (with_guesses, work) = time(&options);
    options["draft"] = "off".into();
    Outcome { speed_up: time(&options).0 / with_guesses, work }
}

fn with_a_good_copy() -> Fake {
    exact().with_copy_like(&distorted(1.0, 0.005))
}

#[test]
fn a_good_copy_is_made_between_later_steps_and_then_pays() {
    let outcome = run(&with_a_good_copy(), None, USUAL_PRICES, 1, json!({"max_tokens": 256}));
    assert!(outcome.speed_up > 1.7, "{}", outcome.speed_up);
    assert_eq!(outcome.parts_made(), COPY_PARTS);
    assert!(!outcome.work[..16].contains(&Work::PartOfCopy));
    assert!(!outcome.work.windows(3).any(|work| work == [Work::PartOfCopy; 3]));
}

#[test]
fn even_self_gives_the_first_token_before_it_makes_the_copy() {
    let outcome = run(&with_a_good_copy(), None, USUAL_PRICES, 1, json!({"max_tokens": 1, "draft": "self"}));
    assert_eq!(outcome.work, [Work::Pass { rows: 2 }]);
}

#[test]
fn no_copy_is_made_where_it_cannot_pay() {
    let flat = Fake::new(crate::support::fake::numbered(5000), |_| vec![0.0; 5000]).with_end_tokens(&[]);
    let repeating = Fake::constant(&[0.0, 9.0, 0.0]);
    let cases = [
        ("a short output", with_a_good_copy(), 1, json!({"max_tokens": 30})),
        ("a busy batch", with_a_good_copy(), 32, json!({"max_tokens": 100})),
        ("beams", with_a_good_copy(), 1, json!({"max_tokens": 100, "beams": 2})),
        ("narrow margins", flat.twin().with_copy_like(&flat), 1, json!({"max_tokens": 100})),
        ("a text that repeats", repeating.twin().with_copy_like(&repeating), 1, json!({"max_tokens": 300})),
    ];
    for (case, model, requests, options) in cases {
        assert_eq!(run(&model, None, USUAL_PRICES, requests, options).parts_made(), 0, "{case}");
    }
}

#[test]
fn many_short_outputs_repay_the_copy_together() {
    let model = with_a_good_copy();
    let mut engine = model.engine(1, with_guessers(&model, None, USUAL_PRICES));
    let accepted = (0..25).map(|first| {
        run_together(&mut engine, &[model.plan(&[first], json!({"max_tokens": 16})).unwrap()])[0].1.accepted_tokens
    });
    let accepted: Vec<_> = accepted.collect();
    assert!(accepted[..15] == [0; 15] && accepted[24] > 8, "{accepted:?}");
}

#[test]
fn a_copy_that_gets_no_memory_is_tried_once_and_is_no_error() {
    for draft in ["auto", "self"] {
        let outcome = run(&exact(), None, USUAL_PRICES, 1, json!({"max_tokens": 200, "draft": draft}));
        assert_eq!([outcome.parts_made(), outcome.passes_of_copy()], [1, 0]);
    }
}

#[test]
fn a_draft_model_that_gets_no_memory_is_dropped() {
    let (model, draft_model) = (exact(), exact().with_memory_for(1));
    let plan = [model.plan(&[1], json!({"max_tokens": 90})).unwrap()];
    let got = run_together(&mut model.engine(1, with_guessers(&model, Some(&draft_model), USUAL_PRICES)), &plan);
    assert_eq!(got[0].0, run_together(&mut model.engine(1, Default::default()), &plan)[0].0);
    assert!((1..32).contains(&got[0].1.accepted_tokens), "{:?}", got[0].1);
}

#[test]
fn guessing_stops_if_the_guesses_are_wrong_or_dear() {
    let cases = [
        ("wrong guesses", always_wrong(), USUAL_PRICES),
        ("guesses that are no numbers", distorted(f32::NAN, 0.0), USUAL_PRICES),
        ("dear guesses", exact(), Prices { guess: 1.2, ..USUAL_PRICES }),
        ("dear rows", exact(), Prices { further_row: 1.0, ..USUAL_PRICES }),
    ];
    for (case, guesser, prices) in cases {
        let model = exact().with_copy_like(&guesser);
        for draft_model in [None, Some(&guesser)] {
            let speed_up = run(&model, draft_model, prices, 1, json!({"max_tokens": 1000})).speed_up;
            assert!(speed_up > 0.97, "{case}, with a draft model: {}: {speed_up}", draft_model.is_some());
        }
    }
}

#[test]
fn a_worse_guesser_gets_shorter_drafts_and_a_draft_model_needs_no_copy() {
    let [good, poor] = [0.005, 0.1].map(|noise| {
        let prices = Prices { guess: 0.1, ..USUAL_PRICES };
        let outcome = run(&with_a_good_copy(), Some(&distorted(1.0, noise)), prices, 1, json!({"max_tokens": 300}));
        assert!(outcome.speed_up > 1.2 && outcome.parts_made() == 0, "{}", outcome.speed_up);
        let rows = outcome.work.iter().map(|work| if let Work::Pass { rows } = work { *rows } else { 0 });
        rows.sum::<usize>() as f64 / outcome.work.len() as f64
    });
    assert!(good > 1.5 * poor, "{good} and {poor} rows a step");
}

#[test]
fn the_guesses_of_several_sequences_share_a_pass() {
    let outcome = run(&with_a_good_copy(), None, USUAL_PRICES, 3, json!({"max_tokens": 200}));
    assert!(outcome.speed_up > 1.1, "{}", outcome.speed_up);
    assert!(2 * outcome.count(|work| work == Work::PassOfCopy { rows: 3 }) > outcome.passes_of_copy());
}
