//! A file that is cut, damaged or of an unsupported kind is refused with its cause.

use nextok::internal::runtime::Runtime;
use nextok::{LoadOptions, Result};
use proptest::prelude::*;

use super::{edited, path};
use crate::support::folder::Folder;
use crate::support::{assert_mentions, last_logits, seeded};

const FILE: &str = "tiny-llama.gguf";
/// The metadata and the list of tensors of that file lie within this many bytes.
const HEADER_BYTES: usize = 10_000;

fn load(folder: &Folder) -> Result<Runtime> {
    Runtime::load(folder.path().join("model.gguf").to_str().unwrap(), &LoadOptions::default().threads(1))
}

fn load_bytes(bytes: &[u8]) -> Result<Runtime> {
    let folder = Folder::empty();
    folder.write("model.gguf", bytes);
    load(&folder)
}

fn refusal(edits: &[(&[u8], &[u8])]) -> nextok::Error {
    load(&edited(FILE, edits)).err().expect("the file should be refused")
}

/// Puts `value` this many bytes after the first `landmark`.
fn refusal_with(landmark: &[u8], distance: usize, value: &[u8]) -> nextok::Error {
    let mut bytes = std::fs::read(path(FILE)).unwrap();
    let at = bytes.windows(landmark.len()).position(|window| window == landmark).unwrap() + landmark.len() + distance;
    bytes[at..at + value.len()].copy_from_slice(value);
    load_bytes(&bytes).err().expect("the file should be refused")
}

#[test]
fn a_file_that_is_cut_anywhere_is_refused() {
    let bytes = std::fs::read(path(FILE)).unwrap();
    for len in (0..40).chain((40..bytes.len()).step_by(331)).chain([bytes.len() - 1]) {
        assert_mentions(load_bytes(&bytes[..len]).err().unwrap(), &["model.gguf", "cut short", "download it again"]);
    }
    let folder = Folder::empty();
    folder.write("model.gguf", &bytes[..bytes.len() - 1]);
    folder.run("models pull model.gguf").fails(1, &["cut short"]);
}

#[test]
fn absurd_counts_are_refused_by_name() {
    const TENSOR: &[u8] = b"token_embd.weight";
    let huge = (1u64 << 60).to_le_bytes();
    assert_mentions(refusal_with(b"GGUF", 4, &huge), &["tensors", "limit is 65536"]);
    assert_mentions(refusal_with(b"GGUF", 12, &huge), &["keys", "limit is 65536"]);
    assert_mentions(refusal_with(b"GGUF", 20, &huge), &["ends within its header"]);
    assert_mentions(refusal_with(b"tokenizer.ggml.tokens", 8, &huge), &["items in one list"]);
    assert_mentions(refusal_with(TENSOR, 0, &[255; 4]), &["token_embd.weight", "axes"]);
    assert_mentions(refusal_with(TENSOR, 4, &huge), &["token_embd.weight", "past its end"]);
    assert_mentions(refusal_with(TENSOR, 24, &[255; 8]), &["token_embd.weight", "past its end"]);
    assert_mentions(refusal_with(b"llama.block_count", 4, &[255; 4]), &["num_hidden_layers"]);
}

#[test]
fn what_is_not_supported_is_refused_by_name() {
    let with_type = |number: u32| refusal_with(b"token_embd.weight", 20, &number.to_le_bytes());
    assert_mentions(with_type(16), &["token_embd.weight", "IQ2_XXS", "Q4_K"]);
    assert_mentions(with_type(999), &["number 999"]);
    assert_mentions(with_type(12), &["no whole number of blocks"]);
    assert_mentions(refusal_with(b"GGUF", 0, &[1, 0, 0, 0]), &["version 1"]);
    assert_mentions(refusal_with(b"GGUF", 0, &[0, 0, 0, 3]), &["big-endian"]);
    assert_mentions(refusal(&[(b"llama", b"mamba")]), &["mamba", "qwen3"]);
    assert_mentions(refusal(&[(b"blk.1.ffn_gate.", b"blk.1.ffn_exps.")]), &["blk.1.ffn_exps.weight"]);
    assert_mentions(refusal(&[(b"blk.1.ffn_gate.", b"blk.0.ffn_gate.")]), &["blk.0.ffn_gate.weight twice"]);
    assert_mentions(refusal_with(b"llama.rope.dimension_count", 4, &[4]), &["part of each head"]);
    assert_mentions(refusal(&[(b"llama.context_length", b"llama.context_lengtH")]), &["llama.context_length"]);
    assert_mentions(load_bytes(b"version https://git-lfs.github.com/spec/v1").err().unwrap(), &["git lfs pull"]);
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn a_header_with_wrong_bytes_is_refused_or_runs(changes in prop::collection::vec((0..HEADER_BYTES, any::<u8>()), 1..3)) {
        let mut bytes = std::fs::read(path(FILE)).unwrap();
        changes.into_iter().for_each(|(at, byte)| bytes[at] = byte);
        match load_bytes(&bytes) {
            Ok(runtime) => prop_assert_eq!(last_logits(&runtime, &[0]).len(), runtime.language.vocabulary.size()),
            Err(why) => assert_mentions(why, &["model"]),
        }
    }
}
