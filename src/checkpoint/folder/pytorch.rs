//! PyTorch's format: a zip archive of raw storages, and a pickle that says which part of them each tensor is.
//!
//! candle parses the pickle as data, and runs nothing in it.

use std::io::{BufReader, Cursor};
use std::ops::Range;
use std::path::Path;

use candle_core::pickle::{Object, Stack};
use candle_core::{DType, Error, Layout, Result, bail};
use zip::{CompressionMethod, ZipArchive};

/// Where one tensor's values are in the file.
pub struct View {
    pub kind: DType,
    pub shape: Vec<usize>,
    /// The bytes from its first value to its last.
    pub bytes: Range<usize>,
    /// The distance between neighbours along each axis, in values, if they are not in row-major order.
    pub strides: Option<Vec<usize>>,
}

/// Tensors of kinds that candle does not know, such as boolean masks, are left out: no weight is one.
pub fn read_views(file: &[u8]) -> Result<Vec<(String, View)>> {
    let mut archive = ZipArchive::new(Cursor::new(file)).map_err(Error::msg)?;
    let pickle = archive.file_names().flatten().find(|name| name.ends_with("data.pkl")).map(String::from);
    let Some(pickle) = pickle else { bail!("it holds no data.pkl") };
    let mut stack = Stack::empty();
    stack.read_loop(&mut BufReader::new(archive.by_name(&pickle).map_err(Error::msg)?))?;
    let Object::Dict(members) = stack.finalize()? else { bail!("it holds an object that is no state_dict") };

    let mut views = Vec::new();
    for (name, value) in members {
        let storages = Path::new(pickle.trim_end_matches(".pkl"));
        let Ok(Some(tensor)) = without_attributes(value).into_tensor_info(name, storages) else { continue };
        let storage = archive.by_name(&tensor.path).map_err(Error::msg)?;
        let start = storage.data_start().filter(|_| storage.compression() == CompressionMethod::Stored);
        let Some(start) = start else { bail!("it has been compressed") };
        let end = start.saturating_add(storage.size()).min(file.len() as u64);
        let Some(bytes) = extent(&tensor.layout, tensor.dtype, start as usize).filter(|bytes| bytes.end as u64 <= end)
        else {
            bail!("{} is larger than its storage", tensor.name)
        };
        let strides = (!tensor.layout.is_contiguous()).then(|| tensor.layout.stride().to_vec());
        views.push((tensor.name, View { kind: tensor.dtype, shape: tensor.layout.dims().to_vec(), bytes, strides }));
    }
    Ok(views)
}

/// transformers sets attributes on each `nn.Parameter`, which wraps its tensor in a call that candle does not know.
fn without_attributes(value: Object) -> Object {
    match value {
        Object::Reduce { callable, args } => match (&*callable, *args) {
            (Object::Class { class_name, .. }, Object::Tuple(args))
                if class_name == "_rebuild_parameter_with_state" =>
            {
                args.into_iter().next().unwrap_or(Object::None)
            }
            (_, args) => Object::Reduce { callable, args: Box::new(args) },
        },
        other => other,
    }
}

/// The bytes of the file that a tensor spans, or `None` if the sizes overflow. A tensor that repeats values counts
/// with its full size, so that it cannot be larger than its storage.
fn extent(layout: &Layout, kind: DType, storage_start: usize) -> Option<Range<usize>> {
    // candle gives this offset in bytes.
    let start = storage_start.checked_add(layout.start_offset())?;
    let count = layout.dims().iter().try_fold(1usize, |count, &size| count.checked_mul(size))?;
    if count == 0 {
        return Some(start..start);
    }
    let mut axes = layout.dims().iter().zip(layout.stride());
    let spanned = axes.try_fold(1usize, |span, (&size, &stride)| span.checked_add((size - 1).checked_mul(stride)?))?;
    Some(start..start.checked_add(spanned.max(count).checked_mul(kind.size_in_bytes())?)?)
}
