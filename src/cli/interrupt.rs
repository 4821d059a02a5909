//! Ctrl-C. It ends the program at once, unless a command has asked to finish its step first.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use super::exit::INTERRUPTED;

static DEFERRED: AtomicBool = AtomicBool::new(false);
static PRESSED: AtomicBool = AtomicBool::new(false);

pub fn install() {
    let handler = || {
        if PRESSED.swap(true, SeqCst) || !DEFERRED.load(SeqCst) {
            super::terminal::end_line();
            std::process::exit(INTERRUPTED.into());
        }
    };
    // Without a handler, the signal still ends the program.
    ctrlc::set_handler(handler).ok();
}

/// From now on the first Ctrl-C only sets [`pressed`].
pub fn defer() {
    DEFERRED.store(true, SeqCst);
}

pub fn press() {
    PRESSED.store(true, SeqCst);
}

pub fn pressed() -> bool {
    PRESSED.load(SeqCst)
}

/// Undoes [`defer`], and forgets a press.
pub fn reset() {
    DEFERRED.store(false, SeqCst);
    PRESSED.store(false, SeqCst);
}
