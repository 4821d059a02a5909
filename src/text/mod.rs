//! Between text and tokens.

mod chat;
mod message;
mod stream;
mod template;
mod tokenizer;
mod vocabulary;

pub use message::Message;
pub use stream::TextStream;
pub use template::Template;
pub use tokenizer::{Tokenizer, TokenizerConfig, encode_in_sections};
pub use vocabulary::Vocabulary;
