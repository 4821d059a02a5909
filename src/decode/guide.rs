//! The first filter of a chain, which holds an output to a form. Unlike other filters, it can end the output.

use std::sync::Arc;

use super::grammars::CallGrammar;
use super::next::Next;
use super::reply::Reader;
use super::{Constraint, Context, Filter, Grammar, Plan};
use crate::error::Result;
use crate::step::{LazyMask, Shortlist};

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

    /// Adds to a shortlist the tokens that the guide will ban after `guesses`. `None` if every logit must then be
    /// computed.
    pub fn narrow(&self, mut shortlist: Shortlist, guesses: &[u32]) -> Option<Shortlist> {
        let Self::Reply(reader) = self else { return None };
        let mut ahead = Reader::clone(reader);
        guesses.iter().for_each(|&guess| ahead.accept(guess));
        match ahead.bans_if_unconstrained() {
            Some(banned) => shortlist.demoted.extend(banned),
            // An error is ignored here. Either a guess was wrong and the row is not used, or the filter itself reports it.
            None => {
                let apply =
                    move |logits: &mut [f32]| _ = ahead.deep_clone().next_tokens().map(|next| next.apply(logits));
                shortlist.mask = Some(LazyMask(Arc::new(apply)));
            }
        }
        Some(shortlist)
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
        next.apply(logits);
        Ok(())
    }

    fn accept(&mut self, token: u32) {
        match self {
            Self::Output(constraint) => constraint.accept(token),
            Self::Reply(reader) => reader.accept(token),
        }
    }
}
