//! Opens one of candle's devices, and explains its errors.

use std::sync::Arc;

use candle_core::quantized::GgmlDType;
use candle_core::{DType, Device};
use parking_lot::Mutex;

use crate::error::{Error, Result, fail, fault};
use crate::kernels::formats::Format;
use crate::quant::Quant;

/// A GPU, or the CPU standing in for one.
#[derive(Clone)]
pub struct Accelerator {
    pub(super) device: Device,
    /// As results name it.
    pub kind: &'static str,
    pub description: String,
    /// `None` for the host's.
    pub memory: Option<usize>,
    /// Whether 16-bit weights are multiplied as they are, and not widened.
    narrow: &'static [Format],
    /// Held for a whole step. On CUDA each thread has a stream of its own, but they share one cuBLAS handle and the
    /// scratch buffer of candle's quantized products, so two threads' kernels must never be in flight together.
    step_lock: Arc<Mutex<()>>,
}

impl Accelerator {
    pub fn cpu() -> Self {
        Self {
            device: Device::Cpu,
            kind: "candle-cpu",
            description: "candle's CPU device".into(),
            memory: None,
            narrow: &[],
            step_lock: Arc::default(),
        }
    }

    /// The CPU with a GPU's f16 arithmetic, for tests. candle's CPU device has no bf16 product.
    pub fn cpu_with_f16_arithmetic() -> Self {
        Self { narrow: &[Format::F16], ..Self::cpu() }
    }

    #[cfg(feature = "cuda")]
    pub fn cuda(index: usize) -> Result<Self> {
        use candle_core::cuda::WrapErr;
        let open = || {
            let device = Device::new_cuda(index)?;
            let stream = device.as_cuda_device()?.cuda_stream();
            let (name, memory) = (stream.context().name().w()?, stream.context().total_mem().w()?);
            let has_bf16 = stream.context().compute_capability().w()?.0 >= 8;
            let narrow: &[_] = if has_bf16 { &[Format::F16, Format::Bf16] } else { &[Format::F16] };
            Ok(Self {
                device,
                kind: "cuda",
                description: format!("{name} (cuda:{index})"),
                memory: Some(memory),
                narrow,
                step_lock: Arc::default(),
            })
        };
        open().map_err(|why| {
            let why = first_line(&why);
            fault!(Device, "cannot open CUDA device {index} ({why}); check nvidia-smi, or use `device` cpu")
        })
    }

    #[cfg(feature = "metal")]
    pub fn metal() -> Result<Self> {
        // candle panics if there is none.
        let Some(gpu) = candle_metal_kernels::metal::Device::all().into_iter().next() else {
            fail!(Device, "this machine has no Metal device; use `device` cpu");
        };
        let (description, memory) =
            (format!("{} (metal)", gpu.architecture_name()), gpu.recommended_max_working_set_size());
        let device = Device::new_metal(0).map_err(explain)?;
        Ok(Self {
            device,
            kind: "metal",
            description,
            memory: Some(memory),
            narrow: &[Format::F16, Format::Bf16],
            step_lock: Arc::default(),
        })
    }

    #[cfg(not(feature = "cuda"))]
    pub fn cuda(_: usize) -> Result<Self> {
        Err(build_lacks_cuda())
    }

    #[cfg(not(feature = "metal"))]
    pub fn metal() -> Result<Self> {
        fail!(Device, "this build lacks Metal; on a Mac, run 'cargo install --locked --path . --features metal'")
    }

    /// The first GPU of the kind that this build supports. `None` if it supports none.
    pub fn first() -> Option<Result<Self>> {
        cfg!(feature = "cuda").then(|| Self::cuda(0)).or_else(|| cfg!(feature = "metal").then(Self::metal))
    }

    /// The type in which matrices of floats are held and multiplied in this format.
    pub fn arithmetic(&self, format: Format) -> DType {
        match if format.is_integer() { Format::F16 } else { format } {
            format if self.narrow.contains(&format) => float_type(format),
            _ => DType::F32,
        }
    }

    /// The memory that a model's weights take here. Of its `parameters`, `in_tables` are in the embeddings and the
    /// output head, which are never quantized.
    pub fn weight_bytes(&self, parameters: usize, in_tables: usize, format: Format) -> u64 {
        let as_floats = |count: usize| (count as u64).saturating_mul(self.arithmetic(format).size_in_bytes() as u64);
        let in_matrices = parameters.saturating_sub(in_tables);
        let matrices = match quantized_type(format) {
            Some(kind) => ((in_matrices / kind.block_size()) as u64).saturating_mul(kind.type_size() as u64),
            None => as_floats(in_matrices),
        };
        matrices.saturating_add(as_floats(in_tables))
    }

    /// Gives `work` the device to itself, and waits for all that it queued, even if it failed halfway.
    pub(super) fn run_to_completion<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let _turn = self.step_lock.lock();
        with_autorelease_pool(|| {
            let outcome = work();
            let finished = self.device.synchronize().map_err(explain);
            outcome.and_then(|value| finished.map(|()| value))
        })
    }

    pub fn run<T>(&self, work: impl FnOnce(&Device) -> candle_core::Result<T>) -> Result<T> {
        work(&self.device).map_err(explain)
    }
}

#[cfg(not(feature = "cuda"))]
pub fn build_lacks_cuda() -> Error {
    fault!(
        Device,
        "this build lacks CUDA; with the CUDA toolkit, run 'cargo install --locked --path . --features cuda'"
    )
}

/// Metal's command buffers and encoders are freed only when their thread drains a pool, and a server's thread never
/// ends.
#[cfg(feature = "metal")]
fn with_autorelease_pool<T>(work: impl FnOnce() -> T) -> T {
    objc2::rc::autoreleasepool(|_| work())
}

#[cfg(not(feature = "metal"))]
fn with_autorelease_pool<T>(work: impl FnOnce() -> T) -> T {
    work()
}

/// candle's name for a type of GGUF. It has none for the IQ4 types.
pub(super) fn own_type(quant: Quant) -> Option<GgmlDType> {
    Some(match quant {
        Quant::Q8_0 => GgmlDType::Q8_0,
        Quant::Q4_0 => GgmlDType::Q4_0,
        Quant::Q4_1 => GgmlDType::Q4_1,
        Quant::Q5_0 => GgmlDType::Q5_0,
        Quant::Q5_1 => GgmlDType::Q5_1,
        Quant::Q2K => GgmlDType::Q2K,
        Quant::Q3K => GgmlDType::Q3K,
        Quant::Q4K => GgmlDType::Q4K,
        Quant::Q5K => GgmlDType::Q5K,
        Quant::Q6K => GgmlDType::Q6K,
        Quant::Iq4Nl | Quant::Iq4Xs => return None,
    })
}

/// candle's format for the matrices that are rounded at an integer width.
pub(super) fn quantized_type(format: Format) -> Option<GgmlDType> {
    match format {
        Format::Q8 | Format::BlockQ8 | Format::Quant => Some(GgmlDType::Q8_0),
        Format::Q4 => Some(GgmlDType::Q4_1),
        Format::F32 | Format::F16 | Format::Bf16 => None,
    }
}

/// What is not quantized at the integer widths is f16.
pub(super) fn float_type(format: Format) -> DType {
    match format {
        Format::F32 => DType::F32,
        Format::Bf16 => DType::BF16,
        Format::F16 | Format::Q8 | Format::Q4 | Format::BlockQ8 | Format::Quant => DType::F16,
    }
}

/// candle appends a backtrace when RUST_BACKTRACE is set.
fn first_line(why: &candle_core::Error) -> String {
    why.to_string().lines().next().unwrap_or_default().to_owned()
}

pub fn explain(why: candle_core::Error) -> Error {
    // How CUDA, cuBLAS and Metal say it.
    const OUT_OF_MEMORY: [&str; 3] =
        ["CUDA_ERROR_OUT_OF_MEMORY", "CUBLAS_STATUS_ALLOC_FAILED", "metal resource: Buffer"];
    match first_line(&why) {
        why if OUT_OF_MEMORY.iter().any(|sign| why.contains(sign)) => fault!(
            Memory,
            "the device is out of memory; try narrower `weights`, a smaller `cache_size` or batch, or `device` cpu"
        ),
        why => fault!(Device, "the device failed ({why}); `device` cpu does not need it"),
    }
}
