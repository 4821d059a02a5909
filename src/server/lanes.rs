//! Threads for the work that would hold up the one that serves every connection.
//!
//! Each kind of work has a lane of its own, so that a small request never waits behind large bodies or slow schemas,
//! and so that only a few of those take their memory at once.

use std::sync::Arc;

use tokio::sync::Semaphore;

use super::budget::SMALL_BYTES;
use crate::openai::refusal::Refusal;

pub struct Lanes {
    small_bodies: Lane,
    large_bodies: Lane,
    pub grammars: Lane,
    pub writing: Lane,
}

impl Lanes {
    pub fn new() -> Self {
        let lane = |threads| Lane(Arc::new(Semaphore::new(threads)));
        Self { small_bodies: lane(2), large_bodies: lane(1), grammars: lane(2), writing: lane(2) }
    }

    /// The lane in which this body is read.
    pub fn for_body(&self, body: &[u8]) -> &Lane {
        if body.len() <= SMALL_BYTES { &self.small_bodies } else { &self.large_bodies }
    }

    /// How many threads the lanes use when all are full. Call it before any is used.
    pub fn threads(&self) -> usize {
        let lanes = [&self.small_bodies, &self.large_bodies, &self.grammars, &self.writing];
        lanes.iter().map(|lane| lane.0.available_permits()).sum()
    }
}

#[derive(Clone)]
pub struct Lane(Arc<Semaphore>);

impl Lane {
    /// Runs `work` in its turn. Once it has started, it keeps its place in the lane even if its client leaves.
    pub async fn run<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> Result<T, Refusal> {
        let turn = Arc::clone(&self.0).acquire_owned().await;
        let running = tokio::task::spawn_blocking(move || {
            let _turn = turn;
            work()
        });
        running.await.map_err(|_| Refusal::internal())
    }
}
