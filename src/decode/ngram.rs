//! Guesses the next tokens by finding the latest ones earlier in the text, and copying what followed them.

use super::Draft;

/// The most guesses for one sample in a step, from any guesser.
pub const LONGEST_DRAFT: usize = 11;

const LONGEST_MATCH: usize = 16;
/// `auto` wants a match of this length, and one more token for each recent miss.
const TRUSTED_MATCH: usize = 3;

#[derive(Default)]
pub struct NgramGuesser {
    misses: usize,
}

impl NgramGuesser {
    /// `auto` wants a match of at least `least_match` tokens, and makes at most `spare_rows` guesses.
    pub fn guess(&self, mode: Draft, tokens: &[u32], least_match: usize, spare_rows: usize) -> Vec<u32> {
        if mode == Draft::Off || (mode != Draft::Ngram && spare_rows == 0) {
            return Vec::new();
        }
        let (matched, next) = longest_match(tokens);
        let trusted = (least_match.max(TRUSTED_MATCH) + self.misses).min(LONGEST_MATCH);
        let count = match mode {
            Draft::Ngram if matched >= 2 => matched.max(4),
            _ if matched >= trusted => (matched - 1).min(spare_rows),
            _ => 0,
        };
        // If the copy reaches the end of the tokens, the text is in a loop, so the copy starts over.
        tokens[next..].iter().copied().cycle().take(count.min(LONGEST_DRAFT)).collect()
    }

    pub fn learn(&mut self, accepted: usize) {
        self.misses =
            if accepted == 0 { (self.misses + 1).min(LONGEST_MATCH - TRUSTED_MATCH) } else { self.misses / 2 };
    }
}

/// The length of the longest suffix that also occurs earlier, and the index just after its latest such occurrence.
pub fn longest_match(tokens: &[u32]) -> (usize, usize) {
    let common = |end: usize| {
        tokens[..end].iter().rev().zip(tokens.iter().rev()).take(LONGEST_MATCH).take_while(|(a, b)| a == b).count()
    };
    (1..tokens.len()).map(|end| (common(end), end)).max().unwrap_or_default()
}
