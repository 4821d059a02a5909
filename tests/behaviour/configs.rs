//! A key of a checkpoint's configuration that changes the result is honoured or named, and no other is refused.

use nextok::{Device, LoadOptions};
use serde_json::{Value, json};

use crate::support::folder::Folder;
use crate::support::variant::variants;
use crate::support::{assert_mentions, best_isa, last_logits, load};

#[test]
fn every_spelling_of_a_config_gives_the_logits_of_transformers() {
    let recorded = variants();
    for (variant, device) in
        recorded.configs.iter().flat_map(|variant| [Device::Cpu, Device::CandleCpu].map(|on| (variant, on)))
    {
        println!("{} on {device:?}", variant.name);
        let runtime = load(variant.folder().path(), LoadOptions::default().device(device), best_isa());
        let prompt = &recorded.config_prompt[..variant.answers.prompt_tokens];
        let (got, expected) = (last_logits(&runtime, prompt), &variant.answers.logits);
        let is_close = got.iter().zip(expected).all(|(got, expected)| (got - expected).abs() < 1e-4);
        assert!(is_close, "{}: {:?}, not {expected:?}", variant.name, &got[..expected.len()]);
    }
}

#[test]
fn an_option_that_transformers_passes_over_is_named() {
    let folder = Folder::copy_of("tiny-qwen2");
    folder.amend("config.json", json!({"rope_interleaved": false, "partial_rotary_factor": 1.0}));
    assert_eq!(folder.run("generate a -m . -n 1 -q").stderr, "");
    folder.amend("config.json", json!({"rope_interleaved": true, "partial_rotary_factor": 0.5}));
    assert_mentions(folder.run("generate a -m . -n 1 -q").stderr, &["rope_interleaved", "partial_rotary_factor"]);
}

#[test]
fn a_list_of_layers_without_windows_may_have_any_length() {
    let folder = Folder::copy_of("tiny-qwen2");
    let expected = last_logits(&folder.load().unwrap(), &[1, 2, 3]);
    for layers in [1, 3] {
        folder.amend("config.json", json!({"layer_types": vec!["full_attention"; layers]}));
        assert_eq!(last_logits(&folder.load().unwrap(), &[1, 2, 3]), expected);
    }
}

#[test]
fn a_window_on_the_cache_ends_the_context() {
    let folder = Folder::copy_of("tiny-llama");
    folder.amend("config.json", json!({"sliding_window": 16}));
    let ran = folder.run("generate a -m . --ignore-eos --json");
    assert_mentions(&ran.stderr, &["sliding_window", "16"]);
    let result = ran.json();
    let generated = result["choices"][0]["token_ids"].as_array().unwrap().len();
    assert_eq!((&result["prompt_tokens"], generated), (&json!(2), 15));
}

/// The effective settings and standard error, with these members in the file.
fn with_members(file: &str, members: Value) -> (Value, String) {
    let folder = Folder::copy_of("tiny-gpt2");
    if file == "config.json" {
        folder.remove("generation_config.json");
    }
    folder.amend(file, members);
    let ran = folder.run("generate a -m . -n 1 --json");
    let stderr = ran.stderr.clone();
    (ran.json()["settings"].take(), stderr)
}

#[test]
fn a_decoding_option_that_is_not_applied_is_named_with_the_flag_to_use() {
    let cases = [
        (json!({"suppress_tokens": [5]}), ["suppress_tokens", "--logit-bias"]),
        (json!({"no_repeat_ngram_size": 2}), ["no_repeat_ngram_size", "--no-repeat-ngram"]),
        (json!({"num_beams": 4}), ["num_beams", "--beams"]),
        (json!({"stop_strings": ["."]}), ["stop_strings", "--stop"]),
        (json!({"max_new_tokens": 5}), ["max_new_tokens", "--max-tokens"]),
        (json!({"forced_eos_token_id": 0}), ["forced_eos_token_id", "no option"]),
        (json!({"do_sample": true, "typical_p": 0.5}), ["typical_p", "--typical-p"]),
    ];
    for (members, mentions) in cases {
        for file in ["generation_config.json", "config.json"] {
            let (_, stderr) = with_members(file, members.clone());
            assert_mentions(&stderr, &mentions);
            assert_mentions(&stderr, &["warning", file]);
        }
    }
}

#[test]
fn a_decoding_option_that_changes_nothing_is_neither_named_nor_refused() {
    let idle = json!({
        "do_sample": false, "top_p": 0, "top_k": -5, "temperature": "hot", "typical_p": 0.5, "num_beams": 1,
        "suppress_tokens": [], "bad_words_ids": null, "min_length": 0, "max_length": 4096, "bos_token_id": [0],
    });
    assert_eq!(with_members("generation_config.json", idle), (json!({"max_tokens": 1, "temperature": 0.0}), "".into()));
}

#[test]
fn a_wrong_value_that_would_be_used_is_refused_and_a_top_p_of_zero_keeps_one_token() {
    let folder = Folder::copy_of("tiny-gpt2");
    for (name, value) in [("top_p", 1.5), ("repetition_penalty", 0.0)] {
        folder.write("generation_config.json", json!({"do_sample": name == "top_p", name: value}).to_string());
        assert_mentions(folder.load_error(), &["generation_config.json", name]);
    }
    let (settings, _) = with_members("generation_config.json", json!({"do_sample": true, "top_p": 0, "top_k": 9}));
    assert_eq!(settings["top_k"], 1);
}

#[test]
fn without_a_generation_config_the_models_config_counts_but_for_the_old_defaults() {
    let old = json!({"do_sample": false, "temperature": 1.0, "top_k": 50, "top_p": 1.0, "max_length": 20});
    let ours = json!({"max_tokens": 1, "temperature": 0.8, "top_p": 0.95});
    assert_eq!(with_members("config.json", old), (ours, "".into()));
    let (settings, _) = with_members("config.json", json!({"do_sample": true, "top_k": 3, "repetition_penalty": 1.5}));
    assert_eq!((&settings["top_k"], &settings["repetition_penalty"]), (&json!(3), &json!(1.5)));
}
