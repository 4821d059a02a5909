//! No guess of a narrow copy or of a draft model changes a bit of any result.

use std::sync::Arc;

use crate::support::inside::PlainStrategy;
use nextok::internal::api::inside::prepared_of;
use nextok::internal::backend::Meter;
use nextok::internal::decode::{Plan, Plugins};
use nextok::internal::engine::{Engine, EngineOptions, Guessers};
use nextok::internal::model::{Forward, Network, Shape};
use nextok::internal::runtime::Runtime;
use nextok::internal::step::Step;
use nextok::{Choice, Chooser, Context, Filter, FinishReason, LoadOptions, Result, Timings, Weights};
use parking_lot::Mutex;
use proptest::prelude::*;
use proptest::sample::select;
use serde_json::{Value, json};

use super::{Prices, always_wrong, distorted, exact, with_guessers};
use crate::bit_identity::{FAMILIES, tokens};
use crate::support::fake::{BLOCK_BYTES, Fake, run_together};
use crate::support::sequence::Sequence;
use crate::support::{LATER_FAMILIES, best_isa, bits, fixture, last_logits, load, seeded, settings};

/// At these prices even a hopeless guess is made.
const FREE: Prices = Prices { further_row: 0.0, guess: 0.0 };

fn choices(results: &[(Vec<Choice>, Timings)]) -> Vec<&Vec<Choice>> {
    results.iter().map(|(choices, _)| choices).collect()
}

fn with(mut options: Value, more: Value) -> Value {
    options.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    options
}

fn decoding_options() -> [Value; 8] {
    [
        json!({"temperature": 0}),
        json!({"logprobs": 2}),
        json!({"top_k": 5, "frequency_penalty": 0.3, "repetition_penalty": 1.2}),
        json!({"temperature": 0, "no_repeat_ngram": 2, "logprobs": 0}),
        json!({"stop_token_ids": [3], "min_tokens": 9, "stop": ["5><6"]}),
        json!({"regex": "([^7]{3}){9,12}", "ignore_eos": null}),
        json!({"ban": ["1><2", "7"], "dry_multiplier": 2, "dry_allowed_length": 1}),
        json!({"top_n_sigma": 2, "typical_p": 0.9, "xtc_probability": 0.5}),
    ]
}

proptest! {
    #![proptest_config(seeded(200))]

    /// The later requests go on from the earlier ones' outputs, so they would find any block that a guess had spoilt.
    #[test]
    fn any_guesser_under_any_schedule_gives_the_plain_results(
        rows in prop::collection::vec((1..80u32, 9..70usize, 1..3usize, select(&[0, 1, 2, 3, 4, 6, 7]), select(&["auto", "self", "ngram"])), 1..4),
        (step_tokens, step_logits, spare_blocks, threads) in (1..60usize, 1..30usize, 0..9usize, 1..3usize),
        (factor, noise) in select(&[(1.0, 0.0), (1.0, 0.1), (-9.0, 0.0), (f32::NAN, 0.0)]),
        (windows, switch) in select(vec![(vec![None], None), (vec![Some(20), None], None), (vec![Some(40)], Some(50))]),
        (draft_context, state) in (prop::option::of(select(&[45usize, 100])), select(&[0usize, 0, 0, 1, 3])),
    ) {
        let guesser = distorted(factor, noise).with_windows(&windows, switch).with_context(draft_context.unwrap_or(100)).with_state(state);
        let model = exact().with_copy_like(&guesser).with_windows(&windows, switch).with_context(100).with_state(state);
        let plans = |prompts: &[Vec<u32>], is_plain: bool| Vec::from_iter(rows.iter().zip(prompts).map(|(row, prompt)| {
            let &(_, max_tokens, samples, kind, draft) = row;
            let options = &decoding_options()[kind];
            let samples = if options["temperature"] == 0 { 1 } else { samples };
            let own = json!({"max_tokens": max_tokens, "samples": samples, "draft": if is_plain { "off" } else { draft }});
            model.plan(prompt, with(own, options.clone())).unwrap()
        }));
        let cache_bytes = (4 * windows.len() + 2 * state + spare_blocks * state.max(1)) * BLOCK_BYTES;
        let options = with_guessers(&model, draft_context.map(|_| &guesser), FREE);
        let mut engine = model.engine(threads, EngineOptions { step_tokens, step_logits, cache_bytes, ..options });

        let mut prompts = Vec::from_iter(rows.iter().map(|row| Vec::from_iter((0..row.0).map(|at| at * at % 31))));
        for _ in 0..2 {
            let expected = run_together(&mut model.twin().engine(1, EngineOptions::default()), &plans(&prompts, true));
            let got = run_together(&mut engine, &plans(&prompts, false));
            prop_assert_eq!(choices(&got), choices(&expected));
            prop_assert_eq!(engine.cache_bytes_in_use(), 0);
            for (prompt, (choices, _)) in prompts.iter_mut().zip(&got) {
                prompt.extend(&choices[0].token_ids);
                prompt.truncate(90);
            }
        }
    }
}

/// The fake model fails if an exact pass reads what the copy wrote. Two samples want more than their share of a step, and
/// so the later request goes first.
#[test]
fn a_prompt_that_runs_before_the_exact_pass_does_not_find_the_blocks_of_the_copy() {
    let model = exact().with_copy_like(&exact());
    for length in 18..28 {
        let prompt = vec![1; length];
        let first = model.plan(&prompt, json!({"max_tokens": 40, "samples": 2, "draft": "self"})).unwrap();
        let output = run_together(&mut model.engine(1, Default::default()), std::slice::from_ref(&first)).remove(0).0;
        let second = model.plan(&[&prompt[..], &output[0].token_ids].concat(), json!({"max_tokens": 1})).unwrap();
        for head_start in 7..11 {
            let mut engine = model.engine(1, EngineOptions { step_tokens: 9, ..with_guessers(&model, None, FREE) });
            engine.submit(1, first.plain_strategy()).unwrap();
            (0..head_start).for_each(|_| drop(engine.step().unwrap()));
            engine.submit(0, second.plain_strategy()).unwrap();
            assert_eq!(run_together(&mut engine, &[])[0].0, output);
        }
    }
}

/// Filters, their state and the random numbers must all be the same for a guess as for the choice.
#[test]
fn a_guesser_with_the_same_logits_is_never_wrong() {
    for (options, draft) in decoding_options()
        .into_iter()
        .filter(|options| options["regex"].is_null())
        .flat_map(|x| [(x.clone(), "self"), (x, "auto")])
    {
        let (model, draft_model) = (exact().with_copy_like(&exact()), exact());
        let samples = if options["temperature"] == 0 { 1 } else { 2 };
        let options = with(options, json!({"max_tokens": 60, "samples": samples, "draft": draft, "stop": []}));
        let mut engine = model.engine(1, with_guessers(&model, Some(&draft_model), FREE));
        let timings = run_together(&mut engine, &[model.plan(&[1, 2], options.clone()).unwrap()])[0].1;
        assert!(timings.drafted_tokens > 0, "{options}");
        assert_eq!(timings.accepted_tokens, timings.drafted_tokens, "{options}");
    }
}

#[test]
fn guesses_keep_to_a_constraint() {
    let model = exact().with_copy_like(&exact());
    let plan = model.plan(&[1], json!({"regex": "(<1[0-9]><2[0-9]><3>){20}", "samples": 2, "draft": "self"})).unwrap();
    let (choices, timings) = run_together(&mut model.engine(1, with_guessers(&model, None, FREE)), &[plan]).remove(0);
    assert!(choices.iter().all(|choice| (choice.token_ids.len(), choice.finish_reason) == (60, FinishReason::Eos)));
    assert!(timings.decode_steps < 20, "{timings:?}");
}

/// Writes down all that it is shown, and each time that it is cloned.
struct Spy(Arc<Mutex<Vec<String>>>);

impl Clone for Spy {
    fn clone(&self) -> Self {
        self.0.lock().push("clone".into());
        Self(self.0.clone())
    }
}

impl Filter for Spy {
    fn name(&self) -> &str {
        "spy"
    }

    fn apply(&mut self, logits: &mut [f32], context: &Context) -> Result<()> {
        self.0.lock().push(format!("apply {:?} {:?}", context.tokens(), bits(logits)));
        Ok(())
    }

    fn accept(&mut self, token: u32) {
        self.0.lock().push(format!("accept {token}"));
    }
}

impl Chooser for Spy {
    fn choose(&mut self, logits: &[f32], context: &Context) -> Result<u32> {
        self.0.lock().push(format!("choose {:?} {:?}", context.tokens(), bits(logits)));
        Ok(logits.iter().position(|&logit| logit == 0.0).unwrap() as u32)
    }
}

#[test]
fn plugged_in_steps_see_the_same_with_guesses_as_without() {
    let seen = |guesser: Fake, draft: &str| {
        let (model, log) = (exact().with_copy_like(&guesser), Arc::default());
        let [filter, chooser] = [(); 2].map(|()| Box::new(Spy(Arc::clone(&log))));
        let plugins = Plugins { filters: vec![filter], chooser: Some(chooser), ..Plugins::default() };
        let plan = model.plan(&[1], json!({"max_tokens": 40, "temperature": 0.1, "draft": draft})).unwrap();
        let mut session = model.session(1, with_guessers(&model, Some(&guesser), FREE));
        let completion = session.run(&prepared_of(plan, plugins).unwrap(), |_| true).unwrap();
        assert_eq!(completion.timings.drafted_tokens > 0, draft != "off");
        log.lock().clone()
    };
    let plain = seen(exact(), "off");
    for draft in ["self", "auto"] {
        assert!(seen(exact(), draft) == plain && seen(always_wrong(), draft) == plain, "{draft}");
    }
}

/// Turns the logits of guesses upside down: all of a network's if it is the draft model, and else those of its copy.
struct Contrary {
    network: Arc<dyn Network>,
    is_draft_model: bool,
}

impl Network for Contrary {
    fn shape(&self) -> &Shape {
        self.network.shape()
    }

    fn meter(&self) -> &Meter {
        self.network.meter()
    }

    fn has_narrow_copy(&self) -> bool {
        self.network.has_narrow_copy()
    }

    fn grow_narrow_copy(&self) -> Result<()> {
        self.network.grow_narrow_copy()
    }

    fn start(self: Arc<Self>, most_blocks: usize) -> Forward {
        let mut forward = self.network.clone().start(most_blocks);
        Box::new(move |step| {
            let factor = if self.is_draft_model || step.is_for_narrow_copy { -50.0 } else { 1.0 };
            Ok(Box::new(Vec::from_iter((*forward(step)?).as_ref().iter().map(|logit| factor * logit))))
        })
    }
}

/// The cache has room for one whole context, and the first request runs to the end of that. One more running state
/// lets the other two start together, since no model guesses while a prompt waits.
fn run_in_a_full_cache(runtime: &Runtime, draft: &str, is_wrong: bool, kind: usize) -> Vec<(Vec<Choice>, Timings)> {
    let contrary = |network: &Arc<dyn Network>, is_draft_model| match is_wrong {
        true => Arc::new(Contrary { network: network.clone(), is_draft_model }),
        false => network.clone(),
    };
    let shape = runtime.network.shape();
    let context = shape.context.min(128);
    let options = EngineOptions {
        cache_bytes: shape.cache.groups.blocks_for(context) * shape.cache.bytes_per_block()
            + shape.cache.bytes_per_state(),
        guessers: Guessers {
            draft_model: Some((contrary(&runtime.draft_model.as_ref().unwrap().network, true), 0.0)),
            ..runtime.guessers()
        },
        // Guesses are free on a clock that stands still.
        clock: Arc::new(Default::default),
        ..EngineOptions::default()
    };
    let plans = [(context - 25, 26), (20, 24), (30, 9)].map(|(prompt, max_tokens)| {
        let own = json!({"seed": 3, "max_tokens": max_tokens, "ignore_eos": true, "draft": draft});
        let options = settings(with(own, decoding_options()[kind].clone()));
        Plan::new(&runtime.language, tokens(prompt as u32, 0), &[&options]).unwrap()
    });
    run_together(&mut Engine::new(&contrary(&runtime.network, false), &runtime.cpu, options), &plans)
}

#[test]
fn every_family_keeps_its_bits_with_good_and_hopeless_guessers_in_a_full_cache_to_the_end_of_the_context() {
    let floats = [Weights::F32, Weights::F16, Weights::Bf16];
    let at_each_width = FAMILIES.into_iter().flat_map(|name| floats.map(|weights| (name, weights)));
    let cases = at_each_width.chain(LATER_FAMILIES.into_iter().zip(floats.into_iter().cycle()));
    for (index, (name, weights)) in cases.enumerate() {
        let options = LoadOptions::default().weights(weights).draft_model(fixture(name).to_str().unwrap());
        let (runtime, kind) = (load(&fixture(name), options.threads(2), best_isa()), index % 6);
        let plain = run_in_a_full_cache(&runtime, "off", false, kind);
        for draft in ["self", "auto"] {
            let [good, hopeless] = [false, true].map(|is_wrong| {
                let got = run_in_a_full_cache(&runtime, draft, is_wrong, kind);
                assert_eq!(choices(&got), choices(&plain), "{name} at {weights:?}, {draft}, wrong: {is_wrong}");
                let total = |count: fn(&Timings) -> usize| got.iter().map(|(_, timings)| count(timings)).sum::<usize>();
                total(|timings| timings.accepted_tokens) as f64 / total(|timings| timings.drafted_tokens) as f64
            });
            // Some of the guesses of `auto` are copied from earlier text, and those may be right in both runs.
            assert!(good > hopeless, "{name} at {weights:?}, {draft}: {good} and {hopeless} were accepted");
        }
    }
}

#[test]
fn the_copy_has_nearly_the_logits_of_the_model_and_leaves_those_as_they_were() {
    for name in FAMILIES.into_iter().chain(LATER_FAMILIES) {
        let runtime = load(&fixture(name), LoadOptions::default().weights(Weights::F32), best_isa());
        let (network, prompt) = (&runtime.network, tokens(9, 0));
        let exact = last_logits(&runtime, &prompt);
        while !network.has_narrow_copy() {
            network.grow_narrow_copy().unwrap();
        }
        let step = Sequence::new(&network.shape().cache.groups).step(&prompt, 1);
        let before = network.meter().total();
        let rough = network.clone().start(usize::MAX)(&Step { is_for_narrow_copy: true, ..step }).unwrap();
        assert_eq!(network.meter().total(), before, "{name}: the exact backend ran");

        let length = |values: &mut dyn Iterator<Item = f32>| values.map(|value| value * value).sum::<f32>().sqrt();
        let errors = &mut (*rough).as_ref().iter().zip(&exact).map(|(rough, exact)| rough - exact);
        let error = length(errors) / length(&mut exact.iter().copied());
        assert!((1e-4..0.15).contains(&error), "{name}: {error}");
        assert_eq!(bits(&last_logits(&runtime, &prompt)), bits(&exact));
    }
}
