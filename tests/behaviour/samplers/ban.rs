//! A banned text never occurs, and nothing else is lost.

use nextok::FinishReason;
use nextok::internal::decode::{Chain, Plugins};
use proptest::prelude::*;
use serde_json::json;

use crate::support::fake::{Fake, chaotic};
use crate::support::{assert_mentions, seeded};

/// A few letters, and the bytes of é and €, so that tokens and bans often overlap and split characters.
const BYTES: [u8; 8] = [b'a', b'b', b' ', 0xC3, 0xA9, 0xE2, 0x82, 0xAC];

/// Token 0 is the end token, and is spelled like text. Token 1 is in no ban, so an output can always go on.
fn vocabularies() -> impl Strategy<Value = Vec<Vec<u8>>> {
    let of_bytes = prop::collection::vec(prop::sample::select(&BYTES[..]), 0..4);
    let token = prop_oneof![of_bytes, "[ab é€]{1,4}".prop_map(Vec::from)];
    prop::collection::vec(token, 3..40).prop_map(|rest| [vec![b"ab a".to_vec(), b"z".to_vec()], rest].concat())
}

fn bans() -> impl Strategy<Value = Vec<String>> {
    prop::collection::vec("[ab é€]{1,4}", 1..5)
}

fn model(spellings: &[Vec<u8>]) -> Fake {
    let size = spellings.len();
    Fake::new(spellings.to_vec(), move |history| chaotic(history, size))
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn no_output_has_a_banned_text(
        spellings in vocabularies(),
        bans in bans(),
        seed in 0..999u32,
        mut options in prop::sample::select(vec![
            json!({"temperature": 0}),
            json!({"temperature": 3, "samples": 3}),
            json!({"beams": 3, "samples": 3}),
            json!({"top_k": 2, "draft": "ngram"}),
        ]),
    ) {
        let shared = json!({"ban": bans, "seed": seed, "min_tokens": 30, "max_tokens": 40});
        options.as_object_mut().unwrap().extend(shared.as_object().unwrap().clone());
        for choice in model(&spellings).run(&[1 + seed % 4], options).unwrap().choices {
            prop_assert!(choice.token_ids.len() >= 30);
            prop_assert!(!bans.iter().any(|ban| choice.text.contains(ban)), "{:?}", choice.text);
        }
    }

    #[test]
    fn exactly_the_tokens_that_would_complete_one_are_cut(
        spellings in vocabularies(),
        bans in bans(),
        picks in prop::collection::vec(any::<prop::sample::Index>(), 20),
    ) {
        let model = model(&spellings);
        let plan = model.plan(&[2, 3, 4], json!({"ban": bans, "temperature": 0})).unwrap();
        let mut chain = Chain::new(&plan, Default::default(), Plugins::default());
        let mut tokens = plan.prompt.clone();
        for pick in picks {
            let mut logits = vec![0.0; spellings.len()];
            chain.filter(&mut logits, &plan.context(&tokens, 0)).unwrap();
            let is_clean = |&token: &u32| {
                let text = model.language.vocabulary.text(&[&tokens[3..], &[token]].concat());
                token == 0 || !bans.iter().any(|ban| text.contains(ban))
            };
            let ids = 0..spellings.len() as u32;
            let left: Vec<_> = ids.clone().filter(|&token| logits[token as usize] == 0.0).collect();
            prop_assert_eq!(&left, &Vec::from_iter(ids.filter(is_clean)));
            tokens.push(*pick.get(&left[1..]));
        }
    }
}

#[test]
fn the_longest_ban_holds_across_as_many_tokens_as_it_has_bytes() {
    let model = Fake::new(["<end>", "a", "b"].map(Vec::from).into(), |_| vec![0.0, 9.0, 5.0]);
    let completion = model.run(&[1], json!({"ban": "a".repeat(256), "temperature": 0, "max_tokens": 257})).unwrap();
    assert_eq!(completion.text(), "a".repeat(255) + "ba");
}

#[test]
fn an_end_token_counts_as_text_only_when_it_does_not_end_the_output() {
    let model = Fake::new(["<end>", "a"].map(Vec::from).into(), |_| vec![9.0, 0.0]);
    let run = |ignore_eos| model.run(&[1], json!({"ban": "end", "max_tokens": 2, "ignore_eos": ignore_eos})).unwrap();
    assert_eq!((run(false).choices[0].finish_reason, run(true).text()), (FinishReason::Eos, "aa"));
    assert_mentions(model.run(&[1], json!({"ban": ["a", "<"], "ignore_eos": true})).unwrap_err(), &["banned", "ban"]);
}
