//! Undoes what llama.cpp's converter did to a model's tensors.

use super::Gguf;
use super::family::in_layer;
use crate::checkpoint::tensors::Tensor;

impl Gguf {
    /// The tensors that the converter joined into this one, by their names in GGUF, or else itself.
    pub(super) fn split(&self, name: &str, tensor: Tensor) -> Vec<(String, Tensor)> {
        let rows = tensor.shape[0];
        let gates = self.count("ssm.inner_size").unwrap_or(0);
        let (layer, first, second, cut) = match in_layer(name).filter(|_| self.architecture() == "qwen35") {
            Some((layer, "attn_qkv_gate.weight")) => (layer, "attn_qkv", "attn_gate", rows.saturating_sub(gates)),
            Some((layer, "ssm_beta_alpha.weight")) => (layer, "ssm_beta", "ssm_alpha", rows / 2),
            _ => return vec![(name.into(), tensor)],
        };
        let part = |(module, rows)| (format!("blk.{layer}.{module}.weight"), tensor.clone().rows(rows));
        [(first, 0..cut), (second, cut..rows)].map(part).into()
    }

    /// Whether the converter transposed the matrix that transformers calls `name`.
    pub(super) fn is_transposed(&self, name: &str) -> bool {
        self.architecture() == "gpt2" && name.contains(".c_") && name.ends_with(".weight")
    }

    /// Undoes what else the converter did to the tensor that transformers calls `name`.
    pub(super) fn as_before_conversion(&self, name: &str, tensor: Tensor) -> Tensor {
        let (rows, head_size) = (tensor.shape[0], self.head_size().unwrap_or(0).max(1));
        // If the rows do not fit the heads, the model is refused for its configuration or its shapes.
        let regrouped = |tensor: Tensor, axes: [usize; 3]| {
            let stretch = axes.iter().try_fold(1usize, |rows, &axis| rows.checked_mul(axis));
            if stretch.is_some_and(|stretch| rows.is_multiple_of(stretch)) { tensor.regrouped(axes) } else { tensor }
        };
        let changed = |tensor: Tensor, change: fn(f32) -> f32| match tensor.shape[..] {
            [_] => Tensor::from_values(tensor.to_vec().into_iter().map(change).collect(), &tensor.shape),
            _ => tensor,
        };
        let is_convolution = name.ends_with(".conv.weight") || name.ends_with(".conv1d.weight");
        match self.architecture() {
            // It interleaved the two halves of each head.
            "llama" | "granite" | "smollm3" if name.contains(".q_proj.") || name.contains(".k_proj.") => {
                regrouped(tensor, [head_size / 2, 2, 1])
            }
            // It put all queries first, then all keys, then all values.
            "gptneox" if name.contains(".query_key_value.") => regrouped(tensor, [3, rows / head_size / 3, head_size]),
            // It added 1 to each gain.
            "gemma3" | "qwen35" if name.ends_with("norm.weight") && !name.contains(".linear_attn.") => {
                changed(tensor, |gain| gain - 1.0)
            }
            // It stored the negated rates of decay, and not their logarithms.
            "qwen35" if name.ends_with(".A_log") => changed(tensor, |rate| libm::logf(-rate)),
            // It dropped the middle axis of a convolution's weights.
            _ if is_convolution && tensor.shape.len() == 2 => {
                Tensor::from_values(tensor.to_vec(), &[rows, 1, tensor.shape[1]])
            }
            _ => tensor,
        }
    }
}
