//! How much memory there is, and whether a model fits in it.

pub mod rlimit;

use super::runtime::Runtime;
use crate::error::{Result, byte_size, fail};
use crate::kernels::formats::Width;

/// The machine's memory, or the limit of its container or of this process.
pub fn machine_memory() -> usize {
    let mut system = sysinfo::System::new();
    system.refresh_memory();
    let installed = match system.cgroup_limits().map_or(system.total_memory(), |limits| limits.total_memory) {
        0 => usize::MAX,
        bytes => bytes as usize,
    };
    rlimit::memory().map_or(installed, |limit| limit.min(installed))
}

impl Runtime {
    /// How far a long-lived engine's cache may grow just to keep prefixes. Such a cache does fill, so it leaves half of
    /// what the weights do not take, whatever its budget.
    pub fn retained_cache_bytes(&self) -> usize {
        let memory =
            self.accelerator.as_ref().and_then(|accelerator| accelerator.memory).unwrap_or_else(machine_memory);
        let weights = weight_bytes(self.network.shape().parameters, self.width);
        self.cache_bytes.min(memory.saturating_sub(weights as usize) / 2)
    }
}

/// About what the weights take. The rough copy of a float head is left out, since it can be done without.
fn weight_bytes(parameters: usize, width: Width) -> u64 {
    let bits = match width {
        Width::F32 => 32,
        Width::F16 | Width::Bf16 => 16,
        Width::Q8 => 9,
        Width::Q4 => 6,
    };
    (parameters as u64 / 8).saturating_mul(bits)
}

pub fn refuse_if_too_large(model: &str, parameters: usize, width: Width, memory: usize) -> Result<()> {
    refuse_unless_it_fits(model, |width| weight_bytes(parameters, width), width, memory)
}

/// `need` gives the bytes that the weights would take at each width.
pub fn refuse_unless_it_fits(model: &str, need: impl Fn(Width) -> u64, width: Width, memory: usize) -> Result<()> {
    if need(width) <= memory as u64 {
        return Ok(());
    }
    // A width that is suggested also leaves the KV cache its quarter.
    let fix = match [Width::F16, Width::Q8, Width::Q4].into_iter().find(|&width| need(width) <= memory as u64 / 4 * 3) {
        Some(narrower) => format!("`weights` {} would fit, in {}", narrower.name(), byte_size(need(narrower))),
        None => format!("even q4 needs {}, so use a smaller model", byte_size(need(Width::Q4))),
    };
    let [need, memory] = [need(width), memory as u64].map(byte_size);
    fail!(Memory, "{model} needs {need} at {}, but the device has {memory}; {fix}", width.name())
}
