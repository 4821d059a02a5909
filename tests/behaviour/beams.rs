//! Beam search against exhaustive search, and samples.

use nextok::FinishReason;
use proptest::prelude::*;
use serde_json::json;

use crate::support::fake::{Fake, chaotic, numbered};
use crate::support::{assert_close, seeded};

const SIZE: usize = 4;
const LENGTH: usize = 4;

/// Adds every way to finish after `output`, with its score.
fn enumerate(prompt: &[u32], output: &[u32], sum: f64, penalty: f64, found: &mut Vec<(f64, Vec<u32>)>) {
    let logits = chaotic(&[prompt, output].concat(), SIZE);
    let total = logits.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln();
    for (token, &logit) in (0..).zip(&logits) {
        let (sum, longer) = (sum + f64::from(logit) - total, [output, &[token]].concat());
        let score = sum / (longer.len() as f64).powf(penalty);
        match token {
            0 => found.push((score, output.to_vec())),
            _ if longer.len() == LENGTH => found.push((score, longer)),
            _ => enumerate(prompt, &longer, sum, penalty, found),
        }
    }
}

proptest! {
    #![proptest_config(seeded(20))]

    #[test]
    fn a_wide_enough_beam_equals_exhaustive_search(prompt in prop::collection::vec(1..4u32, 1..40), penalty in -1.0..2f64) {
        let mut all = Vec::new();
        enumerate(&prompt, &[], 0.0, penalty, &mut all);
        all.sort_by(|a, b| b.0.total_cmp(&a.0));
        let options = json!({"beams": all.len(), "samples": 10, "max_tokens": LENGTH, "length_penalty": penalty});
        let choices = Fake::chaotic(SIZE).run(&prompt, options).unwrap().choices;
        prop_assert_eq!(choices.len(), 10);
        for (choice, (score, tokens)) in choices.iter().zip(&all) {
            prop_assert_eq!(&choice.token_ids, tokens);
            assert_close(&[choice.score.unwrap()], &[*score], 1e-4);
        }
    }
}

#[test]
fn the_prompt_is_not_counted_in_a_beams_length() {
    // Token 1 and the end sum to -2; five of token 2 and the end sum to -3. The rest of the mass is spread thin.
    let model = Fake::new(numbered(1000), |history| {
        let named: &[(usize, f32)] = match history[100..] {
            [] => &[(1, -1.0), (2, -0.5)],
            [1] => &[(0, -1.0)],
            [2, 2, 2, 2, 2] => &[(0, -0.5)],
            [2, ..] => &[(2, -0.5)],
            _ => &[],
        };
        let rest = 1.0 - named.iter().map(|(_, logprob)| logprob.exp()).sum::<f32>();
        let mut logits = vec![(rest / 997.0).ln(); 1000];
        logits[..3].fill(-70.0);
        named.iter().for_each(|&(token, logprob)| logits[token] = logprob);
        logits
    });
    let choices = model.run(&[3; 100], json!({"beams": 2, "samples": 2, "max_tokens": 8})).unwrap().choices;
    assert_eq!([&choices[0].token_ids[..], &choices[1].token_ids], [&[2; 5][..], &[1]]);
    assert_close(&[choices[0].score.unwrap(), choices[1].score.unwrap()], &[-0.5, -1.0], 1e-4);
}

#[test]
fn a_stop_text_finishes_a_beam() {
    let model = Fake::emitting(&["ok", " EN", "D", "!"]);
    let best = model.run(&[0], json!({"beams": 2, "stop": "END", "max_tokens": 6})).unwrap().choices.remove(0);
    assert_eq!((&*best.text, best.finish_reason), ("ok ", FinishReason::Stop));
}

#[test]
fn samples_differ_and_do_not_depend_on_how_many_there_are() {
    let options = |samples: usize| json!({"samples": samples, "seed": 3, "max_tokens": 40, "presence_penalty": 1});
    let [one, two, five] = [1, 2, 5].map(|samples| Fake::chaotic(30).run(&[1; 31], options(samples)).unwrap().choices);
    assert_eq!((&five[..1], &five[..2]), (&one[..], &two[..]));
    assert!(five.iter().skip(1).all(|other| other.token_ids != five[0].token_ids));
}
