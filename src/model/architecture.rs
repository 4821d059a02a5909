//! Decides whether a `config.json` is one that we can run, and what the user should know of it.

use std::sync::Arc;

use serde_json::Value;

use super::config::Config;
use super::description::{Description, Layer};
use super::families::{FAMILIES, Family};
use super::rope::Rope;
use super::{Loaded, NarrowCopy, Network, Shape};
use crate::backend::{Backend, CacheShape, KvFormat};
use crate::checkpoint::config::{Document, Json, is_on};
use crate::checkpoint::tensors::Tensors;
use crate::error::{Result, fail, fault};

/// Options that other code may act on, and that transformers' code for our families never applies to a plain prompt.
/// Each stands with the value at which it does nothing anywhere.
const UNUSED_OPTIONS: [(&str, f64); 4] =
    [("add_cross_attention", 0.0), (PARTIAL_ROPE, 1.0), ("rope_interleaved", 0.0), ("attn_logit_softcapping", 0.0)];
const PARTIAL_ROPE: &str = "partial_rotary_factor";

pub struct Architecture {
    family: &'static Family,
    description: Description,
    layer_count_option: &'static str,
    warnings: Vec<String>,
}

impl Architecture {
    pub fn of(Document { path, json }: &Document) -> Result<Self> {
        Self::parse(json).map_err(|why| fault!(Model, "{}: {why}", path.display()))
    }

    fn parse(json: &Json) -> Result<Self> {
        let family = family_of(json)?;
        refuse_other_classes(json, family.classes)?;
        let mut config = Config::new(json.clone());
        let mut description = (family.describe)(&mut config)?;
        config.refuse(&["quantization_config", "is_encoder_decoder", "per_layer_config", "kv_sharing_modes"])?;
        if config.given().get("is_causal").is_some_and(|causal| causal == false) {
            fail!(Model, "is_causal is false, so the model reads in both directions and does not generate text");
        }

        if description.layers.iter().all(|layer| layer.attention().is_none()) {
            fail!(Model, "layer_types has no layer with attention, which is not supported; use a model with one");
        }

        let has_partial_rope = description.ropes.iter().any(Rope::is_partial);
        let unused = unused_options(config.given()).filter(|&option| option != PARTIAL_ROPE || !has_partial_rope);
        let mut warnings: Vec<_> = unused
            .map(|option| format!("config.json sets {option}, which has no effect, as in transformers"))
            .collect();
        if !family.reads_sliding_window
            && let Some((option, tokens)) = unsupported_window(&config)?
            && (1..description.context).contains(&tokens)
        {
            description.context = tokens;
            warnings.push(format!(
                "config.json sets {option}, which is not supported, so the context ends at {tokens} tokens"
            ));
        }
        Ok(Self { family, description, layer_count_option: config.layer_count_option(), warnings })
    }

    /// What the user should know of how `config.json` was read.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// Its `model_type`.
    pub fn name(&self) -> &str {
        self.family.model_type
    }

    pub fn parameters(&self) -> usize {
        self.description.parameters()
    }

    pub fn shape(&self, kv: KvFormat) -> Shape {
        let Description { context, embedding, ropes, layers, .. } = &self.description;
        let stored: Vec<_> = layers.iter().filter_map(Layer::kv_shape).collect();
        let cache = CacheShape::new(&stored, kv, ropes.iter().find_map(Rope::longrope_switch));
        Shape {
            vocabulary: embedding.tokens.rows,
            context: *context,
            hidden_size: layers[0].mixer.body.input().inputs,
            layers: layers.len(),
            heads: layers.iter().find_map(Layer::attention).map_or(0, |attention| attention.heads.queries),
            cache: cache.with_states(layers.iter().filter_map(Layer::state_size)),
            parameters: self.parameters(),
        }
    }

    /// The names of the tensors that stay in the model's file, and so need no memory of their own.
    pub fn mapped_tables(&self, tensors: &Tensors) -> Vec<String> {
        let prefix = self.description.naming.prefix(tensors);
        self.description.mapped_tables().map(|table| format!("{prefix}{}.weight", table.name)).collect()
    }

    pub fn has_gated_attention(&self) -> bool {
        self.description.layers.iter().filter_map(Layer::attention).any(|attention| attention.gate.is_some())
    }

    /// Whether loading rounds the embeddings, if they are not also the head.
    pub fn rounds_embeddings(&self) -> bool {
        self.description.embedding.is_rounded
    }

    pub fn load<B: Backend>(&self, backend: B, tensors: &Tensors, kv: KvFormat) -> Result<Arc<dyn Network>> {
        let shape = self.shape(kv);
        let load = || super::load::load(&self.description, self.layer_count_option, &shape.cache, &backend, tensors);
        let decoder = backend.run_to_completion(load)?;
        Ok(Arc::new(Loaded { narrow_copy: NarrowCopy::of(&backend), backend, shape, decoder }))
    }
}

fn family_of(json: &Json) -> Result<&'static Family> {
    let supported = FAMILIES.iter().map(|family| family.model_type).collect::<Vec<_>>().join(", ");
    let Some(name) = json.get("model_type") else {
        fail!(Model, "there is no model_type; those that are supported: {supported}")
    };
    if let Some(family) = FAMILIES.iter().find(|family| name == family.model_type) {
        return Ok(family);
    }
    let text_model = json.get("text_config").and_then(Value::as_object).unwrap_or(json);
    if ["num_experts", "num_local_experts", "n_routed_experts"].iter().any(|option| is_on(text_model, option)) {
        fail!(
            Model,
            "model_type {name} is a mixture of experts, which is not supported; use a dense model of: {supported}"
        );
    }
    fail!(Model, "model_type {name} is not supported; those that are supported: {supported}")
}

/// The options that are set and that have no effect, here or in transformers.
fn unused_options(config: &Json) -> impl Iterator<Item = &'static str> {
    let places = [Some(config), config.get("rope_parameters").and_then(Value::as_object)];
    let number = |value: &Value| value.as_f64().or(value.as_bool().map(f64::from));
    UNUSED_OPTIONS.into_iter().filter_map(move |(option, neutral)| {
        let mut values = places.into_iter().flatten().filter_map(|place| number(place.get(option)?));
        values.any(|value| value != neutral).then_some(option)
    })
}

/// Refuses a classifier and the like, and a model that needs code of its own. `generators` are the family's classes
/// that we run, the usual one first.
///
/// transformers chooses the code by `model_type` alone, so the class of a wrapper, such as `FSDPQwen2ForCausalLM` or
/// `OptimizedModule`, is no obstacle.
fn refuse_other_classes(config: &Json, generators: &[&str]) -> Result<()> {
    let classes = config.get("architectures").and_then(Value::as_array).into_iter().flatten();
    let classes: Vec<_> = classes.filter_map(Value::as_str).collect();
    let any_family_generates =
        |class: &&str| FAMILIES.iter().flat_map(|family| family.classes).any(|name| class.ends_with(name));
    // transformers names a class for a task ModelForTask.
    let has_other_task = |class: &str| {
        let task = class.rsplit_once("For").map_or("", |(_, task)| task);
        task.starts_with(char::is_uppercase) && !task.starts_with("CausalLM")
    };
    match classes.first() {
        _ if classes.iter().any(any_family_generates) => Ok(()),
        Some(class) if has_other_task(class) => fail!(Model, "{class} does not generate text; use a {}", generators[0]),
        Some(class) if is_on(config, "auto_map") => {
            fail!(Model, "{class} needs the code that auto_map names, which we cannot run; use a {}", generators[0])
        }
        _ => Ok(()),
    }
}

/// In a family without windows, transformers applies such an option to its cache but not to a prompt, so that its results
/// depend on how the text was fed. Gives the option and its number of tokens.
fn unsupported_window(config: &Config) -> Result<Option<(&'static str, usize)>> {
    let window = |option| Some((option, config.given().get(option)?.as_u64()? as usize));
    let Some(kinds) = config.given().get("layer_types").and_then(Value::as_array) else {
        return Ok(window("sliding_window").or(window("attention_chunk_size")));
    };
    let mut found = None;
    for kind in kinds {
        match (kind.as_str(), window("sliding_window")) {
            (Some("full_attention" | "attention"), _) => {}
            (Some("sliding_attention"), Some(window)) => found = Some(window),
            _ => fail!(Model, "{kind} in layer_types is not supported; only full_attention is"),
        }
    }
    Ok(found)
}
