//! A checkpoint with any bytes in one of its files is refused, or runs.
#![no_main]

use std::fs;

use nextok::internal::error::hush_contained_panics;
use nextok_fuzz::sequence::Sequence;
use nextok_fuzz::{fixture, load};

/// The first byte picks one.
const FILES: [(&str, &str); 10] = [
    ("tiny-gpt2", "config.json"),
    ("tiny-qwen3", "config.json"),
    ("tiny-llama", "config.json"),
    ("tiny-qwen3", "model.safetensors.index.json"),
    ("tiny-gpt2", "model.safetensors"),
    ("odd-gpt2", "pytorch_model.bin"),
    ("tiny-gemma4", "config.json"),
    ("tiny-phi3", "config.json"),
    ("tiny-gpt-neo", "config.json"),
    ("tiny-smollm3", "config.json"),
];

libfuzzer_sys::fuzz_target!(init: hush_contained_panics(), |bytes: &[u8]| {
    let Some((&choice, start)) = bytes.split_first() else { return };
    let ((model, name), folder) = (FILES[usize::from(choice) % FILES.len()], tempfile::tempdir().unwrap());
    for file in fs::read_dir(fixture(model)).unwrap().flatten() {
        fs::copy(file.path(), folder.path().join(file.file_name())).unwrap();
    }
    // Of a file of weights, only the header is worth changing.
    let whole = fs::read(folder.path().join(name)).unwrap();
    let rest = whole.get(start.len()..).filter(|_| !name.ends_with(".json")).unwrap_or_default();
    fs::write(folder.path().join(name), [start, rest].concat()).unwrap();

    if let Ok(runtime) = load(folder.path()) {
        let step = Sequence::new(&runtime.network.shape().cache.groups).step(&[0], 1);
        runtime.network.start(usize::MAX)(&step).unwrap();
    }
});
