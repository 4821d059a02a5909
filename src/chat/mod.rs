//! A conversation: its messages, what of them still fits the context, and the cache that carries over between turns.

mod file;

pub use file::{load, save};

use crate::error::fail;
use crate::{
    Completion, Event, Message, Model, Piece, PrefixCache, Prepared, Prompt, Request, Result, Session, SessionOptions,
    Settings,
};

/// Old turns are dropped until a reply without `max_tokens` has this many tokens, or a quarter of a small context.
const ROOM_TO_REPLY: usize = 512;

pub struct Conversation<'a> {
    model: &'a Model,
    session: Session,
    /// Every message, including those that the model no longer sees.
    pub messages: Vec<Message>,
}

/// A reply that is ready to run.
pub struct Turn {
    pub request: Prepared,
    /// How many of the oldest messages the model does not see.
    pub dropped: usize,
    /// What planning cost: how many messages went through the template, repeats included.
    pub messages_rendered: usize,
}

impl<'a> Conversation<'a> {
    pub fn new(model: &'a Model) -> Result<Self> {
        model.chat_template()?;
        let session = model.session_with(&SessionOptions::default().prefix_cache(PrefixCache::Conversation));
        Ok(Self { model, session, messages: Vec::new() })
    }

    /// The number of system messages at the start, which are never dropped.
    pub fn system_len(&self) -> usize {
        self.messages.iter().take_while(|message| message.role == "system").count()
    }

    pub fn set_system(&mut self, text: &str) {
        self.messages.splice(..self.system_len(), (!text.is_empty()).then(|| Message::system(text)));
    }

    /// The index of the user's last message.
    pub fn last_question(&self) -> Option<usize> {
        self.messages.iter().rposition(|message| message.role == "user")
    }

    /// The id and the tool's name of each call in the last reply that has no result yet.
    pub fn open_calls(&self) -> Vec<(&str, &str)> {
        let results = self.messages.iter().rev().take_while(|message| message.role == "tool").count();
        self.messages.iter().rev().nth(results).into_iter().flat_map(Message::calls).skip(results).collect()
    }

    /// Prepares the next reply, dropping as few of the oldest turns as will leave room for it.
    pub fn plan(&self, settings: &Settings) -> Result<Turn> {
        let (system, longest) = (self.system_len(), self.model.longest_sequence());
        let room = match settings.max_tokens {
            None | Some(Settings::UNTIL_FULL) => ROOM_TO_REPLY.min(longest / 4),
            Some(max_tokens) => max_tokens.min(longest / 2),
        };
        let mut messages_rendered = 0;
        let mut encode = |start: usize| {
            let messages = [&self.messages[..system], &self.messages[start..]].concat();
            messages_rendered += messages.len();
            self.model.tokenize_chat_with(&messages, settings)
        };
        let later = (system + 1..self.messages.len()).filter(|&at| self.messages[at].role == "user");
        let newest_first = later.rev().chain([system]);
        let fits = |start| encode(start).is_ok_and(|tokens| tokens.len() + room <= longest);
        let start = last_that_fits(newest_first, fits).unwrap_or(system);

        let prompt = encode(start)?;
        if prompt.len() > longest {
            let fix = if longest < self.model.context_length() { "raise `cache_size`" } else { "shorten it" };
            fail!(Input, "this message makes {} tokens, but there is room for {longest}; {fix}", prompt.len());
        }
        Ok(Turn {
            request: self.model.prepare(Request::from(Prompt::ChatTokens(prompt)).settings(settings.clone()))?,
            dropped: start - system,
            messages_rendered,
        })
    }

    /// Generates the reply. `show` gets what each step added, and returns false to stop. What was shown joins the
    /// messages. The completion of a reply that was stopped has no choices.
    pub fn reply(&mut self, turn: &Turn, show: &mut dyn FnMut(&Piece) -> bool) -> Result<Completion> {
        let mut shown = Piece::default();
        let reply = self.session.run(&turn.request, |events| {
            let mut step = Piece::default();
            for event in events {
                if let Event::Piece(piece) = event {
                    append(&mut step, &piece);
                }
            }
            append(&mut shown, &step);
            show(&step)
        })?;
        if !reply.choices.is_empty() || !shown.text.is_empty() || !shown.tool_calls.is_empty() {
            let message = self.message_of(&shown, turn.request.settings());
            self.messages.push(message);
        }
        Ok(reply)
    }

    /// The reply as a message. If the template leaves tool calls out, the model would make them again, so the message
    /// then holds the raw text that the model wrote.
    fn message_of(&self, reply: &Piece, settings: &Settings) -> Message {
        let prefill = settings.prefill.as_deref().unwrap_or_default();
        let reasoning = Some(reply.reasoning.as_str()).filter(|reasoning| !reasoning.is_empty());
        let message = |calls| Message::reply(&format!("{prefill}{}", reply.text), reasoning, calls);
        let tokens = |calls| self.model.tokenize_chat_with(&[Message::user("?"), message(calls)], settings).ok();
        if !reply.tool_calls.is_empty() && tokens(&reply.tool_calls).is_some_and(|with| Some(with) == tokens(&[])) {
            let written = self.model.detokenize(&reply.token_ids);
            return Message::reply(&format!("{prefill}{written}"), None, &reply.tool_calls);
        }
        message(&reply.tool_calls)
    }
}

fn append(whole: &mut Piece, piece: &Piece) {
    whole.text += &piece.text;
    whole.reasoning += &piece.reasoning;
    whole.tool_calls.extend_from_slice(&piece.tool_calls);
    whole.token_ids.extend(&piece.token_ids);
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
