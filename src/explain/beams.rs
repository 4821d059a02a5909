//! Follows the output of each beam from one step of the search to the next.

use crate::decode::{Extension, Fate};

/// The last `max_bytes` of each kept beam's output. With that limit, a step's cost does not grow with the output.
pub struct Outputs {
    kept: Vec<Vec<u8>>,
    max_bytes: usize,
}

impl Outputs {
    pub fn new(max_bytes: usize) -> Self {
        Self { kept: vec![Vec::new()], max_bytes }
    }

    /// Takes one step, and gives each of its extensions the output `before` it.
    pub fn extend(&mut self, extensions: &mut [Extension]) {
        let parents = std::mem::take(&mut self.kept);
        for extension in extensions {
            let before = &parents[extension.parent][..];
            extension.before = String::from_utf8_lossy(before).into_owned();
            if extension.fate == Fate::Kept {
                let output = [before, &extension.bytes].concat();
                self.kept.push(output[output.len().saturating_sub(self.max_bytes)..].to_vec());
            }
        }
    }
}
