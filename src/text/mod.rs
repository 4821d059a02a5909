//! Between text and tokens.

mod chat;
pub mod markup;
mod message;
mod stream;
mod template;
mod tokenizer;
mod vocabulary;

pub use chat::TemplateInput;
pub use message::{Message, ToolCall};
pub use stream::TextStream;
pub use template::Template;
pub use tokenizer::{Tokenizer, TokenizerConfig, encode_in_sections};
pub use vocabulary::Vocabulary;
