//! Any body is refused, or gives plans that can start.
#![no_main]

use nextok::internal::error::hush_contained_panics;
use nextok::internal::server::request::{Endpoint, Order};
use nextok_fuzz::CHAT;

libfuzzer_sys::fuzz_target!(init: hush_contained_panics(), |body: &[u8]| {
    for endpoint in [Endpoint::Completions, Endpoint::Chat] {
        if let Ok(order) = Order::parse(endpoint, body, &CHAT, &["tiny".into()]) {
            assert!(!order.plans.is_empty());
            order.plans.iter().for_each(|plan| drop(plan.strategy(Default::default())));
        }
    }
});
