//! What a traced beam search reports of each step.

use serde::Serialize;

/// One way for a beam to go on, and what became of it.
#[derive(Debug, Clone, Serialize)]
pub struct Extension {
    /// Which of the last step's kept beams it extends, from 0.
    pub parent: usize,
    pub id: u32,
    pub text: String,
    /// The sum of the whole beam's log-probabilities.
    pub sum: f64,
    pub fate: Fate,
    /// The parent's output, or its end. The search leaves it empty, since only some views need it.
    pub before: String,
    pub bytes: Vec<u8>,
    /// What it is ranked by, if it has finished.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub score: Option<f64>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Fate {
    Kept,
    Finished,
    Dropped,
}
