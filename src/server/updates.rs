//! The channel from the engine's thread to one request. The sender never waits, so it counts what is unread.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use super::budget::Account;
use super::refusal::Refusal;
use crate::decode::{Choice, CompactLogprob, Piece};
use crate::engine::Timings;

/// What has happened to one prompt.
pub enum Update {
    Piece {
        choice: usize,
        text: String,
        logprobs: Vec<CompactLogprob>,
    },
    /// The log-probability of the prompt's next token, for an echo.
    Scored(CompactLogprob),
    Finished(Vec<Choice>, Box<Timings>),
}

impl Update {
    /// `None` if the piece has nothing to show.
    pub fn of_piece(Piece { choice, text, compact_logprobs: logprobs, .. }: Piece) -> Option<Self> {
        (!text.is_empty() || !logprobs.is_empty()).then_some(Self::Piece { choice, text, logprobs })
    }

    /// About the bytes that it takes. The text of a finished choice was counted as it grew.
    pub fn memory(&self) -> usize {
        size_of::<Delivery>()
            + match self {
                Self::Piece { text, logprobs, .. } => {
                    text.len() + logprobs.iter().map(CompactLogprob::memory).sum::<usize>()
                }
                Self::Scored(logprob) => logprob.memory(),
                Self::Finished(choices, _) => size_of_val(&choices[..]),
            }
    }
}

/// An update, and the index of the prompt that it is for.
type Delivery = Result<(usize, Update), Refusal>;

struct Link {
    account: Arc<Account>,
    /// A stream's updates are sent on and forgotten. Any others are kept, and so stay on the account.
    streams: bool,
    unread_bytes: AtomicUsize,
}

pub struct Outbox {
    sender: UnboundedSender<Delivery>,
    link: Arc<Link>,
}

/// Dropping it cancels the prompts.
pub struct Inbox {
    receiver: UnboundedReceiver<Delivery>,
    link: Arc<Link>,
    unfinished: usize,
}

pub fn channel(account: &Arc<Account>, prompts: usize, streams: bool) -> (Outbox, Inbox) {
    let (sender, receiver) = unbounded_channel();
    let link = Arc::new(Link { account: Arc::clone(account), streams, unread_bytes: AtomicUsize::new(0) });
    (Outbox { sender, link: Arc::clone(&link) }, Inbox { receiver, link, unfinished: prompts })
}

impl Outbox {
    pub fn send(&self, prompt: usize, update: Update) {
        let bytes = update.memory();
        self.link.account.charge(bytes);
        self.link.unread_bytes.fetch_add(bytes, Relaxed);
        self.sender.send(Ok((prompt, update))).ok();
    }

    pub fn refuse(&self, refusal: Refusal) {
        self.sender.send(Err(refusal)).ok();
    }

    pub fn is_closed(&self) -> bool {
        self.sender.is_closed()
    }

    pub fn streams(&self) -> bool {
        self.link.streams
    }

    pub fn unread_bytes(&self) -> usize {
        self.link.unread_bytes.load(Relaxed)
    }

    pub fn account(&self) -> &Account {
        &self.link.account
    }
}

impl Inbox {
    /// `None` once every prompt is done.
    pub async fn next(&mut self) -> Result<Option<(usize, Update)>, Refusal> {
        if self.unfinished == 0 {
            return Ok(None);
        }
        let (prompt, update) = self.receiver.recv().await.ok_or_else(Refusal::internal)??;
        let bytes = update.memory();
        self.link.unread_bytes.fetch_sub(bytes, Relaxed);
        if self.link.streams {
            self.link.account.refund(bytes);
        }
        self.unfinished -= usize::from(matches!(update, Update::Finished(..)));
        Ok(Some((prompt, update)))
    }

    pub fn has_update(&self) -> bool {
        !self.receiver.is_empty()
    }
}
