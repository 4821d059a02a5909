//! GPT-2 (Radford et al., 2019), with the checkpoint's own names.

mod config;

pub use config::Config;

use super::Family;
use crate::backend::{Activation, Attention, Backend, Layout, Logits};
use crate::checkpoint::tensors::Tensors;
use crate::error::{Result, fail};
use crate::step::Step;

const HEAD: &str = "lm_head.weight";

pub struct Gpt2<B: Backend> {
    config: Config,
    activation: Activation,
    /// `None` when the head's vectors are also the embeddings.
    wte: Option<B::Table>,
    wpe: B::Table,
    blocks: Vec<Block<B>>,
    ln_f: B::Norm,
    lm_head: B::Table,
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
        let wte = self.wte.as_ref().unwrap_or(&self.lm_head);
        let mut x = b.embed(&[(wte, &step.tokens), (&self.wpe, &step.positions)])?; // [tokens, width]
        for (layer, block) in self.blocks.iter().enumerate() {
            // In the last layer, a row that needs no logits has nothing more to give than its keys and values.
            let rows = if layer + 1 == self.blocks.len() { &step.logit_rows } else { &every_row };
            let qkv = b.project(&block.c_attn, &b.norm(&block.ln_1, &x)?, Activation::Identity)?; // [tokens, 3 width]
            let mixed =
                b.attend(cache, Attention { step, layer, scale: self.config.attention_scale(layer), rows }, qkv)?;
            if rows.is_empty() {
                return Ok(None);
            }
            x = b.select(x, rows)?;
            b.project_onto(&block.attn_proj, mixed, &mut x)?;

            let hidden = b.project(&block.c_fc, &b.norm(&block.ln_2, &x)?, self.activation)?; // [tokens, 4 width]
            b.project_onto(&block.mlp_proj, hidden, &mut x)?;
        }
        b.logits(&self.lm_head, &b.norm(&self.ln_f, &x)?, step.only_best).map(Some) // [logit rows, vocabulary]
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
            backend.load_layer_norm(
                get(name, "weight", &[width])?,
                get(name, "bias", &[width])?,
                config.layer_norm_epsilon,
            )
        };
        let linear = |name: &str, inputs: usize, outputs: usize| {
            let (weights, bias) = (get(name, "weight", &[inputs, outputs])?, get(name, "bias", &[outputs])?);
            backend.load_linear(weights, Layout::InputsFirst, Some(bias))
        };

        // Tied tables may be saved under either name or both. If both are there and differ, transformers unties them.
        let (table, tied) = ([config.vocab_size, width], config.tie_word_embeddings);
        let has_wte = tensors.contains(&format!("{prefix}wte.weight"));
        let (head, wte) = match (tied, tensors.contains(HEAD), has_wte) {
            (true, false, _) => (get("wte", "weight", &table)?, None),
            (true, true, false) => (tensors.get(HEAD, &table)?, None),
            _ => (tensors.get(HEAD, &table)?, Some(get("wte", "weight", &table)?)),
        };
        let wte = wte.filter(|wte| !(tied && wte.equals(&head))).map(|wte| backend.load_table(wte)).transpose()?;
        let ln_f = norm("ln_f")?;
        let lm_head = backend.load_head(head, &ln_f, wte.is_none())?;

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
        Ok(Self { config: config.clone(), activation: config.activation()?, wte, wpe, blocks, ln_f, lm_head })
    }
}
