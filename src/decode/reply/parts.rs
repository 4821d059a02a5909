//! A reply's thinking, answer and calls as they are parsed, without the white space between them.

/// What the latest token has added to each part of the reply.
#[derive(Clone, Default)]
pub struct Parts {
    pub reasoning: Vec<u8>,
    pub text: Vec<u8>,
    /// The name and the arguments of each call that it completed.
    pub calls: Vec<(String, String)>,
}

/// Holds white space back until more text shows that it is inside the thinking or the answer, and not at an end.
#[derive(Clone, Default)]
pub(super) struct Trimmer {
    pub blank: Vec<u8>,
    has_begun: bool,
}

impl Trimmer {
    pub fn push(&mut self, byte: u8, out: &mut Vec<u8>) {
        if byte.is_ascii_whitespace() {
            return self.blank.push(byte);
        }
        self.flush(out);
        self.has_begun = true;
        out.push(byte);
    }

    pub fn flush(&mut self, out: &mut Vec<u8>) {
        out.extend(self.blank.drain(..).filter(|_| self.has_begun));
    }
}
