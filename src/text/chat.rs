//! A conversation's tokens. Only the template may write control tokens.
//!
//! A control token that is spelled in a message is broken by a *mark*, which is taken out again once the real ones
//! have been found.

use std::collections::HashSet;

use serde_json::Value;
use tokenizers::{Model, OffsetType, PreTokenizer};

use super::{Message, Template, Tokenizer};
use crate::error::{Result, fail, fault};

impl Tokenizer {
    /// The template writes any start token, so none is added.
    pub fn encode_chat(&self, template: &Template, messages: &[Message]) -> Result<Vec<u32>> {
        if messages.is_empty() {
            fail!(Input, "there are no messages; give at least one");
        }
        let mut messages = serde_json::json!(messages);
        // Unicode sets these aside for a program's own use.
        let marks = '\u{fdd0}'..='\u{fdef}';
        let taken: HashSet<_> = messages.to_string().chars().filter(|letter| marks.contains(letter)).collect();
        let Some(mark) = marks.into_iter().find(|mark| !taken.contains(mark)) else {
            fail!(Input, "the messages have every noncharacter from U+FDD0 to U+FDEF; remove one");
        };
        let added = self.inner.get_added_vocabulary();
        let controls = added.get_added_tokens_decoder().values().filter(|token| token.special);
        let controls: Vec<_> = controls.map(|token| token.content.as_str()).collect();
        break_controls(&mut messages, &controls, mark);

        let text = template.render(&messages)?;
        if text.is_empty() {
            fail!(Model, "the model's chat template gives nothing for these messages; mend it or get it again");
        }
        let mut pieces = added.extract_and_normalize(self.inner.get_normalizer(), &text);
        let encode = || {
            pieces.normalize(|piece| {
                piece.filter(|letter| letter != mark);
                Ok(())
            })?;
            self.inner.get_pre_tokenizer().map_or(Ok(()), |splitter| splitter.pre_tokenize(&mut pieces))?;
            pieces.tokenize(|piece| self.inner.get_model().tokenize(piece.get()))?;
            pieces.into_encoding(None, 0, OffsetType::None)
        };
        Ok(encode().map_err(|why| fault!(Input, "cannot split the messages into tokens: {why}"))?.get_ids().to_vec())
    }
}

fn break_controls(json: &mut Value, controls: &[&str], mark: char) {
    match json {
        Value::String(text) => {
            for control in controls {
                let (first, rest) = control.split_at(control.ceil_char_boundary(1));
                while !rest.is_empty() && text.contains(control) {
                    *text = text.replace(control, &format!("{first}{mark}{rest}"));
                }
            }
        }
        Value::Array(items) => items.iter_mut().for_each(|item| break_controls(item, controls, mark)),
        Value::Object(fields) => {
            for (name, mut value) in std::mem::take(fields) {
                let mut name = Value::String(name);
                [&mut name, &mut value].into_iter().for_each(|part| break_controls(part, controls, mark));
                fields.insert(name.as_str().unwrap_or_default().into(), value);
            }
        }
        _ => {}
    }
}
