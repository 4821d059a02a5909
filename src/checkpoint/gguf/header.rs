//! The start of a GGUF file: its metadata, and where its tensors lie.
//!
//! ```text
//! "GGUF" │ version │ how many tensors │ how many keys │ key, type, value … │ name, shape, type, offset … │ data
//! ```
//!
//! Numbers are little-endian, and a text or a list starts with its length. No count is trusted beyond the bytes that
//! remain, so a damaged one cannot ask for more memory or time than the file's size allows.

use std::collections::HashMap;

use serde_json::Value;

use crate::checkpoint::config::{Json, VOCABULARY_LIMIT_MIB};
use crate::encoding::MIB;

pub const MAGIC: &[u8; 4] = b"GGUF";
const MOST_ENTRIES: usize = 1 << 16;
const MOST_LIST_ITEMS: usize = 1 << 22;
const MOST_AXES: usize = 4;
const MOST_LIST_DEPTH: usize = 4;
const TEXT: u32 = 8;
const LIST: u32 = 9;

/// The error says what is wrong with the file.
type Parsed<T> = Result<T, String>;

pub struct Header {
    /// The values that are not lists.
    pub metadata: Json,
    /// Only a few lists are needed, so they are read on demand.
    lists: HashMap<String, List>,
    pub tensors: Vec<TensorInfo>,
    /// Where in the file the tensors' offsets count from.
    pub data_start: usize,
}

pub struct TensorInfo {
    pub name: String,
    /// Row-major, which is the reverse of the file's order.
    pub shape: Vec<usize>,
    pub kind: u32,
    pub offset: usize,
}

#[derive(Clone, Copy)]
struct List {
    kind: u32,
    count: usize,
    start: usize,
}

impl Header {
    /// The file must start with [`MAGIC`] and a version of 2 or 3.
    pub fn parse(file: &[u8]) -> Parsed<Self> {
        let mut reader = Reader { file, at: 8 };
        let tensor_count = reader.count("tensors", MOST_ENTRIES)?;
        let key_count = reader.count("keys", MOST_ENTRIES)?;
        let (mut metadata, mut lists) = (Json::new(), HashMap::new());
        for _ in 0..key_count {
            let key = String::from_utf8_lossy(reader.text()?).into_owned();
            if metadata.contains_key(&key) || lists.contains_key(&key) {
                return Err(format!("it has the key {key:.60} twice"));
            }
            match reader.u32()? {
                LIST => _ = lists.insert(key, reader.list(0)?),
                kind => _ = metadata.insert(key, reader.scalar(kind)?),
            }
        }
        let tensors = (0..tensor_count).map(|_| reader.tensor()).collect::<Parsed<_>>()?;
        let alignment = metadata.get("general.alignment").map_or(Some(32), Value::as_u64);
        let alignment = alignment.filter(|&bytes| bytes.is_power_of_two() && bytes <= 1 << 30);
        let alignment = alignment.ok_or("general.alignment is no power of two")?;
        Ok(Self { metadata, lists, tensors, data_start: reader.at.next_multiple_of(alignment as usize) })
    }

    pub fn list_len(&self, key: &str) -> Option<usize> {
        self.lists.get(key).map(|list| list.count)
    }

    /// A list of texts. Empty if there is no such list.
    pub fn texts<'a>(&self, file: &'a [u8], key: &str) -> Parsed<Vec<&'a str>> {
        let not_text = || format!("{key} holds something that is not text");
        self.items(file, key, |reader, kind| match kind {
            TEXT => str::from_utf8(reader.text()?).map_err(|_| not_text()),
            _ => Err(not_text()),
        })
    }

    /// A list of 32-bit numbers. Empty if there is no such list.
    pub fn numbers(&self, file: &[u8], key: &str) -> Parsed<Vec<f32>> {
        self.items(file, key, |reader, kind| match kind {
            5 => Ok(i32::from_le_bytes(reader.array()?) as f32),
            6 => Ok(f32::from_le_bytes(reader.array()?)),
            _ => Err(format!("{key} holds something other than 32-bit numbers")),
        })
    }

    /// A short list, such as one with a value for each layer. Empty if there is no such list.
    pub fn values(&self, file: &[u8], key: &str) -> Parsed<Vec<Value>> {
        match self.list_len(key) {
            Some(count) if count > MOST_ENTRIES => {
                Err(format!("{key} has {count} items, and the limit is {MOST_ENTRIES}"))
            }
            _ => self.items(file, key, Reader::scalar),
        }
    }

    fn items<'a, T>(
        &self,
        file: &'a [u8],
        key: &str,
        read: impl Fn(&mut Reader<'a>, u32) -> Parsed<T>,
    ) -> Parsed<Vec<T>> {
        let Some(&List { kind, count, start }) = self.lists.get(key) else { return Ok(Vec::new()) };
        let mut reader = Reader { file, at: start };
        (0..count).map(|_| read(&mut reader, kind)).collect()
    }
}

struct Reader<'a> {
    file: &'a [u8],
    at: usize,
}

impl<'a> Reader<'a> {
    fn bytes(&mut self, len: usize) -> Parsed<&'a [u8]> {
        let bytes = self.file.get(self.at..).and_then(|rest| rest.get(..len)).ok_or("it ends within its header")?;
        self.at += len;
        if self.at > VOCABULARY_LIMIT_MIB * MIB {
            return Err(format!("its header is larger than the limit of {VOCABULARY_LIMIT_MIB} MiB"));
        }
        Ok(bytes)
    }

    fn array<const N: usize>(&mut self) -> Parsed<[u8; N]> {
        self.bytes(N).map(bytemuck::pod_read_unaligned)
    }

    fn u32(&mut self) -> Parsed<u32> {
        self.array().map(u32::from_le_bytes)
    }

    fn size(&mut self) -> Parsed<usize> {
        self.array().map(|bytes| u64::from_le_bytes(bytes).try_into().unwrap_or(usize::MAX))
    }

    fn count(&mut self, of: &str, most: usize) -> Parsed<usize> {
        match self.size()? {
            count if count > most => Err(format!("it claims {count} {of}, and the limit is {most}")),
            count => Ok(count),
        }
    }

    fn text(&mut self) -> Parsed<&'a [u8]> {
        let len = self.size()?;
        self.bytes(len)
    }

    fn scalar(&mut self, kind: u32) -> Parsed<Value> {
        Ok(match kind {
            0 => u8::from_le_bytes(self.array()?).into(),
            1 => i8::from_le_bytes(self.array()?).into(),
            2 => u16::from_le_bytes(self.array()?).into(),
            3 => i16::from_le_bytes(self.array()?).into(),
            4 => self.u32()?.into(),
            5 => i32::from_le_bytes(self.array()?).into(),
            // Through its shortest spelling, a temperature of 0.6 stays 0.6 and does not become 0.60000002.
            6 => f32::from_le_bytes(self.array()?).to_string().parse::<f64>().ok().into(),
            7 => (self.array()? != [0]).into(),
            TEXT => String::from_utf8_lossy(self.text()?).into(),
            10 => u64::from_le_bytes(self.array()?).into(),
            11 => i64::from_le_bytes(self.array()?).into(),
            12 => f64::from_le_bytes(self.array()?).into(),
            _ => return Err(unknown_type(kind)),
        })
    }

    /// Skips a list, and gives its place. It is nested in `depth` other lists.
    fn list(&mut self, depth: usize) -> Parsed<List> {
        let (kind, count) = (self.u32()?, self.count("items in one list", MOST_LIST_ITEMS)?);
        let list = List { kind, count, start: self.at };
        let item_bytes = match kind {
            0 | 1 | 7 => 1,
            2 | 3 => 2,
            4..=6 => 4,
            10..=12 => 8,
            TEXT => return (0..count).try_for_each(|_| self.text().map(drop)).map(|()| list),
            LIST if depth < MOST_LIST_DEPTH => {
                return (0..count).try_for_each(|_| self.list(depth + 1).map(drop)).map(|()| list);
            }
            LIST => return Err("its lists are nested too deeply".into()),
            _ => return Err(unknown_type(kind)),
        };
        self.bytes(count * item_bytes).map(|_| list)
    }

    fn tensor(&mut self) -> Parsed<TensorInfo> {
        let name = String::from_utf8_lossy(self.text()?).into_owned();
        let axes = self.u32()? as usize;
        if !(1..=MOST_AXES).contains(&axes) {
            return Err(format!("{name:.60} claims {axes} axes"));
        }
        let mut shape = (0..axes).map(|_| self.size()).collect::<Parsed<Vec<_>>>()?;
        shape.reverse();
        Ok(TensorInfo { name, shape, kind: self.u32()?, offset: self.size()? })
    }
}

fn unknown_type(kind: u32) -> String {
    format!("a value has the unknown type {kind}")
}
