//! How much memory there is, and whether a model fits in it.

pub mod rlimit;

use super::load::Width;
use super::runtime::Runtime;
use crate::error::{Result, byte_size, fail};
use crate::kernels::formats::Format;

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

/// As [`machine_memory`], but no more than other programs leave free.
pub fn available_memory() -> usize {
    let mut system = sysinfo::System::new();
    system.refresh_memory();
    machine_memory().min(system.available_memory() as usize)
}

impl Runtime {
    /// How far a long-lived engine's cache may grow just to keep prefixes. Such a cache does fill, so it leaves half of
    /// what the weights do not take, whatever its budget.
    pub fn retained_cache_bytes(&self) -> usize {
        self.cache_bytes.min(self.processor.memory().saturating_sub(self.all_weight_bytes() as usize) / 2)
    }
}

/// About what the weights take. The narrow copy and the rough head are left out, since they can be done without.
pub fn weight_bytes(parameters: usize, format: Format) -> u64 {
    let bits = match format {
        Format::F32 => 32,
        Format::F16 | Format::Bf16 => 16,
        Format::Q8 | Format::BlockQ8 | Format::Quant => 9,
        Format::Q4 => 6,
    };
    (parameters as u64 / 8).saturating_mul(bits)
}

/// `need` gives the bytes that the weights would take at each format.
pub fn refuse_unless_it_fits(model: &str, need: impl Fn(Format) -> u64, width: &Width, memory: usize) -> Result<()> {
    let &Width { format, name } = width;
    if need(format) <= memory as u64 {
        return Ok(());
    }
    // A format that is suggested also leaves the KV cache its quarter.
    let fix =
        match [Format::F16, Format::Q8, Format::Q4].into_iter().find(|&format| need(format) <= memory as u64 / 4 * 3) {
            Some(narrower) => format!("`weights` {} would fit, in {}", narrower.name(), byte_size(need(narrower))),
            None => format!("even q4 needs {}, so use a smaller model", byte_size(need(Format::Q4))),
        };
    let [need, memory] = [need(format), memory as u64].map(byte_size);
    fail!(Memory, "{model} needs {need} at {name}, but the device has {memory}; {fix}")
}
