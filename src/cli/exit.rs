//! The ways in which a command can end, and their exit statuses.

use std::io;

use nextok::internal::error::error;
use nextok::{Error, ErrorKind};

pub const WRONG_USAGE: u8 = 2;
pub const ROWS_FAILED: u8 = 3;
pub const INTERRUPTED: u8 = 130;

pub type Outcome<T = ()> = Result<T, Stop>;

/// Any end but plain success.
pub enum Stop {
    Failed(Error),
    /// The reader of our output closed the pipe, as `head` does.
    OutputClosed,
    Interrupted,
    /// Something failed, and the user has been told.
    Reported,
    /// The run reached its end, with errors in place of some results.
    RowsFailed(String),
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

impl Stop {
    pub fn usage(message: &str) -> Self {
        Self::Failed(error(ErrorKind::Settings, message))
    }

    pub fn writing_stdout(why: io::Error) -> Self {
        Self::writing("standard output", why)
    }

    pub fn writing(place: impl std::fmt::Display, why: io::Error) -> Self {
        match why.kind() {
            io::ErrorKind::BrokenPipe => Self::OutputClosed,
            _ => Self::Failed(error(ErrorKind::Io, format!("cannot write to {place}: {why}"))),
        }
    }
}
