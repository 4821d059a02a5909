//! Which tokens a reply may go on with.

use llguidance::toktrie::SimpleVob;

use super::form::Marker;
use super::reader::{Phase, Reader};
use crate::decode::next::Next;
use crate::error::{Error, Result};

impl Reader {
    pub fn next_tokens(&mut self) -> Result<Next> {
        if let Some(banned) = self.bans_if_unconstrained() {
            return Ok(Next::AllBut(banned));
        }
        self.offer_answer();
        let vocabulary = &self.language.vocabulary;
        let mut allowed = match (&mut self.phase, &mut self.answer) {
            (Phase::Failed, _) => return Err(Error::decoding("a call went on in a way that fits none of the tools")),
            (Phase::Call(call), _) => {
                let mut allowed = call.allowed(vocabulary)?;
                self.end_tokens.iter().for_each(|&token| allowed.disallow_token(token));
                return Ok(Next::Only(allowed));
            }
            (Phase::Answer, Some(answer)) => return answer.allowed().map(Next::Only),
            (Phase::Start { .. }, Some(answer)) => answer.allowed()?,
            _ => SimpleVob::alloc(vocabulary.size()),
        };
        self.overruns().into_iter().for_each(|token| allowed.disallow_token(token));
        // Only the longest token is offered, since the model was trained on a marker as one token and not in pieces.
        let first_tokens = self.next_texts().into_iter().filter_map(|text| vocabulary.longest_prefix(text));
        first_tokens.for_each(|token| allowed.allow_token(token));
        if matches!(self.phase, Phase::Done) || (self.has_called && self.held.is_empty()) {
            self.end_tokens.iter().for_each(|&token| allowed.allow_token(token));
        }
        Ok(Next::Only(allowed))
    }

    /// The tokens that are banned, if the model may write freely now.
    pub fn bans_if_unconstrained(&self) -> Option<Vec<u32>> {
        let is_free = match self.phase {
            Phase::Thinking if !self.label.is_empty() => true,
            Phase::Thinking => self.form.budget.is_none_or(|budget| self.thought_tokens < budget),
            Phase::Start { .. } | Phase::Answer => !self.is_constrained(),
            Phase::Call(_) | Phase::Done | Phase::Failed => false,
        };
        let early_ends = self.end_tokens.iter().copied().filter(|_| self.is_constrained());
        is_free.then(|| self.overruns().into_iter().chain(early_ends).collect())
    }

    /// The texts that may come next where the model is not free, besides those of a constrained answer.
    fn next_texts(&self) -> Vec<&'static [u8]> {
        let vocabulary = &self.language.vocabulary;
        let is_one_token = |text| vocabulary.longest_prefix(text).is_some_and(|token| vocabulary.bytes(token) == text);
        match self.phase {
            // Templates put the closing marker on a line of its own.
            Phase::Thinking => {
                let close = self.markers().find(|(_, marker)| matches!(marker, Marker::CloseThinking));
                let is_placed = !self.held.is_empty() || self.trimmer.blank.ends_with(b"\n");
                vec![close.filter(|_| is_placed).map_or(b"\n", |(rest, _)| rest)]
            }
            Phase::Start { may_think, gap } => {
                let usual = self.form.calls.as_ref().map(|calls| calls.format.openings[0].marker);
                let is_wanted = |&(rest, marker): &(&'static [u8], Marker)| match marker {
                    Marker::OpenThinking => may_think && self.form.budget != Some(0),
                    Marker::OpenCall(opening) => {
                        Some(opening.marker) == usual || !self.held.is_empty() || is_one_token(rest)
                    }
                    Marker::EndOfReply => self.has_called,
                    Marker::CloseThinking | Marker::Inner => false,
                };
                let gaps = [&b"\n"[..], b"\n\n"].into_iter().filter(|text| self.held.is_empty() && text.len() <= gap);
                self.markers().filter(is_wanted).map(|(rest, _)| rest).chain(gaps).collect()
            }
            _ => Vec::new(),
        }
    }

    /// The tokens that complete a marker, and go on with something that may not follow it.
    fn overruns(&self) -> Vec<u32> {
        let vocabulary = &self.language.vocabulary;
        let mut banned = Vec::new();
        for (rest, marker) in self.markers() {
            let is_call = matches!(marker, Marker::OpenCall(_));
            if !is_call && !self.is_constrained() {
                continue;
            }
            let does_not_fit = |&token: &u32| match &vocabulary.bytes(token)[rest.len()..] {
                [] => false,
                _ if is_call => {
                    let mut after = self.clone();
                    after.accept(token);
                    after.has_failed()
                }
                more => !more.iter().all(u8::is_ascii_whitespace),
            };
            banned.extend(vocabulary.starting_with(rest).iter().copied().filter(does_not_fit));
        }
        banned
    }
}
