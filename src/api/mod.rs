//! The public API: a [`Model`], the requests that it takes, and the [`Session`] that runs them.

pub mod inside;
mod labels;
mod model;
mod notice;
mod prepared;
mod queue;
mod request;
mod scoring;
mod session;
mod session_options;
mod stream;

pub use labels::Labels;
pub use model::Model;
pub use notice::{Notice, NoticeKind};
pub use prepared::Prepared;
pub use queue::RequestId;
pub use request::{Prompt, Request};
pub use scoring::ScoreRequest;
pub use session::Session;
pub use session_options::{PrefixCache, SessionOptions};
pub use stream::Stream;
