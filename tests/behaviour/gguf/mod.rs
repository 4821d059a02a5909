//! GGUF files that llama.cpp's converter and quantizer made give the answers of transformers.

mod damage;
mod kernels;
mod tokenizers;

use nextok::internal::api::inside::{model_of, runtime_of};
use nextok::internal::checkpoint::tensors::{Layout, Stored};
use nextok::internal::quant::Quant;
use nextok::internal::runtime::Runtime;
use nextok::internal::score::{WindowOptions, Windows};
use nextok::{Device, LoadOptions, Model, Weights};
use ring::digest::{SHA256, digest};
use serde_json::{Value, json};

use crate::support::answers::{Answers, recorded};
use crate::support::folder::Folder;
use crate::support::program::run;
use crate::support::{LATER_FAMILIES, assert_close, assert_mentions, best_isa, fixture, last_logits, load};

/// Each file with its width, and the folder that it was converted from.
const CONVERTED: [(&str, &str, &str); 4] = [
    ("tiny-gpt2.gguf", "f32", "tiny-gpt2"),
    ("tiny-llama.gguf", "bf16", "tiny-llama"),
    ("tiny-qwen2.gguf", "f16", "tiny-qwen2"),
    ("tiny-qwen3-00001-of-00002.gguf", "bf16", "tiny-qwen3"),
];
const QUANTIZED: [&str; 2] = ["quantized-gpt2", "quantized-llama"];
const DEVICES: [Device; 2] = [Device::Cpu, Device::CandleCpu];

fn path(file: &str) -> String {
    fixture("gguf").join(file).to_str().unwrap().to_owned()
}

fn open(file: &str, options: LoadOptions) -> Runtime {
    load(path(file).as_ref(), options, best_isa())
}

/// A folder whose `model.gguf` is a fixture with the first of each pair of byte strings replaced by the second.
fn edited(file: &str, edits: &[(&[u8], &[u8])]) -> Folder {
    let mut bytes = std::fs::read(path(file)).unwrap();
    for (before, after) in edits {
        assert_eq!(before.len(), after.len());
        let at = bytes.windows(before.len()).position(|window| window == *before).unwrap();
        bytes[at..at + after.len()].copy_from_slice(after);
    }
    let folder = Folder::empty();
    folder.write("model.gguf", bytes);
    folder
}

#[test]
fn a_converted_file_of_each_family_matches_transformers() {
    for ((file, width, folder), device) in CONVERTED.into_iter().flat_map(|file| DEVICES.map(|device| (file, device))) {
        let (answers, options) = (recorded::<Answers>(folder), LoadOptions::default().device(device));
        let runtime = open(file, options.clone());
        assert_eq!((runtime.weights.name, &runtime.checkpoint.warnings[..]), (width, &[][..]));
        if folder != "tiny-gpt2" {
            answers.check_chats(&runtime);
        }
        // A file with `<|im_end|>` ends there too, which these random models' folders do not.
        if !folder.contains("qwen") {
            answers.check_searches(&Model::load_with(&path(file), &options).unwrap(), 1e-4);
        }
        for case in recorded::<Value>(folder)["cases"].as_array().unwrap() {
            let tokens: Vec<u32> = serde_json::from_value(case["tokens"].clone()).unwrap();
            let expected: Vec<f64> = serde_json::from_value(case["logits"].clone()).unwrap();
            assert_close(&last_logits(&runtime, &tokens), &expected, 1e-4);
        }
        answers.check_perplexities(&model_of(runtime));
    }
}

#[test]
fn a_converted_file_of_each_later_family_matches_transformers() {
    // llama.cpp has no OPT or GPT-Neo, and its StarCoder always has one head of keys. Its converter fails on the bias of a
    // convolution.
    let has_a_file = |name: &&str| {
        !name.ends_with("opt") && !["tiny-gpt-neo", "odd-starcoder", "multimodal-gemma3", "odd-lfm3"].contains(name)
    };
    for (name, device) in
        LATER_FAMILIES.into_iter().filter(has_a_file).flat_map(|name| DEVICES.map(|device| (name, device)))
    {
        println!("{name} on {device:?}");
        let runtime = open(&format!("{name}.gguf"), LoadOptions::default().device(device));
        assert_eq!(runtime.checkpoint.warnings, [""; 0]);
        for case in recorded::<Value>(name)["cases"].as_array().unwrap() {
            let tokens: Vec<u32> = serde_json::from_value(case["tokens"].clone()).unwrap();
            let mut expected: Vec<f32> = serde_json::from_value(case["logits"].clone()).unwrap();
            if name == "tiny-mistral" {
                // The converter leaves Mistral's window out.
                let folder = Folder::copy_of(name);
                folder.amend("config.json", json!({"sliding_window": null}));
                expected = last_logits(&folder.load().unwrap(), &tokens);
            }
            assert_close(&last_logits(&runtime, &tokens), &expected, 1e-4);
            // Gemma 4's converter says that no space goes before a text, and the tiny tokenizer puts one there.
            if let Some(prompt) =
                case["prompt"].as_str().filter(|prompt| !prompt.is_empty() && !name.contains("gemma4"))
            {
                assert_eq!(runtime.encode(prompt).unwrap()[1..], tokens[1..]);
            }
        }
    }
}

#[test]
fn longrope_without_its_switch_is_refused() {
    let folder = edited("tiny-phi3.gguf", &[(b"original_context_length", b"original_context_lengtH")]);
    folder.run("generate a -m model.gguf").fails(1, &["LongRoPE"]);
}

#[test]
fn the_biases_of_queries_and_keys_are_put_back_in_order_too() {
    let folder = Folder::copy_of("odd-llama");
    folder.amend("config.json", json!({"hidden_act": "silu"}));
    let tokens = [1, 300, 17, 280, 330];
    let converted = open("odd-llama.gguf", LoadOptions::default());
    assert_eq!(last_logits(&converted, &tokens), last_logits(&folder.load().unwrap(), &tokens));
}

#[test]
fn every_type_widens_to_the_numbers_of_the_gguf_package() {
    let mut unseen = Vec::from(Quant::ALL);
    for name in QUANTIZED {
        let tensors = open(&format!("{name}.gguf"), LoadOptions::default()).checkpoint.source.tensors().unwrap();
        for (name, expected) in recorded::<Value>(name)["tensors"].as_object().unwrap() {
            let shape: [usize; 2] = serde_json::from_value(expected["shape"].clone()).unwrap();
            let (tensor, layout) = match name.contains(".c_") {
                true => tensors.get_inputs_first(name, shape[0], shape[1]).unwrap(),
                false => (tensors.get(name, &shape).unwrap(), Layout::OutputsFirst),
            };
            let Stored::Quant(quant) = tensor.stored() else { panic!("{name} is not quantized") };
            unseen.retain(|&other| other != quant);
            let values = tensor.to_vec();
            let bytes: Vec<_> = values.iter().flat_map(|value| (value + 0.0).to_le_bytes()).collect();
            let hash: String = digest(&SHA256, &bytes).as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
            assert_eq!(
                (json!([quant.name(), hash]), layout),
                (json!([expected["type"], expected["sha256"]]), Layout::OutputsFirst)
            );

            let mut slice = [0.0; 300];
            tensor.read(7, &mut slice);
            assert_eq!(slice, values[7..307]);
        }
    }
    assert_eq!(unseen, []);
}

#[test]
fn a_quantized_file_has_the_perplexity_of_its_widened_weights() {
    for (name, device) in QUANTIZED.into_iter().flat_map(|name| DEVICES.map(|device| (name, device))) {
        let expected = recorded::<Value>(name);
        let tokens: Vec<u32> = serde_json::from_value(expected["tokens"].clone()).unwrap();
        let logits: Vec<f64> = serde_json::from_value(expected["logits"].clone()).unwrap();
        for (weights, width, tolerance) in [(Weights::Auto, "Q4_K_M", 0.01), (Weights::F32, "f32", 1e-4)] {
            let model = model_of(open(&format!("{name}.gguf"), LoadOptions::default().device(device).weights(weights)));
            let runtime = runtime_of(&model);
            assert_eq!((runtime.weights.name, &runtime.checkpoint.warnings[..]), (width, &[][..]));
            let options = WindowOptions { stride: Some(16), ..Default::default() };
            let windows = Windows::new(&model, expected["text"].as_str().unwrap(), options).unwrap();
            let got = windows.score(&model, None, &mut |_| ()).unwrap();
            assert_eq!(got.tokens, expected["tokens_scored"]);
            assert_close(&[got.perplexity / expected["perplexity"].as_f64().unwrap()], &[1.0], tolerance);
            // The logits spread over about ±4, and activations of 8 bits move them by up to a tenth.
            assert_close(&last_logits(runtime, &tokens), &logits, if weights == Weights::Auto { 0.2 } else { 1e-4 });
        }
    }
}

#[test]
fn results_name_the_file_and_its_type_and_a_second_rounding_gets_a_warning() {
    let generate = |more: &str| run(&format!("generate lamp -n 2 --json -m {} {more}", path("quantized-gpt2.gguf")));
    let own = generate("");
    assert_eq!(own.stderr, "");
    let own = own.json();
    assert_eq!([&own["model"], &own["weights"], &own["kv"]], ["quantized-gpt2", "Q4_K_M", "f16"]);
    let converted = generate("--weights q8");
    assert_mentions(&converted.stderr, &["Q4_K_M", "--weights q8", "second time"]);
    assert_eq!(converted.json()["weights"], "q8");
}

#[test]
fn any_part_names_a_split_file_and_a_missing_or_renamed_part_is_named() {
    let [first, second] = ["tiny-qwen3-00001-of-00002.gguf", "tiny-qwen3-00002-of-00002.gguf"];
    let folder = Folder::copy_of("gguf");
    let generate = |file: &str| folder.run(&format!("generate lamp --greedy -n 4 -m {file}"));
    assert_eq!(generate(first).ok(), generate(second).ok());
    generate(".").fails(1, &["folder of GGUF files", "multimodal-gemma4.gguf"]);
    generate("nothing.gguf").fails(1, &["no file nothing.gguf"]);

    folder.write("whole.gguf", folder.read(first));
    generate("whole.gguf").fails(1, &["whole.gguf", "part 1 of 2"]);
    folder.remove(second);
    generate(first).fails(1, &[second]);
}

#[test]
fn a_file_is_known_by_its_first_bytes_whatever_its_name() {
    let folder = Folder::empty();
    folder.write("sha256-0123", std::fs::read(path("tiny-gpt2.gguf")).unwrap());
    assert_eq!(folder.run("generate lamp --greedy -n 9 -m sha256-0123").ok(), run("generate lamp --greedy -n 9").ok());
}

#[test]
fn the_end_tokens_and_the_sampling_defaults_come_from_the_metadata() {
    let info = run(&format!("models info --json {}", path("tiny-qwen2.gguf"))).json();
    assert_eq!(info["end_tokens"], json!([0, 2]));
    assert_eq!(info["sampling_defaults"], json!({"temperature": 0.6, "top_k": 20, "repetition_penalty": 1.05}));
    assert_mentions(info["chat_template"].as_str().unwrap(), &["<|im_start|>"]);
}
