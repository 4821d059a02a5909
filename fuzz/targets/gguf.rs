//! A GGUF file with any header is refused, or splits text and runs.
#![no_main]

use std::fs;

use nextok::internal::error::hush_contained_panics;
use nextok::internal::runtime::load::open_tokenizer;
use nextok::internal::runtime::text::Text;
use nextok_fuzz::sequence::Sequence;
use nextok_fuzz::{fixture, load};

/// The first byte picks the file whose start the other bytes replace.
const FILES: [&str; 3] = ["gguf/tiny-llama.gguf", "gguf/tiny-gpt2.gguf", "gguf/quantized-llama.gguf"];

libfuzzer_sys::fuzz_target!(init: hush_contained_panics(), |bytes: &[u8]| {
    let Some((&choice, start)) = bytes.split_first() else { return };
    let whole = fs::read(fixture(FILES[usize::from(choice) % FILES.len()])).unwrap();
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.gguf");
    fs::write(&path, [start, whole.get(start.len()..).unwrap_or_default()].concat()).unwrap();

    // A file without usable weights may still serve as a tokenizer.
    let Ok(checkpoint) = open_tokenizer(&path.to_string_lossy(), &Default::default()) else { return };
    if let Ok(text) = Text::load(&checkpoint) {
        text.tokenizer.encode("The café's 1234 <s> lamps\n").ok();
    }
    if let Ok(runtime) = load(&path) {
        let step = Sequence::new(&runtime.network.shape().cache.groups).step(&[0], 1);
        runtime.network.start(usize::MAX)(&step).unwrap();
    }
});
