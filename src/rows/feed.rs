//! Rows that are read ahead of the engine.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;

use super::{Input, Row, Rows};
use crate::error::{Result, fault};

pub struct Feed {
    receiver: Receiver<Result<Row>>,
    input: Input,
}

pub enum Next {
    Row(Row),
    NotYet,
    End,
}

impl Feed {
    /// Waits for a pipe only if the caller `is_idle`, and then only for a moment.
    pub fn next(&self, is_idle: bool) -> Result<Next> {
        let timeout = if is_idle || !self.input.is_pipe() { Duration::from_millis(100) } else { Duration::ZERO };
        match self.receiver.recv_timeout(timeout) {
            Ok(row) => row.map(Next::Row),
            Err(RecvTimeoutError::Timeout) => Ok(Next::NotYet),
            Err(RecvTimeoutError::Disconnected) => Ok(Next::End),
        }
    }

    /// Fails if the input no longer holds the rows that were given. A file may change after its last row was read.
    pub fn confirm_unchanged(&self) -> Result<()> {
        self.input.confirm_unchanged()
    }
}

impl Input {
    pub fn feed(&self) -> Result<Feed> {
        self.feed_from(self.rows()?)
    }

    /// Reads the rest of `rows` on a thread of its own, so that waiting for a row never holds up the rows before it.
    pub fn feed_from(&self, rows: Rows) -> Result<Feed> {
        const READ_AHEAD: usize = 32;
        let mut rows = self.limited(rows);
        let (sender, receiver) = mpsc::sync_channel(READ_AHEAD);
        let reader = std::thread::Builder::new().spawn(move || rows.try_for_each(|row| sender.send(row)).ok());
        reader.map_err(|why| fault!(Io, "cannot start a thread to read {}: {why}", self.name().display()))?;
        Ok(Feed { receiver, input: self.clone() })
    }
}
