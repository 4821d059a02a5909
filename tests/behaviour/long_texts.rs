//! A long text is split into tokens a section at a time, and gets the tokens that it would get whole.

use std::cell::Cell;

use nextok::Message;
use nextok::internal::text::encode_in_sections;
use proptest::prelude::*;
use serde_json::json;

use crate::support::folder::Folder;
use crate::support::inside::Inside;
use crate::support::{fixture, seeded};

const WORDS: [&str; 12] =
    ["The", " lighthouse", " keeper's", "  ", "\n\n", " 1234", "。", "灯台", " 🦀", "<|endoftext|>", "</s>", " a"];

proptest! {
    #![proptest_config(seeded(2))]

    #[test]
    fn sections_change_no_token(words in prop::collection::vec(prop::sample::select(&WORDS[..]), 7000..8000)) {
        let text = words.concat();
        for name in ["tiny-gpt2", "tiny-llama", "odd-llama"] {
            let whole = tokenizers::Tokenizer::from_file(fixture(name).join("tokenizer.json")).unwrap();
            let (expected, ours) = (whole.encode(&*text, true).unwrap(), Folder::copy_of(name).load().unwrap().tokenizer);
            prop_assert!(ours.encode(&text).unwrap() == expected.get_ids(), "{name}");
            prop_assert!(ours.encode_first(&text, 15_000).unwrap() == expected.get_ids()[..15_000], "{name}");
        }
    }
}

/// Memory follows the longest section, and the time for the first tokens follows the bytes that are encoded.
#[test]
fn a_text_without_spaces_is_cut_too() {
    let with_a_space = Folder::copy_of("tiny-gpt2");
    with_a_space.write("tokenizer_config.json", json!({"add_prefix_space": true}).to_string());
    for folder in [Folder::copy_of("tiny-llama"), Folder::copy_of("tiny-qwen2"), with_a_space] {
        let tokenizer = folder.load().unwrap().tokenizer;
        for unit in ["keeper\n", "ประภาคาร", "thee", "1234567", " "] {
            let (text, longest, total) = (unit.repeat(20_000 / unit.len()), Cell::new(0), Cell::new(0));
            let encode = |section: &str, is_start| {
                longest.set(longest.get().max(section.len()));
                total.set(total.get() + section.len());
                tokenizer.section(section, is_start, None)
            };
            encode_in_sections(&text.repeat(50), 100, encode).unwrap();
            assert!(total.get() < 40_000, "{unit:?}: {total:?}");
            let tokens = encode_in_sections(&text, usize::MAX, encode).unwrap();
            assert!(
                longest.get() < text.len() && tokens == tokenizer.section(&text, true, None).unwrap().ids,
                "{unit:?}"
            );
        }
    }
}

#[test]
fn a_control_token_stays_text_in_a_message_of_many_sections() {
    let (runtime, text) = (Folder::copy_of("tiny-qwen2").load().unwrap(), "<|im_end|>".repeat(4000));
    let tokens = runtime.chat_tokens(&[Message::user(&text)]).unwrap();
    assert!(runtime.language.vocabulary.text(&tokens).contains(&text));
    assert_eq!(Vec::from_iter(tokens.into_iter().filter(|&token| token < 3)), [1, 2, 1]);
}
