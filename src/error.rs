//! The one error type. A message names the cause and, where there is one, the fix.

use std::fmt::Display;
use std::path::Path;

/// A result whose error is this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, in a message meant for the user.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

/// The part of the job that failed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An option is out of range, or two contradict each other.
    Settings,
    /// A prompt or an input file cannot be used.
    Input,
    /// The model is unknown, damaged or unsupported.
    Model,
    /// The hub refused, failed or could not be reached.
    Hub,
    /// The device or instruction set is not available.
    Device,
    /// The job does not fit in memory, or in the cache's budget.
    Memory,
    /// No token could be chosen.
    Decoding,
    /// Reading or writing a file failed.
    Io,
}

impl Error {
    /// An error for a plugged-in [`Filter`](crate::Filter) or [`Chooser`](crate::Chooser) to return.
    pub fn decoding(message: impl Display) -> Self {
        Self { kind: ErrorKind::Decoding, message: message.to_string() }
    }

    /// The part of the job that failed.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

pub fn error(kind: ErrorKind, message: impl Display) -> Error {
    Error { kind, message: message.to_string() }
}

/// For `map_err`: "cannot read FILE: why".
pub fn cannot<'a>(verb: &'a str, path: &'a Path) -> impl Fn(std::io::Error) -> Error + 'a {
    move |cause| error(ErrorKind::Io, format!("cannot {verb} {}: {cause}", path.display()))
}

/// An error of the given kind, with a formatted message.
macro_rules! fault {
    ($kind:ident, $($message:tt)+) => {
        $crate::error::error($crate::error::ErrorKind::$kind, format!($($message)+))
    };
}

/// Returns [`fault`] from the enclosing function.
macro_rules! fail {
    ($($fault:tt)+) => {
        return Err($crate::error::fault!($($fault)+))
    };
}

pub(crate) use {fail, fault};
