//! What is particular to the Llama family: its options, its vocabularies, and a second oracle.

use nextok::internal::backend::candle::{Accelerator, CandleBackend};
use nextok::internal::backend::cpu::CpuBackend;
use nextok::internal::backend::{Backend, Layout};
use nextok::internal::checkpoint::tensors::Tensor;
use nextok::internal::kernels::Cpu;
use nextok::internal::kernels::formats::Format;
use nextok::internal::model::Architecture;
use nextok::{LoadOptions, Weights};
use serde_json::json;

use crate::support::baseline::load_baseline;
use crate::support::folder::Folder;
use crate::support::inside::Inside;
use crate::support::{assert_close, assert_mentions, best_isa, fixture, last_logits, load, noise};

const TOKENS: [u32; 7] = [1, 300, 17, 280, 330, 5, 299];

#[test]
fn logits_match_candle_transformers() {
    for name in ["tiny-llama", "tiny-qwen2", "tiny-qwen3"] {
        let (runtime, tokens) = (load(&fixture(name), LoadOptions::default(), best_isa()), TOKENS.repeat(9));
        let mut theirs = load_baseline(&runtime.checkpoint.place().files);
        assert_close(&last_logits(&runtime, &tokens), &theirs(&tokens, 0), 1e-4);
    }
}

#[test]
fn shards_of_bf16_stay_16_bits_and_every_parameter_is_counted() {
    for name in ["tiny-llama", "odd-llama", "tiny-qwen2", "tiny-qwen3"] {
        let [stored, widened] = [Weights::Auto, Weights::F32]
            .map(|weights| load(&fixture(name), LoadOptions::default().weights(weights), best_isa()));
        assert_eq!((stored.weights.name, last_logits(&stored, &TOKENS)), ("bf16", last_logits(&widened, &TOKENS)));
        let files = &stored.checkpoint.place().files;
        let tensors = files
            .weights
            .iter()
            .flat_map(|file| candle_core::safetensors::load(file, &candle_core::Device::Cpu).unwrap());
        assert_eq!(
            Architecture::of(&stored.checkpoint.source.config().unwrap()).unwrap().parameters(),
            tensors.map(|(_, tensor)| tensor.elem_count()).sum::<usize>()
        );
    }
    assert!(fixture("tiny-qwen3/model.safetensors.index.json").exists());
}

#[test]
fn the_older_spelling_of_rope_gives_the_same_logits() {
    let folder = Folder::copy_of("odd-llama");
    let expected = last_logits(&folder.load().unwrap(), &TOKENS);
    folder.amend(
        "config.json",
        json!({"rope_parameters": null, "rope_theta": 50, "rope_scaling": {"type": "linear", "factor": 2}}),
    );
    assert_eq!(last_logits(&folder.load().unwrap(), &TOKENS), expected);
}

#[test]
fn what_we_lack_is_refused_by_name_with_what_we_have() {
    let cases = [
        (json!({"model_type": "falcon"}), &["falcon", "gpt2, llama, qwen2, qwen3"][..]),
        (json!({"rope_parameters": {"rope_type": "xpos", "factor": 4}}), &["xpos", "llama3"]),
        (json!({"rope_parameters": {"rope_type": "llama3"}}), &["llama3", "factors"]),
        (json!({"rope_parameters": {"rope_theta": 0}}), &["rope_theta"]),
        (
            json!({"partial_rotary_factor": 0.5, "rope_scaling": {"type": "linear", "factor": 2}}),
            &["partial_rotary_factor"],
        ),
        (json!({"rope_parameters": {"full_attention": {"rope_theta": 5}}}), &["rope_parameters"]),
        (json!({"is_causal": false}), &["is_causal"]),
        (json!({"per_layer_config": {"0": {"rms_norm_eps": 1}}}), &["per_layer_config"]),
        (json!({"architectures": ["MyModel"], "auto_map": {"AutoModel": "my.MyModel"}}), &["MyModel", "auto_map"]),
        (json!({"layer_types": ["full_attention", "sliding_attention"]}), &["sliding_attention"]),
        (json!({"architectures": ["Qwen2ForSequenceClassification"]}), &["does not generate"]),
        (json!({"num_key_value_heads": 3}), &["num_key_value_heads"]),
        (json!({"num_attention_heads": 0}), &["num_attention_heads"]),
        (json!({"num_hidden_layers": 1}), &["num_hidden_layers"]),
        (json!({"hidden_act": "xielu"}), &["xielu", "silu"]),
    ];
    for (members, mentions) in cases {
        let folder = Folder::copy_of("tiny-qwen2");
        folder.amend("config.json", members);
        assert_mentions(folder.load_error(), mentions);
    }
}

#[test]
fn sentencepiece_keeps_a_leading_space_and_joins_bytes() {
    let folder = Folder::copy_of("tiny-llama");
    let (runtime, text) = (folder.load().unwrap(), "the lamp ☕\n é");
    assert_eq!(runtime.language.vocabulary.text(&runtime.encode(text).unwrap()), format!("<s> {text}"));
    let the = runtime.encode("the").unwrap()[1];
    assert_eq!(folder.run(&format!("generate Good -m . -n 2 --logit-bias {the}=99")).ok(), " the the\n");
}

#[test]
fn a_text_gets_exactly_one_start_token() {
    let folder = Folder::copy_of("tiny-llama");
    folder.amend("tokenizer_config.json", json!({"add_bos_token": true}));
    let runtime = folder.load().unwrap();
    for tokens in [runtime.encode("a"), runtime.chat_tokens(&[nextok::Message::user("a")])].map(Result::unwrap) {
        assert_eq!((tokens[0], tokens.iter().filter(|&&token| token == 1).count()), (1, 1));
    }
}

#[test]
fn an_input_with_large_weights_does_not_coarsen_its_neighbours_at_four_bits() {
    fn error<B: Backend>(backend: B, read: impl Fn(B::Rows) -> Vec<f32>) -> f32 {
        let (mut weights, mut x) = (noise(1, 50 * 64), noise(2, 64));
        weights.iter_mut().step_by(32).for_each(|weight| *weight *= 10.0);
        x.iter_mut().step_by(32).for_each(|value| *value /= 10.0);
        let linear =
            backend.load_linear(Tensor::from_values(weights.clone(), &[50, 64]), Layout::OutputsFirst, None).unwrap();
        let mut y = backend.rows_from(vec![0.0; 50], 50).unwrap();
        backend.project_onto(&linear, backend.rows_from(x.clone(), 64).unwrap(), &mut y).unwrap();
        let got = read(y);
        let exact = weights.chunks(64).map(|row| row.iter().zip(&x).map(|(weight, value)| weight * value).sum::<f32>());
        (got.iter().zip(exact).map(|(got, exact)| (got - exact).powi(2)).sum::<f32>() / 50.0).sqrt()
    }
    // Sixteen levels over -1 to 1 give 0.18 here. Stretched by the large input they would give 0.55.
    let cpu = CpuBackend::new(Cpu::new(best_isa(), 1).unwrap().into(), Format::Q4);
    assert!(error(cpu, |rows| rows.as_ref().to_vec()) < 0.25);
    assert!(error(CandleBackend::new(Accelerator::cpu(), Format::Q4), |rows| rows.to_vec2().unwrap().concat()) < 0.25);
}

#[test]
fn a_continuation_gains_no_space_and_keeps_its_own() {
    for name in ["tiny-llama", "odd-llama", "tiny-qwen2"] {
        let runtime = Folder::copy_of(name).load().unwrap();
        for text in ["mp", " the light", "\n\n a", "é"] {
            let tokens = runtime.tokenizer.encode_continuation(text).unwrap();
            assert_eq!(runtime.language.vocabulary.text(&tokens), text, "{name}");
        }
    }
}
