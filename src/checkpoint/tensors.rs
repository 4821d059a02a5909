//! A checkpoint's tensors by name: mapped from safetensors files, or read from PyTorch's zip format.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::fmt::Display;
use std::fs::File;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use candle_core::DType;
use candle_core::pickle::PthTensors;
use memmap2::Mmap;
use safetensors::{Dtype, SafeTensors};

use super::Checkpoint;
use super::config::refuse_lfs_pointer;
use super::tensor::Bytes;
pub use super::tensor::{Stored, Tensor};
use crate::error::{Error, Result, cannot, contain, fail, fault};

enum Place {
    Mapped(Arc<Mmap>, Range<usize>),
    Zipped(Arc<PthTensors>),
}

struct Entry {
    file: PathBuf,
    shape: Vec<usize>,
    /// Or the name of a format that cannot hold weights.
    stored: Result<Stored, String>,
    place: Place,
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
            // SAFETY: the map is only read, as bytes. Like every program that maps weights, we rely on nobody
            // rewriting the file meanwhile.
            let map = unsafe { Mmap::map(&file) }.map_err(cannot("map", path))?;
            refuse_lfs_pointer(path, &map)?;
            if path.extension().is_some_and(|extension| extension == "bin") {
                tensors.add_zipped(path, &map)?;
            } else {
                tensors.add_mapped(path, Arc::new(map))?;
            }
        }
        Ok(tensors)
    }

    fn add_mapped(&mut self, path: &Path, map: Arc<Mmap>) -> Result<()> {
        let (header, metadata) = SafeTensors::read_metadata(&map).map_err(|why| self.damaged(path, why))?;
        let data = size_of::<u64>() + header;
        for (name, info) in metadata.tensors() {
            let stored = match info.dtype {
                Dtype::F32 => Ok(Stored::F32),
                Dtype::F16 => Ok(Stored::F16),
                Dtype::BF16 => Ok(Stored::Bf16),
                other => Err(format!("{other:?}")),
            };
            let place = Place::Mapped(Arc::clone(&map), data + info.data_offsets.0..data + info.data_offsets.1);
            self.entries.insert(name, Entry { file: path.to_owned(), shape: info.shape.clone(), stored, place });
        }
        Ok(())
    }

    fn add_zipped(&mut self, path: &Path, contents: &[u8]) -> Result<()> {
        const PICKLE_PROTOCOL: u8 = 0x80;
        if contents.first() == Some(&PICKLE_PROTOCOL) {
            fail!(
                Model,
                "{} is in the format of PyTorch before 1.6; load it in transformers and call save_pretrained",
                path.display()
            );
        }
        let archive = Arc::new(guarded(|| PthTensors::new(path, None)).map_err(|why| self.damaged(path, why))?);
        for (name, info) in archive.tensor_infos() {
            let stored = match info.dtype {
                DType::F32 => Ok(Stored::F32),
                DType::F16 => Ok(Stored::F16),
                DType::BF16 => Ok(Stored::Bf16),
                other => Err(format!("{other:?}")),
            };
            let (shape, place) = (info.layout.dims().to_vec(), Place::Zipped(Arc::clone(&archive)));
            self.entries.insert(name.clone(), Entry { file: path.to_owned(), shape, stored, place });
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
        let bytes = match &entry.place {
            Place::Mapped(map, range) => Bytes::Mapped(Arc::clone(map), range.clone()),
            Place::Zipped(archive) => {
                Bytes::Widened(guarded(|| unzip(archive, name)).map_err(|why| self.damaged(&entry.file, why))?)
            }
        };
        Ok(Tensor { shape: shape.to_vec(), stored, bytes })
    }
}

/// candle's reader panics on some damaged files.
fn guarded<T>(read: impl FnOnce() -> candle_core::Result<T>) -> candle_core::Result<T> {
    contain(read).unwrap_or_else(|| Err(candle_core::Error::msg("a tensor is malformed")))
}

fn unzip(archive: &PthTensors, name: &str) -> candle_core::Result<Vec<f32>> {
    let tensor = archive.get(name)?.ok_or_else(|| candle_core::Error::CannotFindTensor { path: name.into() })?;
    tensor.to_dtype(DType::F32)?.flatten_all()?.to_vec1()
}
