//! From logits to tokens. This module sees logits and history, never tensors or cache blocks.
//!
//! A [`Filter`] edits one step's logits and a [`Chooser`] picks a token from them. A [`Strategy`] applies both to the
//! branches of one request, and decides which branches go on.

mod beams;
mod branch;
pub mod cells;
mod chain;
pub mod choosers;
mod constraint;
pub mod cuts;
mod draft;
mod grammars;
mod logprob;
pub mod ngram;
mod output;
pub mod penalties;
mod plan;
mod resolve;
mod samples;
mod schema;
mod scoring;
mod settings;
mod strategy;
mod trace;
mod traits;

pub use branch::Branch;
pub use chain::{Chain, Plugins};
pub use constraint::Constraint;
pub use draft::{Drafting, LONGEST_DRAFT};
pub use grammars::Grammars;
pub use logprob::{CompactLogprob, describer};
pub use output::{Alternative, Choice, FinishReason, Piece, TokenLogprob};
pub use plan::{Language, Plan};
pub use schema::idle_keywords;
pub use scoring::{Scored, Scoring, log_sum_exp};
pub use settings::{Draft, Settings, unescape};
pub use strategy::{Need, Report, Row, Strategy, Task};
pub use trace::{Candidate, Extension, Fate, Survivors, Trace};
pub use traits::{Chooser, Context, Filter};

use std::cell::Cell;
use std::thread::LocalKey;

/// Lends a thread's buffer, resized to `len`. Its contents are arbitrary.
fn with_buffer<R>(buffer: &'static LocalKey<Cell<Vec<f32>>>, len: usize, work: impl FnOnce(&mut [f32]) -> R) -> R {
    // Taken, not borrowed: a plugged-in step may run another model on this thread.
    let mut values = buffer.take();
    values.resize(len, 0.0);
    let result = work(&mut values);
    buffer.set(values);
    result
}
