//! One line for each request, written when it is over. A line has no prompt, no header and no query.

use std::sync::Arc;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::Response;
use parking_lot::Mutex;

use crate::openai::refusal::Refusal;

/// Beyond this many unwritten lines, new ones are dropped: the server must not wait for whoever reads its log.
const BACKLOG_LINES: usize = 4096;
/// The status that nginx logs for a client that left before it had any answer.
const CLIENT_LEFT: u16 = 499;

#[derive(Clone)]
pub struct Log(SyncSender<String>);

impl Log {
    /// The thread calls `write` for each line, and ends once the log and all its entries are dropped.
    pub fn start(write: fn(&str)) -> std::io::Result<(Self, JoinHandle<()>)> {
        let (sender, lines) = sync_channel::<String>(BACKLOG_LINES);
        let thread = std::thread::Builder::new().spawn(move || lines.iter().for_each(|line| write(&line)))?;
        Ok((Self(sender), thread))
    }
}

/// A request's line. Its handler, its answer and its job each hold it, and the last to let go writes it.
pub struct Entry {
    log: Log,
    route: String,
    arrived: Instant,
    pub facts: Mutex<Facts>,
}

#[derive(Default)]
pub struct Facts {
    status: Option<u16>,
    pub prompt_tokens: Option<usize>,
    pub cached_tokens: usize,
    pub completion_tokens: usize,
    first_token: Option<Duration>,
    /// Why it was refused, or why its answer is incomplete.
    pub reason: Option<String>,
}

impl Entry {
    pub fn add_tokens(&self, count: usize) {
        let mut facts = self.facts.lock();
        facts.first_token.get_or_insert_with(|| self.arrived.elapsed());
        facts.completion_tokens += count;
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        let Facts { status, prompt_tokens, cached_tokens, completion_tokens, first_token, reason } =
            self.facts.get_mut();
        let now = chrono::Local::now().format("%Y-%m-%dT%H:%M:%S%:z");
        let fields = [
            Some(format!("{now} {} {}", self.route, status.unwrap_or(CLIENT_LEFT))),
            prompt_tokens.map(|prompt| {
                format!("prompt_tokens={prompt} cached_tokens={cached_tokens} completion_tokens={completion_tokens}")
            }),
            first_token.map(|wait| format!("first_token_ms={}", wait.as_millis())),
            Some(format!("total_ms={}", self.arrived.elapsed().as_millis())),
            reason.as_ref().map(|reason| format!("reason={reason:?}")),
        ];
        self.log.0.try_send(Vec::from_iter(fields.into_iter().flatten()).join(" ")).ok();
    }
}

/// Gives each request its [`Entry`]. The query is left out, since some clients put their key there.
pub async fn record(State(log): State<Log>, mut request: Request, next: Next) -> Response {
    let route = format!("{:.20} {:.100}", request.method().as_str(), request.uri().path());
    let entry = Arc::new(Entry { log, route, arrived: Instant::now(), facts: Mutex::default() });
    request.extensions_mut().insert(Arc::clone(&entry));
    let response = next.run(request).await;
    let mut facts = entry.facts.lock();
    facts.status = Some(response.status().as_u16());
    if let Some(refusal) = response.extensions().get::<Refusal>() {
        facts.reason = Some(refusal.reason());
    }
    response
}
