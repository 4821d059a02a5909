//! How the program ends: its last message and its status.

use std::io;
use std::process::ExitCode;

use clap::{Command, CommandFactory};
use nextok::internal::error::error;
use nextok::{Error, ErrorKind};

use super::{Cli, terminal};

pub const WRONG_USAGE: u8 = 2;
const ROWS_FAILED: u8 = 3;
pub const INTERRUPTED: u8 = 130;

pub type Outcome<T = ()> = Result<T, Stop>;

/// Any end but plain success.
pub enum Stop {
    Failed(Error),
    /// Whoever reads our output has had enough.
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

    pub fn writing(place: impl std::fmt::Display, why: io::Error) -> Self {
        match why.kind() {
            io::ErrorKind::BrokenPipe => Self::OutputClosed,
            _ => Self::Failed(error(ErrorKind::Io, format!("cannot write to {place}: {why}"))),
        }
    }
}

pub fn report(outcome: Outcome) -> ExitCode {
    match outcome {
        Ok(()) | Err(Stop::OutputClosed) => ExitCode::SUCCESS,
        Err(Stop::Interrupted) => INTERRUPTED.into(),
        Err(Stop::Reported) => ExitCode::FAILURE,
        Err(Stop::RowsFailed(summary)) => {
            terminal::complain(&summary);
            ROWS_FAILED.into()
        }
        Err(Stop::Failed(error)) => {
            terminal::complain(&with_flags(&error.to_string()));
            if error.kind() == ErrorKind::Settings { WRONG_USAGE.into() } else { ExitCode::FAILURE }
        }
    }
}

/// The library writes an option as `top_k`; here it is --top-k.
pub fn with_flags(message: &str) -> String {
    let cli = Cli::command();
    let flags = cli.get_subcommands().flat_map(Command::get_arguments).filter_map(|argument| argument.get_long());
    flags.fold(message.to_owned(), |message, flag| {
        message.replace(&format!("`{}`", flag.replace('-', "_")), &format!("--{flag}"))
    })
}
