//! A result as JSON. `docs/batch.md` specifies it, and stored results must stay readable.

use serde::Serialize;
use serde_json::value::RawValue;

use super::{Completion, Prompt};

/// The fields of a result that say which model made it.
#[derive(Debug, Clone, Serialize)]
pub struct Provenance {
    pub model: String,
    pub checkpoint: String,
    pub weights: &'static str,
    pub device: &'static str,
}

#[derive(Serialize)]
pub struct Record<'a> {
    pub id: &'a RawValue,
    #[serde(flatten)]
    pub provenance: &'a Provenance,
    #[serde(flatten)]
    pub prompt: &'a Prompt,
    #[serde(flatten)]
    pub completion: &'a Completion,
}
