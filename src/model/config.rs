//! What every family's `config.json` is checked for.

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::backend::Activation;
use crate::error::{Result, fail, fault};

pub type Json = Map<String, Value>;

pub fn deserialize<T: DeserializeOwned>(json: Json) -> Result<T> {
    serde_path_to_error::deserialize(Value::Object(json)).map_err(|why| fault!(Model, "{why}"))
}

/// Refuses options that would change the maths, unless they are null, false or empty.
pub fn refuse_options(config: &Json, options: &[&str]) -> Result<()> {
    let is_off = |value: &Value| value.is_null() || value == false || value.as_object().is_some_and(Map::is_empty);
    match options.iter().find(|&&option| config.get(option).is_some_and(|value| !is_off(value))) {
        Some(option) => fail!(Model, "{option} is not supported; use a checkpoint without it"),
        None => Ok(()),
    }
}

/// Refuses a classifier and the like. The first of `generators` is the usual one.
pub fn refuse_other_tasks(config: &Json, generators: &[&str]) -> Result<()> {
    let mut classes = config.get("architectures").and_then(Value::as_array).into_iter().flatten();
    match classes.find(|class| generators.iter().all(|generator| *class != generator)) {
        Some(other) => fail!(Model, "{other} does not generate text; use a {}", generators[0]),
        None => Ok(()),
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
    use candle_nn::Activation as Named;
    match serde_json::from_value(name.into()) {
        Ok(Named::NewGelu | Named::GeluPytorchTanh) => Ok(Activation::GeluTanh),
        Ok(Named::Gelu) => Ok(Activation::GeluErf),
        Ok(Named::Relu) => Ok(Activation::Relu),
        Ok(Named::Silu | Named::Swish) => Ok(Activation::Silu),
        _ => fail!(
            Model,
            "{option} {name:?} is not supported; those that are: gelu_new, gelu_pytorch_tanh, gelu, relu, silu"
        ),
    }
}
