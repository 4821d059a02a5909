//! Each token's bytes. A token may be part of a character, so text is only made from runs of them.

use std::collections::HashSet;
use std::sync::OnceLock;

pub struct Vocabulary {
    bytes: Vec<u8>,
    /// Where each token starts in `bytes`, and then where the last ends.
    bounds: Vec<usize>,
    textless: Vec<u32>,
    controls: HashSet<u32>,
    /// The ids in the order of their bytes. Few requests need it.
    sorted: OnceLock<Vec<u32>>,
    /// SentencePiece spells the first word of a text with a space before it, which is no part of the text.
    pub drops_first_space: bool,
    /// The tokens that the model expects at the start of a sequence, and that `truncate` therefore keeps.
    pub sequence_start: Vec<u32>,
}

impl Vocabulary {
    /// One entry for each of the model's logits. `None` is an id that the tokenizer does not have.
    pub fn new(tokens: impl IntoIterator<Item = Option<Vec<u8>>>) -> Self {
        let mut vocabulary = Self {
            bytes: Vec::new(),
            bounds: vec![0],
            textless: Vec::new(),
            controls: HashSet::new(),
            sorted: OnceLock::new(),
            drops_first_space: false,
            sequence_start: Vec::new(),
        };
        for (id, token) in (0..).zip(tokens) {
            match token {
                Some(bytes) => vocabulary.bytes.extend(bytes),
                None => vocabulary.textless.push(id),
            }
            vocabulary.bounds.push(vocabulary.bytes.len());
        }
        vocabulary
    }

    pub fn with_controls(self, controls: HashSet<u32>) -> Self {
        Self { controls, ..self }
    }

    /// Whether a token marks structure, such as the end of a turn, and is not text.
    pub fn is_control(&self, token: u32) -> bool {
        self.controls.contains(&token)
    }

    pub fn size(&self) -> usize {
        self.bounds.len() - 1
    }

    /// Empty for an id without text.
    pub fn bytes(&self, token: u32) -> &[u8] {
        match self.bounds.get(token as usize..) {
            Some(&[start, end, ..]) => &self.bytes[start..end],
            _ => &[],
        }
    }

    /// The tokens whose bytes begin with these.
    pub fn starting_with(&self, start: &[u8]) -> &[u32] {
        let sorted = self.sorted.get_or_init(|| {
            let mut ids: Vec<_> = (0..self.size() as u32).collect();
            ids.sort_unstable_by_key(|&id| self.bytes(id));
            ids
        });
        let from_first = &sorted[sorted.partition_point(|&id| self.bytes(id) < start)..];
        &from_first[..from_first.partition_point(|&id| self.bytes(id).starts_with(start))]
    }

    /// The longest token that `text` begins with. Of two with the same bytes, it is the later, since a byte-fallback
    /// token has the lower id.
    pub fn longest_prefix(&self, text: &[u8]) -> Option<u32> {
        let spelled = |bytes| self.starting_with(bytes).iter().take_while(move |&&id| self.bytes(id) == bytes).max();
        (1..=text.len()).rev().find_map(|length| spelled(&text[..length])).copied()
    }

    /// The ids that must never be chosen.
    pub fn textless(&self) -> &[u32] {
        &self.textless
    }

    pub fn text(&self, tokens: &[u32]) -> String {
        let bytes: Vec<u8> = tokens.iter().flat_map(|&token| self.bytes(token)).copied().collect();
        String::from_utf8_lossy(&bytes).into_owned()
    }
}
