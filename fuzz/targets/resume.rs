//! A refused output is left as it was, and an accepted one loses at most its last line.
#![no_main]

use nextok::Settings;
use nextok::internal::batch::{Batch, Existing, FieldRoles, OutputFile};
use nextok::internal::rows::Input;
use nextok_fuzz::{GPT2, fixture};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let (file, mut settings) = (tempfile::NamedTempFile::new().unwrap(), Settings::default());
    std::fs::write(&file, bytes).unwrap();
    settings.max_tokens = Some(4);
    let input = Input::new(&fixture("stored-batch/in.jsonl"), None, "prompt", Default::default());
    let mut output = OutputFile::open(file.path(), Existing::Resume, &input).unwrap();
    let roles = FieldRoles::new("prompt");
    let mut batch = Batch::new(&GPT2, settings, &roles, "1/1".parse().unwrap()).unwrap();
    let outcome = batch.resume(&mut output, &input);

    let after = std::fs::read(&file).unwrap();
    match (outcome, bytes.strip_prefix(&after[..])) {
        (Err(_), _) => assert_eq!(after, bytes),
        (Ok(_), Some([lost @ .., _])) => assert!(!lost.contains(&b'\n')),
        (Ok(_), Some([])) => {}
        (Ok(_), None) => assert_eq!(after, [bytes, b"\n"].concat()),
    }
});
