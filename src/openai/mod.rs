//! OpenAI's completion protocol, which the server speaks and which its batch files hold: requests, answers and errors.

pub mod batch_file;
mod endpoint;
mod fields;
pub mod lazy_json;
mod logprobs;
pub mod refusal;
pub mod reply;
pub mod request;
pub mod tokens;

pub use endpoint::Endpoint;
