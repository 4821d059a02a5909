//! Follows the output of each beam from one step of the search to the next.

use serde::Serialize;

use crate::decode::{Extension, Fate};

/// An [`Extension`] with the text that it follows.
#[derive(Debug, Clone, Serialize)]
pub struct Way {
    /// Which of the last step's kept beams it extends, from 0.
    pub parent: usize,
    pub id: u32,
    pub text: String,
    /// The sum of the whole beam's log-probabilities.
    pub sum: f64,
    pub fate: Fate,
    /// The parent's output, or as much of its end as was asked for.
    pub before: String,
    pub bytes: Vec<u8>,
}

/// The end of each kept beam's output. A view that needs only the end pays the same at every step, however long.
pub struct Outputs {
    kept: Vec<Vec<u8>>,
    most_bytes: usize,
}

impl Outputs {
    pub fn new(most_bytes: usize) -> Self {
        Self { kept: vec![Vec::new()], most_bytes }
    }

    pub fn extend(&mut self, extensions: Vec<Extension>) -> Vec<Way> {
        let parents = std::mem::take(&mut self.kept);
        let way = |Extension { parent, id, text, sum, fate, bytes, .. }| {
            let before: &[u8] = &parents[parent];
            if fate == Fate::Kept {
                let output = [before, &bytes].concat();
                self.kept.push(output[output.len().saturating_sub(self.most_bytes)..].to_vec());
            }
            Way { parent, id, text, sum, fate, before: String::from_utf8_lossy(before).into_owned(), bytes }
        };
        extensions.into_iter().map(way).collect()
    }
}
