//! Checkpoints that are too large to keep, with random weights that are the same on every run.

use safetensors::Dtype;
use serde_json::json;

use super::folder::{Folder, TensorMap, WEIGHTS};
use super::noise;

const VOCABULARY: usize = 331;

/// Gains lie near 1, and a matrix keeps the size of its inputs. `inputs_axis` is the axis that is summed over.
fn save(folder: &Folder, shapes: Vec<(String, Vec<usize>)>, inputs_axis: usize) {
    let tensor = |(seed, (name, shape)): (u64, (String, Vec<usize>))| {
        let (centre, scale) = match shape[..] {
            [_] => (if name.ends_with("weight") { 1.0 } else { 0.0 }, 0.25),
            _ => (0.0, 2.0 / (shape[if shape[0] == VOCABULARY { 1 } else { inputs_axis }] as f32).sqrt()),
        };
        let values = noise(seed, shape.iter().product()).into_iter().map(|value| centre + scale * value).collect();
        (name, (shape, values))
    };
    folder.save_tensors(WEIGHTS, &(0..).zip(shapes).map(tensor).collect::<TensorMap>(), Dtype::F32);
}

/// With tiny-gpt2's tokenizer.
pub fn gpt2(hidden_size: usize, inner_size: usize, heads: usize, layers: usize) -> Folder {
    let folder = Folder::copy_of("tiny-gpt2");
    folder.amend(
        "config.json",
        json!({"n_embd": hidden_size, "n_inner": inner_size, "n_head": heads, "n_layer": layers}),
    );
    let mut parts = vec![("ln_f".to_owned(), vec![hidden_size])];
    for layer in 0..layers {
        let own = [
            ("ln_1", vec![hidden_size]),
            ("attn.c_attn", vec![hidden_size, 3 * hidden_size]),
            ("attn.c_proj", vec![hidden_size, hidden_size]),
            ("ln_2", vec![hidden_size]),
            ("mlp.c_fc", vec![hidden_size, inner_size]),
            ("mlp.c_proj", vec![inner_size, hidden_size]),
        ];
        parts.extend(own.map(|(name, shape)| (format!("h.{layer}.{name}"), shape)));
    }
    let mut shapes =
        vec![("wte.weight".into(), vec![VOCABULARY, hidden_size]), ("wpe.weight".into(), vec![128, hidden_size])];
    for (name, shape) in parts {
        shapes.push((format!("{name}.bias"), vec![*shape.last().unwrap()]));
        shapes.push((format!("{name}.weight"), shape));
    }
    save(&folder, shapes, 0);
    folder
}

/// One layer with heads of 64 and two of keys and values, a context of 512, and tiny-qwen3's tokenizer.
pub fn qwen3(hidden_size: usize, inner_size: usize, heads: usize) -> Folder {
    let folder = Folder::copy_of("tiny-qwen3");
    let sizes = json!({
        "hidden_size": hidden_size, "intermediate_size": inner_size, "num_attention_heads": heads, "head_dim": 64,
        "num_hidden_layers": 1, "layer_types": null, "max_position_embeddings": 512, "tie_word_embeddings": true,
    });
    folder.amend("config.json", sizes);
    let shapes = [
        ("embed_tokens", vec![VOCABULARY, hidden_size]),
        ("norm", vec![hidden_size]),
        ("layers.0.input_layernorm", vec![hidden_size]),
        ("layers.0.self_attn.q_proj", vec![heads * 64, hidden_size]),
        ("layers.0.self_attn.k_proj", vec![2 * 64, hidden_size]),
        ("layers.0.self_attn.v_proj", vec![2 * 64, hidden_size]),
        ("layers.0.self_attn.q_norm", vec![64]),
        ("layers.0.self_attn.k_norm", vec![64]),
        ("layers.0.self_attn.o_proj", vec![hidden_size, heads * 64]),
        ("layers.0.post_attention_layernorm", vec![hidden_size]),
        ("layers.0.mlp.gate_proj", vec![inner_size, hidden_size]),
        ("layers.0.mlp.up_proj", vec![inner_size, hidden_size]),
        ("layers.0.mlp.down_proj", vec![hidden_size, inner_size]),
    ];
    save(&folder, shapes.map(|(name, shape)| (format!("model.{name}.weight"), shape)).into(), 1);
    folder
}
