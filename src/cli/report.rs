//! The last message of the program.

use std::process::ExitCode;

use nextok::ErrorKind;

use super::exit::{INTERRUPTED, Outcome, ROWS_FAILED, Stop, WRONG_USAGE};
use super::spelling::as_flag;
use super::terminal;

pub fn report(outcome: Outcome) -> ExitCode {
    match outcome {
        Ok(()) | Err(Stop::OutputClosed) => ExitCode::SUCCESS,
        Err(Stop::Interrupted) => INTERRUPTED.into(),
        Err(Stop::Reported) => ExitCode::FAILURE,
        Err(Stop::RowsFailed(summary)) => {
            terminal::error(&summary);
            ROWS_FAILED.into()
        }
        Err(Stop::Failed(error)) => {
            terminal::error(&error.spelled(as_flag));
            if error.kind() == ErrorKind::Settings { WRONG_USAGE.into() } else { ExitCode::FAILURE }
        }
    }
}
