//! The text that some steps made, token by token, with what the output leaves out of it.

use super::words;
use crate::decode::{FinishReason, Plan, Trace};

/// What one token added.
pub struct Fragment {
    /// The whole characters that it completed, as far as they are part of the output.
    pub text: String,
    /// The rest of them: a stop text and what followed it, or the spelling of an end token.
    pub removed: String,
}

pub struct Output {
    pub fragments: Vec<Fragment>,
    /// What is shown after each token: a space if the tokens are the labels of given odds, which have no prompt.
    pub separator: &'static str,
    stop: Option<String>,
    is_ended_by_token: bool,
}

impl Output {
    pub fn new<'a>(plan: &Plan, traces: impl IntoIterator<Item = &'a Trace>) -> Self {
        let separator = if plan.prompt.is_empty() { " " } else { "" };
        let mut output = Self { fragments: Vec::new(), separator, stop: None, is_ended_by_token: false };
        // A stop text applies only to a reply's answer, and here its thinking and its calls are shown too.
        let stream = plan.text_stream();
        let mut until_stop = if plan.reply_form.is_some() { stream.without_stops() } else { stream };
        let mut whole = until_stop.clone().without_stops();
        for Trace { drawn, .. } in traces {
            if plan.end_tokens.contains(&drawn.id) {
                output.is_ended_by_token = true;
                output.fragments.push(Fragment { text: String::new(), removed: drawn.text.clone() });
            } else {
                output.stop = until_stop.push(&drawn.bytes);
                whole.push(&drawn.bytes);
                output.fragments.push(Fragment { text: whole.take_new().to_owned(), removed: String::new() });
            }
        }
        if output.stop.is_some() {
            let mut left = until_stop.text().len();
            for fragment in &mut output.fragments {
                fragment.removed = fragment.text.split_off(left.min(fragment.text.len()));
                left -= fragment.text.len();
            }
        }
        output
    }

    pub fn ending(&self, reason: FinishReason) -> String {
        words::ending(reason, self.stop.as_deref(), self.is_ended_by_token)
    }
}
