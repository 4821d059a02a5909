//! Keeps the output within a JSON schema, a regular expression or a grammar, through llguidance.

use std::sync::Arc;

use llguidance::Matcher;
use llguidance::toktrie::SimpleVob;

use super::grammars::{NO_TOKEN_ALLOWED, one_line};
use super::numbers::DigitLimit;
use super::{Grammar, Language, Plan};
use crate::error::{Error, Result};

#[derive(Clone)]
pub struct Constraint {
    /// The option that gave the grammar.
    pub option: &'static str,
    matcher: Matcher,
    language: Arc<Language>,
    end_tokens: Arc<[u32]>,
    /// Set if the output is JSON.
    number: Option<DigitLimit>,
}

impl Constraint {
    pub fn new(plan: &Plan, grammar: &Grammar) -> Self {
        Self {
            option: grammar.option,
            matcher: grammar.matcher(),
            language: Arc::clone(&plan.language),
            end_tokens: Arc::clone(&plan.end_tokens),
            number: plan.settings.json_schema.as_ref().map(|_| DigitLimit::default()),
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

    pub fn has_failed(&self) -> bool {
        self.matcher.is_error()
    }

    /// The tokens that may come next.
    pub fn allowed(&mut self) -> Result<SimpleVob> {
        let vocabulary = &self.language.vocabulary;
        let mut allowed =
            self.matcher.compute_mask_or_eos().map_err(|why| explain_failure(self.option, &why.to_string()))?;
        let may_end = allowed.is_allowed(vocabulary.size() as u32);
        allowed.disallow_token(vocabulary.size() as u32);
        for &token in &*self.end_tokens {
            // A grammar may name a control token that ends the output, such as the end of a turn.
            let is_named = vocabulary.is_control(token) && allowed.is_allowed(token);
            allowed.set(token as usize, may_end || is_named);
        }
        self.number.inspect(|number| number.limit_digits(&mut allowed, vocabulary));
        Ok(allowed)
    }

    pub fn accept(&mut self, token: u32) {
        // The matcher keeps an error, and gives it at the next step.
        self.matcher.consume_token(token).ok();
        self.number = self.number.map(|number| number.after_all(self.language.vocabulary.bytes(token)));
    }
}

/// Rewords llguidance's failure during an output. A schema's own dead ends are refused when it is compiled, so the
/// cause lies in the vocabulary or in the output so far.
pub(super) fn explain_failure(option: &str, why: &str) -> Error {
    match one_line(why) {
        why if why.contains(NO_TOKEN_ALLOWED) && option == "grammar" => Error::decoding(
            "no token may come next; check that each rule can end, and allow characters that the model can write",
        ),
        why if why.contains(NO_TOKEN_ALLOWED) => Error::decoding(
            "the model has no token for any text that may come next; allow characters that it can write",
        ),
        why => Error::decoding(format!("following it takes too much work; simplify it ({why})")),
    }
}
