//! The one error type. A message names the cause and, where there is one, the fix.

use std::cell::Cell;
use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use crate::wording::Wording;

/// A result whose error is this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, in a message meant for the user.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{wording}")]
pub struct Error {
    kind: ErrorKind,
    cause: Option<Cause>,
    wording: Wording,
}

/// A failure that a caller may want to tell from the others of its [kind](ErrorKind).
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Cause {
    /// The prompt has more tokens than the model's context.
    PromptPastContext,
    /// The model gave NaN or an infinity, so the fault is not the request's.
    ModelGaveNoNumber,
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
        Self { kind: ErrorKind::Decoding, cause: None, wording: Wording::plain(message) }
    }

    /// The part of the job that failed.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// What happened, if it is one of the few failures that have a name.
    pub fn known_cause(&self) -> Option<Cause> {
        self.cause
    }

    /// The options that the message names, in its order, such as `top_k` or `cache_size`.
    pub fn options(&self) -> impl Iterator<Item = &str> {
        self.wording.options()
    }

    /// The message, with each option as `spell` writes it. [`Display`] puts them in backquotes.
    ///
    /// ```
    /// let mut settings = nextok::Settings::default();
    /// settings.top_p = Some(2.0);
    /// let message = settings.check().unwrap_err().spelled(|option| format!("--{}", option.replace('_', "-")));
    /// assert_eq!(message, "--top-p must be from 0 to 1, not 2");
    /// ```
    pub fn spelled(&self, spell: impl Fn(&str) -> String) -> String {
        self.wording.spelled(spell)
    }

    /// The message, with its options as a row or a JSON file names them: without dashes or quotes.
    pub(crate) fn with_bare_options(&self) -> String {
        self.spelled(str::to_owned)
    }

    pub(crate) fn caused_by(self, cause: Cause) -> Self {
        Self { cause: Some(cause), ..self }
    }

    /// Puts words of ours before the message.
    pub(crate) fn prefixed(self, start: impl Display) -> Self {
        Self { wording: Wording::new(start).then(self.wording), ..self }
    }

    /// Puts words of ours after the message.
    pub(crate) fn suffixed(self, end: impl Display) -> Self {
        Self { wording: self.wording.then(Wording::new(end)), ..self }
    }
}

/// `message` marks each option that it names with backquotes.
pub fn error(kind: ErrorKind, message: impl Display) -> Error {
    Error { kind, cause: None, wording: Wording::new(message) }
}

/// For `map_err`: "cannot read FILE: why".
pub fn cannot<'a>(verb: &'a str, path: &'a Path) -> impl Fn(std::io::Error) -> Error + 'a {
    move |cause| error(ErrorKind::Io, format!("cannot {verb} {}: {cause}", path.display()))
}

thread_local!(static IS_CONTAINING: Cell<bool> = const { Cell::new(false) });

/// Runs another crate's code that may panic on a damaged file. `None` if it did.
pub fn contain<T>(work: impl FnOnce() -> T) -> Option<T> {
    let outer = IS_CONTAINING.replace(true);
    let outcome = catch_unwind(AssertUnwindSafe(work)).ok();
    IS_CONTAINING.set(outer);
    outcome
}

/// Keeps the panics that `contain` turns into errors from being reported as well. The hook is the whole process's,
/// so only a program may call this.
pub fn hush_contained_panics() {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        if !IS_CONTAINING.get() {
            report(panic);
        }
    }));
}

/// A size for a message: "548.0 MiB".
pub fn byte_size(bytes: impl TryInto<u64>) -> String {
    bytesize::ByteSize(bytes.try_into().unwrap_or(u64::MAX)).to_string()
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
