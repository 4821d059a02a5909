//! DRY, against a version that tries every earlier position.

use nextok::internal::decode::{Chain, Plugins};
use proptest::prelude::*;
use serde_json::{Value, json};

use crate::support::fake::Fake;
use crate::support::{assert_close, seeded};

const SPELLINGS: [&str; 6] = ["<end>", "a", "b", "c", ".\n", "-"];

/// What DRY takes from each token after these.
fn penalties(tokens: &[u32], mut options: Value) -> Vec<f32> {
    options["temperature"] = 0.into();
    let model = Fake::new(SPELLINGS.map(Vec::from).into(), |_| unreachable!());
    let plan = model.plan(&tokens[..tokens.len().div_ceil(2)], options).unwrap();
    let mut logits = [0.0; SPELLINGS.len()];
    Chain::new(&plan, Default::default(), Plugins::default()).filter(&mut logits, &plan.context(tokens, 0)).unwrap();
    logits.map(|logit| -logit).into()
}

/// How long a repeat `token` would continue, if it has followed anything before.
fn longest_repeat(tokens: &[u32], token: u32, breakers: &[&str]) -> Option<usize> {
    let text = |tokens: &[u32]| String::from_iter(tokens.iter().map(|&token| SPELLINGS[token as usize]));
    let breaker_ends_in = |at: usize| {
        let (before, with) = (text(&tokens[..at]).len(), text(&tokens[..=at]));
        (before + 1..=with.len()).any(|end| breakers.iter().any(|breaker| with[..end].ends_with(breaker)))
    };
    let unbroken = (0..tokens.len()).rev().take_while(|&at| !breaker_ends_in(at)).count();
    let repeat_before = |at: usize| (0..=at.min(unbroken)).rfind(|&length| tokens.ends_with(&tokens[at - length..at]));
    let is_breaker = breakers.iter().any(|breaker| SPELLINGS[token as usize].contains(breaker));
    (1..tokens.len()).filter(|&at| tokens[at] == token && !is_breaker).filter_map(repeat_before).max()
}

proptest! {
    #![proptest_config(seeded(400))]

    #[test]
    fn each_token_loses_what_its_longest_repeat_calls_for(
        tokens in prop::collection::vec(prop_oneof![12 => 1..3u32, 1 => 3..6u32], 1..70),
        (multiplier, base, allowed) in (0.1..2f64, 1.0..1.3f64, 0..4usize),
        window in prop_oneof![Just(-1i64), 1..40i64],
        breakers in prop::sample::subsequence(vec!["\n", "-", "ca", "aaaab"], 0..4),
    ) {
        let got = penalties(&tokens, json!({
            "dry_multiplier": multiplier, "dry_base": base, "dry_allowed_length": allowed,
            "dry_penalty_last_n": window, "dry_sequence_breakers": breakers,
        }));
        let seen = &tokens[tokens.len().saturating_sub(window as usize)..];
        for token in 0..6 {
            let excess = longest_repeat(seen, token, &breakers).and_then(|length| length.checked_sub(allowed));
            let expected = excess.map_or(0.0, |excess| multiplier * base.powi(excess as i32));
            assert_close(&[got[token as usize]], &[expected], 1e-6 * (1.0 + expected));
        }
    }
}

#[test]
fn the_defaults_are_llama_cpps() {
    let on = json!({"dry_multiplier": 2});
    assert_eq!(penalties(&[1, 2, 3, 5, 1, 2], on.clone()), [0.0, 0.0, 0.0, 2.0, 0.0, 0.0]);
    assert_eq!(penalties(&[1, 2, 3, 5, 1, 2, 3], on.clone()), [0.0, 0.0, 0.0, 0.0, 0.0, 3.5]);
    assert_eq!(penalties(&[1, 4, 2, 3, 1, 4, 2], on)[3], 0.0);
    assert_eq!(
        penalties(&[1, 4, 2, 3, 1, 4, 2], json!({"dry_multiplier": 2, "dry_sequence_breakers": "none"}))[3],
        3.5
    );
}
