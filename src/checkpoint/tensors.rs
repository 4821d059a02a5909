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
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use memmap2::Mmap;
use safetensors::{Dtype, SafeTensors};

use super::Checkpoint;
use super::config::refuse_lfs_pointer;
use crate::error::{Error, Result, cannot, fail, fault};

/// The number format of a stored tensor.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stored {
    F32,
    F16,
    Bf16,
}

impl Stored {
    fn size(self) -> usize {
        if self == Self::F32 { 4 } else { 2 }
    }
}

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
        let archive = Arc::new(PthTensors::new(path, None).map_err(|why| self.damaged(path, why))?);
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
                Bytes::Widened(unzip(archive, name).map_err(|why| self.damaged(&entry.file, why))?)
            }
        };
        Ok(Tensor { shape: shape.to_vec(), stored, bytes })
    }
}

fn unzip(archive: &PthTensors, name: &str) -> candle_core::Result<Vec<f32>> {
    let tensor = archive.get(name)?.ok_or_else(|| candle_core::Error::CannotFindTensor { path: name.into() })?;
    tensor.to_dtype(DType::F32)?.flatten_all()?.to_vec1()
}

enum Bytes {
    Mapped(Arc<Mmap>, Range<usize>),
    Widened(Vec<f32>),
}

/// Row-major values of any alignment.
pub struct Tensor {
    pub shape: Vec<usize>,
    stored: Stored,
    bytes: Bytes,
}

impl Tensor {
    pub fn from_values(values: Vec<f32>, shape: &[usize]) -> Self {
        assert_eq!(values.len(), shape.iter().product::<usize>());
        Self { shape: shape.to_vec(), stored: Stored::F32, bytes: Bytes::Widened(values) }
    }

    pub fn stored(&self) -> Stored {
        self.stored
    }

    pub fn element_count(&self) -> usize {
        self.shape.iter().product()
    }

    /// Fills `into` with the values from index `start` on.
    #[inline]
    pub fn read(&self, start: usize, into: &mut [f32]) {
        let bytes = match &self.bytes {
            Bytes::Mapped(map, range) => &map[range.clone()],
            Bytes::Widened(values) => return into.copy_from_slice(&values[start..][..into.len()]),
        };
        let bytes = &bytes[start * self.stored.size()..][..into.len() * self.stored.size()];
        match self.stored {
            Stored::F32 => bytemuck::cast_slice_mut(into).copy_from_slice(bytes),
            Stored::F16 => widen::<f16>(bytes, into),
            Stored::Bf16 => widen::<bf16>(bytes, into),
        }
    }

    pub fn to_vec(&self) -> Vec<f32> {
        let mut values = vec![0.0; self.element_count()];
        self.read(0, &mut values);
        self.release(0..values.len());
        values
    }

    /// Lets the system take back the pages of these values, which count as the program's memory while mapped.
    pub fn release(&self, values: Range<usize>) {
        // Reading a page maps its neighbours too.
        const NEIGHBOURS: usize = 2 << 20;
        if let Bytes::Mapped(map, range) = &self.bytes {
            let start = (range.start + values.start * self.stored.size()).saturating_sub(NEIGHBOURS);
            let end = (range.start + values.end * self.stored.size() + NEIGHBOURS).min(map.len());
            release_pages(map, start..end);
        }
    }

    pub fn equals(&self, other: &Tensor) -> bool {
        const SLICE: usize = 1 << 20;
        let slice = |tensor: &Tensor, start: usize| {
            let mut values = vec![0.0; SLICE.min(tensor.element_count() - start)];
            tensor.read(start, &mut values);
            tensor.release(start..start + values.len());
            values
        };
        self.shape == other.shape
            && (0..self.element_count()).step_by(SLICE).all(|at| slice(self, at) == slice(other, at))
    }
}

#[cfg(unix)]
fn release_pages(map: &Mmap, bytes: Range<usize>) {
    // SAFETY: the map is a read-only view of a file, so a later read brings the same bytes back.
    unsafe { map.unchecked_advise_range(memmap2::UncheckedAdvice::DontNeed, bytes.start, bytes.len()) }.ok();
}

#[cfg(not(unix))]
fn release_pages(_: &Mmap, _: Range<usize>) {}

fn widen<T: bytemuck::Pod>(bytes: &[u8], into: &mut [f32])
where
    [T]: HalfFloatSliceExt,
{
    let mut aligned = [T::zeroed(); 64];
    for (bytes, into) in bytes.chunks(size_of_val(&aligned)).zip(into.chunks_mut(aligned.len())) {
        let aligned = &mut aligned[..into.len()];
        bytemuck::cast_slice_mut(aligned).copy_from_slice(bytes);
        aligned.convert_to_f32_slice(into);
    }
}
