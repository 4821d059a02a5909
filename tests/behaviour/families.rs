//! What is particular to the families after GPT-2, Llama and Qwen. `reference.rs` holds them to transformers.

use nextok::internal::backend::KvFormat;
use nextok::internal::backend::candle::Accelerator;
use nextok::internal::backend::cpu::CpuBackend;
use nextok::internal::checkpoint::config::Document;
use nextok::internal::model::Architecture;
use nextok::internal::runtime::Runtime;
use nextok::internal::runtime::processor::Processor;
use nextok::internal::score::Damage;
use nextok::{Device, Kv, LoadOptions, Model, Request, Result, Weights};
use serde_json::{Map, Value, json};

use crate::support::answers::recorded;
use crate::support::folder::{Folder, WEIGHTS};
use crate::support::sequence::Sequence;
use crate::support::{LATER_FAMILIES, assert_mentions, best_isa, fixture, last_logits, load, settings};

fn tokens() -> Vec<u32> {
    (0..50).map(|index| (index * index * 7 + index) % 331).collect()
}

fn architecture(config: &Value) -> Result<Architecture> {
    Architecture::of(&Document { path: "config.json".into(), json: config.as_object().unwrap().clone() })
}

fn config_of(name: &str) -> Value {
    serde_json::from_slice(&std::fs::read(fixture(name).join("config.json")).unwrap()).unwrap()
}

#[test]
fn published_configs_have_the_sizes_that_transformers_gives_them() {
    let published: Map<String, Value> = recorded("published");
    assert!(published.len() > 10);
    for (name, facts) in &published {
        match (&name[..], architecture(&facts["config"])) {
            ("gemma-4-26B-A4B-it", refused) => assert_mentions(refused.err().unwrap(), &["mixture of experts"]),
            ("granite-4.0-h-350m", refused) => assert_mentions(refused.err().unwrap(), &["Mamba"]),
            (_, model) => {
                let model = model.unwrap_or_else(|why| panic!("{name}: {why}"));
                assert_eq!(
                    (json!(model.parameters()), model.warnings()),
                    (facts["parameters"].clone(), &[][..]),
                    "{name}"
                );
            }
        }
    }
}

#[test]
fn only_the_layers_without_a_window_make_the_cache_grow() {
    let published: Value = recorded("published");
    // Layers that store keys and values and have no window, times their heads, times the size of a head.
    for (name, elements) in [("gemma-3-270m", 3 * 256), ("gemma-3-4b-it", 5 * 4 * 256), ("gemma-4-E2B-it", 3 * 512)] {
        let cache = architecture(&published[name]["config"]).unwrap().shape(KvFormat::F16).cache;
        let bytes = |tokens| cache.groups.blocks_for(tokens) * cache.bytes_per_block();
        assert_eq!(bytes(8192) - bytes(4096), 4096 * 2 * elements * 2, "{name}");
    }
}

#[test]
fn every_parameter_of_the_text_model_is_counted() {
    for name in LATER_FAMILIES {
        let tensors = Folder::copy_of(name).tensors();
        let of_text = tensors
            .iter()
            .filter(|(name, _)| !["vision", "visual", "multi_modal"].iter().any(|part| name.contains(part)));
        let stored: usize = of_text.map(|(_, (_, values))| values.len()).sum();
        assert_eq!(architecture(&config_of(name)).unwrap().parameters(), stored, "{name}");
    }
}

#[test]
fn what_a_family_lacks_is_refused_by_name() {
    let cases = [
        (
            "tiny-mistral",
            json!({"model_type": "mixtral", "num_local_experts": 8}),
            &["mixtral", "mixture of experts"][..],
        ),
        (
            "tiny-mistral",
            json!({"model_type": "llama4", "text_config": {"num_local_experts": 8}}),
            &["mixture of experts"],
        ),
        ("tiny-mistral", json!({"layer_types": ["full_attention"]}), &["layer_types", "num_hidden_layers"]),
        ("tiny-mistral", json!({"layer_types": ["conv", "full_attention"]}), &["conv"]),
        ("tiny-granite4", json!({"num_local_experts": 4}), &["mixture of experts"]),
        ("tiny-granite", json!({"logits_scaling": 0}), &["logits_scaling"]),
        ("tiny-gemma3", json!({"use_bidirectional_attention": true}), &["use_bidirectional_attention"]),
        ("tiny-gemma3", json!({"hidden_activation": "xielu"}), &["hidden_activation", "xielu"]),
        ("tiny-gemma3", json!({"query_pre_attn_scalar": -4}), &["query_pre_attn_scalar"]),
        ("multimodal-gemma3", json!({"quantization_config": {"bits": 4}}), &["quantization_config"]),
        ("multimodal-gemma3", json!({"architectures": ["Gemma3ForSequenceClassification"]}), &["does not generate"]),
        ("tiny-gemma4", json!({"use_bidirectional_attention": "all"}), &["use_bidirectional_attention"]),
        ("tiny-gemma4", json!({"num_kv_shared_layers": 3}), &["num_kv_shared_layers"]),
        ("tiny-gemma4", json!({"per_layer_config": {"2": {"head_dim": 16}}}), &["per_layer_config"]),
        ("tiny-gemma4", json!({"per_layer_config": {"2": {"rms_norm_eps": 1}}}), &["per_layer_config", "rms_norm_eps"]),
        ("tiny-gemma4", json!({"vocab_size_per_layer_input": 300}), &["vocab_size_per_layer_input"]),
        (
            "tiny-phi3",
            json!({"rope_parameters": {"rope_type": "longrope", "short_factor": [1]}}),
            &["long_factor", "3 numbers"],
        ),
        (
            "tiny-gemma4",
            json!({"rope_parameters": {"full_attention": {"rope_type": "x", "partial_rotary_factor": 0.5}}}),
            &["rope_type"],
        ),
        ("tiny-gpt-neox", json!({"rope_parameters": null, "rotary_pct": 2}), &["rotary_pct"]),
        ("tiny-gpt-neo", json!({"attention_layers": ["global", "sparse"]}), &["attention_layers", "sparse"]),
        ("tiny-lfm2", json!({"layer_types": ["conv", "conv", "conv"]}), &["no layer with attention"]),
        ("tiny-lfm2", json!({"layer_types": ["conv", "mamba", "conv"]}), &["layer_types", "mamba"]),
        ("tiny-lfm2", json!({"conv_L_cache": 1}), &["conv_L_cache", "at least 2"]),
        ("tiny-lfm2", json!({"conv_L_cache": 4}), &["conv.conv.weight", "shape"]),
        ("tiny-lfm2", json!({"model_type": "lfm2_moe", "num_experts": 8}), &["mixture of experts"]),
        ("tiny-lfm3", json!({"sliding_window": null}), &["sliding_window"]),
        ("tiny-lfm3", json!({"rope_parameters": {"rope_theta": 5}}), &["rope_parameters", "sliding_attention"]),
        ("tiny-qwen35", json!({"linear_num_key_heads": 3}), &["linear_num_value_heads", "multiple"]),
        ("multimodal-qwen35", json!({"architectures": ["Qwen3_5ForTokenClassification"]}), &["does not generate"]),
        ("tiny-gpt-neo", json!({"num_layers": 1}), &["num_layers", "transformer.h.1."]),
    ];
    for (name, members, mentions) in cases {
        let folder = Folder::copy_of(name);
        folder.amend("config.json", members);
        assert_mentions(folder.load_error(), mentions);
    }
}

/// Liquid AI's own files have the older names.
#[test]
fn lfm2_is_read_by_its_older_options_too() {
    let folder = Folder::copy_of("tiny-lfm2");
    let expected = last_logits(&folder.load().unwrap(), &tokens());
    let older = json!({"layer_types": null, "block_ff_dim": 36, "intermediate_size": 99, "tie_embedding": true});
    folder.amend("config.json", older);
    folder.amend("config.json", json!({"tie_word_embeddings": false, "rope_parameters": null, "rope_theta": 1e6}));
    assert_eq!(last_logits(&folder.load().unwrap(), &tokens()), expected);
}

#[test]
fn any_value_of_any_option_is_refused_or_runs() {
    let values =
        [json!(null), json!(0), json!(1), json!(-1), json!(u64::MAX), json!(1e30), json!("a"), json!([]), json!({})];
    for name in LATER_FAMILIES {
        let (config, runtime) = (config_of(name), load(&fixture(name), LoadOptions::default(), best_isa()));
        let tensors = runtime.checkpoint.source.tensors().unwrap();
        for (option, value) in
            config.as_object().unwrap().keys().flat_map(|key| values.iter().map(move |value| (key, value)))
        {
            let mut changed = config.clone();
            changed[option] = value.clone();
            let backend = CpuBackend::new(runtime.cpu.clone(), runtime.weights.format);
            if let Ok(network) = architecture(&changed).and_then(|model| model.load(backend, &tensors, KvFormat::F32)) {
                let step = Sequence::new(&network.shape().cache.groups).step(&[3], 1);
                let logits = network.start(usize::MAX)(&step).unwrap();
                assert_eq!((*logits).as_ref().len(), 331, "{name} with {option} {value}");
            }
        }
    }
}

#[test]
fn the_weights_are_found_under_each_name_that_they_are_published_with() {
    let cases = [
        ("odd-opt", "model.decoder.", "decoder."),
        ("tiny-gpt-neox", "embed_out.", "lm_head."),
        ("tiny-gpt-neox", "gpt_neox.", ""),
        ("multimodal-gemma3", "language_model.model.", "model.language_model."),
        ("multimodal-gemma4", "model.language_model.", "language_model.model."),
        ("multimodal-qwen35", "model.language_model.", "model."),
        ("tiny-lfm3", "model.layers.1.self_attn.gate_proj.", "model.layers.1.self_attn.g_proj."),
    ];
    for (name, saved, other) in cases {
        let folder = Folder::copy_of(name);
        let expected = last_logits(&folder.load().unwrap(), &tokens());
        folder.edit_tensors(|tensors| {
            assert!(tensors.keys().any(|key| key.starts_with(saved)), "{name} has no {saved}");
            *tensors =
                std::mem::take(tensors).into_iter().map(|(key, value)| (key.replace(saved, other), value)).collect();
        });
        assert_eq!(last_logits(&folder.load().unwrap(), &tokens()), expected, "{name}");
    }
}

#[test]
fn weights_that_text_never_passes_through_are_not_read() {
    let folder = Folder::copy_of("multimodal-gemma4");
    let expected = last_logits(&folder.load().unwrap(), &tokens());
    folder.edit_tensors(|tensors| {
        let of_vision = tensors.iter_mut().filter(|(name, _)| name.contains("vision"));
        assert!(of_vision.map(|(_, (_, values))| values.fill(f32::NAN)).count() > 10);
    });
    assert_eq!(last_logits(&folder.load().unwrap(), &tokens()), expected);

    // Google's own files also have keys for the layers that share those of others.
    let folder = Folder::copy_of("tiny-gemma4");
    let expected = last_logits(&folder.load().unwrap(), &tokens());
    let unused = (vec![16, 24], vec![f32::NAN; 16 * 24]);
    folder.edit_tensors(|tensors| {
        assert_eq!(tensors.insert("model.layers.3.self_attn.k_proj.weight".into(), unused), None)
    });
    assert_eq!(last_logits(&folder.load().unwrap(), &tokens()), expected);
}

#[cfg(target_os = "linux")]
#[test]
fn a_table_that_is_only_looked_up_stays_in_its_file() {
    for (name, stays_mapped) in [("tiny-gemma4", true), ("tiny-gpt-neox", true), ("tiny-gemma3", false)] {
        let folder = Folder::copy_of(name);
        let _runtime = load(folder.path(), LoadOptions::default().weights(Weights::Q4), best_isa());
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
        assert_eq!(maps.contains(folder.path().to_str().unwrap()), stays_mapped, "{name}");
    }
}

#[cfg(unix)]
#[test]
fn a_mapped_table_survives_a_new_file_and_refuses_a_rewritten_one() {
    let request = || Request::new("The lamp").settings(settings(json!({"temperature": 0, "max_tokens": 5})));
    let [replaced, rewritten] = ["tiny-gemma4"; 2].map(Folder::copy_of);
    let file = std::fs::File::options().write(true).open(rewritten.path().join(WEIGHTS)).unwrap();
    file.set_modified(std::time::SystemTime::UNIX_EPOCH).unwrap();
    let models = [&replaced, &rewritten].map(|folder| Model::load(folder.path().to_str().unwrap()).unwrap());
    let expected = models[0].generate(request()).unwrap().choices;

    std::fs::rename(replaced.write("new", "other weights"), replaced.path().join(WEIGHTS)).unwrap();
    assert_eq!(models[0].generate(request()).unwrap().choices, expected);
    file.set_len(100).unwrap();
    assert_mentions(models[1].generate(request()).unwrap_err(), &[WEIGHTS, "changed", "load it again"]);
}

/// In Gemma, the MLP's inner values and the residual stream reach several hundred thousand, and f16 ends at 65,504.
#[test]
fn activations_beyond_the_range_of_f16_do_no_more_damage_than_small_ones() {
    let [small, large] = ["tiny-gemma3"; 2].map(Folder::copy_of);
    // Each norm undoes the factor before it, so the two models have the same logits.
    large.edit_tensors(|tensors| {
        for (name, (_, values)) in tensors.iter_mut() {
            if name.contains("up_proj") {
                values.iter_mut().for_each(|weight| *weight *= 8192.0);
            } else if name.contains("down_proj") {
                values.iter_mut().for_each(|weight| *weight *= 64.0);
            } else if name.contains("post_") {
                values.iter_mut().for_each(|gain| *gain = (*gain + 1.0) * 262_144.0 - 1.0);
            }
        }
    });
    small.edit_tensors(|tensors| {
        let after = tensors.iter_mut().filter(|(name, _)| name.contains("post_"));
        after.flat_map(|(_, (_, gains))| gains).for_each(|gain| *gain = (*gain + 1.0) * 1024.0 - 1.0);
    });
    let gpu = Processor::Candle(Accelerator::cpu_with_f16_arithmetic());
    for (weights, processor) in
        [(Weights::F16, Processor::Cpu), (Weights::Q8, Processor::Cpu), (Weights::F16, gpu.clone()), (Weights::Q8, gpu)]
    {
        let damage = |folder: &Folder| {
            let options = LoadOptions::default().weights(weights).kv(Kv::F16);
            let narrow = Runtime::load_onto(folder.path().to_str().unwrap(), &options, best_isa(), processor.clone());
            let exact = load(folder.path(), LoadOptions::default().device(Device::Cpu), best_isa());
            Damage::between(best_isa(), &last_logits(&exact, &tokens()), &last_logits(&narrow.unwrap(), &tokens())).kl
        };
        let (usual, got) = (damage(&small), damage(&large));
        assert!(got < 4.0 * usual + 1e-5, "{weights:?}: {got}, where small values give {usual}");
    }
}

#[test]
fn every_width_runs_on_both_backends() {
    for name in LATER_FAMILIES {
        let exact = last_logits(&load(&fixture(name), LoadOptions::default(), best_isa()), &tokens());
        // Random weights have no structure that survives rounding, so these bounds are far above a real model's damage.
        for (weights, most) in [(Weights::F16, 1e-4), (Weights::Q8, 0.01), (Weights::Q4, 0.5)] {
            for device in [Device::Cpu, Device::CandleCpu] {
                let runtime = load(&fixture(name), LoadOptions::default().device(device).weights(weights), best_isa());
                let damage = Damage::between(best_isa(), &exact, &last_logits(&runtime, &tokens())).kl;
                assert!(damage < most, "{name} at {weights:?} on {device:?}: {damage}");
            }
        }
    }
}
