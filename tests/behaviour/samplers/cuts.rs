//! Typical, top-n-sigma and XTC.

use proptest::prelude::*;
use serde_json::json;

use crate::filters::{draws, kept, logits_of};
use crate::support::{noise, seeded};

/// Each uncut token, with its probability.
fn softmax(logits: &[f32], temperature: f64) -> Vec<(usize, f64)> {
    let best = f64::from(logits.iter().copied().fold(f32::MIN, f32::max));
    let uncut = logits.iter().enumerate().filter(|(_, logit)| logit.is_finite());
    let weights: Vec<_> =
        uncut.map(|(token, &logit)| (token, ((f64::from(logit) - best) / temperature).exp())).collect();
    let total: f64 = weights.iter().map(|(_, weight)| weight).sum();
    weights.into_iter().map(|(token, weight)| (token, weight / total)).collect()
}

/// As transformers' `TypicalLogitsWarper`. `slack` moves both limits, for the tokens that rounding decides.
fn typical(logits: &[f32], temperature: f64, mass: f64, slack: f64) -> Vec<usize> {
    let odds = softmax(logits, temperature);
    let entropy: f64 = odds.iter().map(|(_, p)| -p * p.ln()).sum();
    let distance = |p: f64| (-p.ln() - entropy).abs();
    let mut sorted = odds.clone();
    sorted.sort_by(|a, b| distance(a.1).total_cmp(&distance(b.1)));
    let mut total = 0.0;
    let last = sorted.iter().find(|(_, p)| {
        total += p;
        total >= mass + slack
    });
    let furthest = distance(last.unwrap_or(&sorted[sorted.len() - 1]).1);
    odds.into_iter().filter(|&(_, p)| distance(p) <= furthest + 10.0 * slack).map(|(token, _)| token).collect()
}

fn within_sigmas(logits: &[f32], n: f64) -> Vec<usize> {
    let uncut: Vec<_> = logits.iter().filter(|logit| logit.is_finite()).map(|&logit| f64::from(logit)).collect();
    let mean = uncut.iter().sum::<f64>() / uncut.len() as f64;
    let sigma = (uncut.iter().map(|logit| (logit - mean).powi(2)).sum::<f64>() / uncut.len() as f64).sqrt();
    let bar = uncut.iter().copied().fold(f64::MIN, f64::max) - n * sigma;
    (0..logits.len()).filter(|&token| f64::from(logits[token]) >= bar).collect()
}

/// As llama.cpp: sort, find the last token that reaches the threshold, and drop those before it.
fn without_top_choices(logits: &[f32], temperature: f64, threshold: f64) -> Vec<usize> {
    let mut sorted = softmax(logits, temperature);
    sorted.sort_by(|a, b| b.1.total_cmp(&a.1));
    let last_likely = sorted.iter().rposition(|&(_, p)| p >= threshold).unwrap_or(0);
    let mut left: Vec<_> = sorted[last_likely..].iter().map(|&(token, _)| token).collect();
    left.sort_unstable();
    left
}

fn is_between(got: &[usize], fewest: &[usize], most: &[usize]) -> bool {
    fewest.iter().all(|token| got.binary_search(token).is_ok())
        && got.iter().all(|token| most.binary_search(token).is_ok())
}

/// Near -100, as GPT-2's are. Some have ties, and some have every third token already cut.
fn any_logits() -> impl Strategy<Value = Vec<f32>> {
    let count = prop_oneof![1..40usize, 1000..5000usize];
    let levels = prop_oneof![Just(2f32), Just(1024f32)];
    (any::<u64>(), count, 0f32..12.0, levels, any::<bool>()).prop_map(|(seed, count, spread, levels, has_cuts)| {
        let logit = |(token, x): (usize, f32)| match has_cuts && token % 3 == 1 {
            true => f32::NEG_INFINITY,
            false => (x * spread * levels).round() / levels - 100.0,
        };
        noise(seed, count).into_iter().enumerate().map(logit).collect()
    })
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn typical_keeps_what_transformers_keeps(logits in any_logits(), temperature in 0.4..3f64, mass in 0.01..0.999f64) {
        let got = kept(&logits, json!({"temperature": temperature, "typical_p": mass}));
        let [fewest, most] = [-3e-6, 3e-6].map(|slack| typical(&logits, temperature, mass, slack));
        prop_assert!(!got.is_empty() && is_between(&got, &fewest, &most), "{} kept, not {}", got.len(), most.len());
    }

    #[test]
    fn top_n_sigma_follows_its_definition_at_any_temperature(logits in any_logits(), temperature in 0.1..9f64, n in 0.01..4f64) {
        let got = kept(&logits, json!({"temperature": temperature, "top_n_sigma": n}));
        prop_assert!(is_between(&got, &within_sigmas(&logits, n * 0.99999), &within_sigmas(&logits, n * 1.00001)));
    }

    #[test]
    fn xtc_keeps_what_llama_cpp_keeps(logits in any_logits(), temperature in 0.4..3f64, exponent in 1.0..12f64) {
        let threshold = (-exponent).exp2();
        let got = kept(&logits, json!({"temperature": temperature, "xtc_probability": 1, "xtc_threshold": threshold}));
        let [fewest, most] = [0.99999, 1.00001].map(|slack| without_top_choices(&logits, temperature, threshold * slack));
        prop_assert!(is_between(&got, &fewest, &most));
    }
}

#[test]
fn they_act_in_order_and_at_their_boundaries() {
    let cases: [(&[f32], _, &[usize]); 9] = [
        // The entropy is 1.28, and the surprises are 0.92, 1.20, 1.61 and 2.30.
        (&[0.4, 0.3, 0.2, 0.1], json!({"typical_p": 0.5}), &[1, 2]),
        (&[0.4, 0.3, 0.2, 0.1], json!({"typical_p": 0.1, "top_p": 0.7}), &[0]),
        (&[0.25; 4], json!({"typical_p": 0.1}), &[0, 1, 2, 3]),
        // Two logits are always two deviations apart.
        (&[0.9, 0.1], json!({"top_n_sigma": 2}), &[0, 1]),
        (&[0.9, 0.1], json!({"top_n_sigma": 1.99}), &[0]),
        // After top-k, the second token would be two deviations away.
        (&[0.5, 0.4, 0.05, 0.05], json!({"top_n_sigma": 1, "top_k": 2}), &[0, 1]),
        (&[0.6, 0.25, 0.1, 0.05], json!({"xtc_probability": 1}), &[2, 3]),
        (&[0.9, 0.06, 0.04], json!({"xtc_probability": 1}), &[0, 1, 2]),
        // After min-p, the second token has 0.31.
        (&[0.55, 0.25, 0.1, 0.1], json!({"xtc_probability": 1, "xtc_threshold": 0.3, "min_p": 0.3}), &[1]),
    ];
    for (probabilities, options, expected) in cases {
        assert_eq!(kept(&logits_of(probabilities), options.clone()), expected, "{options}");
    }
}

/// If the coin and the draw shared a number, the steps without XTC would never draw the first token.
#[test]
fn xtcs_coin_is_independent_of_the_draw() {
    let options = json!({"temperature": 1, "top_p": 1, "xtc_probability": 0.5, "samples": 4, "max_tokens": 1000});
    let drawn = draws(&logits_of(&[0.5, 0.3, 0.2]), options);
    for (token, expected) in [(0, 0.25), (1, 0.15), (2, 0.6)] {
        let share = drawn.iter().filter(|&&drawn| drawn == token).count() as f64 / 4000.0;
        assert!((share - expected).abs() < 0.025, "token {token} has {share}");
    }
}

#[test]
fn extreme_settings_still_draw() {
    let all = json!({"typical_p": 1e-9, "top_n_sigma": 1e-9, "xtc_probability": 1, "xtc_threshold": 0, "dry_multiplier": 1e9, "dry_base": 1e9});
    for temperature in [1e-300, 1.0, 1e9] {
        for (option, value) in all.as_object().unwrap() {
            let mut options =
                json!({"temperature": temperature, "max_tokens": 200, "dry_multiplier": 1e9, "xtc_probability": 0.5});
            options[option] = value.clone();
            assert_eq!(draws(&[-101.0, -100.0], options).len(), 200);
        }
    }
}
