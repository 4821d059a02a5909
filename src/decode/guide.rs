//! The first filter of a chain, which holds an output to a form. Unlike other filters, it can end the output.

use std::sync::Arc;

use llguidance::toktrie::SimpleVob;

use super::grammars::CallGrammar;
use super::reply::{Next, Reader};
use super::{Constraint, Context, Filter, Grammar, Plan};
use crate::error::Result;

/// What was compiled for a plan. Requests share it.
#[derive(Clone, Default)]
pub struct Compiled {
    pub output: Option<Grammar>,
    pub calls: Option<Arc<CallGrammar>>,
}

#[derive(Clone)]
pub enum Guide {
    /// For an output that fits a grammar from its first token.
    Output(Box<Constraint>),
    /// For a reply that may have thinking and tool calls. Any grammar applies to its answer.
    Reply(Box<Reader>),
}

impl Guide {
    pub fn new(plan: &Plan, compiled: Compiled) -> Option<Self> {
        let constraint = compiled.output.map(|grammar| Constraint::new(plan, &grammar));
        match &plan.reply_form {
            Some(form) => Some(Self::Reply(Box::new(Reader::new(plan, form, compiled.calls, constraint)))),
            None => constraint.map(Box::new).map(Self::Output),
        }
    }

    /// A copy for guesses, which cannot use up this one's limits.
    pub fn deep_clone(&self) -> Self {
        match self {
            Self::Output(constraint) => Self::Output(Box::new(constraint.deep_clone())),
            Self::Reply(reader) => Self::Reply(Box::new(reader.deep_clone())),
        }
    }

    /// Whether nothing more may follow.
    pub fn is_complete(&self) -> bool {
        match self {
            Self::Output(constraint) => constraint.is_complete(),
            Self::Reply(reader) => reader.is_complete(),
        }
    }

    pub fn would_complete(&self, token: u32) -> bool {
        let mut after = self.clone();
        after.accept(token);
        after.is_complete()
    }

    /// All the tokens that it bans next and after each of `guesses`, if those are only a few.
    pub fn few_bans(&self, guesses: &[u32]) -> Option<Vec<u32>> {
        let Self::Reply(reader) = self else { return None };
        let mut banned = reader.few_bans()?;
        let mut ahead = Reader::clone(reader);
        for &guess in guesses {
            ahead.accept(guess);
            banned.extend(ahead.few_bans()?);
        }
        Some(banned)
    }
}

impl Filter for Guide {
    fn name(&self) -> &str {
        match self {
            Self::Output(constraint) => constraint.option,
            Self::Reply(reader) => reader.option(),
        }
    }

    fn apply(&mut self, logits: &mut [f32], _: &Context) -> Result<()> {
        let next = match self {
            Self::Output(constraint) => Next::Only(constraint.allowed()?),
            Self::Reply(reader) => reader.next_tokens()?,
        };
        match next {
            Next::Only(allowed) => keep_only(&allowed, logits),
            Next::AllBut(banned) => banned.into_iter().for_each(|token| logits[token as usize] = f32::NEG_INFINITY),
        }
        Ok(())
    }

    fn accept(&mut self, token: u32) {
        match self {
            Self::Output(constraint) => constraint.accept(token),
            Self::Reply(reader) => reader.accept(token),
        }
    }
}

fn keep_only(allowed: &SimpleVob, logits: &mut [f32]) {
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
}
