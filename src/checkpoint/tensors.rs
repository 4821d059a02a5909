//! A model's tensors, under the names that transformers gives them.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;

pub use super::names::HEAD;
use super::packed::PackedCopy;
pub use super::stored::Stored;
pub use super::tensor::{Layout, Tensor};
use crate::error::{Result, fail, fault};

#[derive(Clone)]
pub(super) struct Entry {
    pub file: PathBuf,
    /// The error is the name of the tensor's encoding, if that cannot hold weights.
    pub tensor: Result<Tensor, String>,
    /// Whether the file has the matrix the other way round than transformers does.
    pub is_transposed: bool,
}

pub struct Tensors {
    pub(super) entries: HashMap<String, Entry>,
    model: String,
    /// What messages call the configuration.
    config: &'static str,
    /// The narrowest floats that hold the matrices well.
    pub floats: Stored,
    /// If some matrices are quantized, the name of their mixture of types, such as `Q4_K_M`.
    pub quantization: Option<&'static str>,
    /// What the user should know of how they were read.
    pub warnings: Vec<String>,
    copy: Option<Arc<PackedCopy>>,
}

impl Tensors {
    pub(super) fn new(model: &str, config: &'static str, entries: HashMap<String, Entry>) -> Self {
        let floats = common_floats(entries.values());
        Self { entries, model: model.to_owned(), config, floats, quantization: None, warnings: Vec::new(), copy: None }
    }

    /// From now on, what is [derived](Tensor::derived) from a tensor comes from `copy`, or is added to it.
    pub fn keep_in(&mut self, copy: &Arc<PackedCopy>) {
        self.copy = Some(Arc::clone(copy));
    }

    pub fn contains(&self, name: &str) -> bool {
        self.entries.contains_key(name)
    }

    /// The first name of a weight that starts with `prefix`.
    pub fn weight_under(&self, prefix: &str) -> Option<&String> {
        self.entries.keys().filter(|name| name.starts_with(prefix) && name.ends_with(".weight")).min()
    }

    /// The tensors whose names `is_wanted` accepts.
    pub fn matching(&self, is_wanted: impl Fn(&String) -> bool) -> impl Iterator<Item = &Tensor> {
        self.entries.iter().filter(move |(name, _)| is_wanted(name)).filter_map(|(_, entry)| entry.tensor.as_ref().ok())
    }

    /// The tensor `name`, which must have the shape that the configuration implies.
    pub fn get(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        let Some(entry) = self.entries.get(name) else {
            fail!(Model, "the weights of {} lack {name}, which its {} calls for", self.model, self.config);
        };
        let tensor = entry.usable(name)?;
        if tensor.shape != shape {
            let (file, config) = (entry.file.display(), self.config);
            fail!(Model, "{name} in {file} has the shape {:?}, but {config} calls for {shape:?}", tensor.shape);
        }
        Ok(match &self.copy {
            Some(copy) => tensor.kept_in(copy, name),
            None => tensor,
        })
    }

    /// A matrix that transformers stores with its inputs first, in whichever layout its file has it.
    pub fn get_inputs_first(&self, name: &str, inputs: usize, outputs: usize) -> Result<(Tensor, Layout)> {
        match self.entries.get(name).is_some_and(|entry| entry.is_transposed) {
            true => Ok((self.get(name, &[outputs, inputs])?, Layout::OutputsFirst)),
            false => Ok((self.get(name, &[inputs, outputs])?, Layout::InputsFirst)),
        }
    }
}

impl Entry {
    pub(super) fn usable(&self, name: &str) -> Result<Tensor> {
        let file = self.file.display();
        self.tensor.clone().map_err(|other| fault!(Model, "{name} in {file} is {other}; use f32, f16 or bf16 weights"))
    }
}

/// The narrowest floats that hold all the matrices among `entries` well.
pub(super) fn common_floats<'a>(entries: impl Iterator<Item = &'a Entry>) -> Stored {
    let matrices = entries.filter_map(|entry| entry.tensor.as_ref().ok()).filter(|tensor| tensor.shape.len() == 2);
    matrices.map(|matrix| matrix.stored().as_floats()).reduce(Stored::common).unwrap_or(Stored::F32)
}
