//! Follows a reply from part to part. It reads bytes, so it does not matter how a marker is split into tokens.

use std::sync::Arc;

use super::call::OpenCall;
use super::form::{Marker, ReplyForm, Thought};
use super::parts::{Parts, Trimmer};
use crate::decode::grammars::CallGrammar;
use crate::decode::{Constraint, Language, Plan};

/// Templates put up to an empty line between two parts.
const LONGEST_GAP: usize = 2;

#[derive(Clone)]
pub struct Reader {
    pub(super) form: Arc<ReplyForm>,
    pub(super) language: Arc<Language>,
    pub(super) end_tokens: Arc<[u32]>,
    pub(super) phase: Phase,
    /// Bytes that may yet become a marker.
    pub(super) held: Vec<u8>,
    /// How many of those are the prefill's, and so no part of the output.
    held_from_prefill: usize,
    /// What is still to come of the label after a marker that opens thinking.
    pub(super) label: &'static [u8],
    pub(super) thought_tokens: usize,
    pub(super) has_called: bool,
    /// A call before its first byte. All of the request's calls share its lexer.
    first_call: Option<Arc<OpenCall>>,
    /// The answer's constraint before its first token.
    first_answer: Option<Arc<Constraint>>,
    /// That constraint, if it has accepted every token since the last marker or gap.
    pub(super) answer: Option<Constraint>,
    pub(super) trimmer: Trimmer,
    pub parts: Parts,
}

#[derive(Clone)]
pub(super) enum Phase {
    /// Before the answer's first word, or after a call. `gap` is how many more line ends are worth allowing.
    Start {
        may_think: bool,
        gap: usize,
    },
    Thinking,
    Answer,
    Call(OpenCall),
    Done,
    /// A call went on with bytes that fit none of the tools.
    Failed,
}

const BETWEEN_PARTS: Phase = Phase::Start { may_think: false, gap: LONGEST_GAP };

impl Reader {
    pub fn new(
        plan: &Plan,
        form: &Arc<ReplyForm>,
        calls: Option<Arc<CallGrammar>>,
        answer: Option<Constraint>,
    ) -> Self {
        let mut reader = Self {
            form: Arc::clone(form),
            language: Arc::clone(&plan.language),
            end_tokens: Arc::clone(&plan.end_tokens),
            phase: match form.thought {
                Thought::Open => Phase::Thinking,
                thought => Phase::Start { may_think: thought == Thought::MayCome, gap: 0 },
            },
            held: Vec::new(),
            held_from_prefill: 0,
            label: b"",
            thought_tokens: 0,
            has_called: false,
            first_call: calls.map(OpenCall::new).map(Arc::new),
            first_answer: None,
            answer: None,
            trimmer: Trimmer::default(),
            parts: Parts::default(),
        };
        // A constraint applies to what is generated, so the prefill is read without it.
        form.prefill.bytes().for_each(|byte| reader.read(byte));
        reader.first_answer = answer.filter(|_| !form.forces_call()).map(Arc::new);
        if matches!(reader.phase, Phase::Answer) && reader.is_constrained() {
            reader.phase = BETWEEN_PARTS;
            reader.held.clear();
        }
        reader.held_from_prefill = reader.held.len();
        reader.trimmer.blank.clear();
        reader.parts = Parts { calls: reader.parts.calls, ..Parts::default() };
        reader
    }

    pub fn deep_clone(&self) -> Self {
        let mut copy = self.clone();
        copy.first_call = self.first_call.as_deref().map(OpenCall::deep_clone).map(Arc::new);
        copy.first_answer = self.first_answer.as_deref().map(Constraint::deep_clone).map(Arc::new);
        copy.answer = self.answer.as_ref().map(Constraint::deep_clone);
        if let Phase::Call(call) = &self.phase {
            copy.phase = Phase::Call(call.deep_clone());
        }
        copy
    }

    /// The option that is the reason for its current bans. Errors and traces name it.
    pub fn option(&self) -> &'static str {
        match (&self.phase, &self.first_answer) {
            (Phase::Start { .. } | Phase::Answer, Some(answer)) => answer.option,
            (Phase::Thinking, _) => "think",
            _ if self.first_call.is_some() => "tools",
            _ => "think",
        }
    }

    pub fn has_failed(&self) -> bool {
        matches!(self.phase, Phase::Failed)
    }

    pub fn is_complete(&self) -> bool {
        match self.phase {
            Phase::Answer => self.answer.as_ref().is_some_and(Constraint::is_complete),
            _ => matches!(self.phase, Phase::Done),
        }
    }

    /// Whether the reply must be a call, or an answer that fits a constraint.
    pub(super) fn is_constrained(&self) -> bool {
        self.form.forces_call() || self.first_answer.is_some()
    }

    /// Begins a constrained answer, if one may begin here.
    pub(super) fn offer_answer(&mut self) {
        if matches!(self.phase, Phase::Start { .. }) && self.held.is_empty() && !self.has_called {
            self.answer = self.first_answer.as_deref().cloned();
        }
    }

    pub fn accept(&mut self, token: u32) {
        self.parts = Parts::default();
        let language = Arc::clone(&self.language);
        let bytes = language.vocabulary.bytes(token);
        match &mut self.phase {
            Phase::Thinking => self.thought_tokens += usize::from(self.label.is_empty()),
            Phase::Start { gap, .. } if self.held.is_empty() && is_gap(bytes, *gap) => self.answer = None,
            Phase::Start { .. } | Phase::Answer => {
                self.offer_answer();
                self.answer.iter_mut().for_each(|answer| answer.accept(token));
            }
            _ => {}
        }
        // Until the answer has begun, the token may belong to a marker instead.
        self.answer.take_if(|answer| answer.has_failed() && matches!(self.phase, Phase::Start { .. }));
        bytes.iter().for_each(|&byte| self.read(byte));
        if let Phase::Call(call) = &mut self.phase {
            call.merge_readings();
        }
    }

    /// Settles what was held back. If a limit has cut the reply off, that may be half a marker, and is dropped.
    pub fn finish(&mut self, is_cut_off: bool) {
        for byte in std::mem::take(&mut self.held).into_iter().filter(|_| !is_cut_off) {
            self.write(byte);
        }
        if matches!(self.phase, Phase::Answer) && !self.has_called {
            self.trimmer.flush(&mut self.parts.text);
        }
    }

    fn read(&mut self, byte: u8) {
        if let Some(rest) = std::mem::take(&mut self.label).strip_prefix(&[byte]) {
            self.label = rest;
            return;
        }
        match &mut self.phase {
            Phase::Call(call) => match call.read(byte) {
                Some(calls) if calls.is_empty() => {}
                Some(calls) => {
                    let is_single = self.form.calls.as_ref().is_some_and(|calls| calls.is_single);
                    self.phase = if is_single { Phase::Done } else { BETWEEN_PARTS };
                    self.parts.calls.extend(calls);
                    self.has_called = true;
                }
                None => self.phase = Phase::Failed,
            },
            Phase::Start { gap, .. } if byte.is_ascii_whitespace() && self.held.is_empty() && self.answer.is_none() => {
                *gap = gap.saturating_sub(1);
                self.trimmer.blank.push(byte);
            }
            Phase::Answer if self.answer.is_some() => self.write(byte),
            Phase::Start { .. } | Phase::Thinking | Phase::Answer => self.look_for_marker(byte),
            Phase::Done | Phase::Failed => {}
        }
    }

    /// The markers that count here and that begin with the held bytes, each with the rest of its text.
    pub(super) fn markers(&self) -> impl Iterator<Item = (&'static [u8], Marker)> {
        let counts = |marker: &Marker| match (&self.phase, marker) {
            (Phase::Thinking, _) => matches!(marker, Marker::OpenThinking | Marker::CloseThinking),
            (_, Marker::OpenCall(opening)) if opening.is_only_at_start => {
                matches!(self.phase, Phase::Start { .. })
            }
            _ => true,
        };
        let counting = self.form.markers.iter().filter(move |(_, marker)| counts(marker));
        counting.filter_map(|&(text, marker)| Some((text.as_bytes().strip_prefix(&self.held[..])?, marker)))
    }

    fn look_for_marker(&mut self, byte: u8) {
        self.held.push(byte);
        let begun = self.markers().min_by_key(|(rest, _)| rest.len());
        match begun {
            Some(([], marker)) => self.apply_marker(marker),
            Some(_) => {}
            // The first byte is text, but a marker may begin at a later one.
            None => {
                let held = std::mem::take(&mut self.held);
                if matches!(self.phase, Phase::Start { .. }) {
                    self.phase = Phase::Answer;
                }
                self.write(held[0]);
                held[1..].iter().for_each(|&byte| self.read(byte));
            }
        }
    }

    /// Enters the phase that a complete marker begins. A marker that is out of place is dropped.
    fn apply_marker(&mut self, marker: Marker) {
        self.held.clear();
        self.held_from_prefill = 0;
        self.answer = None;
        if let (Marker::OpenThinking, Some(format)) = (marker, self.form.thinking) {
            self.label = format.label.as_bytes();
        }
        match (marker, &self.phase, &self.first_call) {
            (Marker::OpenThinking, Phase::Start { may_think: true, .. }, _) => self.phase = Phase::Thinking,
            (Marker::CloseThinking, Phase::Thinking, _) => {
                self.phase = BETWEEN_PARTS;
                self.trimmer = Trimmer::default();
            }
            (Marker::OpenCall(opening), _, Some(first)) => self.phase = Phase::Call(first.after(opening)),
            (Marker::EndOfReply, ..) => self.phase = Phase::Done,
            _ => {}
        }
    }

    fn write(&mut self, byte: u8) {
        match self.phase {
            _ if self.held_from_prefill > 0 => self.held_from_prefill -= 1,
            Phase::Thinking => self.trimmer.push(byte, &mut self.parts.reasoning),
            // Under a constraint, all white space is there because the constraint allows it.
            _ if self.answer.is_some() => {
                self.trimmer = Trimmer::default();
                self.parts.text.push(byte);
            }
            _ => self.trimmer.push(byte, &mut self.parts.text),
        }
    }
}

/// Whether the token is only line ends, and no more than `most`.
fn is_gap(token: &[u8], most: usize) -> bool {
    token.len() <= most && token.iter().all(|&byte| byte == b'\n')
}
