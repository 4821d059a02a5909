//! When a request that failed is sent again, and after how long.

use std::time::Duration;

use super::DownloadObserver;
use super::failure::Failure;

/// The wait before the first retry. It doubles with each failure in a row.
const FIRST_WAIT: Duration = Duration::from_millis(250);
/// A damaged file must be fetched again from its start, which may be gigabytes.
const MOST_DAMAGED_RETRIES: u32 = 2;

pub struct Policy {
    /// How many retries in a row may bring no new bytes.
    retries: u32,
    /// A hub that asks for a longer wait than this is given up on.
    longest_wait: Duration,
    retries_unreachable_hub: bool,
}

impl Policy {
    /// For files that are needed. The hub counts requests over five minutes, so its rate limit is waited out.
    pub const PATIENT: Self =
        Self { retries: 5, longest_wait: Duration::from_secs(330), retries_unreachable_hub: true };
    /// For a model that can run without the answer.
    pub const BRIEF: Self = Self { retries: 2, longest_wait: Duration::from_secs(2), retries_unreachable_hub: false };

    /// Repeats `attempt` while it fails in ways that may be temporary.
    /// `received` counts the bytes of the file `name` that have arrived. An attempt that gets further than any before
    /// it resets the count of failures.
    pub fn retry<T>(
        &self,
        name: &str,
        observer: &DownloadObserver,
        received: impl Fn() -> u64,
        attempt: impl Fn() -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        let mut furthest = received();
        let mut failures = 0;
        let mut damaged = 0;
        loop {
            let failure = match attempt() {
                Err(failure) if self.is_retryable(&failure) => failure,
                outcome => return outcome,
            };
            if matches!(failure, Failure::Damaged) {
                damaged += 1;
                furthest = 0;
            } else if received() > furthest {
                furthest = received();
                failures = 0;
                continue;
            }
            let wait = failure.retry_after().unwrap_or(FIRST_WAIT * 2u32.pow(failures));
            failures += 1;
            if failures > self.retries || damaged > MOST_DAMAGED_RETRIES || wait > self.longest_wait {
                return Err(failure);
            }
            let (cause, retries) = (failure.cause(), self.retries);
            observer.announce_wait(&format!("{name}: {cause}; waiting {wait:?} to retry ({failures} of {retries})"));
            std::thread::sleep(wait);
        }
    }

    fn is_retryable(&self, failure: &Failure) -> bool {
        match failure {
            Failure::Refused(refusal) => matches!(refusal.status, 408 | 429 | 500..),
            Failure::Connection(_) | Failure::Timeout => self.retries_unreachable_hub,
            Failure::Damaged => true,
            Failure::BadAddress | Failure::BadProxy(_) | Failure::NotAHub | Failure::Disk(_) => false,
        }
    }
}
