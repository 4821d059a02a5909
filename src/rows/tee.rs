//! Two readers of the same bytes, even when they come from a pipe.

use std::collections::VecDeque;
use std::io::{self, Read};
use std::sync::Arc;

use parking_lot::Mutex;

struct Shared<R> {
    bytes: R,
    /// For each reader, what the other has read and it has not.
    unread: [VecDeque<u8>; 2],
}

struct Branch<R> {
    shared: Arc<Mutex<Shared<R>>>,
    index: usize,
}

pub fn tee<R: Read>(bytes: R) -> [impl Read; 2] {
    let shared = Arc::new(Mutex::new(Shared { bytes, unread: Default::default() }));
    [0, 1].map(|index| Branch { shared: Arc::clone(&shared), index })
}

impl<R: Read> Read for Branch<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut shared = self.shared.lock();
        if !shared.unread[self.index].is_empty() {
            return shared.unread[self.index].read(buffer);
        }
        let count = shared.bytes.read(buffer)?;
        if Arc::strong_count(&self.shared) > 1 {
            shared.unread[1 - self.index].extend(&buffer[..count]);
        }
        Ok(count)
    }
}
