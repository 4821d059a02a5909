//! Fast, repeatable text generation with small transformers, on your own machine.
//!
//! ```no_run
//! let model = nextok::Model::load("gpt2")?;
//! for piece in model.stream("The lighthouse keeper found")? {
//!     print!("{}", piece?.text);
//! }
//! # Ok::<(), nextok::Error>(())
//! ```
//!
//! A [`Request`] carries the [`Settings`], and any [`Filter`] or [`Chooser`] of your own. A [`Session`] runs many requests
//! together, and the `nextok` program's commands are built on it.
//!
//! # Compatibility
//!
//! Every item in this documentation keeps working in later releases. Hidden items, which are the `internal` module
//! and a few others, serve the `nextok` program and its tests, and may change at any time.

// Each module imports only from those above it.
mod wording;

mod error;

mod encoding;

mod non_finite;

mod replace;

mod jinja;

mod system;

mod kv;

mod step;

mod quant;

mod checkpoint;

mod text;

mod kernels;

mod backend;

mod model;

mod decode;

mod engine;

mod runtime;

mod api;

// What several commands need.
mod option_names;

mod openai;

mod record;

mod rows;

// One folder for each use. None imports another.
mod batch;
mod bench;
mod chat;
mod explain;
mod score;
mod server;

pub use api::{
    Labels, Model, Notice, NoticeKind, PrefixCache, Prepared, Prompt, Request, RequestId, ScoreRequest, Session,
    SessionOptions, Stream,
};
pub use decode::{
    Alternative, Candidate, Choice, Chooser, CompactLogprob, Completion, Context, Draft, Event, Filter, FinishReason,
    Piece, Score, Settings, Survivors, Think, Timings, TokenLogprob, TokenScore, ToolChoice, Trace,
};
pub use error::{Cause, Error, ErrorKind, Result};
pub use runtime::{Device, Kv, LoadOptions, Weights};
pub use text::{Message, ToolCall};

#[doc(hidden)]
pub mod internal;
