//! A result as JSON. `docs/batch.md` specifies it, and stored results must stay readable.

pub mod earlier;

use serde::{Deserialize, Serialize, Serializer};
use serde_json::value::RawValue;

use crate::api::inside::runtime_of;
use crate::api::{Model, Prompt};
use crate::backend::KvFormat;
use crate::decode::Completion;
use crate::error::Result;
use crate::runtime::Runtime;

/// The fields of a result that say which model made it.
#[derive(Debug, Clone, Serialize)]
pub struct Provenance {
    pub model: String,
    pub checkpoint: String,
    pub weights: &'static str,
    pub device: &'static str,
    #[serde(flatten)]
    pub numerics: Numerics,
}

impl Provenance {
    /// This may be slow: the identity of a local folder comes from reading all its files.
    pub fn of(model: &Model) -> Result<Self> {
        let runtime = runtime_of(model);
        Ok(Self {
            model: model.name().to_owned(),
            checkpoint: runtime.checkpoint.identity()?.to_owned(),
            weights: runtime.weights.name,
            device: runtime.processor.name(),
            numerics: Numerics::of(runtime),
        })
    }

    /// OpenAI's `system_fingerprint`: all that decides an answer besides the request.
    pub fn fingerprint(&self) -> String {
        let Self { checkpoint, weights, device, numerics, .. } = self;
        format!("nextok-{}-{checkpoint:.12}-{weights}-{device}{}", env!("CARGO_PKG_VERSION"), numerics.suffix())
    }
}

/// What decides a result's bits besides the weights and the device. A field is left out where it has its default.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Numerics {
    #[serde(skip_serializing_if = "is_default_kv")]
    pub kv: KvFormat,
    /// A version number, which goes up when a release changes how `q8` and `q4` compute.
    #[serde(skip_serializing_if = "is_first_arithmetic")]
    pub arithmetic: u32,
}

impl Default for Numerics {
    fn default() -> Self {
        Self { kv: KvFormat::F32, arithmetic: 1 }
    }
}

impl Numerics {
    /// The arithmetic of the rotated formats.
    pub const ROTATED: u32 = 2;

    pub fn of(runtime: &Runtime) -> Self {
        let mut numerics = Self { kv: runtime.network.shape().cache.kv, ..Self::default() };
        if runtime.weights.format.is_rotated() && runtime.processor.has_cpu_bits() {
            numerics.arithmetic = Self::ROTATED;
        }
        numerics
    }

    /// Whether a run with these goes on from, or is compared with, a stored run with the `earlier` ones. A release with
    /// an earlier arithmetic had no choice of `kv`, so then that may differ too.
    pub fn can_follow(self, earlier: Self) -> bool {
        self == earlier || earlier.arithmetic < self.arithmetic
    }

    /// The end of a fingerprint. It is empty for the defaults.
    fn suffix(self) -> String {
        let kv = if is_default_kv(&self.kv) { "" } else { "-kv16" };
        if is_first_arithmetic(&self.arithmetic) { kv.into() } else { format!("{kv}-a{}", self.arithmetic) }
    }
}

fn is_default_kv(kv: &KvFormat) -> bool {
    *kv == Numerics::default().kv
}

fn is_first_arithmetic(arithmetic: &u32) -> bool {
    *arithmetic == Numerics::default().arithmetic
}

#[derive(Serialize)]
pub struct Record<'a> {
    pub id: &'a RawValue,
    #[serde(flatten)]
    pub provenance: &'a Provenance,
    #[serde(flatten, serialize_with = "prompt_to_json")]
    pub prompt: &'a Prompt,
    #[serde(flatten)]
    pub completion: &'a Completion,
}

fn prompt_to_json<S: Serializer>(prompt: &Prompt, json: S) -> Result<S::Ok, S::Error> {
    match prompt {
        Prompt::Text(text) => json.collect_map([("prompt", text)]),
        Prompt::Messages(messages) => json.collect_map([("messages", messages)]),
        Prompt::Tokens(tokens) | Prompt::ChatTokens(tokens) => json.collect_map([("prompt", tokens)]),
    }
}

pub fn json_line(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("results have text keys and cannot fail to serialise") + "\n"
}

/// A tool call for a person to read. Unlike in OpenAI's form, its arguments are an object and not a string.
pub fn call_as_json(name: &str, arguments: &str) -> String {
    format!(r#"{{"name":{},"arguments":{arguments}}}"#, serde_json::json!(name))
}
