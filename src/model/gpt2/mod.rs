//! GPT-2 (Radford et al., 2019), with the checkpoint's own names.

mod config;

pub use config::Config;

use super::Family;
use super::ends::Ends;
use crate::backend::{Activation, Attention, Backend, Logits, Normed, Part};
use crate::checkpoint::tensors::Tensors;
use crate::error::{Result, fail};
use crate::step::Step;

pub struct Gpt2<B: Backend> {
    config: Config,
    activation: Activation,
    wpe: B::Table,
    blocks: Vec<Block<B>>,
    ends: Ends<B>,
}

struct Block<B: Backend> {
    ln_1: B::Norm,
    c_attn: B::Linear,
    attn_proj: B::Linear,
    ln_2: B::Norm,
    c_fc: B::Linear,
    mlp_proj: B::Linear,
}

impl<B: Backend> Family<B> for Gpt2<B> {
    fn forward(&self, b: &B, cache: &mut B::Cache, step: &Step) -> Result<Option<Logits>> {
        let every_row: Vec<_> = (0..step.tokens.len()).collect();
        b.begin(Part::Embedding)?;
        let mut x = b.embed(&[(self.ends.embeddings(), &step.tokens), (&self.wpe, &step.positions)])?; // [tokens, width]
        for (layer, block) in self.blocks.iter().enumerate() {
            b.begin(Part::Qkv)?;
            let qkv = b.project_qkv(&block.c_attn, Normed(&block.ln_1, &x), None, (cache, layer))?; // [tokens, 3 width]
            // In the last layer, a row that needs no logits has nothing more to give than its keys and values.
            let rows = if layer + 1 == self.blocks.len() { &step.logit_rows } else { &every_row };
            if rows.is_empty() {
                return Ok(None);
            }

            b.begin(Part::Attention)?;
            let scale = self.config.attention_scale(layer);
            let mixed = b.attend(cache, Attention { step, layer, scale, rows }, qkv)?; // [tokens, width]

            b.begin(Part::AttentionOutput)?;
            x = b.select(x, rows)?;
            b.project_onto(&block.attn_proj, mixed, &mut x)?;

            b.begin(Part::Mlp)?;
            let hidden = b.project(&block.c_fc, Normed(&block.ln_2, &x), self.activation)?; // [tokens, 4 width]
            b.project_onto(&block.mlp_proj, hidden, &mut x)?;
        }
        self.ends.logits(b, &x, step).map(Some) // [logit rows, vocabulary]
    }
}

impl<B: Backend> Gpt2<B> {
    pub fn load(config: &Config, backend: &B, tensors: &Tensors) -> Result<Self> {
        let (width, inner) = (config.n_embd, config.inner_width());
        let prefix = if tensors.contains("transformer.wpe.weight") { "transformer." } else { "" };
        let surplus = format!("{prefix}h.{}.ln_1.weight", config.n_layer);
        if tensors.contains(&surplus) {
            fail!(Model, "the weights have {surplus}, but config.json says that n_layer is {}", config.n_layer);
        }
        let get = |name: &str, part: &str, shape: &[usize]| tensors.get(&format!("{prefix}{name}.{part}"), shape);
        let norm = |name: &str| {
            backend.load_norm(
                get(name, "weight", &[width])?,
                Some(get(name, "bias", &[width])?),
                config.layer_norm_epsilon,
            )
        };
        let linear = |name: &str, inputs: usize, outputs: usize| {
            let (weights, layout) = tensors.get_inputs_first(&format!("{prefix}{name}.weight"), inputs, outputs)?;
            backend.load_linear(weights, layout, Some(get(name, "bias", &[outputs])?))
        };

        let embeddings = (&*format!("{prefix}wte.weight"), config.tie_word_embeddings);
        let ends = Ends::load(backend, tensors, config.shape(), embeddings, norm("ln_f")?)?;
        let block = |layer: usize| {
            Ok(Block {
                ln_1: norm(&format!("h.{layer}.ln_1"))?,
                c_attn: linear(&format!("h.{layer}.attn.c_attn"), width, 3 * width)?,
                attn_proj: linear(&format!("h.{layer}.attn.c_proj"), width, width)?,
                ln_2: norm(&format!("h.{layer}.ln_2"))?,
                c_fc: linear(&format!("h.{layer}.mlp.c_fc"), width, inner)?,
                mlp_proj: linear(&format!("h.{layer}.mlp.c_proj"), inner, width)?,
            })
        };
        let blocks = (0..config.n_layer).map(block).collect::<Result<_>>()?;
        let wpe = backend.load_exact_table(get("wpe", "weight", &[config.n_positions, width])?)?;
        Ok(Self { config: config.clone(), activation: config.activation()?, wpe, blocks, ends })
    }
}
