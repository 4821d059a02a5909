//! The limits that `ulimit` puts on this process. Each is `None` if there is none.
#![allow(unsafe_code)]

#[cfg(unix)]
macro_rules! soft_limit {
    ($resource:ident) => {{
        let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
        // SAFETY: the call only writes to `limit`, which outlives it.
        let is_known = unsafe { libc::getrlimit(libc::$resource, &raw mut limit) } == 0;
        usize::try_from(limit.rlim_cur).ok().filter(|_| is_known && limit.rlim_cur != libc::RLIM_INFINITY)
    }};
}

#[cfg(not(unix))]
macro_rules! soft_limit {
    ($resource:ident) => {
        None::<usize>
    };
}

/// The bytes that the process may map, or may write to, whichever is less.
pub fn memory() -> Option<usize> {
    [soft_limit!(RLIMIT_AS), soft_limit!(RLIMIT_DATA)].into_iter().flatten().min()
}

pub fn open_files() -> Option<usize> {
    soft_limit!(RLIMIT_NOFILE)
}

/// glibc reserves 64 MiB of address space for each thread that allocates, so a few dozen threads would use up a limit
/// of gigabytes. Under such a limit, this makes the threads that start later share one arena.
pub fn share_malloc_arenas() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    if soft_limit!(RLIMIT_AS).is_some() {
        // SAFETY: the call takes no pointer, and only sets a number that malloc reads when it needs an arena.
        unsafe { libc::mallopt(libc::M_ARENA_MAX, 1) };
    }
}
