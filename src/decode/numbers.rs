//! Keeps a number in JSON from going on for ever.

use llguidance::toktrie::SimpleVob;

use crate::text::Vocabulary;

/// Follows JSON far enough to count a number's digits. A schema can bound a number's value but not its length.
#[derive(Clone, Copy, Default)]
pub enum DigitLimit {
    #[default]
    Elsewhere,
    InString,
    AfterBackslash,
    DigitsLeft(usize),
}

impl DigitLimit {
    /// A number may have as many whole digits as a 64-bit integer, and as many decimals as an f64 keeps.
    const WHOLE_DIGITS: usize = 20;
    const DECIMALS: usize = 15;
    const EXPONENT_DIGITS: usize = 2;

    pub fn after_all(self, json: &[u8]) -> Self {
        json.iter().fold(self, Self::after)
    }

    fn after(self, byte: &u8) -> Self {
        match (self, byte) {
            (Self::InString, b'\\') => Self::AfterBackslash,
            (Self::InString, b'"') => Self::Elsewhere,
            (Self::InString | Self::AfterBackslash, _) | (_, b'"') => Self::InString,
            (Self::DigitsLeft(left), b'0'..=b'9') => Self::DigitsLeft(left.saturating_sub(1)),
            (Self::DigitsLeft(_), b'.') => Self::DigitsLeft(Self::DECIMALS),
            (Self::DigitsLeft(_), b'e' | b'E' | b'+' | b'-') => Self::DigitsLeft(Self::EXPONENT_DIGITS),
            (_, b'0'..=b'9') => Self::DigitsLeft(Self::WHOLE_DIGITS - 1),
            _ => Self::Elsewhere,
        }
    }

    /// Ends a number that has all the digits that it can use, unless the schema demands more.
    pub fn limit_digits(self, allowed: &mut SimpleVob, vocabulary: &Vocabulary) {
        let Self::DigitsLeft(room) = self else { return };
        let mut shorter = allowed.clone();
        allowed.iter_set_entries(|token| {
            if vocabulary.bytes(token as u32).iter().take_while(|byte| byte.is_ascii_digit()).count() > room {
                shorter.disallow_token(token as u32);
            }
        });
        if !shorter.is_zero() {
            *allowed = shorter;
        }
    }
}
