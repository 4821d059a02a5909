//! Keeps the output within a JSON schema, a regular expression or a grammar, through llguidance.

use std::sync::Arc;

use llguidance::Matcher;
use llguidance::toktrie::SimpleVob;

use super::grammars::{NO_WAY_ON, brief};
use super::{Context, Filter, Grammar, Language, Plan};
use crate::error::{Error, Result};

#[derive(Clone)]
pub struct Constraint {
    option: &'static str,
    matcher: Matcher,
    language: Arc<Language>,
    end_tokens: Arc<[u32]>,
    number: Option<NumberWatch>,
}

impl Constraint {
    pub fn new(plan: &Plan, grammar: &Grammar) -> Self {
        Self {
            option: grammar.option,
            matcher: grammar.matcher(),
            language: Arc::clone(&plan.language),
            end_tokens: Arc::clone(&plan.end_tokens),
            number: plan.settings.json_schema.as_ref().map(|_| NumberWatch::default()),
        }
    }

    /// A copy for guesses. A plain clone shares the lexer and its limits, so one could make the other fail.
    pub fn deep_clone(&self) -> Self {
        Self { matcher: self.matcher.deep_clone(), ..self.clone() }
    }

    /// Whether nothing more may follow.
    pub fn is_complete(&self) -> bool {
        self.matcher.is_stopped() && !self.matcher.is_error()
    }

    pub fn would_complete(&self, token: u32) -> bool {
        let mut after = self.clone();
        after.accept(token);
        after.is_complete()
    }

    /// Ends a number that has all the digits that it can use, unless the schema demands more.
    fn limit_digits(&self, allowed: &mut SimpleVob) {
        let Some(room) = self.number.and_then(NumberWatch::digits_left) else { return };
        let mut shorter = allowed.clone();
        allowed.iter_set_entries(|token| {
            if self.language.vocabulary.bytes(token as u32).iter().take_while(|byte| byte.is_ascii_digit()).count()
                > room
            {
                shorter.disallow_token(token as u32);
            }
        });
        if !shorter.is_zero() {
            *allowed = shorter;
        }
    }
}

impl Filter for Constraint {
    fn name(&self) -> &str {
        self.option
    }

    fn apply(&mut self, logits: &mut [f32], _: &Context) -> Result<()> {
        let mut allowed =
            self.matcher.compute_mask_or_eos().map_err(|why| explain_failure(self.option, &why.to_string()))?;
        let may_end = allowed.is_allowed(logits.len() as u32);
        allowed.disallow_token(logits.len() as u32);
        for &token in &*self.end_tokens {
            // A grammar may name a control token that ends the output, such as the end of a turn.
            let is_named = self.language.vocabulary.is_control(token) && allowed.is_allowed(token);
            allowed.set(token as usize, may_end || is_named);
        }
        self.limit_digits(&mut allowed);
        for (logits, &word) in logits.chunks_mut(u32::BITS as usize).zip(allowed.as_slice()) {
            match word {
                0 => logits.fill(f32::NEG_INFINITY),
                u32::MAX => {}
                _ => (0..)
                    .zip(logits)
                    .filter(|(bit, _)| word >> bit & 1 == 0)
                    .for_each(|(_, logit)| *logit = f32::NEG_INFINITY),
            }
        }
        Ok(())
    }

    fn accept(&mut self, token: u32) {
        // The matcher keeps an error, and gives it at the next step.
        self.matcher.consume_token(token).ok();
        self.number =
            self.number.map(|watch| self.language.vocabulary.bytes(token).iter().fold(watch, NumberWatch::after));
    }
}

/// A schema's own dead ends are refused when it is compiled. What is left depends on the vocabulary or on the output.
fn explain_failure(option: &str, why: &str) -> Error {
    match brief(why) {
        why if why.contains(NO_WAY_ON) && option == "grammar" => Error::decoding(
            "no token may come next; check that each rule can end, and allow characters that the model can write",
        ),
        why if why.contains(NO_WAY_ON) => Error::decoding(
            "the model has no token for any text that may come next; allow characters that it can write",
        ),
        why => Error::decoding(format!("following it takes too much work; simplify it ({why})")),
    }
}

/// Follows JSON far enough to count a number's digits. A schema can bound a number's value but not its length.
#[derive(Clone, Copy, Default)]
enum NumberWatch {
    #[default]
    Elsewhere,
    InString,
    AfterBackslash,
    DigitsLeft(usize),
}

impl NumberWatch {
    /// As many as a 64-bit integer has, and as many decimals as an f64 keeps.
    const WHOLE_DIGITS: usize = 20;
    const DECIMALS: usize = 15;
    const EXPONENT_DIGITS: usize = 2;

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

    fn digits_left(self) -> Option<usize> {
        if let Self::DigitsLeft(left) = self { Some(left) } else { None }
    }
}
