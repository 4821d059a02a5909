//! Choosing one token from a vocabulary of GPT-2's size.

use std::sync::Arc;

use criterion::{Criterion, criterion_group, criterion_main};
use nextok::internal::decode::{Chain, Language, Plan, Plugins};
use nextok::internal::kernels::simd::Isa;
use nextok::internal::text::Vocabulary;
use serde_json::json;

const SIZE: usize = 50257;

fn sampling(criterion: &mut Criterion) {
    let language = Arc::new(Language {
        vocabulary: Vocabulary::new(vec![Some(vec![b'a']); SIZE]),
        context: 1024,
        start_token: None,
        end_tokens: Vec::new(),
        defaults: Default::default(),
        isa: Isa::from_environment().unwrap(),
        grammars: Default::default(),
    });
    // Zipf's law, in shuffled order, near -100 as GPT-2's are.
    let logits: Vec<_> = (0..SIZE).map(|token| -100.0 - 1.1 * ((token * 7919 % SIZE + 1) as f32).ln()).collect();
    let cases = [
        ("greedy", json!({"temperature": 0})),
        ("default", json!({})),
        ("top_k", json!({"top_k": 40})),
        ("min_p", json!({"top_p": 1, "min_p": 0.05})),
        ("flat_top_p", json!({"temperature": 2})),
        ("typical", json!({"top_p": 1, "typical_p": 0.9})),
        ("top_n_sigma", json!({"top_p": 1, "top_n_sigma": 1})),
        ("xtc", json!({"xtc_probability": 1})),
        ("penalties", json!({"repetition_penalty": 1.02, "no_repeat_ngram": 3})),
    ];
    for (name, options) in cases {
        let plan = Plan::new(&language, (0..512).collect(), &[&serde_json::from_value(options).unwrap()]).unwrap();
        let (mut chain, mut copy) = (Chain::new(&plan, Default::default(), Plugins::default()), logits.clone());
        criterion.bench_function(&format!("sampling/{name}"), |bench| {
            bench.iter(|| {
                copy.copy_from_slice(&logits);
                chain.choose(&mut copy, &plan.context(&plan.prompt, 0)).unwrap()
            });
        });
    }
}

criterion_group!(benches, sampling);
criterion_main!(benches);
