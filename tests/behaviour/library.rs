//! The public API, as a user's program sees it.

use std::sync::{Arc, Mutex};

use nextok::{Chooser, Context, Error, ErrorKind, Filter, Model, Request, Result};
use serde_json::{Value, json};

use crate::support::{assert_mentions, bits, fixture, last_logits, settings, tiny};

fn model() -> Model {
    Model::load(fixture("tiny-gpt2").to_str().unwrap()).unwrap()
}

fn request(options: Value) -> Request {
    Request::new("The lamp").settings(settings(options))
}

/// Checks that its own record of accepted tokens is its branch's, and bans the odd ones.
#[derive(Clone, Default)]
struct EvenOnly(Vec<u32>);

impl Filter for EvenOnly {
    fn name(&self) -> &str {
        "even_only"
    }

    fn apply(&mut self, logits: &mut [f32], context: &Context) -> Result<()> {
        assert_eq!(self.0, context.generated());
        logits.iter_mut().skip(1).step_by(2).for_each(|logit| *logit = f32::NEG_INFINITY);
        Ok(())
    }

    fn accept(&mut self, token: u32) {
        self.0.push(token);
    }
}

#[derive(Clone)]
struct Closure<F>(F);

impl<F: Fn(&mut [f32]) -> Result<()> + Clone + Send> Filter for Closure<F> {
    fn name(&self) -> &str {
        "closure"
    }

    fn apply(&mut self, logits: &mut [f32], _: &Context) -> Result<()> {
        self.0(logits)
    }
}

#[derive(Clone)]
struct Always(u32);

impl Chooser for Always {
    fn choose(&mut self, _: &[f32], _: &Context) -> Result<u32> {
        Ok(self.0)
    }
}

#[test]
fn a_filter_is_cloned_at_each_fork_and_sees_its_own_tokens() {
    for forks in [json!({"samples": 3, "seed": 1}), json!({"beams": 3, "samples": 3})] {
        let completion = model().generate(request(forks).filter(EvenOnly::default())).unwrap();
        let tokens: Vec<_> = completion.choices.iter().flat_map(|choice| &choice.token_ids).collect();
        assert!(tokens.len() > 30 && tokens.iter().all(|&token| token % 2 == 0));
    }
}

#[test]
fn a_filter_gets_the_full_logits_even_under_greedy_decoding() {
    let seen = Arc::new(Mutex::new(Vec::new()));
    let record = Arc::clone(&seen);
    let spy = Closure(move |logits: &mut [f32]| {
        record.lock().unwrap().extend(bits(logits));
        Ok(())
    });
    model().generate(request(json!({"temperature": 0, "max_tokens": 1})).filter(spy)).unwrap();
    assert_eq!(*seen.lock().unwrap(), bits(&last_logits(&tiny(), &model().tokenize("The lamp").unwrap())));
}

#[test]
fn a_chooser_picks_among_the_tokens_that_are_left() {
    let chosen = model().generate(request(json!({"temperature": 0, "max_tokens": 3})).chooser(Always(9))).unwrap();
    assert_eq!(chosen.choices[0].token_ids, [9, 9, 9]);
    for token in [9, 100_000] {
        let refused = model().generate(request(json!({})).filter(EvenOnly::default()).chooser(Always(token)));
        assert_mentions(refused.unwrap_err(), &["chooser", &token.to_string()]);
    }
    assert_mentions(model().generate(request(json!({"beams": 2})).chooser(Always(9))).unwrap_err(), &["beams"]);
}

#[test]
fn a_filters_error_ends_the_stream_once() {
    let failing = Closure(|_: &mut [f32]| Err(Error::decoding("out of ideas")));
    let items: Vec<_> = model().stream(request(json!({})).filter(failing)).unwrap().collect();
    let [Err(why)] = &items[..] else { panic!("{items:?}") };
    assert_eq!(why.kind(), ErrorKind::Decoding);
    assert_mentions(why, &["closure", "out of ideas"]);
}

#[test]
fn one_model_serves_several_threads_and_reports_a_seed_that_repeats() {
    let model = model();
    let first = model.generate("The lamp").unwrap();
    assert!(first.seed < 1 << 53);
    std::thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| {
                assert_eq!(model.generate(request(json!({"seed": first.seed}))).unwrap().choices, first.choices)
            });
        }
    });
}

#[test]
fn text_survives_tokenizing_and_a_spelled_special_token_is_that_token() {
    let text = " Café 🦀\r\n\t\u{0}한글  ";
    assert_eq!(model().detokenize(&model().tokenize(text).unwrap()), text);
    assert_eq!(model().tokenize("<|endoftext|>").unwrap(), [0]);
}
