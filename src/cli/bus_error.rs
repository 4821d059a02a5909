//! Weights are mapped, so reading a file that another program has just cut short raises SIGBUS instead of an error.
#![allow(unsafe_code)]

/// Turns that signal into a message and a failure.
#[cfg(unix)]
pub fn report_as_error() {
    use std::sync::atomic::{AtomicBool, Ordering};

    extern "C" fn report(_: libc::c_int) {
        const MESSAGE: &str = "error: the model's weights or their packed copy were cut short, or their disk failed, \
                               while they were in use; run this again once they are saved\n";
        static IS_REPORTED: AtomicBool = AtomicBool::new(false);
        // Several threads read the weights. All but the first wait here for the exit.
        while IS_REPORTED.swap(true, Ordering::SeqCst) {
            std::hint::spin_loop();
        }
        // SAFETY: the pointer and the length are those of a constant, and both calls are allowed in a signal handler.
        unsafe {
            libc::write(libc::STDERR_FILENO, MESSAGE.as_ptr().cast(), MESSAGE.len());
            libc::_exit(1);
        }
    }
    // SAFETY: the handler takes no lock, allocates nothing and never returns.
    unsafe { libc::signal(libc::SIGBUS, report as *const () as libc::sighandler_t) };
}

/// Windows does not let a mapped file be cut short.
#[cfg(not(unix))]
pub fn report_as_error() {}
