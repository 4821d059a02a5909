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
//! A [`Request`] carries the [`Settings`], and any [`Filter`] or [`Chooser`] of your own.
//!
//! # Compatibility
//!
//! Every item in this documentation keeps working in later releases. Hidden items, which are the `internal` module
//! and a few methods, serve the `nextok` program and its tests, and may change at any time.

// Each module imports only from those above it.
mod error;

mod encoding;

mod non_finite;

mod rows;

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

mod api;

// One folder for each use. None imports another.
mod batch;
mod bench;
mod chat;
mod explain;
mod score;
mod server;

pub use api::{Completion, Device, Kv, LoadOptions, Model, Request, Stream, Weights};
pub use decode::{
    Alternative, Candidate, Choice, Chooser, Context, Draft, Filter, FinishReason, Piece, Settings, Survivors,
    TokenLogprob, Trace,
};
pub use engine::Timings;
pub use error::{Error, ErrorKind, Result};
pub use text::Message;

/// The engine, the cache, the backend and the rest. Outside the compatibility promise.
#[doc(hidden)]
pub mod internal {
    macro_rules! expose {
        ($($module:ident),+) => {$(
            pub mod $module {
                pub use crate::$module::*;
            }
        )+};
    }

    expose!(error, encoding, rows, kv, step, quant, checkpoint, text, kernels, backend, model, decode, engine, api);
    expose!(batch, bench, chat, explain, score, server);
}
