//! The models that may guess for a loaded one: its narrow copy, and a draft model.

use std::sync::Arc;

use super::fit::weight_bytes;
use super::processor::Processor;
use super::{Kv, LoadOptions, Runtime, Weights};
use crate::engine::Guessers;
use crate::error::{Result, byte_size, fail};
use crate::kernels::formats::Format;
use crate::text::Vocabulary;

/// Smaller weights stay in the processor's cache, where reading fewer bytes saves nothing.
const LEAST_BYTES_TO_COPY: u64 = 64 << 20;

/// The bytes of a model's narrow copy, or why it can have none. `room` is the memory that the weights leave for it.
fn narrow_copy_bytes(processor: &Processor, format: Format, parameters: usize, room: u64) -> Result<u64, String> {
    if !matches!(processor, Processor::Cpu) {
        return Err("only the CPU makes a narrower copy".into());
    }
    if format.is_integer() {
        return Err("these weights are integers already, and a narrower copy would guess too badly to pay".into());
    }
    let copy = weight_bytes(parameters, Format::Q8);
    if copy > room {
        return Err(format!("there is too little memory for a narrower copy of {}", byte_size(copy)));
    }
    Ok(copy)
}

impl Runtime {
    /// Loads the draft model, if `options` name one, and decides whether there may be a narrow copy. `free_memory` is
    /// what there was before any weights were loaded.
    pub(super) fn with_guessers(mut self, options: &LoadOptions, free_memory: usize) -> Result<Self> {
        if let Some(name) = &options.draft_model {
            let draft = self.load_draft_model(name, options)?;
            if draft.network.shape().parameters > self.network.shape().parameters {
                let [model, draft] = [&self, &draft].map(|runtime| &runtime.checkpoint.name);
                let warning = format!("the draft model {draft} is larger than {model}; swap `model` and `draft_model`");
                self.checkpoint.warnings.push(warning);
            }
            self.load_time += draft.load_time;
            self.draft_model = Some(Box::new(draft));
        }
        // The last third is for the KV cache and the activations, which must never fail for the sake of the copy.
        let room = (free_memory as u64 / 3 * 2).saturating_sub(self.all_weight_bytes());
        self.narrow_copy_bytes =
            narrow_copy_bytes(&self.processor, self.weights.format, self.network.shape().parameters, room);
        Ok(self)
    }

    /// About what the weights take, with those of the draft model and of the narrow copy that there may be.
    pub(super) fn all_weight_bytes(&self) -> u64 {
        let draft_model = self.draft_model.as_ref().map_or(0, |draft| draft.weight_bytes);
        self.weight_bytes + draft_model + self.narrow_copy_bytes.as_ref().map_or(0, |&bytes| bytes)
    }

    pub fn guessers(&self) -> Guessers {
        let ratio = |bytes: u64| bytes as f64 / self.weight_bytes.max(1) as f64;
        Guessers {
            narrow_copy: self.narrow_copy_bytes.as_ref().ok().map(|&bytes| ratio(bytes)),
            auto_makes_copy: self.weights.format == Format::F32 && self.weight_bytes >= LEAST_BYTES_TO_COPY,
            draft_model: self.draft_model.as_ref().map(|draft| (Arc::clone(&draft.network), ratio(draft.weight_bytes))),
        }
    }

    /// Loads `name` onto the same device and threads.
    fn load_draft_model(&self, name: &str, options: &LoadOptions) -> Result<Self> {
        let own_options = LoadOptions { adapter: None, tokenizer: None, kv: Kv::Auto, ..options.clone() };
        // A guess need not be exact, so on our own kernels floats are rounded to 8 bits, where they are fastest.
        let weights = |is_quantized: bool| match options.weights {
            _ if is_quantized => Weights::Auto,
            Weights::Q4 => Weights::Q4,
            _ if self.processor.has_cpu_bits() => Weights::Q8,
            weights => weights,
        };
        let draft = Self::load_one(name, &own_options, weights, Arc::clone(&self.cpu), self.processor.clone())
            .map_err(|why| why.prefixed("cannot load `draft_model`: "))?;
        let [own, other] = [self, &draft].map(|runtime| &runtime.language.vocabulary);
        if let Some(difference) = difference(own, other) {
            let [model, draft] = [self, &draft].map(|runtime| &runtime.checkpoint.name);
            fail!(
                Model,
                "the draft model {draft} has another vocabulary than {model}: {difference}; give `draft_model` a \
                 smaller model of the same family"
            );
        }
        Ok(draft)
    }
}

/// Describes the first token in which two vocabularies differ. Padding at the end is no difference.
fn difference(model: &Vocabulary, draft: &Vocabulary) -> Option<String> {
    let token = (0..model.size().max(draft.size()) as u32).find(|&token| model.bytes(token) != draft.bytes(token))?;
    let [in_draft, in_model] = [draft, model].map(|vocabulary| match vocabulary.text(&[token]) {
        text if text.is_empty() => "missing".into(),
        text => format!("{text:?}"),
    });
    Some(format!("token {token} is {in_draft} in the first and {in_model} in the second"))
}
