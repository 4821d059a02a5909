//! A reply in its parts: thinking, the answer and tool calls.
//!
//! One [`Reader`] both sorts the model's bytes into those parts and says which tokens may come next.
//!
//! ```text
//!             <think>              </think>, or the budget is spent
//!    Start ───────────▶ Thinking ───────────▶ Start
//!    Start ───────────▶ Answer     any other text
//!    Start or Answer ─▶ Call       <tool_call>
//!    Call ────────────▶ Start      </tool_call>, or Done if only one call is wanted
//! ```

mod allowed;
mod call;
mod form;
mod parts;
mod reader;

pub use form::{ReplyForm, call_format};
pub use parts::Parts;
pub use reader::Reader;
