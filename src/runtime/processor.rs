//! What runs a model: the hardware, and whose kernels.

use super::Device;
use crate::backend::KvFormat;
use crate::backend::candle::Accelerator;
use crate::backend::cuda::{self, Gpu};
use crate::error::{Error, Result};
use crate::kernels::formats::Format;
use crate::model::Architecture;
use crate::system::machine_memory;

#[derive(Clone)]
pub enum Processor {
    Cpu,
    /// Our CUDA kernels.
    Cuda(Gpu),
    Candle(Accelerator),
}

/// The names of the processors that give the CPU's bits.
const WITH_CPU_BITS: [&str; 3] = ["cpu", Gpu::NATIVE, Gpu::EMULATED];

impl Processor {
    /// If `auto` settles for the CPU in a build that supports a GPU, it also gives the reason.
    pub fn open(device: Device) -> Result<(Self, Option<Error>)> {
        let processor = match device {
            Device::Auto => match Accelerator::first() {
                Some(Ok(gpu)) => Self::Candle(gpu),
                Some(Err(why)) => return Ok((Self::Cpu, Some(why))),
                None => Self::Cpu,
            },
            Device::Cpu => Self::Cpu,
            Device::Cuda(index) | Device::CandleCuda(index) => Self::Candle(Accelerator::cuda(index)?),
            Device::CudaNative(index) => Self::Cuda(Gpu::nvidia(index)?),
            Device::CudaEmulated => Self::Cuda(Gpu::emulated()?),
            Device::Metal => Self::Candle(Accelerator::metal()?),
            Device::CandleCpu => Self::Candle(Accelerator::cpu()),
        };
        Ok((processor, None))
    }

    /// Falls back to candle on the same device, with a warning, if our CUDA kernels cannot run this model.
    pub(super) fn able_to_run(self, format: Format, model: &Architecture) -> (Self, Option<String>) {
        let Self::Cuda(gpu) = &self else { return (self, None) };
        let shape = model.shape(KvFormat::F32);
        let unsupported =
            |format| cuda::unsupported(format, shape.vocabulary, &shape.cache, model.has_gated_attention());
        let Some(what) = unsupported(format) else { return (self, None) };
        let fix = if unsupported(Format::Q8).is_none() { "; `weights` q8 or f16 would convert it" } else { "" };
        let warning = format!(
            "{} has no kernels for {what}, so this model runs on candle's, which do not give the CPU's bits{fix}",
            gpu.kind
        );
        (Self::Candle(gpu.accelerator.clone()), Some(warning))
    }

    /// Its name in results.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Cpu => "cpu",
            Self::Cuda(gpu) => gpu.kind,
            Self::Candle(accelerator) => accelerator.kind,
        }
    }

    /// The device in words for the user. `None` for the CPU.
    pub fn description(&self) -> Option<&str> {
        match self {
            Self::Cpu => None,
            Self::Cuda(gpu) => Some(&gpu.description),
            Self::Candle(accelerator) => Some(&accelerator.description),
        }
    }

    /// Whether it reads the CPU's packed weights and sums in the CPU's order.
    pub fn has_cpu_bits(&self) -> bool {
        WITH_CPU_BITS.contains(&self.name())
    }

    /// Whether the processor that a stored result names gives the same bits as this one.
    pub fn has_the_bits_of(&self, name: &str) -> bool {
        self.has_cpu_bits() && WITH_CPU_BITS.contains(&name)
    }

    /// The bytes of the memory that holds the weights and the KV cache.
    pub fn memory(&self) -> usize {
        let own = match self {
            Self::Cpu => None,
            Self::Cuda(Gpu { accelerator, .. }) | Self::Candle(accelerator) => accelerator.memory,
        };
        own.unwrap_or_else(machine_memory)
    }
}
