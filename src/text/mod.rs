//! Between text and tokens.

mod chat;
mod message;
mod parts;
mod stream;
mod template;
mod to_json;
mod tokenizer;
mod vocabulary;

pub use message::Message;
pub use stream::TextStream;
pub use template::Template;
pub use tokenizer::{Spelling, Tokenizer};
pub use vocabulary::Vocabulary;
