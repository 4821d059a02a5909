//! Guesses the next tokens by finding the latest ones earlier in the text, and copying what followed them.
//!
//! A guess only decides which positions' logits are computed ahead. Each token is still chosen as usual, with its
//! position's own random number, so the output does not depend on it.

use super::Draft;

const LONGEST_DRAFT: usize = 11;
const LONGEST_MATCH: usize = 16;
/// `auto` wants a match of this length, and one more token for each recent miss.
const TRUSTED_MATCH: usize = 3;

#[derive(Clone, Default)]
pub struct Drafter {
    misses: usize,
}

impl Drafter {
    /// `spare_rows` is how many more rows would cost the step little.
    pub fn guess(&self, mode: Draft, tokens: &[u32], spare_rows: usize) -> Vec<u32> {
        if mode == Draft::Off || (mode == Draft::Auto && spare_rows == 0) {
            return Vec::new();
        }
        let (matched, next) = longest_match(tokens);
        let count = match mode {
            Draft::Auto if matched >= TRUSTED_MATCH + self.misses => (matched - 1).min(spare_rows),
            Draft::Ngram if matched >= 2 => matched.max(4),
            _ => 0,
        };
        // A copy that reaches the end is of a repeating pattern.
        tokens[next..].iter().copied().cycle().take(count.min(LONGEST_DRAFT)).collect()
    }

    pub fn learn(&mut self, accepted: usize) {
        self.misses =
            if accepted == 0 { (self.misses + 1).min(LONGEST_MATCH - TRUSTED_MATCH) } else { self.misses / 2 };
    }
}

/// How many of the last tokens occurred before, and where the latest such run is followed.
pub fn longest_match(tokens: &[u32]) -> (usize, usize) {
    let common = |end: usize| {
        tokens[..end].iter().rev().zip(tokens.iter().rev()).take(LONGEST_MATCH).take_while(|(a, b)| a == b).count()
    };
    (1..tokens.len()).map(|end| (common(end), end)).max().unwrap_or_default()
}
