//! Tensors mapped from safetensors files or PyTorch's zip format.

use std::collections::HashMap;
use std::fmt::Display;
use std::path::Path;

use candle_core::DType;
use safetensors::{Dtype, SafeTensors};

use super::pytorch::{View, read_views};
use crate::checkpoint::mapping::Mapped;
use crate::checkpoint::names::plain_name;
use crate::checkpoint::place::Place;
use crate::checkpoint::tensors::{Entry, Stored, Tensor};
use crate::error::{Result, contain, fail};

/// A tensor's name, and the tensor or the name of an encoding that cannot hold weights.
type Named = (String, Result<Tensor, String>);

pub fn read_weights(place: &Place) -> Result<HashMap<String, Entry>> {
    let mut entries = HashMap::new();
    for path in &place.files.weights {
        let is_pytorch = path.extension().is_some_and(|extension| extension == "bin");
        let read = if is_pytorch { read_pytorch } else { read_safetensors };
        for (name, tensor) in read(place, path, &Mapped::open(path)?)? {
            entries.extend(
                plain_name(&name).map(|name| (name, Entry { file: path.clone(), tensor, is_transposed: false })),
            );
        }
    }
    Ok(entries)
}

fn read_safetensors(place: &Place, path: &Path, file: &Mapped) -> Result<Vec<Named>> {
    let (header, metadata) = SafeTensors::read_metadata(file.as_ref()).map_err(|why| place.damaged(path, why))?;
    let start = size_of::<u64>() + header;
    let named = metadata.tensors().into_iter().map(|(name, info)| {
        let stored = match info.dtype {
            Dtype::F32 => Ok(Stored::F32),
            Dtype::F16 => Ok(Stored::F16),
            Dtype::BF16 => Ok(Stored::Bf16),
            other => Err(format!("{other:?}")),
        };
        let bytes = file.part(start + info.data_offsets.0..start + info.data_offsets.1);
        let bytes = bytes.ok_or_else(|| place.damaged(path, format!("{name} lies past its end")))?;
        Ok((name, stored.map(|stored| Tensor::mapped(bytes, stored, &info.shape))))
    });
    named.collect()
}

fn read_pytorch(place: &Place, path: &Path, file: &Mapped) -> Result<Vec<Named>> {
    const PICKLE_PROTOCOL: u8 = 0x80;
    if file.as_ref().first() == Some(&PICKLE_PROTOCOL) {
        fail!(
            Model,
            "{} is in the format of PyTorch before 1.6; load it in transformers and call save_pretrained",
            path.display()
        );
    }
    // candle appends a backtrace when RUST_BACKTRACE is set.
    let damaged = |why: &dyn Display| place.damaged(path, why.to_string().lines().next().unwrap_or_default());
    // candle's pickle reader panics on some damaged files.
    let views = contain(|| read_views(file.as_ref())).ok_or_else(|| damaged(&"a tensor is malformed"))?;
    let named = views.map_err(|why| damaged(&why))?.into_iter().map(|(name, View { kind, shape, bytes, strides })| {
        let stored = match kind {
            DType::F32 => Ok(Stored::F32),
            DType::F16 => Ok(Stored::F16),
            DType::BF16 => Ok(Stored::Bf16),
            other => Err(format!("{other:?}")),
        };
        let bytes = file.part(bytes).ok_or_else(|| damaged(&format!("{name} lies past its end")))?;
        let tensor = stored.map(|stored| Tensor::mapped(bytes, stored, &shape));
        Ok((name, tensor.map(|tensor| strides.into_iter().fold(tensor, Tensor::strided))))
    });
    named.collect()
}
