//! Tells the user when text is waiting on a standard input that the command will not read.

use std::io::IsTerminal;

use super::terminal;

/// Runs the command. If it `ignores_stdin`, the input is checked before it, and again after it for a slow writer.
pub fn watching<T>(ignores_stdin: bool, command: impl FnOnce() -> T) -> T {
    let warn_if_text_waits = || {
        let text_waits = ignores_stdin && !std::io::stdin().is_terminal() && has_waiting_bytes();
        if text_waits {
            terminal::warn(
                "the text on standard input is not read, since the prompt comes from elsewhere; to read it, add -f -",
            );
        }
        text_waits
    };
    let has_warned = warn_if_text_waits();
    let outcome = command();
    if !has_warned {
        warn_if_text_waits();
    }
    outcome
}

/// This reads nothing from the input, which a script may have meant for a later command.
#[cfg(unix)]
fn has_waiting_bytes() -> bool {
    rustix::io::ioctl_fionread(std::io::stdin()).is_ok_and(|bytes| bytes > 0)
}

#[cfg(not(unix))]
fn has_waiting_bytes() -> bool {
    false
}
