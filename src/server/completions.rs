//! One completion request, from its body to its last chunk.

use std::sync::Arc;
use std::time::Instant;

use axum::body::Body;
use axum::extract::Request;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use futures_util::{Stream, StreamExt, TryStreamExt, stream};

use super::body::{self, CHUNK_BYTES};
use super::budget::Account;
use super::channel::{Inbox, channel};
use super::job::{Job, Task};
use super::lanes::Lane;
use super::log::Entry;
use super::socket::Activity;
use super::{Endpoint, Shared, memory};
use crate::Prepared;
use crate::openai::lazy_json::Fragments;
use crate::openai::refusal::{JSON_HEADER, Refusal};
use crate::openai::reply::{Reply, Stamp, now, server_sent_event};
use crate::openai::request::Order;

pub async fn answer(shared: Arc<Shared>, endpoint: Endpoint, request: Request) -> Result<Response, Refusal> {
    let activity = request.extensions().get::<Arc<Activity>>().cloned();
    let entry = request.extensions().get::<Arc<Entry>>().cloned().ok_or_else(Refusal::internal)?;
    let account = shared.budget.open_account();
    let body = body::read(request.into_body(), &account, shared.client_timeout).await?;
    let arrived = Instant::now();
    let full = |_| Refusal::new(StatusCode::TOO_MANY_REQUESTS, "queue_full", "the queue is full; try again shortly");
    let permit = Arc::new(Arc::clone(&shared.permits).try_acquire_owned().map_err(full)?);
    let busy = activity.map(Activity::busy);
    let (order, mut reply) = prepare(&shared, endpoint, body, &account).await?;
    entry.facts.lock().prompt_tokens = Some(order.prompt_tokens());

    let start = |tasks: Vec<(usize, Task)>, streams| {
        let (outbox, inbox) = channel(&account, tasks.len(), streams);
        if !tasks.is_empty() {
            let mut job = Job::new(tasks, outbox);
            job.permit = Some(Arc::clone(&permit));
            job.arrived = Some(arrived);
            job.log = Some(Arc::clone(&entry));
            shared.jobs.send(job).ok();
        }
        inbox
    };
    let prompts = || order.prompts.iter().cloned().enumerate();
    let echoes_logprobs = order.echoes.is_some() && order.prompts[0].settings().logprobs.is_some();
    let scored = prompts().filter(|(_, request)| echoes_logprobs && request.prompt().len() > 1);
    let mut scores = start(scored.map(|(prompt, request)| (prompt, Task::Score(request))).collect(), false);
    while let Some((prompt, event)) = scores.next().await? {
        reply.take(prompt, event);
    }
    let generated = prompts().filter(|_| order.generates).map(|(prompt, request)| (prompt, Task::Generate(request)));
    let mut inbox = start(generated.collect(), order.streams);
    drop(permit);

    // A stream starts only with its first chunk, so that an early failure still has its status.
    let mut first_events = if order.generates { None } else { reply.end_without_output() };
    while first_events.is_none()
        && let Some((prompt, event)) = inbox.next().await?
    {
        first_events = reply.take(prompt, event);
    }
    let lane = shared.lanes.writing.clone();
    if !order.streams {
        return whole_response(reply, lane, (account, busy, entry)).await;
    }
    let events = stream::iter(first_events).chain(later_events(inbox, reply));
    let chunks = events.flat_map(move |events| body::chunks(events, lane.clone()));
    let headers = [(header::CONTENT_TYPE, "text/event-stream"), (header::CACHE_CONTROL, "no-cache")];
    Ok((headers, body::sending(chunks, (account, busy, entry))).into_response())
}

/// Splits the prompts into tokens and compiles any grammar. The account is refunded for the body, and charged for
/// the prepared prompts.
async fn prepare(
    shared: &Arc<Shared>,
    endpoint: Endpoint,
    body: Vec<u8>,
    account: &Arc<Account>,
) -> Result<(Arc<Order>, Reply), Refusal> {
    let lane = shared.lanes.for_body(&body);
    let (server, account) = (Arc::clone(shared), Arc::clone(account));
    let parsing = lane.run(move || {
        let order = Arc::new(Order::parse(endpoint, &body, &server.served)?);
        account.refund(body.capacity());
        account.admit(memory::of_order(&order))?;
        let stamp = Stamp {
            id: rand::random(),
            created: now(),
            model: &server.served.names[0],
            fingerprint: &server.fingerprint,
        };
        Ok::<_, Refusal>((Reply::new(&order, &server.served.model, stamp), order))
    });
    let (reply, order) = parsing.await??;
    // The prompts of one request share their grammar, so only compiling the first takes time.
    if memory::of_grammar(&order.prompts[0]) > 0 {
        let order = Arc::clone(&order);
        shared.lanes.grammars.run(move || order.prompts.iter().try_for_each(Prepared::compile)).await??;
    }
    Ok((order, reply))
}

/// A long response is written twice: once to learn its length, and again as its client reads it.
async fn whole_response(reply: Reply, lane: Lane, held: impl Send + 'static) -> Result<Response, Refusal> {
    let text = reply.response();
    let (start, rest) = lane.run(|| text.write(CHUNK_BYTES)).await?;
    let Some(rest) = rest else { return Ok((JSON_HEADER, Body::from(start)).into_response()) };
    let add = |length, chunk: String| std::future::ready(Ok(length + chunk.len()));
    let length = body::chunks(rest, lane.clone()).try_fold(start.len(), add).await?;
    let body = body::sending(body::chunks(reply.response(), lane), held);
    Ok((JSON_HEADER, [(header::CONTENT_LENGTH, length)], body).into_response())
}

/// The rest of a stream. Each item has all that is ready to send, up to about a chunk.
fn later_events(inbox: Inbox, reply: Reply) -> impl Stream<Item = Fragments> + Send {
    stream::unfold(Some((inbox, reply)), async |state| {
        let (mut inbox, mut reply) = state?;
        let mut events = Vec::new();
        let mut taken_bytes = 0;
        let last = loop {
            match inbox.next().await {
                Ok(Some((prompt, event))) => {
                    taken_bytes += memory::of_event(&event);
                    events.extend(reply.take(prompt, event));
                }
                Ok(None) => break Some(reply.last_events()),
                Err(refusal) => break Some(server_sent_event(Fragments::value(refusal.body()))),
            }
            if taken_bytes >= CHUNK_BYTES || !inbox.has_event() {
                break None;
            }
        };
        let state = last.is_none().then_some((inbox, reply));
        Some((Fragments::join(events.into_iter().chain(last)), state))
    })
}
