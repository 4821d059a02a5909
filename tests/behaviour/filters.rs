//! Filters against sort-based ones, and draws against their odds.

use nextok::internal::decode::{Chain, Plugins};
use proptest::prelude::*;
use serde_json::{Value, json};

use crate::support::fake::Fake;
use crate::support::{assert_close, assert_mentions, noise, seeded};

pub fn logits_of(probabilities: &[f32]) -> Vec<f32> {
    probabilities.iter().map(|probability| probability.ln()).collect()
}

/// The logits after every filter. Only what `options` names is on.
fn filtered(logits: &[f32], (prompt, generated): (&[u32], &[u32]), mut options: Value) -> Vec<f32> {
    for off in ["temperature", "top_p"] {
        options.as_object_mut().unwrap().entry(off).or_insert(json!(1));
    }
    let plan = Fake::constant(logits).plan(prompt, options).unwrap();
    let (mut chain, mut logits) = (Chain::new(&plan, Default::default(), Plugins::default()), logits.to_vec());
    generated.iter().for_each(|&token| chain.accept(token));
    chain.filter(&mut logits, &plan.context(&[prompt, generated].concat(), 0)).unwrap();
    logits
}

pub fn kept(logits: &[f32], options: Value) -> Vec<usize> {
    let filtered = filtered(logits, (&[0], &[]), options);
    (0..logits.len()).filter(|&token| filtered[token].is_finite()).collect()
}

#[test]
fn the_cuts_act_in_order_and_at_their_boundaries() {
    let cases = [
        ([0.5, 0.3, 0.15, 0.05], json!({"temperature": 2, "top_p": 0.75}), 3),
        ([0.4, 0.3, 0.2, 0.1], json!({"top_k": 2, "top_p": 0.5}), 1),
        ([0.5, 0.25, 0.125, 0.125], json!({"top_p": 0.75}), 2),
        ([0.5, 0.25, 0.125, 0.125], json!({"top_p": 0.8}), 3),
        ([0.5, 0.25, 0.125, 0.125], json!({"min_p": 0.5}), 2),
        ([0.5, 0.3, 0.15, 0.05], json!({"min_p": 0.4, "top_p": 0.6}), 2),
        ([0.25; 4], json!({"top_k": 9}), 4),
        ([0.25; 4], json!({"top_k": -1}), 4),
    ];
    for (probabilities, options, count) in cases {
        assert_eq!(kept(&logits_of(&probabilities), options.clone()), Vec::from_iter(0..count), "{options}");
    }
}

/// The tokens that a full sort keeps. `slack` moves both limits, for the tokens that rounding decides.
fn kept_by_sorting(logits: &[f32], (temperature, k, p, min_p): (f64, usize, f64, f64), slack: f64) -> Vec<usize> {
    let mut ranked: Vec<_> = (0..logits.len()).collect();
    ranked.sort_by(|&a, &b| logits[b].partial_cmp(&logits[a]).unwrap());
    ranked.truncate(if k == 0 { usize::MAX } else { k });
    let best = f64::from(logits[ranked[0]]);
    let weight = |token: usize| ((f64::from(logits[token]) - best) / temperature).exp();
    let (total, mut mass) = (ranked.iter().map(|&token| weight(token)).sum::<f64>(), 0.0);
    ranked.retain(|&token| {
        let is_needed = p == 1.0 || mass < (p + slack) * total;
        mass += weight(token);
        is_needed && weight(token) >= min_p * (1.0 - slack)
    });
    ranked
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn cuts_keep_what_a_full_sort_keeps(
        (seed, count, spread) in (any::<u64>(), prop_oneof![1..40usize, 1000..5000usize], 0f32..12.0),
        levels in prop_oneof![Just(2f32), Just(1024f32)],
        limits in (0.2..3f64, prop_oneof![Just(0usize), 1..300usize], prop_oneof![Just(1.0), 0.001..1f64], prop_oneof![Just(0.0), 0.0..1f64]),
    ) {
        let logits: Vec<_> = noise(seed, count).iter().map(|x| (x * spread * levels).round() / levels - 100.0).collect();
        let (temperature, top_k, top_p, min_p) = limits;
        let got = kept(&logits, json!({"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}));
        let (fewest, most) = (kept_by_sorting(&logits, limits, -3e-6), kept_by_sorting(&logits, limits, 3e-6));
        prop_assert!((fewest.len()..=most.len()).contains(&got.len()), "{} kept, not {}", got.len(), most.len());
        let mut expected = most[..got.len()].to_vec();
        expected.sort_unstable();
        prop_assert_eq!(got, expected);
    }

    #[test]
    fn penalties_follow_their_definitions(
        prompt in prop::collection::vec(0..6u32, 1..12),
        generated in prop::collection::vec(0..6u32, 0..12),
        (repetition, presence, frequency) in (0.5..2f64, -2.0..2f64, -2.0..2f64),
        (window, ngram) in (0..30usize, 0..5usize),
    ) {
        let (logits, all) = (noise(prompt.len() as u64, 8), [&prompt[..], &generated].concat());
        let got = filtered(&logits, (&prompt, &generated), json!({
            "temperature": 0, "repetition_penalty": repetition, "repetition_window": window, "no_repeat_ngram": ngram,
            "presence_penalty": presence, "frequency_penalty": frequency, "logit_bias": {"2": -0.75},
        }));
        for token in 0..8 {
            let mut expected = f64::from(logits[token as usize]) - if token == 2 { 0.75 } else { 0.0 };
            if all.iter().rev().take(window).any(|&seen| seen == token) {
                expected *= if expected > 0.0 { 1.0 / repetition } else { repetition };
            }
            let count = generated.iter().filter(|&&seen| seen == token).count() as f64;
            expected -= presence * count.min(1.0) + frequency * count;
            let longer = [&all[..], &[token]].concat();
            if ngram > 0 && all.windows(ngram).any(|earlier| longer.ends_with(earlier)) {
                prop_assert_eq!(got[token as usize], f32::NEG_INFINITY);
            } else {
                assert_close(&[got[token as usize]], &[expected], 1e-5);
            }
        }
    }
}

#[test]
fn a_repetition_penalty_lowers_negative_logits_too() {
    let options = json!({"temperature": 0, "repetition_penalty": 1.5});
    assert_eq!(filtered(&[-100.0, -101.0, 3.0], (&[0, 2, 0], &[]), options), [-150.0, -101.0, 2.0]);
}

pub fn draws(logits: &[f32], options: Value) -> Vec<u32> {
    let completion = Fake::constant(logits).run(&[0], options).unwrap();
    completion.choices.into_iter().flat_map(|choice| choice.token_ids).collect()
}

#[test]
fn ties_go_to_the_lowest_id_for_every_seed() {
    for seed in 0..20 {
        assert_eq!(draws(&[1.0, 3.0, 3.0, 0.0], json!({"temperature": 0, "seed": seed, "max_tokens": 2})), [1, 1]);
        assert_eq!(draws(&[1.0, 3.0, 3.0, 0.0], json!({"top_k": 1, "seed": seed, "max_tokens": 2})), [1, 1]);
    }
}

#[test]
fn extreme_settings_still_draw() {
    let logits = [-101.0, -100.0, -103.0];
    for (option, value) in [("temperature", 1e-6), ("temperature", 1e-300), ("top_p", 1e-9), ("min_p", 1.0)] {
        assert_eq!(draws(&logits, json!({option: value, "max_tokens": 20})), [1; 20], "{option} {value}");
    }
    let hot = draws(&logits, json!({"temperature": 100, "seed": 1}));
    assert!((0..3).all(|token| hot.contains(&token)));
}

#[test]
fn no_token_comes_of_nan_or_of_banning_everything() {
    for options in [json!({"temperature": 0}), json!({}), json!({"beams": 2})] {
        assert_mentions(Fake::constant(&[0.0, f32::NAN, 1.0]).run(&[0], options.clone()).unwrap_err(), &["NaN"]);
        let mut options = options;
        options["no_repeat_ngram"] = json!(1);
        assert_mentions(Fake::constant(&[0.0, 1.0]).run(&[0], options).unwrap_err(), &["banned", "no_repeat_ngram"]);
    }
}

/// Each way to get another random number is tried: the seed, the sample's index and the position.
#[test]
fn draws_pass_a_chi_square_test() {
    // The tokens lie in several of the runs that a draw first chooses among.
    let (tokens, odds) = ([3, 511, 512, 513, 900, 1100, 1299], [0.3, 0.05, 0.2, 0.1, 0.15, 0.02, 0.18f32]);
    let mut logits = vec![-200.0; 1300];
    tokens.iter().zip(odds).for_each(|(&token, odds)| logits[token as usize] = 2.0 * odds.ln() - 90.0);
    let options = |seed: u64, samples: u32, length: u32| json!({"temperature": 2, "top_p": 1, "seed": seed, "samples": samples, "max_tokens": length});
    let by_seed = (0..600).flat_map(|seed| draws(&logits, options(seed, 1, 1))).collect();
    for drawn in [by_seed, draws(&logits, options(1, 1000, 1)), draws(&logits, options(1, 5, 1000))] {
        assert!(drawn.iter().all(|token| tokens.contains(token)));
        let term = |(token, odds): (&u32, f32)| {
            let (seen, expected) = (drawn.iter().filter(|&drawn| drawn == token).count(), odds * drawn.len() as f32);
            (seen as f32 - expected).powi(2) / expected
        };
        let chi_square: f32 = tokens.iter().zip(odds).map(term).sum();
        assert!(chi_square < 22.46, "{chi_square} is beyond the 99.9th percentile for 6 degrees of freedom");
    }
}

#[test]
fn log_probabilities_are_the_models_own() {
    let options = json!({"temperature": 0, "logit_bias": {"2": 9}, "logprobs": 2, "max_tokens": 1});
    let completion = Fake::constant(&logits_of(&[0.3, 0.6, 0.1])).run(&[0], options).unwrap();
    let chosen = &completion.choices[0].logprobs.as_ref().unwrap()[0];
    assert_eq!([chosen.id, chosen.top[0].id, chosen.top[1].id], [2, 1, 0]);
    assert_close(&[chosen.logprob, chosen.top[0].logprob, chosen.top[1].logprob], &logits_of(&[0.1, 0.6, 0.3]), 1e-6);
}
