//! What every family's `config.json` is checked for.

use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::backend::Activation;
use crate::checkpoint::config::{Json, is_on};
use crate::error::{Result, fail, fault};

/// Options that other code may act on, and that transformers' code for our families never applies to a plain prompt.
/// Each stands with the value at which it does nothing anywhere.
const UNUSED_OPTIONS: [(&str, f64); 3] =
    [("add_cross_attention", 0.0), ("partial_rotary_factor", 1.0), ("rope_interleaved", 0.0)];

/// A null counts as absent.
pub fn deserialize<T: DeserializeOwned>(mut json: Json) -> Result<T> {
    json.retain(|_, value| !value.is_null());
    serde_path_to_error::deserialize(Value::Object(json)).map_err(|why| fault!(Model, "{why}"))
}

/// Refuses options that would change the maths, unless they are null, false or empty.
pub fn refuse_options(config: &Json, options: &[&str]) -> Result<()> {
    match options.iter().find(|option| is_on(config, option)) {
        Some(option) => fail!(Model, "{option} is not supported; use a checkpoint without it"),
        None => Ok(()),
    }
}

/// The options that are set and that have no effect, here or in transformers.
pub fn unused_options(config: &Json) -> impl Iterator<Item = &'static str> {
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
pub fn refuse_other_classes(config: &Json, generators: &[&str]) -> Result<()> {
    let classes = config.get("architectures").and_then(Value::as_array).into_iter().flatten();
    let classes: Vec<_> = classes.filter_map(Value::as_str).collect();
    if classes.iter().any(|class| generators.iter().any(|generator| class.ends_with(generator))) {
        return Ok(());
    }
    // transformers names a class for a task ModelForTask.
    let has_other_task = |class: &str| {
        let task = class.rsplit_once("For").map_or("", |(_, task)| task);
        task.starts_with(char::is_uppercase) && !task.starts_with("CausalLM")
    };
    match classes.first() {
        Some(class) if has_other_task(class) => {
            let family = |generator: &&&str| generator.split_once("For").is_some_and(|(name, _)| class.contains(name));
            fail!(
                Model,
                "{class} does not generate text; use a {}",
                generators.iter().find(family).unwrap_or(&generators[0])
            )
        }
        Some(class) if is_on(config, "auto_map") => {
            fail!(Model, "{class} needs the code that auto_map names, which we cannot run; use a {}", generators[0])
        }
        _ => Ok(()),
    }
}

/// A limit on how far back attention reaches.
#[derive(Debug, Clone, Copy)]
pub struct Window {
    pub option: &'static str,
    pub tokens: usize,
}

impl Window {
    /// The window of the layers that have one, as the cache of transformers finds it.
    pub fn of(config: &Json) -> Result<Option<Self>> {
        let window = |option| Some(Self { option, tokens: config.get(option)?.as_u64()? as usize });
        let Some(kinds) = config.get("layer_types").and_then(Value::as_array) else {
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
}

pub fn check_sizes(sizes: &[(&str, usize)]) -> Result<()> {
    const LARGEST: usize = 1 << 20;
    match sizes.iter().find(|(_, size)| !(1..=LARGEST).contains(size)) {
        Some((name, size)) => fail!(Model, "{name} must be from 1 to {LARGEST}, not {size}"),
        None => Ok(()),
    }
}

pub fn activation(option: &str, name: &str) -> Result<Activation> {
    match name {
        // These differ only in how the same formula is written.
        "gelu_new" | "gelu_pytorch_tanh" | "gelu_fast" | "gelu_accurate" | "gelu_python_tanh" => {
            Ok(Activation::GeluTanh)
        }
        "gelu" | "gelu_python" => Ok(Activation::GeluErf),
        "relu" => Ok(Activation::Relu),
        "silu" | "swish" => Ok(Activation::Silu),
        _ => fail!(
            Model,
            "{option} {name:?} is not supported; those that are: gelu_new, gelu_pytorch_tanh, gelu, relu, silu"
        ),
    }
}
