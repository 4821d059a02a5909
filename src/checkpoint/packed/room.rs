//! How large a new file may be.
#![allow(unsafe_code)]

use std::path::Path;

/// What the disk has free beyond `spare`, or the limit of `ulimit -f`. Writing past that limit would kill the process.
#[cfg(unix)]
#[allow(clippy::unnecessary_cast, reason = "the types differ between systems")]
pub fn free_bytes(folder: &Path, spare: u64) -> u64 {
    use std::os::unix::ffi::OsStrExt;

    let Ok(folder) = std::ffi::CString::new(folder.as_os_str().as_bytes()) else { return 0 };
    let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: 0 };
    // SAFETY: zeros are a valid `statvfs`, the path ends in a zero, and each call writes only to a value that outlives it.
    let disk = unsafe {
        let mut disk: libc::statvfs = std::mem::zeroed();
        libc::getrlimit(libc::RLIMIT_FSIZE, &raw mut limit);
        (libc::statvfs(folder.as_ptr(), &raw mut disk) == 0).then_some(disk)
    };
    let free = disk.map_or(u64::MAX, |disk| (disk.f_bavail as u64).saturating_mul(disk.f_frsize as u64));
    free.saturating_sub(spare).min(limit.rlim_cur as u64)
}

/// Elsewhere a full disk is found by writing to it.
#[cfg(not(unix))]
pub fn free_bytes(_: &Path, _: u64) -> u64 {
    u64::MAX
}
