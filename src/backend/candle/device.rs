//! Opens one of candle's devices, and explains its errors.

use candle_core::{DType, Device};

use crate::error::{Error, Result, fail, fault};
use crate::kernels::formats::Width;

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
    narrow: &'static [Width],
}

impl Accelerator {
    pub fn cpu() -> Self {
        Self {
            device: Device::Cpu,
            kind: "candle-cpu",
            description: "candle's CPU device".into(),
            memory: None,
            narrow: &[],
        }
    }

    /// The CPU with a GPU's f16 arithmetic, for tests. candle's CPU device has no bf16 product.
    pub fn cpu_with_f16_arithmetic() -> Self {
        Self { narrow: &[Width::F16], ..Self::cpu() }
    }

    #[cfg(feature = "cuda")]
    pub fn cuda(index: usize) -> Result<Self> {
        use candle_core::cuda::WrapErr;
        let open = || {
            let device = Device::new_cuda(index)?;
            let stream = device.as_cuda_device()?.cuda_stream();
            let (name, memory) = (stream.context().name().w()?, stream.context().total_mem().w()?);
            let has_bf16 = stream.context().compute_capability().w()?.0 >= 8;
            let narrow: &[_] = if has_bf16 { &[Width::F16, Width::Bf16] } else { &[Width::F16] };
            Ok(Self {
                device,
                kind: "cuda",
                description: format!("{name} (cuda:{index})"),
                memory: Some(memory),
                narrow,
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
        Ok(Self { device, kind: "metal", description, memory: Some(memory), narrow: &[Width::F16, Width::Bf16] })
    }

    #[cfg(not(feature = "cuda"))]
    pub fn cuda(_: usize) -> Result<Self> {
        fail!(
            Device,
            "this build lacks CUDA; with the CUDA toolkit, run 'cargo install --locked --path . --features cuda'"
        )
    }

    #[cfg(not(feature = "metal"))]
    pub fn metal() -> Result<Self> {
        fail!(Device, "this build lacks Metal; on a Mac, run 'cargo install --locked --path . --features metal'")
    }

    /// The first GPU of the kind that this build supports. `None` if it supports none.
    pub fn first() -> Option<Result<Self>> {
        cfg!(feature = "cuda").then(|| Self::cuda(0)).or_else(|| cfg!(feature = "metal").then(Self::metal))
    }

    /// The type in which matrices of floats are held and multiplied at this width.
    pub fn arithmetic(&self, width: Width) -> DType {
        match if width.is_integer() { Width::F16 } else { width } {
            width if self.narrow.contains(&width) => float_type(width),
            _ => DType::F32,
        }
    }

    /// Waits for all work that was queued.
    pub fn synchronize(&self) -> Result<()> {
        self.device.synchronize().map_err(explain)
    }

    pub fn run<T>(&self, work: impl FnOnce(&Device) -> candle_core::Result<T>) -> Result<T> {
        work(&self.device).map_err(explain)
    }
}

/// What is not quantized at the integer widths is f16.
pub(super) fn float_type(width: Width) -> DType {
    match width {
        Width::F32 => DType::F32,
        Width::Bf16 => DType::BF16,
        Width::F16 | Width::Q8 | Width::Q4 => DType::F16,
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
