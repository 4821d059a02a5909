//! How a model is loaded.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use crate::checkpoint::DownloadObserver;
use crate::error::{Error, Result, fail};

/// How weights are held in memory. They are converted as they load.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum)]
#[non_exhaustive]
pub enum Weights {
    /// As stored, which loses nothing
    #[default]
    Auto,
    /// 32-bit floats
    F32,
    /// 16-bit floats
    F16,
    /// 16-bit floats with the range of f32 and less precision
    Bf16,
    /// 8-bit integers: about a quarter of the size, with nearly the same answers
    Q8,
    /// 4-bit integers: the fastest, with noticeably different answers
    Q4,
}

/// How the KV cache holds keys and values.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum)]
#[non_exhaustive]
pub enum Kv {
    /// f16 for q8, q4 and quantized GGUF files on our own kernels, and otherwise f32
    #[default]
    Auto,
    /// 32-bit floats, which lose nothing
    F32,
    /// 16-bit floats: half the memory, and faster after a long prompt
    F16,
}

/// Where the model runs.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Device {
    /// The first GPU if this build supports it and it opens, or else the CPU.
    #[default]
    Auto,
    /// The CPU. Its results are the same bit for bit however they are scheduled.
    Cpu,
    /// The NVIDIA GPU with this index, for now as [`CandleCuda`](Self::CandleCuda). It needs the `cuda` feature.
    Cuda(usize),
    /// An Apple GPU. It needs the `metal` feature.
    Metal,
    /// candle's code for GPUs, run slowly on the CPU.
    CandleCpu,
    /// The NVIDIA GPU with this index, on our own kernels, which give the CPU's bits. It needs the `cuda` feature.
    CudaNative(usize),
    /// The NVIDIA GPU with this index, on candle's kernels. It needs the `cuda` feature.
    CandleCuda(usize),
    /// Our CUDA kernels, run very slowly on the CPU. It needs the `cuda-emulated` feature.
    CudaEmulated,
}

impl FromStr for Device {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let name = name.to_ascii_lowercase();
        let (kind, index) = name.split_once(':').map_or((&*name, None), |(kind, index)| (kind, Some(index)));
        match (kind, index, index.map_or(Ok(0), str::parse::<u16>).map(usize::from)) {
            ("auto", None, _) => Ok(Self::Auto),
            ("cpu", None, _) => Ok(Self::Cpu),
            ("cuda", _, Ok(index)) => Ok(Self::Cuda(index)),
            ("cuda-native", _, Ok(index)) => Ok(Self::CudaNative(index)),
            ("candle-cuda", _, Ok(index)) => Ok(Self::CandleCuda(index)),
            ("cuda-emulated", None, _) => Ok(Self::CudaEmulated),
            ("metal", None, _) => Ok(Self::Metal),
            ("candle-cpu", None, _) => Ok(Self::CandleCpu),
            _ => fail!(
                Device,
                "there is no such device; use auto, cpu, cuda, cuda-native, candle-cuda, cuda-emulated, metal or \
                 candle-cpu, and for one of several NVIDIA GPUs add its index, as in cuda:N"
            ),
        }
    }
}

/// Options for [`Model::load_with`](crate::Model::load_with).
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct LoadOptions {
    pub(super) weights: Weights,
    pub(super) adapter: Option<String>,
    pub(super) tokenizer: Option<String>,
    pub(super) draft_model: Option<String>,
    pub(super) packed_copies: bool,
    pub(super) kv: Kv,
    pub(super) device: Device,
    pub(super) threads: Option<usize>,
    pub(super) offline: bool,
    pub(super) cache_bytes: Option<usize>,
    pub(super) on_download: DownloadObserver,
}

impl fmt::Debug for LoadOptions {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let mut fields = f.debug_struct("LoadOptions");
        fields.field("weights", &self.weights).field("kv", &self.kv);
        fields.field("adapter", &self.adapter).field("tokenizer", &self.tokenizer);
        fields.field("draft_model", &self.draft_model).field("packed_copies", &self.packed_copies);
        fields.field("device", &self.device).field("threads", &self.threads);
        fields.field("offline", &self.offline).field("cache_size", &self.cache_bytes).finish_non_exhaustive()
    }
}

impl LoadOptions {
    /// How weights are held in memory. The default is as stored.
    pub fn weights(self, weights: Weights) -> Self {
        Self { weights, ..self }
    }

    /// A LoRA adapter to merge into the model, as peft saves it: a folder or a hub id.
    pub fn adapter(self, name: impl Into<String>) -> Self {
        Self { adapter: Some(name.into()), ..self }
    }

    /// Takes the tokenizer and the chat template from this folder, GGUF file or hub id, and not from the model.
    pub fn tokenizer(self, name: impl Into<String>) -> Self {
        Self { tokenizer: Some(name.into()), ..self }
    }

    /// A smaller model with the same vocabulary, whose guesses [`Draft::Auto`](crate::Draft::Auto) uses where they pay. It
    /// is named as the model is, and has a KV cache of its own.
    pub fn draft_model(self, name: impl Into<String>) -> Self {
        Self { draft_model: Some(name.into()), ..self }
    }

    /// Keeps the packed weights on the disk and maps them on later loads, as the `nextok` program does. It is off by
    /// default. `NEXTOK_CACHE` and `NEXTOK_CACHE_LIMIT` say where and how much. A new copy is written in the background
    /// after the first token, and dropping the model waits for that.
    pub fn packed_copies(self, packed_copies: bool) -> Self {
        Self { packed_copies, ..self }
    }

    /// How the KV cache holds keys and values.
    pub fn kv(self, kv: Kv) -> Self {
        Self { kv, ..self }
    }

    /// Where the model runs.
    pub fn device(self, device: Device) -> Self {
        Self { device, ..self }
    }

    /// The default is the cores that this process may use.
    pub fn threads(self, threads: usize) -> Self {
        Self { threads: Some(threads), ..self }
    }

    /// Use only cached files, as `HF_HUB_OFFLINE` and `TRANSFORMERS_OFFLINE` also say.
    pub fn offline(self, offline: bool) -> Self {
        Self { offline, ..self }
    }

    /// The most bytes that one session's KV cache may grow to. The default is a quarter of the device's memory.
    pub fn cache_size(self, bytes: usize) -> Self {
        Self { cache_bytes: Some(bytes), ..self }
    }

    /// Called during a download with the file's name, the bytes that have arrived, and its size.
    pub fn on_download(self, observer: impl Fn(&str, u64, u64) + Send + Sync + 'static) -> Self {
        Self { on_download: DownloadObserver { progress: Some(Arc::new(observer)), ..self.on_download }, ..self }
    }

    /// Called before a download waits, with a line that says for what.
    pub fn on_download_wait(self, observer: impl Fn(&str) + Send + Sync + 'static) -> Self {
        Self { on_download: DownloadObserver { wait: Some(Arc::new(observer)), ..self.on_download }, ..self }
    }
}
