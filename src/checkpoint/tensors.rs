//! A checkpoint's tensors by name: mapped from safetensors files or PyTorch's zip format.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::fmt::Display;
use std::fs::File;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use candle_core::DType;
use memmap2::Mmap;
use safetensors::{Dtype, SafeTensors};

use super::Checkpoint;
use super::config::refuse_lfs_pointer;
use super::pytorch::{View, read_views};
use super::tensor::Bytes;
pub use super::tensor::{Stored, Tensor};
use crate::error::{Error, Result, cannot, contain, fail, fault};

/// `torch.compile`, distributed training and activation checkpointing each wrap a model, and a model that is saved
/// with its wrapper has the wrapper's name in the name of every weight.
const WRAPPERS: [&str; 4] = ["_orig_mod", "module", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"];

struct Entry {
    file: PathBuf,
    shape: Vec<usize>,
    /// Or the name of a format that cannot hold weights.
    stored: Result<Stored, String>,
    map: Arc<Mmap>,
    bytes: Range<usize>,
    /// `None` if the values are in row-major order.
    strides: Option<Vec<usize>>,
}

pub struct Tensors {
    entries: HashMap<String, Entry>,
    model: String,
    remedy: String,
}

impl Tensors {
    pub fn open(checkpoint: &Checkpoint) -> Result<Self> {
        let (model, remedy) = (checkpoint.name.clone(), checkpoint.remedy.clone());
        let mut tensors = Self { entries: HashMap::new(), model, remedy };
        for path in &checkpoint.files.weights {
            let file = File::open(path).map_err(cannot("read", path))?;
            // SAFETY: the map is only read, as bytes. If the file is rewritten meanwhile, the values are wrong, and the
            // load is refused when it ends. If it is cut short, a read raises SIGBUS, which the program reports.
            let map = unsafe { Mmap::map(&file) }.map_err(cannot("map", path))?;
            refuse_lfs_pointer(path, &map)?;
            if path.extension().is_some_and(|extension| extension == "bin") {
                tensors.add_pytorch(path, Arc::new(map))?;
            } else {
                tensors.add_safetensors(path, Arc::new(map))?;
            }
        }
        if let Some(name) = tensors.entries.keys().filter(|name| name.contains(".lora_")).min() {
            fail!(
                Model,
                "the weights of {} hold a LoRA adapter ({name}), which cannot be applied yet; merge it with \
                 merge_and_unload() and save that",
                tensors.model
            );
        }
        Ok(tensors)
    }

    fn insert(&mut self, name: &str, entry: Entry) {
        let parts: Vec<_> = name.split('.').filter(|part| !WRAPPERS.contains(part)).collect();
        // A trainer that keeps the whole model in a field adds that field's name in the same way.
        let is_nested = matches!(parts[..], ["model" | "transformer", "model" | "transformer" | "lm_head", ..]);
        self.entries.insert(parts[usize::from(is_nested)..].join("."), entry);
    }

    fn add_safetensors(&mut self, path: &Path, map: Arc<Mmap>) -> Result<()> {
        let (header, metadata) = SafeTensors::read_metadata(&map).map_err(|why| self.damaged(path, why))?;
        let data = size_of::<u64>() + header;
        for (name, info) in metadata.tensors() {
            let stored = match info.dtype {
                Dtype::F32 => Ok(Stored::F32),
                Dtype::F16 => Ok(Stored::F16),
                Dtype::BF16 => Ok(Stored::Bf16),
                other => Err(format!("{other:?}")),
            };
            let bytes = data + info.data_offsets.0..data + info.data_offsets.1;
            let (file, shape) = (path.to_owned(), info.shape.clone());
            self.insert(&name, Entry { file, shape, stored, map: Arc::clone(&map), bytes, strides: None });
        }
        Ok(())
    }

    fn add_pytorch(&mut self, path: &Path, map: Arc<Mmap>) -> Result<()> {
        const PICKLE_PROTOCOL: u8 = 0x80;
        if map.first() == Some(&PICKLE_PROTOCOL) {
            fail!(
                Model,
                "{} is in the format of PyTorch before 1.6; load it in transformers and call save_pretrained",
                path.display()
            );
        }
        // candle's pickle reader panics on some damaged files.
        let views = contain(|| read_views(&map)).ok_or_else(|| self.damaged(path, "a tensor is malformed"))?;
        for (name, View { kind, shape, bytes, strides }) in views.map_err(|why| self.damaged(path, why))? {
            let stored = match kind {
                DType::F32 => Ok(Stored::F32),
                DType::F16 => Ok(Stored::F16),
                DType::BF16 => Ok(Stored::Bf16),
                other => Err(format!("{other:?}")),
            };
            self.insert(&name, Entry { file: path.to_owned(), shape, stored, map: Arc::clone(&map), bytes, strides });
        }
        Ok(())
    }

    fn damaged(&self, path: &Path, why: impl Display) -> Error {
        // candle appends a backtrace when RUST_BACKTRACE is set.
        let why = why.to_string();
        let why = why.lines().next().unwrap_or_default();
        fault!(Model, "{} is cut short or damaged ({why}); {}", path.display(), self.remedy)
    }

    pub fn contains(&self, name: &str) -> bool {
        self.entries.contains_key(name)
    }

    /// The narrowest format that holds every matrix exactly.
    pub fn matrix_format(&self) -> Stored {
        let matrices = self.entries.values().filter(|entry| entry.shape.len() == 2);
        let formats = matrices.filter_map(|entry| entry.stored.as_ref().ok().copied());
        formats.reduce(|a, b| if a == b { a } else { Stored::F32 }).unwrap_or(Stored::F32)
    }

    /// The tensor `name`, which must have the shape that the configuration implies.
    pub fn get(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        let Some(entry) = self.entries.get(name) else {
            fail!(Model, "the weights of {} lack {name}, which its config.json calls for", self.model);
        };
        let file = entry.file.display();
        if entry.shape != shape {
            fail!(Model, "{name} in {file} has the shape {:?}, but config.json calls for {shape:?}", entry.shape);
        }
        let stored = entry.stored.clone();
        let stored =
            stored.map_err(|other| fault!(Model, "{name} in {file} is {other}; use f32, f16 or bf16 weights"))?;
        let bytes = Bytes::Mapped(Arc::clone(&entry.map), entry.bytes.clone());
        let tensor = Tensor { shape: shape.to_vec(), stored, bytes };
        Ok(match &entry.strides {
            Some(strides) => tensor.gathered(strides),
            None => tensor,
        })
    }
}
