//! The ways in which checkpoints are saved, and damaged.

use nextok::internal::runtime::Runtime;
use safetensors::Dtype;
use serde_json::{Value, json};

use crate::support::fake::run_together;
use crate::support::folder::{Folder, TensorMap, WEIGHTS};
use crate::support::inside::Inside;
use crate::support::program::run;
use crate::support::{assert_close, assert_mentions, bits, fixture, last_logits, settings, tiny};

const WTE: &str = "transformer.wte.weight";
const HEAD: &str = "lm_head.weight";

fn logits(runtime: &Runtime) -> Vec<f32> {
    last_logits(runtime, &runtime.encode("The keeper<|endoftext|> found it").unwrap())
}

#[track_caller]
fn assert_same_as_tiny(folder: &Folder) {
    assert!(bits(&logits(&folder.load().unwrap())) == bits(&logits(&tiny())));
}

fn edited(edit: impl FnOnce(&mut TensorMap)) -> Folder {
    let folder = Folder::copy_of("tiny-gpt2");
    folder.edit_tensors(edit);
    folder
}

fn configured(options: Value) -> Folder {
    let folder = Folder::copy_of("tiny-gpt2");
    folder.amend("config.json", options);
    folder
}

#[test]
fn the_prefix_and_the_mask_buffers_make_no_difference() {
    for prefix in ["", "transformer."] {
        for buffers in [&[][..], &["h.0.attn.bias", "h.0.attn.masked_bias"]] {
            assert_same_as_tiny(&edited(|tensors| {
                let renamed = std::mem::take(tensors).into_iter();
                tensors.extend(renamed.map(|(name, tensor)| (name.replace("transformer.", prefix), tensor)));
                tensors
                    .extend(buffers.iter().map(|name| (format!("{prefix}{name}"), (vec![1, 1, 2, 2], vec![1.0; 4]))));
            }));
        }
    }
}

#[test]
fn the_names_of_wrappers_make_no_difference() {
    let wrapped: [fn(&str) -> String; 5] = [
        |name| format!("transformer.{name}"),
        |name| format!("model.{name}"),
        |name| format!("_orig_mod.{name}"),
        |name| format!("module._orig_mod.{name}"),
        |name| name.replace(".attn.", "._checkpoint_wrapped_module.attn."),
    ];
    for wrap in wrapped {
        assert_same_as_tiny(&edited(|tensors| {
            *tensors = std::mem::take(tensors).into_iter().map(|(name, tensor)| (wrap(&name), tensor)).collect();
        }));
    }
}

#[test]
fn a_pytorch_file_may_hold_parameters_and_views() {
    let folder = Folder::copy_of("odd-gpt2");
    let expected = logits(&folder.load().unwrap());
    folder.write("pytorch_model.bin", std::fs::read(fixture("parameters.bin")).unwrap());
    assert!(bits(&logits(&folder.load().unwrap())) == bits(&expected));
    assert_eq!(folder.run("generate a -m . -n 1 -q").stderr, "");
}

#[test]
fn the_config_may_name_the_file_of_weights() {
    let folder = configured(json!({"transformers_weights": "tuned.safetensors"}));
    assert_mentions(folder.load_error(), &["tuned.safetensors"]);
    folder.write("tuned.safetensors", folder.read(WEIGHTS));
    folder.edit_tensors(|tensors| tensors.get_mut(WTE).unwrap().1.fill(0.0));
    assert_same_as_tiny(&folder);
}

#[test]
fn an_adapter_that_cannot_be_applied_is_never_passed_over() {
    let folder = Folder::copy_of("tiny-gpt2");
    folder.write("adapter_config.json", json!({"peft_type": "LORA"}).to_string());
    assert_mentions(folder.load_error(), &["adapter_model.safetensors"]);
    folder.remove("config.json");
    assert_mentions(folder.load_error(), &["adapter_model.safetensors"]);

    let name = "transformer.h.0.attn.c_attn.lora_A.default.weight";
    let folder = edited(|tensors| _ = tensors.insert(name.into(), (vec![1, 48], vec![1.0; 48])));
    assert_mentions(folder.load_error(), &[name, "merge_and_unload"]);
}

#[test]
fn a_tied_table_may_be_saved_under_either_name_or_both() {
    assert_same_as_tiny(&edited(|tensors| _ = tensors.insert(HEAD.into(), tensors[WTE].clone())));
    assert_same_as_tiny(&edited(|tensors| {
        let table = tensors.remove(WTE).unwrap();
        tensors.insert(HEAD.into(), table);
    }));
}

#[test]
fn an_untied_head_is_used_and_must_be_there() {
    let folder = configured(json!({"tie_word_embeddings": false}));
    assert_mentions(folder.load_error(), &[HEAD]);
    folder.edit_tensors(|tensors| {
        let (shape, values) = tensors[WTE].clone();
        tensors.insert(HEAD.into(), (shape, values.iter().map(|value| -value).collect()));
    });
    assert_eq!(logits(&folder.load().unwrap()), logits(&tiny()).iter().map(|logit| -logit).collect::<Vec<_>>());
}

#[test]
fn shards_load_and_must_lie_in_the_folder() {
    let folder = Folder::copy_of("tiny-gpt2");
    let mut first = folder.tensors();
    let second = first.split_off("transformer.h.1");
    folder.remove(WEIGHTS);
    folder.save_tensors("a.safetensors", &first, Dtype::F32);
    let index = |other: &str| {
        let names = first.keys().map(|name| (name, "a.safetensors")).chain(second.keys().map(|name| (name, other)));
        let map: Value = names.map(|(name, file)| (name.clone(), file)).collect();
        folder.write("model.safetensors.index.json", json!({"weight_map": map}).to_string());
    };
    index("b.safetensors");
    assert_mentions(folder.load_error(), &["b.safetensors"]);
    folder.save_tensors("b.safetensors", &second, Dtype::F32);
    assert_same_as_tiny(&folder);
    index("../b.safetensors");
    assert_mentions(folder.load_error(), &["not a file of this checkpoint"]);
}

#[test]
fn sixteen_bit_checkpoints_keep_their_width() {
    for (dtype, name, tolerance) in [(Dtype::F16, "f16", 0.03), (Dtype::BF16, "bf16", 0.2)] {
        let folder = Folder::copy_of("tiny-gpt2");
        folder.save_tensors(WEIGHTS, &folder.tensors(), dtype);
        let runtime = folder.load().unwrap();
        assert_eq!(runtime.weights.name, name);
        assert_close(&logits(&runtime), &logits(&tiny()), tolerance);
        let widened = nextok::LoadOptions::default().weights(nextok::Weights::F32);
        assert_eq!(logits(&runtime), logits(&Runtime::load(folder.path().to_str().unwrap(), &widened).unwrap()));
    }
}

#[test]
fn text_files_may_have_a_byte_order_mark_and_crlf() {
    let (folder, expected) = (Folder::copy_of("odd-gpt2"), logits(&Folder::copy_of("odd-gpt2").load().unwrap()));
    for name in ["config.json", "vocab.json", "merges.txt"] {
        folder.write(name, format!("\u{feff}{}", String::from_utf8(folder.read(name)).unwrap().replace('\n', "\r\n")));
    }
    assert_eq!(logits(&folder.load().unwrap()), expected);
}

#[test]
fn a_missing_file_is_named_with_its_alternatives() {
    let cases = [
        ("tokenizer.json", &["tokenizer.json", "vocab.json", "merges.txt"][..]),
        (WEIGHTS, &[WEIGHTS, "pytorch_model.bin"]),
        ("config.json", &["config.json"]),
    ];
    for (name, mentions) in cases {
        let folder = Folder::copy_of("tiny-gpt2");
        folder.remove(name);
        assert_mentions(folder.load_error(), mentions);
    }
}

#[test]
fn what_we_cannot_run_is_refused_by_name() {
    let cases = [
        (json!({"model_type": "bert"}), "bert"),
        (json!({"is_encoder_decoder": true}), "is_encoder_decoder"),
        (json!({"activation_function": "mish"}), "mish"),
        (json!({"quantization_config": {"bits": 4}}), "quantization_config"),
        (json!({"architectures": ["GPT2ForSequenceClassification"]}), "GPT2ForSequenceClassification"),
        (json!({"n_head": 0}), "n_head"),
        (json!({"n_head": 5}), "n_head"),
        (json!({"n_embd": "wide"}), "n_embd"),
        (json!({"n_layer": 3}), "h.2"),
        (json!({"n_layer": 1}), "h.1"),
        (json!({"vocab_size": 500}), "[500, 48]"),
    ];
    for (options, name) in cases {
        assert_mentions(configured(options).load_error(), &[name]);
    }
}

#[test]
fn a_damaged_file_is_named_with_the_fix() {
    let files = [("tiny-gpt2", WEIGHTS), ("tiny-gpt2", "tokenizer.json"), ("odd-gpt2", "pytorch_model.bin")];
    for (checkpoint, name) in files {
        let folder = Folder::copy_of(checkpoint);
        let whole = folder.read(name);
        for length in [0, 5, whole.len() * 2 / 5, whole.len() - 30] {
            folder.write(name, &whole[..length]);
            assert_mentions(folder.load_error(), &[name, "again"]);
        }
        folder.write(name, "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n");
        assert_mentions(folder.load_error(), &[name, "git lfs pull"]);
    }
}

#[test]
fn the_tokenizer_and_the_embedding_may_differ_in_size() {
    let resized = |rows: usize| {
        let folder = configured(json!({"vocab_size": rows}));
        folder.edit_tensors(|tensors| {
            let (shape, values) = tensors.get_mut(WTE).unwrap();
            shape[0] = rows;
            // Rows of both signs, so that some that have no text would win.
            values.extend((0..480).map(|at| if at / 48 % 2 == 0 { 50.0 } else { -50.0 }));
            values.truncate(rows * 48);
        });
        folder.load().unwrap()
    };
    let padded = resized(341);
    for options in [json!({"temperature": 0}), json!({"top_k": 3}), json!({"beams": 2})] {
        let results = run_together(&mut padded.engine(), &[padded.plan("a", &[&settings(options)]).unwrap()]);
        assert!(results[0].0[0].token_ids.iter().all(|&token| token < 331));
    }
    assert_mentions(resized(260).plan("The lighthouse", &[]).err().unwrap(), &["260", "tokenizer"]);
}

#[test]
fn end_tokens_and_the_start_token_come_from_the_models_files() {
    let folder = Folder::copy_of("tiny-gpt2");
    folder.write("generation_config.json", json!({"eos_token_id": [2, 7]}).to_string());
    folder.write("tokenizer_config.json", json!({"add_bos_token": true}).to_string());
    let result = folder.run("generate <|endoftext|>a -m . --json --logit-bias 7=100").json();
    assert_eq!(result["choices"][0], json!({"text": "", "token_ids": [], "finish_reason": "eos"}));
    assert_eq!(result["prompt_tokens"], 2);
}

#[test]
fn a_folders_fingerprint_follows_its_contents() {
    let identity = |folder: Folder| folder.load().unwrap().identity().unwrap();
    assert_eq!(identity(Folder::copy_of("tiny-gpt2")), tiny().identity().unwrap());
    assert_ne!(identity(edited(|_| ())), identity(edited(|tensors| tensors.get_mut(WTE).unwrap().1[9000] += 1.0)));
}

#[test]
fn a_folder_keeps_the_fingerprint_of_the_first_release_as_a_second_name() {
    let (folder, stored) = (Folder::copy_of("tiny-gpt2"), tiny().identity().unwrap());
    assert_eq!(stored, "037695b5afe31ccf1941170304b24c5035095657");
    for (name, contents) in [("special_tokens_map.json", r#"{"sep_token": "<sep>"}"#), ("added_tokens.json", "{}")] {
        let before = folder.load().unwrap().identity().unwrap();
        folder.write(name, contents);
        let checkpoint = folder.load().unwrap().checkpoint;
        assert_ne!(checkpoint.identity().unwrap(), before);
        assert!(checkpoint.is_known_as(&stored).unwrap());
    }
    folder.amend("config.json", json!({"layer_norm_epsilon": 0.1}));
    assert!(!folder.load().unwrap().checkpoint.is_known_as(&stored).unwrap());
}

#[test]
fn info_counts_what_the_file_holds() {
    let stored: usize = Folder::copy_of("tiny-gpt2").tensors().values().map(|(_, values)| values.len()).sum();
    let info = run("models info --json").json();
    assert_eq!([&info["parameters"], &info["layers"], &info["context"]], [stored, 2, 128]);
}

#[test]
fn a_pickled_tensor_with_too_few_arguments_is_an_error() {
    let folder = Folder::copy_of("odd-gpt2");
    let mut bytes = folder.read("pytorch_model.bin");
    // A tensor's last two arguments become opcodes that fold the other four into one.
    let at = bytes.windows(5).position(|bytes| bytes == b"\x89h\0)R").unwrap();
    bytes[at..at + 5].copy_from_slice(b"\x86\x86\x86q\xff");
    folder.write("pytorch_model.bin", bytes);
    let ran = folder.run("generate a -m .").fails(1, &["pytorch_model.bin", "malformed"]);
    assert_eq!(ran.stderr.lines().count(), 1);
}
