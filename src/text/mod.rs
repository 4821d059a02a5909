//! Between text and tokens.

mod stream;
mod tokenizer;
mod vocabulary;

pub use stream::TextStream;
pub use tokenizer::Tokenizer;
pub use vocabulary::Vocabulary;
