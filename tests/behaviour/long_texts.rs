//! A long text is split into tokens a section at a time, and gets the tokens that it would get whole.

use proptest::prelude::*;

use crate::support::folder::Folder;
use crate::support::{fixture, seeded};

const WORDS: [&str; 12] =
    ["The", " lighthouse", " keeper's", "  ", "\n\n", " 1234", "。", "灯台", " 🦀", "<|endoftext|>", "</s>", " a"];

proptest! {
    #![proptest_config(seeded(2))]

    #[test]
    fn sections_change_no_token(words in prop::collection::vec(prop::sample::select(&WORDS[..]), 5000..6000)) {
        let text = words.concat();
        for name in ["tiny-gpt2", "tiny-llama", "odd-llama", "tiny-qwen2"] {
            let whole = tokenizers::Tokenizer::from_file(fixture(name).join("tokenizer.json")).unwrap();
            let (expected, ours) = (whole.encode(&*text, true).unwrap(), Folder::copy_of(name).load().unwrap().tokenizer);
            prop_assert!(ours.encode(&text).unwrap() == expected.get_ids(), "{name}");
            prop_assert!(ours.encode_first(&text, 7000).unwrap() == expected.get_ids()[..7000], "{name}");
        }
    }
}
