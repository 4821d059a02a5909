//! Opens a device for our CUDA kernels, and says which models they cannot run.

use std::sync::Arc;

use super::driver::Driver;
use crate::backend::CacheShape;
use crate::backend::candle::Accelerator;
use crate::error::Result;
use crate::kernels::formats::Format;

/// `LARGEST_HEAD` in `attention.cuh`.
const LARGEST_HEAD: usize = 512;
/// A grid has at most 65,535 blocks in y, and a block of one row has 16 outputs.
const LARGEST_VOCABULARY: usize = 65_535 * 16;

#[derive(Clone)]
pub struct Gpu {
    /// Its name in results.
    pub kind: &'static str,
    pub description: String,
    /// The same device as candle drives it, for the models that our kernels lack.
    pub accelerator: Accelerator,
    pub(super) driver: Arc<dyn Driver>,
}

impl Gpu {
    pub const NATIVE: &str = "cuda-native";
    pub const EMULATED: &str = "cuda-emulated";

    #[cfg(feature = "cuda")]
    pub fn nvidia(index: usize) -> Result<Self> {
        let accelerator = Accelerator::cuda(index)?;
        let driver = Arc::new(super::driver::nvidia::Nvidia::open(&accelerator)?);
        let description = format!("{} with our kernels", accelerator.description);
        Ok(Self { kind: Self::NATIVE, description, accelerator, driver })
    }

    #[cfg(not(feature = "cuda"))]
    pub fn nvidia(_: usize) -> Result<Self> {
        Err(crate::backend::candle::build_lacks_cuda())
    }

    #[cfg(feature = "cuda-emulated")]
    pub fn emulated() -> Result<Self> {
        Ok(Self::emulated_by(Arc::default()))
    }

    #[cfg(not(feature = "cuda-emulated"))]
    pub fn emulated() -> Result<Self> {
        crate::error::fail!(
            Device,
            "this build lacks the emulation of CUDA; run 'cargo install --locked --path . --features cuda-emulated'"
        )
    }

    #[cfg(feature = "cuda-emulated")]
    pub fn emulated_by(emulator: Arc<super::Emulator>) -> Self {
        let description = "an emulation of CUDA".into();
        Self { kind: Self::EMULATED, description, accelerator: Accelerator::cpu(), driver: emulator }
    }
}

pub const STATES_AND_GATES: &str = "recurrent layers and gated attention";

/// What a model has that our kernels lack, in words that follow "has no kernels for".
pub fn unsupported(format: Format, vocabulary: usize, cache: &CacheShape, has_gates: bool) -> Option<String> {
    if cache.groups.have_a_state() || has_gates {
        Some(STATES_AND_GATES.into())
    } else if format == Format::Quant {
        Some("the quantized types of GGUF".into())
    } else if cache.layers.iter().any(|layer| layer.shape.head_size > LARGEST_HEAD) {
        Some(format!("heads of more than {LARGEST_HEAD} dimensions"))
    } else {
        (vocabulary > LARGEST_VOCABULARY).then(|| format!("more than {LARGEST_VOCABULARY} tokens"))
    }
}
