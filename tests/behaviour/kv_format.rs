//! `--kv`: which format the cache gets, what results say of it, and what it costs.

use nextok::{Device, Kv, LoadOptions};
use serde_json::{Value, json};

use crate::support::folder::Folder;
use crate::support::program::run;
use crate::support::{assert_close, best_isa, bits, every_isa, fixture, last_logits, load};

fn tokens() -> Vec<u32> {
    (0..70).map(|index| (index * index * 7 + index) % 331).collect()
}

#[test]
fn results_name_a_cache_that_is_not_f32_and_an_arithmetic_that_is_not_the_first() {
    for (flags, expected) in [
        ("", json!([null, null])),
        ("--weights bf16", json!([null, null])),
        ("--kv F16", json!(["f16", null])),
        ("--weights q8", json!(["f16", 2])),
        ("--weights q4 --kv f32", json!([null, 2])),
        ("--weights q8 --device candle-cpu", json!([null, null])),
        ("--weights q8 --device candle-cpu --kv f16", json!(["f16", null])),
    ] {
        let result: Value = run(&format!("generate a -n 1 --json {flags}")).json();
        assert_eq!(json!([result["kv"], result["arithmetic"]]), expected, "{flags}");
    }
    run("generate a --kv q8").fails(2, &["--kv", "auto, f32, f16"]);
}

#[test]
fn an_f16_cache_is_half_the_size_and_moves_the_logits_only_a_little() {
    for name in ["tiny-gpt2", "tiny-qwen3"] {
        for device in [Device::Cpu, Device::CandleCpu] {
            let [full, half] = [Kv::F32, Kv::F16]
                .map(|kv| load(&fixture(name), LoadOptions::default().device(device).kv(kv), best_isa()));
            let sizes = [&full, &half].map(|runtime| runtime.network.shape().cache.bytes_per_token());
            assert_eq!(sizes[0], 2 * sizes[1]);
            let [expected, got] = [&full, &half].map(|runtime| last_logits(runtime, &tokens()));
            assert_close(&got, &expected, 0.02);
            assert_ne!(got, expected);
        }
    }
}

#[test]
fn an_f16_cache_under_float_weights_has_the_same_bits_everywhere() {
    let logits = |(isa, threads)| {
        let options = LoadOptions::default().kv(Kv::F16).threads(threads);
        bits(&last_logits(&load(&fixture("tiny-qwen3"), options, isa), &tokens()))
    };
    let all: Vec<_> = every_isa().into_iter().zip(1..).map(logits).collect();
    assert!(all.iter().all(|logits| logits == &all[0]));
}

#[test]
fn score_measures_the_damage_of_the_cache_too() {
    let folder = Folder::empty();
    folder.write("text", "The lighthouse keeper found a letter under the lamp.");
    for weights in ["f32", "q8"] {
        let command = format!("score text --json --weights {weights} --against {weights}");
        let damage = |kv: &str| folder.run(&format!("{command} --kv {kv}")).json()["kl"].as_f64();
        assert_eq!(damage("f32"), Some(0.0));
        assert!(damage("f16") > Some(0.0));
    }
}
