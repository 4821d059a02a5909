//! The families of models. Each reads its `config.json`, with transformers' defaults, and names its weights. Most start
//! from the description of GPT-2 or of Llama, and say what differs.

mod gemma3;
mod gemma4;
mod gpt2;
mod gpt_bigcode;
mod gpt_neo;
mod gpt_neox;
mod granite;
mod lfm;
mod llama;
mod mistral;
mod olmo2;
mod opt;
mod phi3;
mod qwen;
mod qwen3_5;
mod smollm3;

use super::config::Config;
use super::description::{Description, Layer};
use crate::backend::Activation;
use crate::error::Result;
use crate::kv::Window;

pub struct Family {
    pub model_type: &'static str,
    /// Its classes in transformers that we run, the usual one first.
    pub classes: &'static [&'static str],
    /// If it does not, that option ends the context.
    pub reads_sliding_window: bool,
    pub describe: fn(&mut Config) -> Result<Description>,
}

pub static FAMILIES: [Family; 22] = [
    gemma3::MULTIMODAL,
    gemma3::TEXT,
    gemma4::MULTIMODAL,
    gemma4::TEXT,
    gpt_bigcode::FAMILY,
    gpt_neo::FAMILY,
    gpt_neox::FAMILY,
    gpt2::FAMILY,
    llama::FAMILY,
    qwen::QWEN2,
    qwen::QWEN3,
    qwen3_5::MULTIMODAL,
    qwen3_5::TEXT,
    granite::GRANITE3,
    granite::GRANITE4,
    lfm::LFM2,
    lfm::LFM3,
    mistral::FAMILY,
    olmo2::FAMILY,
    opt::FAMILY,
    phi3::FAMILY,
    smollm3::FAMILY,
];

impl Description {
    /// One for each layer. A window that the context never passes is as good as none.
    fn set_windows(&mut self, windows: impl IntoIterator<Item = Window>) {
        for (layer, window) in self.layers.iter_mut().zip(windows) {
            layer.attention_mut().window = window.filter(|&tokens| tokens < self.context);
        }
    }

    /// For a family that stores each gain less 1.
    fn add_one_to_gains(&mut self) {
        self.layers
            .iter_mut()
            .flat_map(Layer::norms_mut)
            .chain(&mut self.head.norm)
            .for_each(|norm| norm.gain_offset = 1.0);
    }

    /// A seed must keep its text, so GPT-2, Llama and Qwen keep the arithmetic that they were released with: rounded
    /// embeddings, attention over an f32 cache in one sum, and `libm`'s GELU. The other families have faster ways.
    fn with_released_arithmetic(mut self) -> Self {
        self.embedding.is_rounded = true;
        for layer in &mut self.layers {
            layer.attention_mut().sums_f32_at_once = true;
            if layer.mlp.body.activation == Activation::GeluErf {
                layer.mlp.body.activation = Activation::GeluErfLibm;
            }
        }
        self
    }
}
