//! The Llama family of candle-transformers, as a second oracle and a baseline for speed.

use nextok::internal::checkpoint::Files;

use candle_core::{DType, Device, Tensor};
use candle_nn::VarBuilder;
use candle_transformers::models::{llama, qwen2, qwen3};
use serde_json::{Value, json};

/// Takes tokens and the position of the first, and gives the last one's logits. Position 0 starts a new sequence.
pub type Baseline = Box<dyn FnMut(&[u32], usize) -> Vec<f32>>;
type Forward = Box<dyn FnMut(&Tensor, usize) -> Tensor>;

pub fn load_baseline(files: &Files) -> Baseline {
    let (config, weights) = (files.config.as_ref().unwrap(), &files.weights);
    let tensors = weights.iter().flat_map(|file| candle_core::safetensors::load(file, &Device::Cpu).unwrap());
    let weights = VarBuilder::from_tensors(tensors.collect(), DType::F32, &Device::Cpu);
    // It knows only the older spelling of these.
    let mut json: Value = serde_json::from_slice(&std::fs::read(config).unwrap()).unwrap();
    if let Some(rope) = json.get("rope_parameters").cloned() {
        (json["rope_theta"], json["rope_scaling"], json["sliding_window"]) =
            (rope["rope_theta"].clone(), rope, json!(1 << 20));
    }
    let mut forward: Forward = match json["model_type"].as_str().unwrap() {
        "llama" => {
            let config = serde_json::from_value::<llama::LlamaConfig>(json).unwrap().into_config(false);
            let (model, empty) = (
                llama::Llama::load(weights, &config).unwrap(),
                llama::Cache::new(true, DType::F32, &config, &Device::Cpu).unwrap(),
            );
            let mut cache = empty.clone();
            Box::new(move |tokens, position| {
                if position == 0 {
                    cache = empty.clone();
                }
                model.forward(tokens, position, &mut cache).unwrap()
            })
        }
        "qwen2" => {
            let mut model = qwen2::ModelForCausalLM::new(&serde_json::from_value(json).unwrap(), weights).unwrap();
            Box::new(move |tokens, position| {
                (position == 0).then(|| model.clear_kv_cache());
                model.forward(tokens, position).unwrap()
            })
        }
        _ => {
            let mut model = qwen3::ModelForCausalLM::new(&serde_json::from_value(json).unwrap(), weights).unwrap();
            Box::new(move |tokens, position| {
                (position == 0).then(|| model.clear_kv_cache());
                model.forward(tokens, position).unwrap()
            })
        }
    };
    Box::new(move |tokens, position| {
        let tokens = Tensor::new(tokens, &Device::Cpu).unwrap().unsqueeze(0).unwrap();
        forward(&tokens, position).flatten_all().unwrap().to_vec1().unwrap()
    })
}
