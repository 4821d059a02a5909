//! What a benchmark ran on.

use serde::Serialize;
use sysinfo::{CpuRefreshKind, System};

use crate::encoding::MIB;
use crate::kernels::pool::available_threads;
use crate::runtime::Runtime;
use crate::system::machine_memory;

#[derive(Debug, Clone, Serialize)]
pub struct Machine {
    pub cpu: String,
    pub isa: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub accelerator: Option<String>,
    pub cores: usize,
    pub memory_mb: usize,
    pub os: &'static str,
    pub nextok: &'static str,
}

impl Machine {
    pub fn detect(runtime: &Runtime) -> Self {
        let mut system = System::new();
        system.refresh_cpu_list(CpuRefreshKind::nothing());
        Self {
            cpu: system.cpus().first().map_or(std::env::consts::ARCH, |cpu| cpu.brand().trim()).to_owned(),
            isa: runtime.cpu.isa.name(),
            accelerator: runtime.processor.description().map(String::from),
            cores: available_threads(),
            memory_mb: machine_memory() / MIB,
            os: std::env::consts::OS,
            nextok: env!("CARGO_PKG_VERSION"),
        }
    }
}

/// The most that this process has held in memory, in MiB. Where the system keeps no such record, what it holds now.
pub fn peak_memory_mb() -> Option<f64> {
    if let Ok(status) = std::fs::read_to_string("/proc/self/status") {
        let kib = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.trim().strip_suffix(" kB"))?;
        return Some(kib.parse::<f64>().ok()? / 1024.0);
    }
    let (mut system, this) = (System::new(), sysinfo::get_current_pid().ok()?);
    system.refresh_processes(sysinfo::ProcessesToUpdate::Some(&[this]), false);
    Some(system.process(this)?.memory() as f64 / MIB as f64)
}

/// Makes `peak_memory_mb` forget what came before, so that a model loaded earlier does not count.
pub fn reset_peak_memory() {
    std::fs::write("/proc/self/clear_refs", "5").ok();
}
