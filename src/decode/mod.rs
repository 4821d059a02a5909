//! From logits to tokens. This module sees logits and history, never tensors or cache blocks.
//!
//! A [`Filter`] edits one step's logits and a [`Chooser`] picks a token from them. A [`Strategy`] applies both to the
//! branches of one request, and decides which branches go on.

mod beams;
mod branch;
mod chain;
mod chat_options;
mod chat_syntax;
pub mod choosers;
mod constraint;
mod draft;
mod event;
mod extension;
mod grammars;
mod guide;
mod labelling;
mod labels;
mod language;
mod logprob;
mod next;
pub mod ngram;
mod numbers;
mod output;
mod plan;
pub mod ranking;
mod reply;
mod resolve;
mod samplers;
mod samples;
mod schema;
mod scoring;
mod settings;
mod settings_syntax;
mod start;
mod strategy;
mod timings;
mod tools;
mod trace;
mod traits;

pub use branch::Branch;
pub use chain::{Chain, Plugins};
pub use chat_syntax::{Think, ToolChoice};
pub use constraint::Constraint;
pub use draft::Drafting;
pub use event::{Completion, Event, Score, TokenScore};
pub use extension::{Extension, Fate};
pub use grammars::{Grammar, Grammars};
pub use guide::{Compiled, Guide};
pub use labels::LabelSet;
pub use language::Language;
pub use logprob::{Alternative, CompactLogprob, TokenLogprob, describer, log_sum_exp};
pub use ngram::LONGEST_DRAFT;
pub use output::{Choice, FinishReason, Piece};
pub use plan::Plan;
pub use reply::{ReplyForm, call_format};
pub use schema::idle_keywords;
pub use scoring::{Scoring, ScoringOptions};
pub use settings::{Draft, Settings};
pub use strategy::{CheckedDraft, Need, Report, Row, Strategy, Task, common_length};
pub use timings::Timings;
pub use trace::{Candidate, Survivors, Trace};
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
