//! However bytes are cut into tokens, what streams is their text up to a stop text.
#![no_main]

use nextok::internal::text::TextStream;

libfuzzer_sys::fuzz_target!(|input: (Vec<String>, Vec<Vec<u8>>)| {
    let (mut stops, tokens) = input;
    stops.retain(|stop| !stop.is_empty() && !stop.contains(char::REPLACEMENT_CHARACTER));
    let (mut stream, mut shown, mut matched) = (TextStream::new(&stops), String::new(), None);
    for token in &tokens {
        matched = stream.push(token);
        shown += stream.take_new();
        if matched.is_some() {
            break;
        }
    }
    stream.end();
    shown += stream.take_new();

    let whole = String::from_utf8_lossy(&tokens.concat()).into_owned();
    assert!(shown == stream.text() && stops.iter().all(|stop| !shown.contains(stop)));
    match matched {
        Some(stop) => assert!(whole.starts_with(&(shown + &stop))),
        None => assert_eq!(shown, whole),
    }
});
