//! What the operating system gives this process: its memory, and the limits that `ulimit` sets.

pub mod rlimit;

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
