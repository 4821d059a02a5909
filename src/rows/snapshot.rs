//! What a file held when it was first read, as a digest of each block.
//!
//! A later pass gets a block only after it has matched its digest, so no row is ever spliced from two versions. Unlike
//! a check of the file's size and time, this lets the same contents be saved again.

use std::io::{self, Cursor, Read};
use std::sync::Arc;

use parking_lot::Mutex;

const BLOCK: u64 = 256 << 10;

#[derive(Clone, Default)]
pub struct Snapshot(Arc<Mutex<Vec<blake3::Hash>>>);

struct Checked<R> {
    bytes: R,
    snapshot: Snapshot,
    blocks_read: usize,
    block: Cursor<Vec<u8>>,
    /// Once set, every read fails, so that a caller who tries again cannot skip a block.
    has_changed: bool,
}

impl Snapshot {
    /// Reads `bytes` from the start of the file. A block that no earlier pass reached joins the snapshot.
    pub fn check<R: Read>(&self, bytes: R) -> impl Read + use<R> {
        Checked { bytes, snapshot: self.clone(), blocks_read: 0, block: Cursor::default(), has_changed: false }
    }
}

impl<R: Read> Checked<R> {
    fn read_block(&mut self) -> io::Result<()> {
        let mut block = Vec::with_capacity(BLOCK as usize);
        self.bytes.by_ref().take(BLOCK).read_to_end(&mut block)?;
        let (digest, mut digests) = (blake3::hash(&block), self.snapshot.0.lock());
        match digests.get(self.blocks_read) {
            None => digests.push(digest),
            Some(first) => self.has_changed = *first != digest,
        }
        self.blocks_read += 1;
        self.block = Cursor::new(block);
        Ok(())
    }
}

impl<R: Read> Read for Checked<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        // The last block is the first that is not full, even if it is empty.
        if self.blocks_read == 0 || self.block.position() == BLOCK {
            self.read_block()?;
        }
        if self.has_changed {
            const CHANGED: &str = "it changed during the run; the results so far are for the file as it first was";
            return Err(io::Error::other(CHANGED));
        }
        self.block.read(buffer)
    }
}
