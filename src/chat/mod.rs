//! A conversation: its messages, what of them still fits the context, and the cache that carries over between turns.

mod file;

use std::sync::Arc;

pub use file::{load, save};

use crate::api::runtime::Runtime;
use crate::decode::{Choice, Plan, Plugins, Report, Settings};
use crate::engine::{Engine, EngineOptions, Event, Timings};
use crate::error::{Result, fail};
use crate::text::Message;

/// Old turns go until a reply without `max_tokens` has this much room, or a quarter of a small context.
const ROOM_TO_REPLY: usize = 512;

pub struct Conversation<'a> {
    runtime: &'a Runtime,
    engine: Engine,
    /// All of them, also those that the model no longer sees.
    pub messages: Vec<Message>,
}

/// A reply that is ready to run.
pub struct Turn {
    pub plan: Arc<Plan>,
    /// The oldest messages, which the model does not see.
    pub dropped: usize,
    /// What planning cost: how many messages went through the template, repeats included.
    pub messages_rendered: usize,
}

pub struct Reply {
    /// `None` if it was stopped.
    pub choice: Option<Choice>,
    pub timings: Timings,
}

impl<'a> Conversation<'a> {
    pub fn new(runtime: &'a Runtime) -> Result<Self> {
        runtime.template()?;
        Ok(Self { runtime, engine: engine(runtime), messages: Vec::new() })
    }

    /// The system messages at the start, which always stay.
    pub fn system_len(&self) -> usize {
        self.messages.iter().take_while(|message| message.role == "system").count()
    }

    pub fn set_system(&mut self, text: &str) {
        self.messages.splice(..self.system_len(), (!text.is_empty()).then(|| Message::system(text)));
    }

    /// Where the last turn starts.
    pub fn last_question(&self) -> Option<usize> {
        self.messages.iter().rposition(|message| message.role == "user")
    }

    /// Leaves out as few whole turns as makes room to reply.
    pub fn plan(&self, settings: &Settings) -> Result<Turn> {
        let (system, reach) = (self.system_len(), self.runtime.reach());
        let room =
            settings.max_tokens.unwrap_or(ROOM_TO_REPLY).min(reach / if settings.max_tokens.is_some() { 2 } else { 4 });
        let mut messages_rendered = 0;
        let mut encode = |start: usize| {
            let messages = [&self.messages[..system], &self.messages[start..]].concat();
            messages_rendered += messages.len();
            self.runtime.encode_chat(&messages)
        };
        let later = (system + 1..self.messages.len()).filter(|&at| self.messages[at].role == "user");
        let newest_first = later.rev().chain([system]);
        let fits = |start| encode(start).is_ok_and(|tokens| tokens.len() + room <= reach);
        let start = last_that_fits(newest_first, fits).unwrap_or(system);

        let prompt = encode(start)?;
        if prompt.len() > reach {
            let fix = if reach < self.runtime.language.context { "raise `cache_size`" } else { "shorten it" };
            fail!(Input, "this message makes {} tokens, but there is room for {reach}; {fix}", prompt.len());
        }
        Ok(Turn {
            plan: Plan::reply(&self.runtime.language, prompt, &[settings], self.runtime.cache_budget())?,
            dropped: start - system,
            messages_rendered,
        })
    }

    /// Runs while `show` says so, which is called after each step with its text and its number of tokens. What was shown
    /// joins the messages.
    pub fn reply(&mut self, turn: &Turn, show: &mut dyn FnMut(&str, usize) -> bool) -> Result<Reply> {
        let (id, mut text) = (self.engine.submit(turn.plan.strategy(Plugins::default())?)?, String::new());
        let reply = loop {
            let (shown, mut tokens, mut outcome) = (text.len(), 0, None);
            for event in self.engine.step().inspect_err(|_| self.engine = engine(self.runtime))? {
                match event {
                    Event::Report(_, Report::Piece(piece)) => {
                        text += &piece.text;
                        tokens += piece.token_ids.len();
                    }
                    Event::Report(..) => {}
                    Event::Finished(_, finished) => outcome = Some(finished?),
                }
            }
            match (show(&text[shown..], tokens), outcome) {
                (_, Some((choices, timings))) => break Reply { choice: choices.into_iter().next(), timings },
                (false, None) => break Reply { choice: None, timings: self.engine.cancel(id).unwrap_or_default() },
                (true, None) => {}
            }
        };
        if reply.choice.is_some() || !text.is_empty() {
            self.messages.push(Message::assistant(text));
        }
        Ok(reply)
    }
}

/// The last of `starts` that fits, where none fits after one that does not. If none fits, it is the first.
///
/// The search doubles its range and then bisects it, so its cost depends on how many fit and not on how many there are.
fn last_that_fits(mut starts: impl Iterator<Item = usize>, mut fits: impl FnMut(usize) -> bool) -> Option<usize> {
    let (mut best, mut count) = (starts.next()?, 1);
    loop {
        let next: Vec<_> = starts.by_ref().take(count).collect();
        let Some((&last, before)) = next.split_last() else { return Some(best) };
        if !fits(last) {
            let fitting = &before[..before.partition_point(|&start| fits(start))];
            return Some(fitting.last().copied().unwrap_or(best));
        }
        (best, count) = (last, 2 * count);
    }
}

fn engine(runtime: &Runtime) -> Engine {
    runtime.engine_with(EngineOptions {
        hand_over: true,
        // Short steps, so that a long prompt can be interrupted.
        step_tokens: 256,
        // A conversation that is loaded again, or a turn that is taken back, then needs no second prefill.
        retained_bytes: runtime.retained_cache_bytes(),
        ..Default::default()
    })
}
