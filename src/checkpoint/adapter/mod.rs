//! A LoRA adapter (Hu et al., 2021) as peft saves it, over any other source.
//!
//! The result is that of peft's `merge_and_unload()` in f32. The tensors that the adapter saves whole take the place of
//! the base's, and then each adapted module's weights become `W + scale * B × A`.

mod config;

use std::collections::BTreeMap;
use std::sync::Arc;

pub(super) use config::AdapterConfig;

use super::config::{Document, Json, is_on};
use super::folder::read_weights;
use super::names::{BODIES, EMBEDDINGS, embeddings_of, plain_name};
use super::place::Place;
use super::source::{SavedTokenizer, Source};
use super::tensors::{Entry, HEAD, Stored, Tensor, Tensors};
use crate::error::{Error, Result, fail, fault};

pub(super) struct Adapter {
    base: Box<dyn Source>,
    place: Arc<Place>,
    config: AdapterConfig,
    saved: Saved,
}

/// The tensors of the adapter's file.
#[derive(Default)]
struct Saved {
    /// The tensors that were saved whole, by the name of the one that each replaces.
    whole: BTreeMap<String, Tensor>,
    /// The low-rank updates, by the name of the module.
    updates: BTreeMap<String, Update>,
}

#[derive(Clone, Default)]
struct Update {
    a: Option<Tensor>,
    b: Option<Tensor>,
    bias: Option<Tensor>,
    is_embedding: bool,
}

/// The names of the tensors with a row for each token: each family's embeddings, and then the head.
fn table_names() -> impl Iterator<Item = &'static str> {
    EMBEDDINGS.into_iter().chain([HEAD])
}

impl Source for Adapter {
    /// An adapter that was trained with more tokens saves the larger tables.
    fn config(&self) -> Result<Document> {
        let mut config = self.base.config()?;
        let table = table_names().find_map(|name| self.saved.whole.get(name)?.shape.first());
        let text_model = match config.json.get_mut("text_config").and_then(|inner| inner.as_object_mut()) {
            Some(inner) => inner,
            None => &mut config.json,
        };
        text_model.extend(table.map(|&tokens| ("vocab_size".into(), tokens.into())));
        Ok(config)
    }

    fn generation_config(&self) -> Result<Option<Document>> {
        match &self.place.files.generation_config {
            Some(own) => Document::read(own).map(Some),
            None => self.base.generation_config(),
        }
    }

    fn tokenizer(&self) -> Result<SavedTokenizer<'_>> {
        self.place.files.tokenizer.as_ref().map_or_else(|| self.base.tokenizer(), |own| Ok(SavedTokenizer::Files(own)))
    }

    fn tensors(&self) -> Result<Tensors> {
        let mut merger = Merger {
            adapter: self,
            base_config: self.base.config()?.json,
            tensors: self.base.tensors()?,
            shared_table: None,
        };
        merger.refuse_reordered_heads()?;
        merger.tie_or_untie_tables()?;
        merger.warn_of_unadapted_layers();
        for (name, tensor) in &self.saved.whole {
            merger.replace(name, tensor.clone())?;
        }
        for (module, update) in &self.saved.updates {
            merger.update(module, update.clone())?;
        }
        merger.refuse_uneven_tables()?;
        Ok(merger.tensors)
    }
}

impl Adapter {
    pub fn open(base: Box<dyn Source>, place: Arc<Place>, config: AdapterConfig) -> Result<Self> {
        Ok(Self { saved: Saved::read(&place)?, base, place, config })
    }

    fn mismatch(&self, why: String) -> Error {
        let base = self.config.base().map(|base| format!(", which it calls {base:.200}")).unwrap_or_default();
        let name = &self.place.name;
        fault!(Model, "the adapter {name} does not fit this model ({why}); give the one that it was trained on{base}")
    }
}

impl Saved {
    fn read(place: &Place) -> Result<Self> {
        let mut saved = Self::default();
        let mut entries = BTreeMap::from_iter(read_weights(place)?);
        // Beside a trained table, peft may save the untrained one that it replaces.
        entries.retain(|key, _| !key.contains(".original_module."));
        for (key, entry) in entries {
            let tensor = entry.usable(&key)?;
            // These parts name peft's wrappers, and the adapter among several in one model.
            let is_wrapper = |part: &&str| ["base_layer", "modules_to_save", "default"].contains(part);
            let Some(name) = plain_name(key.trim_start_matches("base_model.model.")) else { continue };
            let parts: Vec<_> = name.split('.').filter(|part| !is_wrapper(part)).collect();
            let Some(at) = parts.iter().position(|part| part.starts_with("lora_")) else {
                saved.whole.insert(parts.join("."), tensor);
                continue;
            };
            let update = saved.updates.entry(parts[..at].join(".")).or_default();
            update.is_embedding |= parts[at].starts_with("lora_embedding");
            *match parts[at..] {
                ["lora_A", "weight"] | ["lora_embedding_A"] => &mut update.a,
                ["lora_B", "weight"] | ["lora_embedding_B"] => &mut update.b,
                ["lora_B", "bias"] => &mut update.bias,
                _ => fail!(Model, "{} has {key:.100}, which is no part of plain LoRA; merge it with peft", place.name),
            } = Some(tensor);
        }
        if saved.whole.is_empty() && saved.updates.is_empty() && !place.files.weights.is_empty() {
            fail!(Model, "{} holds no tensors; save the adapter again", place.files.weights[0].display());
        }
        Ok(saved)
    }
}

/// The base's tensors, on their way to being the merged model's.
struct Merger<'a> {
    adapter: &'a Adapter,
    base_config: Json,
    tensors: Tensors,
    /// The name of the embeddings, if they are also the head.
    shared_table: Option<String>,
}

impl Merger<'_> {
    /// The base's name for a tensor. A model that was saved without its head has no prefix.
    fn base_name(&self, name: &str) -> Option<String> {
        let bare = name.split_once('.').filter(|(prefix, _)| BODIES.contains(prefix));
        let shared = self.shared_table.as_deref().filter(|_| name == HEAD);
        let names = [shared, Some(name), bare.map(|(_, bare)| bare)];
        names.into_iter().flatten().find(|name| self.tensors.contains(name)).map(String::from)
    }

    fn entry(&self, name: &str) -> Result<(String, Entry)> {
        let name = self.base_name(name).ok_or_else(|| self.adapter.mismatch(format!("there is no {name:.100}")))?;
        let entry = self.tensors.entries[&name].clone();
        Ok((name, entry))
    }

    /// In the GGUF file of a larger Qwen3.5, the heads of DeltaNet are in another order than an adapter has them.
    fn refuse_reordered_heads(&self) -> Result<()> {
        let Saved { whole, updates } = &self.adapter.saved;
        if is_on(&self.base_config, "gguf_head_order")
            && whole.keys().chain(updates.keys()).any(|name| name.contains(".linear_attn."))
        {
            fail!(
                Model,
                "the adapter {} changes linear_attn, whose heads this GGUF file has in another order; use the \
                 model's safetensors as its base",
                self.adapter.place.name
            );
        }
        Ok(())
    }

    /// Leaves tied tables as one tensor, or makes them two if the adapter trained them apart.
    fn tie_or_untie_tables(&mut self) -> Result<()> {
        let saved = &self.adapter.saved;
        let module = |name: &'static str| name.trim_end_matches(".weight");
        let is_updated = |name| saved.updates.contains_key(module(name));
        let (own_name, is_tied) = embeddings_of(&self.base_config);
        if !is_tied || !table_names().any(|name| is_updated(name) || saved.whole.contains_key(name)) {
            return Ok(());
        }
        let (embeddings, entry) =
            self.entry(own_name).or_else(|why| Ok((own_name.into(), self.entry(HEAD).map_err(|_| why)?.1)))?;
        let head = self.tensors.entries.entry(HEAD.into()).or_insert(entry.clone()).usable(HEAD)?;
        // peft ties the trained copies only if it knows the embeddings by their name, which is not so for GPT-2.
        let has_tied_copies = self.adapter.config.asks_for_tied_tables()
            && saved.whole.get(HEAD).zip(saved.whole.get(own_name)).is_some_and(|(head, own)| head.equals(own));
        let has_copies = table_names().any(|name| self.adapter.config.saves(module(name)));
        let stays_tied = (has_tied_copies || !has_copies) && head.equals(&entry.usable(&embeddings)?);
        self.tensors.entries.insert(embeddings.clone(), entry);
        if stays_tied {
            self.tensors.entries.remove(HEAD);
            self.shared_table = Some(embeddings);
        }
        if stays_tied && (is_updated(own_name) || is_updated(HEAD)) {
            self.tensors.warnings.push(format!(
                "{} adapts the embeddings or the head, which are tied; as in peft's merge_and_unload(), each update \
                 changes both, so the answers differ from those in training",
                self.adapter.place.name
            ));
        }
        Ok(())
    }

    /// An adapter for a shallower model of the same width fits, but changes only the first layers.
    fn warn_of_unadapted_layers(&mut self) {
        fn layers<'a>(names: impl Iterator<Item = &'a String>) -> Option<usize> {
            names.filter_map(|name| name.split('.').find_map(|part| part.parse::<usize>().ok())).max()?.checked_add(1)
        }
        if let Some((adapted, all)) = layers(self.adapter.saved.updates.keys()).zip(layers(self.tensors.entries.keys()))
            && adapted < all
            && self.adapter.config.targets_every_layer()
        {
            let why = format!("it has weights for only {adapted} of {all} layers");
            self.tensors.warnings.push(self.adapter.mismatch(why).to_string());
        }
    }

    /// When an adapter resizes one table and does not save the other, the other's new rows are lost.
    fn refuse_uneven_tables(&self) -> Result<()> {
        let tokens = |name| self.entry(name).ok()?.1.tensor.ok()?.shape.first().copied();
        match EMBEDDINGS.into_iter().find_map(tokens).zip(tokens(HEAD)) {
            Some((embeddings, head)) if embeddings != head => fail!(
                Model,
                "with the adapter {}, the embeddings have {embeddings} tokens and the head {head}; save it again with \
                 both in modules_to_save",
                self.adapter.place.name
            ),
            _ => Ok(()),
        }
    }

    fn replace(&mut self, name: &str, tensor: Tensor) -> Result<()> {
        let is_table = table_names().any(|table| table == name);
        let (name, entry) = self.entry(name)?;
        let mut shape = entry.usable(&name)?.shape;
        if entry.is_transposed {
            shape.reverse();
        }
        // A table may have more tokens than the base's.
        let fixed_axes = usize::from(is_table)..;
        if tensor.shape.get(fixed_axes.clone()) != shape.get(fixed_axes) {
            return Err(self.adapter.mismatch(format!("its {name} has the shape {:?}, not {shape:?}", tensor.shape)));
        }
        if tensor.shape.len() == 2 {
            self.tensors.floats = self.tensors.floats.common(tensor.stored());
        }
        let file = self.adapter.place.files.weights[0].clone();
        self.tensors.entries.insert(name, Entry { file, tensor: Ok(tensor), is_transposed: false });
        Ok(())
    }

    fn update(&mut self, module: &str, Update { a, b, bias, is_embedding }: Update) -> Result<()> {
        let Adapter { place, config, .. } = self.adapter;
        let damaged = |why: &str| place.damaged(&place.files.weights[0], format!("{module:.100} {why}"));
        let (a, b) = a.zip(b).ok_or_else(|| damaged("has only one of its two matrices"))?;
        let rank = match (&a.shape[..], &b.shape[..]) {
            (&[rank, _], &[_, same]) if rank == same && rank > 0 => rank,
            _ => return Err(damaged("has matrices that cannot be multiplied")),
        };
        if rank as f64 != config.rank(module) {
            let (path, listed) = (config.document.path.display(), config.rank(module));
            fail!(
                Model,
                "{module:.100} has rank {rank}, but {path} says {listed}; use the config that was saved with it"
            );
        }
        let weights = format!("{module}.weight");
        // GPT-2's Conv1D matrices have their inputs first, and so do embeddings, whose input is an id.
        let is_conv1d = self.base_config["model_type"] == "gpt2" && module.contains(".c_");
        let has_inputs_first = is_embedding || is_conv1d && !self.entry(&weights)?.1.is_transposed;
        let factors = if has_inputs_first { [a.transposed(), b.transposed()] } else { [b, a] };
        self.add(&weights, config.scale(module), factors)?;
        let Some(bias) = bias else { return Ok(()) };
        let column = Tensor::from_values(bias.to_vec(), &[bias.element_count(), 1]);
        self.add(&format!("{module}.bias"), config.scale(module), [column, Tensor::from_values(vec![1.0], &[1, 1])])
    }

    /// Adds `scale` times the product of the factors to a tensor.
    fn add(&mut self, name: &str, scale: f32, factors: [Tensor; 2]) -> Result<()> {
        let (name, entry) = self.entry(name)?;
        let tensor = entry.usable(&name)?;
        let shape = [factors[0].shape[0], factors[1].shape[1]];
        if tensor.shape != shape && [&tensor.shape[..], &[1]].concat() != shape {
            return Err(self.adapter.mismatch(format!("it updates {name} as {shape:?}, which is {:?}", tensor.shape)));
        }
        // Sixteen bits would lose much of a small update, but less than a quantized model has lost already.
        let stored = if self.tensors.quantization.is_some() { Stored::F16 } else { Stored::F32 };
        self.tensors.floats = self.tensors.floats.common(stored);
        self.tensors.entries.insert(name, Entry { tensor: Ok(tensor.updated(scale, factors, stored)), ..entry });
        Ok(())
    }
}
