//! How likely the model finds given text.

mod damage;
mod pairs;
mod perplexity;

pub use damage::Damage;
pub use pairs::Pairs;
pub use perplexity::{Perplexity, TEXT_LIMIT_MIB, WindowOptions, Windows};
