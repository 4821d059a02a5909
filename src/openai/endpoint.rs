//! OpenAI's two routes that complete a prompt.

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Endpoint {
    Completions,
    Chat,
}
