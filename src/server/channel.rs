//! The channel from the session's thread to one request. The sender never waits, so it counts what is unread.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use super::budget::Account;
use super::memory;
use crate::Event;
use crate::openai::refusal::Refusal;

/// An event, and the index of the prompt that it is for.
type Delivery = Result<(usize, Event), Refusal>;

struct Link {
    account: Arc<Account>,
    /// A stream's events are sent on and forgotten. Any others are kept, and so stay on the account.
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
    pub fn send(&self, prompt: usize, event: Event) {
        let bytes = memory::of_event(&event);
        self.link.account.charge(bytes);
        self.link.unread_bytes.fetch_add(bytes, Relaxed);
        self.sender.send(Ok((prompt, event))).ok();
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
    pub async fn next(&mut self) -> Result<Option<(usize, Event)>, Refusal> {
        if self.unfinished == 0 {
            return Ok(None);
        }
        let (prompt, event) = self.receiver.recv().await.ok_or_else(Refusal::internal)??;
        let bytes = memory::of_event(&event);
        self.link.unread_bytes.fetch_sub(bytes, Relaxed);
        if self.link.streams {
            self.link.account.refund(bytes);
        }
        self.unfinished -= usize::from(event.is_last());
        Ok(Some((prompt, event)))
    }

    pub fn has_event(&self) -> bool {
        !self.receiver.is_empty()
    }
}
