//! How likely the model finds given text.

mod pairs;
mod perplexity;

pub use pairs::Pairs;
pub use perplexity::{Damage, Perplexity, TEXT_LIMIT_MIB, WindowOptions, Windows};
