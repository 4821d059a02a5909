//! Keeps what was compiled lately, failures too.

use std::collections::VecDeque;

use parking_lot::Mutex;

use crate::encoding::MIB;
use crate::error::{Result, contain, fault};

const KEPT: usize = 64;
/// llguidance recurses for each level and property of a schema, further than a caller's stack may allow.
const COMPILER_STACK: usize = 64 * MIB;

/// Each entry has the option and the source that it was compiled from. The latest used comes first.
pub struct Cache<T>(Mutex<VecDeque<(&'static str, String, Result<T>)>>);

impl<T> Default for Cache<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T: Clone + Send> Cache<T> {
    pub fn len(&self) -> usize {
        self.0.lock().len()
    }

    pub fn get(&self, option: &'static str, source: &str, compile: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        if let Some(known) = self.find(option, source) {
            return known;
        }
        let compiled = std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().stack_size(COMPILER_STACK);
            let compiling = thread.spawn_scoped(scope, || contain(compile));
            let compiling = compiling.map_err(|why| fault!(Memory, "cannot start a thread for `{option}`: {why}"))?;
            let outcome = compiling.join().ok().flatten();
            outcome.unwrap_or_else(|| Err(fault!(Settings, "`{option}` cannot be compiled; simplify it")))
        });
        let mut entries = self.0.lock();
        entries.push_front((option, source.to_owned(), compiled.clone()));
        entries.truncate(KEPT);
        compiled
    }

    fn find(&self, option: &str, source: &str) -> Option<Result<T>> {
        let mut entries = self.0.lock();
        let at = entries.iter().position(|(kind, text, _)| (*kind, &**text) == (option, source))?;
        entries.make_contiguous()[..=at].rotate_right(1);
        Some(entries.front()?.2.clone())
    }
}
