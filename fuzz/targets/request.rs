//! Any body is refused, or gives requests that can start.
#![no_main]

use nextok::internal::error::hush_contained_panics;
use nextok::internal::openai::Endpoint;
use nextok::internal::openai::request::{Order, Served};
use nextok_fuzz::CHAT;

libfuzzer_sys::fuzz_target!(init: hush_contained_panics(), |body: &[u8]| {
    let served = Served { model: CHAT.clone(), names: vec!["tiny".into()], think: None };
    for endpoint in [Endpoint::Completions, Endpoint::Chat] {
        if let Ok(order) = Order::parse(endpoint, body, &served) {
            assert!(!order.prompts.is_empty());
            order.prompts.iter().for_each(|request| drop(CHAT.session().submit_prepared(request)));
        }
    }
});
