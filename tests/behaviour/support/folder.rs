//! A scratch folder, and a copy of the tiny checkpoint to tamper with.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use nextok::internal::runtime::Runtime;
use nextok::{LoadOptions, Result};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::Value;

use super::fixture;

pub const WEIGHTS: &str = "model.safetensors";

pub type TensorMap = BTreeMap<String, (Vec<usize>, Vec<f32>)>;

pub struct Folder(tempfile::TempDir);

impl Folder {
    pub fn empty() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn copy_of(name: &str) -> Self {
        let folder = Self::empty();
        for file in fs::read_dir(fixture(name)).unwrap().map(|file| file.unwrap()) {
            fs::copy(file.path(), folder.path().join(file.file_name())).unwrap();
        }
        folder
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, contents).unwrap();
        path
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path().join(name)).unwrap()
    }

    pub fn remove(&self, name: &str) {
        fs::remove_file(self.path().join(name)).unwrap();
    }

    /// Sets these members of a JSON file.
    pub fn amend(&self, name: &str, members: Value) {
        let mut json: Value = serde_json::from_slice(&self.read(name)).unwrap();
        json.as_object_mut().unwrap().extend(members.as_object().unwrap().clone());
        self.write(name, json.to_string());
    }

    pub fn tensors(&self) -> TensorMap {
        self.tensors_in(WEIGHTS)
    }

    pub fn tensors_in(&self, name: &str) -> TensorMap {
        let bytes = self.read(name);
        let values = |view: &TensorView| match view.dtype() {
            Dtype::BF16 => {
                view.data().as_chunks().0.iter().map(|&bytes| half::bf16::from_le_bytes(bytes).into()).collect()
            }
            _ => view.data().as_chunks().0.iter().copied().map(f32::from_le_bytes).collect(),
        };
        let tensors = SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter();
        tensors.map(|(name, view)| (name, (view.shape().to_vec(), values(&view)))).collect()
    }

    pub fn save_tensors(&self, name: &str, tensors: &TensorMap, dtype: Dtype) {
        let encode = |&value: &f32| match dtype {
            Dtype::F16 => half::f16::from_f32(value).to_le_bytes().to_vec(),
            Dtype::BF16 => half::bf16::from_f32(value).to_le_bytes().to_vec(),
            _ => value.to_le_bytes().to_vec(),
        };
        let bytes: Vec<Vec<u8>> =
            tensors.values().map(|(_, values)| values.iter().flat_map(encode).collect()).collect();
        let views = tensors.iter().zip(&bytes);
        let views =
            views.map(|((name, (shape, _)), bytes)| (name, TensorView::new(dtype, shape.clone(), bytes).unwrap()));
        self.write(name, safetensors::serialize(views, None).unwrap());
    }

    pub fn edit_tensors(&self, edit: impl FnOnce(&mut TensorMap)) {
        let mut tensors = self.tensors();
        edit(&mut tensors);
        self.save_tensors(WEIGHTS, &tensors, Dtype::F32);
    }

    pub fn load(&self) -> Result<Runtime> {
        Runtime::load(self.path().to_str().unwrap(), &LoadOptions::default())
    }

    pub fn load_error(&self) -> nextok::Error {
        self.load().err().expect("the checkpoint should be refused")
    }
}
