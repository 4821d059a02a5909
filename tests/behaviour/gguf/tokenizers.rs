//! The tokenizer that is built from a file's list of tokens.

use nextok::LoadOptions;
use nextok::internal::runtime::load::open_tokenizer;
use nextok::internal::runtime::text::Text;
use nextok::internal::text::Tokenizer;
use proptest::prelude::*;
use serde_json::{Value, json};

use super::{edited, path};
use crate::support::folder::Folder;
use crate::support::{assert_mentions, fixture, seeded};

fn tokenizer(name: &str) -> Tokenizer {
    Text::load(&open_tokenizer(name, &LoadOptions::default()).unwrap()).unwrap().tokenizer
}

/// A GGUF file without tensors. `keys` follow `tokenizer.ggml.`, and a list holds texts, whole numbers or fractions.
fn vocabulary_file(keys: Value) -> Folder {
    fn text(text: &str) -> Vec<u8> {
        [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
    }
    fn typed(value: &Value) -> (u32, Vec<u8>) {
        match value {
            Value::Bool(on) => (7, vec![u8::from(*on)]),
            Value::String(value) => (8, text(value)),
            Value::Array(items) => {
                let start = [&typed(&items[0]).0.to_le_bytes()[..], &(items.len() as u64).to_le_bytes()].concat();
                (9, start.into_iter().chain(items.iter().flat_map(|item| typed(item).1)).collect())
            }
            _ if value.is_f64() => (6, (value.as_f64().unwrap() as f32).to_le_bytes().into()),
            _ => (5, (value.as_i64().unwrap() as i32).to_le_bytes().into()),
        }
    }
    let keys = keys.as_object().unwrap();
    let mut bytes = [&b"GGUF\x03\0\0\0"[..], &[0; 8], &(keys.len() as u64).to_le_bytes()].concat();
    for (key, value) in keys {
        let (kind, value) = typed(value);
        bytes.extend([text(&format!("tokenizer.ggml.{key}")), kind.to_le_bytes().into(), value].concat());
    }
    let folder = Folder::empty();
    folder.write("v.gguf", bytes);
    folder
}

fn pieces(folder: &Folder, text: &str) -> Value {
    folder.write("text", text);
    folder.run("tokenize -m v.gguf -f text --json").json()["tokens"].clone()
}

/// SentencePiece's definition: join the two neighbours whose token has the highest score, the leftmost among equals.
fn by_best_score(text: &str, tokens: &[String], scores: &[f64]) -> Vec<u32> {
    let id = |piece: &str| tokens.iter().position(|token| token == piece);
    let mut pieces: Vec<String> = format!(" {text}").replace(' ', "▁").chars().map(String::from).collect();
    loop {
        let joined = (1..pieces.len()).filter_map(|at| Some((at, scores[id(&pieces[at - 1..=at].concat())?])));
        match joined.rev().max_by(|a, b| a.1.total_cmp(&b.1)) {
            Some((at, _)) => pieces[at - 1] = pieces[at - 1].clone() + &pieces.remove(at),
            None => return pieces.iter().map(|piece| id(piece).unwrap() as u32).collect(),
        }
    }
}

proptest! {
    #![proptest_config(seeded(40))]

    #[test]
    fn a_converted_file_splits_text_as_its_folder_does(texts in prop::collection::vec("([a-z]{1,6}| the|[ \n]{1,3}|é|☕|[0-9]{1,4}|'s|<s>|<\\|im_end\\|>){0,12}", 20)) {
        for name in ["tiny-gpt2", "tiny-llama", "tiny-qwen2"] {
            let (ours, theirs) = (tokenizer(&path(&format!("{name}.gguf"))), tokenizer(fixture(name).to_str().unwrap()));
            for text in &texts {
                prop_assert_eq!(ours.encode(text).unwrap(), theirs.encode(text).unwrap(), "{} on {:?}", name, text);
            }
            let [ours, theirs] = [ours, theirs].map(|tokenizer| tokenizer.vocabulary(331));
            prop_assert!((0..331).all(|id| (ours.bytes(id), ours.is_control(id)) == (theirs.bytes(id), theirs.is_control(id))));
        }
    }

    #[test]
    fn scores_give_the_tokens_of_sentencepiece(
        words in prop::collection::btree_set("[ab▁]{2,4}", 5..25).prop_map(Vec::from_iter).prop_shuffle(),
        texts in prop::collection::vec("[ab ]{1,14}", 30),
    ) {
        let tokens: Vec<_> = ["a", "b", "▁"].map(String::from).into_iter().chain(words).collect();
        // The order of the scores is not that of the ids.
        let scores: Vec<_> = (0..tokens.len()).map(|id| -((id * 7 % 31) as f64)).collect();
        let folder = vocabulary_file(json!({"model": "llama", "tokens": tokens, "scores": scores}));
        let tokenizer = tokenizer(folder.path().join("v.gguf").to_str().unwrap());
        for text in texts {
            prop_assert_eq!(tokenizer.encode(&text).unwrap(), by_best_score(&text, &tokens, &scores), "{:?}", text);
        }
    }
}

#[test]
fn the_newer_pre_tokenizers_start_a_word_at_a_capital() {
    let with = |name: &str| {
        let (tokens, merges) = (["a", "B", "'", "s", "aB", "'s", "B's"], ["a B", "' s", "B 's"]);
        pieces(&vocabulary_file(json!({"model": "gpt2", "pre": name, "tokens": tokens, "merges": merges})), "aB's")
    };
    assert_eq!(
        [with("dbrx"), with("gpt-4o"), with("tekken")],
        [json!(["aB", "'s"]), json!(["a", "B's"]), json!(["a", "B", "'s"])]
    );
}

#[test]
fn each_pre_tokenizer_splits_numbers_in_its_own_way() {
    let with = |name: &str| {
        let (tokens, merges) = (["<s>", "1", "11", "111", "1111"], ["1 1", "11 11"]);
        let kinds = [3, 1, 1, 1, 1];
        let keys = json!({"model": "gpt2", "pre": name, "tokens": tokens, "merges": merges, "token_type": kinds, "bos_token_id": 0});
        pieces(&vocabulary_file(keys), "1111")
    };
    assert_eq!(with("gpt-2"), json!(["1111"]));
    assert_eq!(with("dbrx"), json!(["11", "1", "1"]));
    assert_eq!(with("gpt-4o"), json!(["11", "1", "1"]));
    assert_eq!(with("tekken"), json!(["<s>", "1", "1", "1", "1"]));
    assert_eq!(with("llama-bpe"), json!(["<s>", "111", "1"]));
    for name in ["starcoder", "smollm", "qwen2", "qwen35"] {
        assert_eq!(with(name), json!(["1", "1", "1", "1"]));
    }
}

#[test]
fn an_added_word_is_plain_text_and_a_filler_is_no_token() {
    let tokens = ["[", "]", "[]", "café", "[PAD4]"];
    let keys =
        json!({"model": "gpt2", "pre": "gpt-2", "tokens": tokens, "merges": ["[ ]"], "token_type": [1, 1, 1, 4, 4]});
    let folder = vocabulary_file(keys);
    assert_eq!(pieces(&folder, "[]café"), json!(["[]", "café"]));
    assert_eq!(tokenizer(folder.path().join("v.gguf").to_str().unwrap()).vocabulary(5).textless(), [4]);
    folder.run("generate a -m v.gguf").fails(1, &["v.gguf"]);
}

#[test]
fn an_unknown_pre_tokenizer_is_refused_by_name_and_another_tokenizer_can_take_its_place() {
    let folder = edited("tiny-gpt2.gguf", &[(b"\0gpt-2", b"\0gpt-9")]);
    let generate = |more: &str| folder.run(&format!("generate lamp --greedy -n 9 {more}"));
    generate("-m model.gguf").fails(1, &["gpt-9", "--tokenizer"]);
    assert_eq!(
        generate(&format!("-m model.gguf --tokenizer {}", fixture("tiny-gpt2").display())).ok(),
        generate("").ok()
    );

    let unnamed =
        edited("tiny-gpt2.gguf", &[(b"tokenizer.ggml.pre", b"tokenizer.ggml.xyz")]).run("tokenize a -m model.gguf");
    assert_mentions(&unnamed.stderr, &["warning", "--tokenizer"]);
    vocabulary_file(json!({"model": "t5", "tokens": ["a"]}))
        .run("tokenize a -m v.gguf")
        .fails(1, &["t5", "--tokenizer"]);
}
