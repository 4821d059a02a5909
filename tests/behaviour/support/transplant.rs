//! Saves DistilGPT-2 as a checkpoint of another family that computes the same.

use std::collections::HashMap;
use std::fs;
use std::path::Path;

use candle_core::{Device, Result, Tensor};
use serde_json::{Value, json};

type Tensors = HashMap<String, Tensor>;

/// Its tensors without their prefix, and with the outputs of each matrix first.
fn read(folder: &Path) -> Result<Tensors> {
    let tensors = candle_core::safetensors::load(folder.join("model.safetensors"), &Device::Cpu)?;
    let tensor = |(name, tensor): (String, Tensor)| {
        let is_matrix = name.contains(".c_") && name.ends_with(".weight");
        Ok((name.replace("transformer.", ""), if is_matrix { tensor.t()?.contiguous()? } else { tensor }))
    };
    tensors.into_iter().filter(|(name, _)| !name.ends_with(".attn.bias")).map(tensor).collect()
}

fn save(from: &Path, to: &Path, tensors: &Tensors, mut config: Value) -> Result<()> {
    let shared = json!({
        "vocab_size": 50257, "max_position_embeddings": 1024, "num_hidden_layers": 6, "activation_function": "gelu_new",
        "bos_token_id": 50256, "eos_token_id": 50256,
    });
    config.as_object_mut().unwrap().extend(shared.as_object().unwrap().clone());
    fs::write(to.join("config.json"), config.to_string())?;
    fs::copy(from.join("tokenizer.json"), to.join("tokenizer.json"))?;
    candle_core::safetensors::save(tensors, to.join("model.safetensors"))
}

pub fn as_starcoder(from: &Path, to: &Path) -> Result<()> {
    let mut tensors = read(from)?;
    for (_, tensor) in tensors.iter_mut().filter(|(name, _)| name.contains("c_attn")) {
        *tensor = tensor.reshape((3, 12, ()))?.transpose(0, 1)?.reshape(tensor.shape())?;
    }
    save(from, to, &tensors, json!({"model_type": "gpt_bigcode", "multi_query": false}))
}

pub fn as_opt(from: &Path, to: &Path) -> Result<()> {
    let words = [
        ("h.", "layers."),
        ("wte", "embed_tokens"),
        ("wpe", "embed_positions"),
        ("ln_1", "self_attn_layer_norm"),
        ("ln_2", "final_layer_norm"),
        ("ln_f", "final_layer_norm"),
        ("attn.c_proj", "self_attn.out_proj"),
        ("mlp.c_fc", "fc1"),
        ("mlp.c_proj", "fc2"),
    ];
    let mut tensors = Tensors::new();
    for (name, tensor) in read(from)? {
        let name = words.iter().fold(format!("decoder.{name}"), |name, (gpt2, opt)| name.replace(gpt2, opt));
        if name.contains("c_attn") {
            let names = ["q", "k", "v"].map(|part| name.replace("attn.c_attn", &format!("self_attn.{part}_proj")));
            tensors.extend(names.into_iter().zip(tensor.chunk(3, 0)?));
        } else if name.contains("embed_positions") {
            tensors.insert(name, tensor.pad_with_zeros(0, 2, 0)?);
        } else {
            tensors.insert(name, tensor);
        }
    }
    save(from, to, &tensors, json!({"model_type": "opt"}))
}
