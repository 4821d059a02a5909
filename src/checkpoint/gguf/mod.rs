//! A GGUF file, or the parts of a split one, as llama.cpp writes them.

mod config;
mod conversion;
mod family;
pub mod file_names;
mod header;
mod recurrent;
mod text;
mod types;

use std::collections::HashMap;
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use config::ROPE_TENSORS;
pub(super) use header::MAGIC;
use header::{Header, TensorInfo};
use serde_json::Value;

use super::config::Document;
use super::mapping::Mapped;
use super::place::Place;
use super::source::{SavedTokenizer, Source};
use super::tensors::{Entry, Stored, Tensor, Tensors, common_floats};
use crate::error::{Error, Result, fail};
use crate::quant::Quant;

pub(super) struct Gguf {
    place: Arc<Place>,
    /// Only the first part has the model's metadata.
    parts: Vec<Part>,
}

struct Part {
    path: PathBuf,
    file: Mapped,
    header: Header,
}

impl Gguf {
    pub fn open(place: Arc<Place>) -> Result<Self> {
        let parts = place.files.weights.iter().map(|path| Part::open(&place, path)).collect::<Result<Vec<_>>>()?;
        for (index, Part { path, header, .. }) in parts.iter().enumerate() {
            let number = |key| header.metadata.get(key).and_then(Value::as_u64).unwrap_or(0) as usize;
            let (part, count) = (number("split.no"), number("split.count").max(1));
            if (part, count) != (index, parts.len()) {
                fail!(
                    Model,
                    "{} is part {} of {count}, but its name does not say so; the parts of a split file must lie side \
                     by side as NAME-00001-of-{count:05}.gguf and so on",
                    path.display(),
                    part.saturating_add(1)
                );
            }
        }
        Ok(Self { place, parts })
    }

    fn path(&self) -> &Path {
        &self.parts[0].path
    }

    fn damaged(&self, why: impl Display) -> Error {
        self.place.damaged(self.path(), why)
    }

    fn value(&self, key: &str) -> Option<&Value> {
        self.parts[0].header.metadata.get(key)
    }

    fn text(&self, key: &str) -> Option<&str> {
        self.value(key)?.as_str()
    }

    /// Reads a list of the metadata with one of [`Header`]'s methods.
    fn list<'a, T>(&'a self, key: &str, read: impl Fn(&Header, &'a [u8], &str) -> Result<T, String>) -> Result<T> {
        let Part { header, file, .. } = &self.parts[0];
        read(header, file.as_ref(), key).map_err(|why| self.damaged(why))
    }

    fn tensor_infos(&self) -> impl Iterator<Item = (&Part, &TensorInfo)> {
        self.parts.iter().flat_map(|part| part.header.tensors.iter().map(move |info| (part, info)))
    }

    fn tensor_info(&self, name: &str) -> Option<(&Part, &TensorInfo)> {
        self.tensor_infos().find(|(_, info)| info.name == name)
    }

    fn shape_of(&self, name: &str) -> Option<&[usize]> {
        self.tensor_info(name).map(|(_, info)| &info.shape[..])
    }

    fn tensor(&self, part: &Part, TensorInfo { name, shape, kind, offset }: &TensorInfo) -> Result<Tensor> {
        let stored = match types::tensor_type(*kind) {
            Ok(stored) => stored,
            Err(other) => fail!(
                Model,
                "{name:.60} in {} has the type {other}, which is not supported; use a file of F32, F16, BF16, {}",
                part.path.display(),
                Quant::ALL.map(Quant::name).join(", ")
            ),
        };
        let damaged = |why: &str| self.place.damaged(&part.path, format!("{name:.60} {why}"));
        if matches!(stored, Stored::Quant(quant) if !shape[shape.len() - 1].is_multiple_of(quant.unit_weights())) {
            return Err(damaged("has rows that are no whole number of blocks"));
        }
        let bytes = || {
            let count = shape.iter().try_fold(1usize, |count, &size| count.checked_mul(size))?;
            let len = (1..usize::MAX / 4).contains(&count).then(|| stored.bytes(count))?;
            let start = part.header.data_start.checked_add(*offset)?;
            part.file.part(start..start.checked_add(len)?)
        };
        Ok(Tensor::mapped(bytes().ok_or_else(|| damaged("lies past its end"))?, stored, shape))
    }

    /// The file's own word for its mixture of types, or else the type of most of its weights.
    fn quantization(&self, entries: &HashMap<String, Entry>) -> Option<&'static str> {
        let weights_of = |&quant: &Quant| -> usize {
            let tensors = entries.values().filter_map(|entry| entry.tensor.as_ref().ok());
            tensors.filter(|tensor| tensor.stored() == Stored::Quant(quant)).map(Tensor::element_count).sum()
        };
        let commonest = Quant::ALL.into_iter().max_by_key(weights_of).filter(|quant| weights_of(quant) > 0)?;
        let stated = self.value("general.file_type").and_then(Value::as_u64).and_then(types::file_type);
        Some(stated.unwrap_or(commonest.name()))
    }
}

impl Part {
    fn open(place: &Place, path: &Path) -> Result<Self> {
        let file = Mapped::open(path)?;
        let version = file.as_ref().strip_prefix(MAGIC).and_then(|rest| rest.first_chunk());
        match version.ok_or_else(|| place.damaged(path, "it does not start as a GGUF file does"))? {
            [2 | 3, 0, 0, 0] => {}
            [0, 0, 0, 2 | 3] => fail!(Model, "{} is big-endian; use the usual, little-endian file", path.display()),
            &other => fail!(
                Model,
                "{} has version {} of GGUF, and only 2 and 3 are supported; convert the model again",
                path.display(),
                u32::from_le_bytes(other)
            ),
        }
        let header = Header::parse(file.as_ref()).map_err(|why| place.damaged(path, why))?;
        Ok(Self { path: path.to_owned(), file, header })
    }
}

impl Source for Gguf {
    fn config(&self) -> Result<Document> {
        Ok(Document { path: self.path().to_owned(), json: self.model_config()? })
    }

    fn generation_config(&self) -> Result<Option<Document>> {
        Ok(Some(Document { path: self.path().to_owned(), json: self.generation_options()? }))
    }

    fn tokenizer(&self) -> Result<SavedTokenizer<'_>> {
        Ok(SavedTokenizer::List(Box::new(self.token_list()?)))
    }

    fn tensors(&self) -> Result<Tensors> {
        let family = self.family()?;
        let mut entries = HashMap::new();
        let is_weight = |name: &str| !ROPE_TENSORS.contains(&name) && !self.is_of_guessing_layer(name);
        for (part, info) in self.tensor_infos().filter(|(_, info)| is_weight(&info.name)) {
            for (stored_name, tensor) in self.split(&info.name, self.tensor(part, info)?) {
                let Some(name) = family.name_of(&stored_name) else {
                    let (path, name) = (part.path.display(), &info.name);
                    fail!(
                        Model,
                        "{path} has the tensor {name:.60}, for a part that is not supported in this architecture"
                    );
                };
                let tensor = Ok(self.as_before_conversion(&name, tensor));
                let entry = Entry { file: part.path.clone(), tensor, is_transposed: self.is_transposed(&name) };
                if entries.insert(name, entry).is_some() {
                    return Err(self.place.damaged(&part.path, format!("it has {stored_name:.60} twice")));
                }
            }
        }
        // The table of positions is f32 in a file of any type, and is kept exactly in any format.
        let floats = common_floats(entries.iter().filter(|(name, _)| !name.contains(".wpe.")).map(|(_, entry)| entry));
        let quantization = self.quantization(&entries);
        let mut tensors = Tensors::new(&self.place.name, "metadata", entries);
        (tensors.floats, tensors.quantization) = (floats, quantization);
        Ok(tensors)
    }
}
