//! Adapters that peft trained give the answers of its merged models.

use std::collections::BTreeMap;

use nextok::internal::runtime::Runtime;
use nextok::{Device, LoadOptions, Model, Weights};
use safetensors::{Dtype, SafeTensors};
use serde_json::{Value, json};

use crate::support::answers::{Answers, recorded};
use crate::support::folder::{Folder, TensorMap};
use crate::support::program::run;
use crate::support::{assert_close, assert_mentions, best_isa, fixture, last_logits, load, noise};

const CONFIG: &str = "adapter_config.json";
const WEIGHTS: &str = "adapter_model.safetensors";

fn path(name: &str) -> String {
    fixture(name).to_str().unwrap().to_owned()
}

fn answers() -> BTreeMap<String, Answers> {
    recorded("adapters")
}

/// A copy that names its base by an absolute path.
fn copy_of(name: &str, base: &str) -> Folder {
    let folder = Folder::copy_of(&format!("adapters/{name}"));
    folder.amend(CONFIG, json!({"base_model_name_or_path": path(base)}));
    folder
}

fn edit_tensors(folder: &Folder, edit: impl FnOnce(&mut TensorMap)) {
    let mut tensors = folder.tensors_in(WEIGHTS);
    edit(&mut tensors);
    folder.save_tensors(WEIGHTS, &tensors, Dtype::F32);
}

/// The queries and their gates are two matrices here and one there, and GGUF reorders DeltaNet's heads.
#[test]
fn an_update_of_qwen35_is_that_of_its_merged_weights_or_is_refused() {
    let adapter = |module: &str, rows: usize| {
        let folder = Folder::empty();
        folder.write(CONFIG, json!({"peft_type": "LORA", "r": 1, "lora_alpha": 1}).to_string());
        let factor = |name: &str, shape: [usize; 2]| {
            (format!("base_model.model.{module}.lora_{name}.weight"), (shape.to_vec(), noise(1, shape[0] * shape[1])))
        };
        folder.save_tensors(WEIGHTS, &TensorMap::from([factor("A", [1, 24]), factor("B", [rows, 1])]), Dtype::F32);
        folder
    };
    let adapted = |base: &str, adapter: &Folder| {
        let options = LoadOptions::default().weights(Weights::F32).adapter(adapter.path().to_str().unwrap());
        Runtime::load_on(&path(base), &options, best_isa()).map(|runtime| last_logits(&runtime, &[5, 6, 7]))
    };
    let merged = Folder::copy_of("tiny-qwen35");
    merged.edit_tensors(|tensors| {
        let rows = tensors.get_mut("model.layers.1.self_attn.q_proj.weight").unwrap().1.chunks_mut(24);
        for (row, left) in rows.zip(noise(1, 128)) {
            row.iter_mut().zip(noise(1, 24)).for_each(|(weight, right)| *weight += left * right);
        }
    });
    let expected = last_logits(&merged.load().unwrap(), &[5, 6, 7]);
    for base in ["tiny-qwen35", "gguf/tiny-qwen35.gguf"] {
        assert_close(&adapted(base, &adapter("model.layers.1.self_attn.q_proj", 128)).unwrap(), &expected, 1e-4);
    }
    let of_gates = adapter("model.layers.0.linear_attn.in_proj_z", 24);
    assert!(adapted("tiny-qwen35", &of_gates).is_ok());
    assert_mentions(adapted("gguf/tiny-qwen35.gguf", &of_gates).unwrap_err(), &["another order", "safetensors"]);
}

#[test]
fn every_kind_of_adapter_matches_the_merged_model_on_the_base_that_it_names() {
    assert_eq!(answers().len(), 16);
    for (name, answers) in answers() {
        for device in [Device::Cpu, Device::CandleCpu] {
            println!("{name} on {device:?}");
            let model = Model::load_with(&path(&format!("adapters/{name}")), &LoadOptions::default().device(device));
            answers.check_searches(&model.unwrap(), 1e-4);
        }
        let warnings =
            load(&fixture(&format!("adapters/{name}")), LoadOptions::default(), best_isa()).checkpoint.warnings;
        assert_eq!(warnings.concat().contains("tied"), name.starts_with("tied"), "{name}: {warnings:?}");
    }
}

#[test]
fn an_adapter_fits_the_gguf_file_of_its_base() {
    for (name, answers) in answers() {
        let base = path(match name.as_str() {
            "biases" | "tables" | "gpt-neo" | "opt" | "gemma3" => continue,
            "patterns" | "saved-wte" => "gguf/tiny-gpt2.gguf",
            "gpt-neox" => "gguf/tiny-gpt-neox.gguf",
            _ => "gguf/tiny-llama.gguf",
        });
        let options = LoadOptions::default().adapter(path(&format!("adapters/{name}")));
        answers.check_searches(&Model::load_with(&base, &options).unwrap(), 1e-4);
    }
}

#[test]
fn an_adapter_over_a_quantized_file_is_as_near_to_f32_as_the_file_alone() {
    let folder = copy_of("rslora", "gguf/quantized-llama.gguf");
    let matrix = |seed, shape: [usize; 2]| {
        (shape.into(), crate::support::noise(seed, 512).iter().map(|value| value / 8.0).collect())
    };
    let tensors = [("lora_A", matrix(1, [2, 256])), ("lora_B", matrix(2, [256, 2]))];
    let tensors = tensors
        .map(|(part, tensor)| (format!("base_model.model.model.layers.0.self_attn.q_proj.{part}.weight"), tensor));
    folder.save_tensors(WEIGHTS, &tensors.into(), Dtype::F32);
    let logits = |model: &std::path::Path, options| last_logits(&load(model, options, best_isa()), &[5, 300, 17, 280]);

    let exact = logits(folder.path(), LoadOptions::default().weights(Weights::F32));
    for device in [Device::Cpu, Device::CandleCpu] {
        assert_close(&logits(folder.path(), LoadOptions::default().device(device)), &exact, 0.2);
    }
    let base = logits(&fixture("gguf/quantized-llama.gguf"), LoadOptions::default());
    assert!(base.iter().zip(exact).any(|(base, adapted)| (base - adapted).abs() > 0.6));
}

#[test]
fn a_base_saved_without_its_prefix_and_a_folder_that_holds_both_are_understood() {
    let folder = Folder::copy_of("tiny-gpt2");
    folder.edit_tensors(|tensors| {
        *tensors = tensors.iter().map(|(name, tensor)| (name.replace("transformer.", ""), tensor.clone())).collect();
    });
    let adapter = copy_of("patterns", "nothing");
    [CONFIG, WEIGHTS].into_iter().for_each(|name| _ = folder.write(name, adapter.read(name)));
    answers()["patterns"].check_searches(&Model::load(folder.path().to_str().unwrap()).unwrap(), 1e-4);

    let other = folder.run(&format!("generate a -m . --adapter {}", path("adapters/patterns")));
    other.fails(1, &["adapter of its own"]);
}

#[test]
fn the_adapter_is_part_of_the_checkpoint_however_it_is_named() {
    let folder = copy_of("patterns", "tiny-gpt2");
    let generate = |model: &str| {
        let result = folder.run(&format!("generate lamp -n 5 --greedy --json {model}")).json();
        [result["checkpoint"].clone(), result["choices"].clone()]
    };
    let base = format!("-m {}", path("tiny-gpt2"));
    let adapted = generate("-m .");
    assert_eq!([generate("--adapter ."), generate(&format!("{base} --adapter ."))], [adapted.clone(), adapted.clone()]);
    assert_eq!(generate("-m ./ --adapter ."), adapted);
    assert_ne!(generate(&base)[0], adapted[0]);
    folder.amend(CONFIG, json!({"lora_alpha": 6}));
    assert_ne!(generate("-m .")[0], adapted[0]);
}

#[test]
fn other_kinds_are_refused_by_name() {
    let cases: [(Value, &str); 9] = [
        (json!({"peft_type": "IA3"}), "IA3"),
        (json!({"peft_type": "PREFIX_TUNING"}), "PREFIX_TUNING"),
        (json!({"use_dora": true}), "use_dora"),
        (json!({"layer_replication": [[0, 1]]}), "layer_replication"),
        (json!({"trainable_token_indices": [0]}), "trainable_token_indices"),
        (json!({"init_lora_weights": "pissa_niter_4"}), "pissa"),
        (json!({"task_type": "SEQ_CLS"}), "SEQ_CLS"),
        (json!({"r": 4}), "has rank 2"),
        (json!({"rank_pattern": {"(": 1}}), "rank_pattern"),
    ];
    for (options, cause) in cases {
        let folder = copy_of("patterns", "tiny-gpt2");
        folder.amend(CONFIG, options);
        assert_mentions(folder.load_error(), &[CONFIG, cause]);
    }
}

#[test]
fn a_wrong_or_missing_base_and_a_damaged_adapter_are_named() {
    assert_mentions(copy_of("rslora", "tiny-gpt2").load_error(), &["does not fit", "down_proj"]);
    assert_mentions(copy_of("rslora", "tiny-qwen2").load_error(), &["does not fit", "k_proj"]);
    copy_of("rslora", "nothing").run("generate a -m .").fails(1, &["fixtures/nothing", "--model", "--adapter"]);
    run(&format!("generate a --adapter {}", path("tiny-gpt2"))).fails(1, &[CONFIG, "--adapter"]);

    let folder = copy_of("rslora", "tiny-llama");
    let whole = folder.read(WEIGHTS);
    let first = SafeTensors::deserialize(&whole).unwrap().names()[0].to_owned();
    edit_tensors(&folder, |tensors| _ = tensors.remove(&first));
    assert_mentions(folder.load_error(), &["only one of its two matrices"]);
    edit_tensors(&folder, |tensors| _ = tensors.insert("x.lora_magnitude_vector".into(), (vec![1], vec![1.0])));
    assert_mentions(folder.load_error(), &["lora_magnitude_vector"]);
    edit_tensors(&folder, TensorMap::clear);
    assert_mentions(folder.load_error(), &["no tensors"]);
    folder.write(WEIGHTS, &whole[..whole.len() - 1]);
    assert_mentions(folder.load_error(), &[WEIGHTS, "cut short"]);
}

#[test]
fn a_resized_table_is_refused_without_the_other_one() {
    let folder = copy_of("resized-saved", "tiny-llama");
    edit_tensors(&folder, |tensors| tensors.retain(|name, _| !name.contains("lm_head")));
    assert_mentions(folder.load_error(), &["333 tokens", "head 331", "modules_to_save"]);
}

#[test]
fn an_adapter_for_fewer_layers_gets_a_warning_unless_it_picked_them() {
    let folder = copy_of("saved-wte", "tiny-gpt2");
    edit_tensors(&folder, |tensors| tensors.retain(|name, _| !name.contains(".h.1.")));
    assert_mentions(folder.run("generate a -n 1 -m .").stderr, &["warning", "only 1 of 2 layers"]);
    folder.amend(CONFIG, json!({"layers_to_transform": 0}));
    assert_eq!(folder.run("generate a -n 1 -q -m .").stderr, "");
}

#[test]
fn the_other_files_beside_an_adapter_are_used_checked_or_named_in_a_warning() {
    let folder = copy_of("patterns", "tiny-gpt2");
    folder.write("generation_config.json", r#"{"eos_token_id": [17], "do_sample": true, "temperature": 0.1}"#);
    let info = folder.run("models info . --json").json();
    assert_eq!([&info["end_tokens"], &info["sampling_defaults"]], [&json!([0, 17]), &json!({"temperature": 0.1})]);

    folder.write("chat_template.jinja", "{{ messages[0].content }}");
    assert_mentions(folder.run("generate a -n 1 -m .").stderr, &["warning", "chat_template.jinja", "tokenizer.json"]);

    folder.write("tokenizer.json", std::fs::read(fixture("tiny-gpt2/tokenizer.json")).unwrap());
    folder.write("added_tokens.json", json!({"<a>": 331, "<b>": 332, "<c>": 333, "<d>": 334, "<e>": 335}).to_string());
    folder.run("generate a -m .").fails(1, &["336 tokens", "tiny-gpt2 has 331"]);
}
