//! Any bytes in any format give rows in the order of their lines, and each row a request or an error.
#![no_main]

use nextok::internal::batch::{Batch, FieldRoles};
use nextok::internal::rows::pipeline::Work;
use nextok::internal::rows::{Format, read};
use nextok_fuzz::CHAT;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let roles = FieldRoles::new("prompt");
    let mut batch = Batch::new(&CHAT, Default::default(), &roles, "1/1".parse().unwrap()).unwrap();
    for format in [Format::Jsonl, Format::Json, Format::Csv, Format::Tsv] {
        let mut last_line = 0;
        for mut row in read(std::io::Cursor::new(bytes.to_vec()), "in".as_ref(), format, "prompt").flatten() {
            assert!(std::mem::replace(&mut last_line, row.line) <= row.line);
            batch.start(&mut CHAT.session(), &row.take_id(), row).ok();
        }
    }
});
