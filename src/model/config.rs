//! Reads the options of a `config.json`, with a family's defaults. An error names the option.

use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::backend::{Activation, Heads};
use crate::checkpoint::config::{Json, is_on};
use crate::error::{Result, fail, fault};
use crate::kv::Window;

const LARGEST_SIZE: usize = 1 << 20;
const MOST_LAYERS: usize = 1 << 10;

pub struct Config {
    given: Json,
    defaults: Json,
    /// The usual name of an option, and the family's own.
    spellings: &'static [(&'static str, &'static str)],
}

impl Config {
    pub fn new(given: Json) -> Self {
        Self { given, defaults: Json::new(), spellings: &[] }
    }

    pub fn given(&self) -> &Json {
        &self.given
    }

    /// `defaults` is an object. A default that is already there stays, so a family can build on another.
    pub fn add_defaults(&mut self, defaults: Value) {
        for (option, value) in defaults.as_object().into_iter().flatten() {
            self.defaults.entry(option).or_insert_with(|| value.clone());
        }
    }

    /// Lets options be asked for by their usual names. A file may use either, and the usual one wins.
    pub fn set_spellings(&mut self, spellings: &'static [(&'static str, &'static str)]) {
        self.spellings = spellings;
        spellings.iter().for_each(|(usual, own)| self.prefer(usual, own));
    }

    /// If a file has the option `preferred`, its value replaces that of `other`.
    pub fn prefer(&mut self, preferred: &str, other: &str) {
        self.given.remove(preferred).map(|value| self.given.insert(other.into(), value));
    }

    /// Takes an option out, once the family has dealt with it.
    pub fn remove(&mut self, option: &str) -> Option<Value> {
        self.given.remove(option)
    }

    /// Goes on with the text model within a multimodal one. The outer one says whether the head is tied.
    pub fn enter_text_model(&mut self) -> Result<()> {
        self.refuse(&["quantization_config"])?;
        let mut text_model: Json = self.optional("text_config")?.unwrap_or_default();
        text_model.insert("tie_word_embeddings".into(), self.remove("tie_word_embeddings").into());
        self.given = text_model;
        Ok(())
    }

    fn spelled<'a>(&self, option: &'a str) -> &'a str {
        self.spellings.iter().find(|(usual, _)| *usual == option).map_or(option, |(_, own)| own)
    }

    /// `None` if it is null, or absent and without a default.
    pub fn optional<T: DeserializeOwned>(&self, option: &str) -> Result<Option<T>> {
        let own = self.spelled(option);
        let value = self.given.get(own).or(self.defaults.get(option)).unwrap_or(&Value::Null);
        deserialize(own, value)
    }

    /// A null counts as absent.
    pub fn get<T: DeserializeOwned>(&self, option: &str) -> Result<T> {
        let default = || deserialize(option, self.defaults.get(option).unwrap_or(&Value::Null));
        self.optional(option)?.map_or_else(default, Ok)
    }

    pub fn size(&self, option: &str) -> Result<usize> {
        check_size(self.spelled(option), self.get(option)?)
    }

    pub fn optional_size(&self, option: &str) -> Result<Option<usize>> {
        self.optional(option)?.map(|size| check_size(self.spelled(option), size)).transpose()
    }

    /// A number that multiplies or divides.
    pub fn factor(&self, option: &str) -> Result<f32> {
        match self.get::<f32>(option)? {
            factor if factor.is_normal() => Ok(factor),
            other => fail!(Model, "{option} must be a number other than 0, not {other}"),
        }
    }

    pub fn layer_count_option(&self) -> &'static str {
        self.spelled("num_hidden_layers")
    }

    pub fn layer_count(&self) -> Result<usize> {
        match self.size("num_hidden_layers")? {
            count @ ..=MOST_LAYERS => Ok(count),
            count => fail!(Model, "{} must be at most {MOST_LAYERS}, not {count}", self.layer_count_option()),
        }
    }

    /// A list with an entry for each layer.
    pub fn for_each_layer<T: DeserializeOwned>(&self, option: &str) -> Result<Option<Vec<T>>> {
        let layers = self.layer_count()?;
        match self.optional::<Vec<T>>(option)? {
            Some(list) if list.len() < layers => {
                fail!(Model, "{option} is for {} layers, but {} is {layers}", list.len(), self.layer_count_option())
            }
            list => Ok(list.map(|list| list.into_iter().take(layers).collect())),
        }
    }

    /// `sliding_window`. Some converters write 0 for none.
    pub fn window(&self) -> Result<Window> {
        Ok(self.optional("sliding_window")?.filter(|&tokens| tokens > 0))
    }

    /// Each layer's window. `layer_types` says which layers have one of `tokens`, and without it `slides` does.
    pub fn windows(&self, tokens: Window, slides: impl Fn(usize) -> bool) -> Result<Vec<Window>> {
        let Some(mut kinds) = self.optional::<Vec<String>>("layer_types")? else {
            return Ok((0..self.layer_count()?).map(|layer| tokens.filter(|_| slides(layer))).collect());
        };
        // A model that was given more layers often keeps the old list, which is harmless if no layer can have a window.
        if tokens.is_some() {
            kinds = self.for_each_layer("layer_types")?.unwrap_or_default();
        }
        kinds.resize(self.layer_count()?, "full_attention".into());
        let window = |kind: &String| match kind.as_str() {
            "full_attention" | "attention" => Ok(None),
            "sliding_attention" => require_window(tokens),
            other => {
                fail!(Model, "{other:?} in layer_types is not supported; full_attention and sliding_attention are")
            }
        };
        kinds.iter().map(window).collect()
    }

    /// `layer_types`, each of which must be among `known`.
    pub fn layer_types(&self, known: &[&str]) -> Result<Option<Vec<String>>> {
        let kinds = self.for_each_layer::<String>("layer_types")?;
        match kinds.iter().flatten().find(|kind| !known.contains(&kind.as_str())) {
            Some(other) => {
                fail!(Model, "{other:.60?} in layer_types is not supported; those that are: {}", known.join(", "))
            }
            None => Ok(kinds),
        }
    }

    /// How many tokens a convolution sees.
    pub fn taps(&self, option: &str) -> Result<usize> {
        match self.size(option)? {
            1 => fail!(Model, "{option} must be at least 2, not 1"),
            taps => Ok(taps),
        }
    }

    /// Heads that cut the hidden size into equal parts, each with keys and values of its own.
    pub fn equal_heads(&self) -> Result<Heads> {
        let (hidden, heads) = (self.size("hidden_size")?, self.size("num_attention_heads")?);
        if !hidden.is_multiple_of(heads) {
            let [hidden_option, heads_option] =
                ["hidden_size", "num_attention_heads"].map(|option| self.spelled(option));
            fail!(Model, "{hidden_option} ({hidden}) must be a multiple of {heads_option} ({heads})");
        }
        Ok(Heads { queries: heads, kv: heads, size: hidden / heads })
    }

    /// Heads of any even size, of which several may share keys and values.
    pub fn grouped_heads(&self) -> Result<Heads> {
        let queries = self.size("num_attention_heads")?;
        let kv = self.optional_size("num_key_value_heads")?.unwrap_or(queries);
        let size = self.get::<Option<usize>>("head_dim")?.unwrap_or(self.size("hidden_size")? / queries);
        check_heads(Heads { queries, kv, size })
    }

    pub fn activation(&self, option: &str) -> Result<Activation> {
        match self.get::<String>(option)?.as_str() {
            // These differ only in how the same formula is written.
            "gelu_new" | "gelu_pytorch_tanh" | "gelu_fast" | "gelu_accurate" | "gelu_python_tanh" => {
                Ok(Activation::GeluTanh)
            }
            "gelu" | "gelu_python" => Ok(Activation::GeluErf),
            "relu" => Ok(Activation::Relu),
            "silu" | "swish" => Ok(Activation::Silu),
            name => fail!(
                Model,
                "{} {name:?} is not supported; those that are: gelu_new, gelu_pytorch_tanh, gelu, relu, silu",
                self.spelled(option)
            ),
        }
    }

    /// Refuses options that would change the maths, unless they are null, false or empty.
    pub fn refuse(&self, options: &[&str]) -> Result<()> {
        match options.iter().find(|option| is_on(&self.given, option)) {
            Some(option) => fail!(Model, "{option} is not supported; use a checkpoint without it"),
            None => Ok(()),
        }
    }
}

/// `option` is what an error calls the value.
pub fn deserialize<T: DeserializeOwned>(option: &str, value: &Value) -> Result<T> {
    serde_path_to_error::deserialize(value).map_err(|why| fault!(Model, "{option}: {why}"))
}

/// The window of a layer that `layer_types` says to have one.
pub fn require_window(tokens: Window) -> Result<Window> {
    if tokens.is_none() {
        fail!(Model, "layer_types has sliding_attention, but no sliding_window is in force");
    }
    Ok(tokens)
}

pub fn check_size(option: &str, size: usize) -> Result<usize> {
    match size {
        1..=LARGEST_SIZE => Ok(size),
        _ => fail!(Model, "{option} must be from 1 to {LARGEST_SIZE}, not {size}"),
    }
}

pub fn check_heads(heads: Heads) -> Result<Heads> {
    let Heads { queries, kv, size } = heads;
    check_size("num_key_value_heads", kv)?;
    check_size("num_attention_heads times head_dim", queries * check_size("head_dim", size)?)?;
    if !queries.is_multiple_of(kv) {
        fail!(Model, "num_attention_heads ({queries}) must be a multiple of num_key_value_heads ({kv})");
    }
    if !size.is_multiple_of(2) {
        fail!(Model, "head_dim must be even, not {size}");
    }
    Ok(heads)
}
