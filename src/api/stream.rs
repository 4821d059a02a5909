//! One request, run as it is read.

use std::fmt;

use super::{Prepared, Session};
use crate::decode::{Completion, Event, Piece};
use crate::error::Result;

/// The pieces of a request's output as they are made. Dropping it cancels the request.
pub struct Stream {
    session: Session,
    seed: u64,
    outcome: Option<Result<Completion>>,
}

impl Stream {
    pub(super) fn start(mut session: Session, request: &Prepared) -> Result<Self> {
        session.submit_prepared(request)?;
        Ok(Self { session, seed: request.seed(), outcome: None })
    }

    /// Runs what is left of the request, and gives its whole result.
    pub fn finish(mut self) -> Result<Completion> {
        self.by_ref().for_each(drop);
        self.outcome.expect("a stream ends only with its outcome")
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Stream").field("seed", &self.seed).finish_non_exhaustive()
    }
}

impl Iterator for Stream {
    type Item = Result<Piece>;

    fn next(&mut self) -> Option<Result<Piece>> {
        while self.outcome.is_none() {
            match self.session.next_event().transpose()? {
                Ok((_, Event::Piece(piece))) => return Some(Ok(piece)),
                Ok((_, Event::Finished(completion))) => self.outcome = Some(Ok(*completion)),
                Ok((_, Event::Failed(why))) | Err(why) => {
                    self.outcome = Some(Err(why.clone()));
                    return Some(Err(why));
                }
                Ok(_) => {}
            }
        }
        None
    }
}
