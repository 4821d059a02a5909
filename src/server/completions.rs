//! One completion request, from its body to its last chunk.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::body::{Body, to_bytes};
use axum::extract::Request;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use serde_json::Value;
use tokio::sync::OwnedSemaphorePermit;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use super::Shared;
use super::refusal::{Refusal, json_response};
use super::reply::Reply;
use super::request::{Endpoint, Order};
use super::worker::{Delivery, Ticket, Update};
use crate::decode::{Plan, Plugins, Scoring, Strategy};
use crate::encoding::MIB;

const BODY_LIMIT_MIB: usize = 2;
const BODY_PATIENCE: Duration = Duration::from_secs(30);

/// The prompts of one request that are in the engine. Dropping it cancels them.
struct Running {
    updates: UnboundedReceiver<Delivery>,
    unfinished: usize,
}

impl Running {
    /// `strategies` come with the indexes of their prompts.
    fn start(
        shared: &Shared,
        strategies: Vec<(usize, Box<dyn Strategy>)>,
        place: &Arc<OwnedSemaphorePermit>,
        arrived: Instant,
        wants_pieces: bool,
    ) -> Self {
        let ((sender, updates), unfinished) = (unbounded_channel(), strategies.len());
        for (prompt, strategy) in strategies {
            let ticket = Ticket {
                prompt,
                updates: sender.clone(),
                wants_pieces,
                arrived: Some(arrived),
                _place: Arc::clone(place),
            };
            shared.jobs.send((ticket, strategy)).ok();
        }
        Self { updates, unfinished }
    }

    /// `None` once all are done.
    async fn next(&mut self) -> Result<Option<(usize, Update)>, Refusal> {
        if self.unfinished == 0 {
            return Ok(None);
        }
        let delivered = self.updates.recv().await.ok_or_else(Refusal::stopping)??;
        self.unfinished -= usize::from(matches!(delivered.1, Update::Finished(..)));
        Ok(Some(delivered))
    }
}

async fn read_body(request: Request) -> Result<axum::body::Bytes, Refusal> {
    let too_large = || {
        let message = format!("the body is cut short, or larger than the limit of {BODY_LIMIT_MIB} MiB");
        Refusal::new(StatusCode::PAYLOAD_TOO_LARGE, "request_too_large", message)
    };
    let read = tokio::time::timeout(BODY_PATIENCE, to_bytes(request.into_body(), BODY_LIMIT_MIB * MIB)).await;
    read.map_err(|_| Refusal::new(StatusCode::REQUEST_TIMEOUT, "timeout", "the body did not arrive in time"))?
        .map_err(|_| too_large())
}

pub async fn answer(shared: Arc<Shared>, endpoint: Endpoint, request: Request) -> Result<Response, Refusal> {
    let (body, arrived) = (read_body(request).await?, Instant::now());
    let full = |_| Refusal::new(StatusCode::TOO_MANY_REQUESTS, "queue_full", "the queue is full; try again shortly");
    let place = Arc::new(Arc::clone(&shared.places).try_acquire_owned().map_err(full)?);

    // Splitting a long text and compiling a schema take too long for the thread that serves every connection.
    let (context, held) = (Arc::clone(&shared), Arc::clone(&place));
    let prepared = tokio::task::spawn_blocking(move || {
        let order = Order::parse(endpoint, &body, &context.runtime, &context.names)?;
        let strategies =
            order.plans.iter().map(|plan| plan.strategy(Plugins::default())).collect::<Result<Vec<_>, _>>()?;
        drop(held);
        Ok::<_, Refusal>((order, strategies))
    });
    let (order, strategies) = prepared.await.map_err(|_| Refusal::stopping())??;
    let mut reply = Reply::new(order, &shared.names[0], &shared.fingerprint);

    let mut scoring = Running::start(&shared, scorings(reply.order()), &place, arrived, false);
    while let Some((prompt, update)) = scoring.next().await? {
        if let Update::Scored(_) = update {
            reply.take(prompt, update);
        }
    }
    let &Order { generates, streams, .. } = reply.order();
    let strategies = strategies.into_iter().enumerate().filter(|_| generates).collect();
    let mut running = Running::start(&shared, strategies, &place, arrived, streams);
    drop(place);

    // A stream starts only with its first chunk, so that an early failure still has its status.
    let mut chunks = if generates { Vec::new() } else { reply.end_without_output() };
    while chunks.is_empty()
        && let Some((prompt, update)) = running.next().await?
    {
        chunks = reply.take(prompt, update);
    }
    if !streams {
        return Ok(json_response(StatusCode::OK, &reply.end().unwrap_or_default()));
    }
    let rest = stream::unfold(Some((running, reply)), async |state| {
        let (mut running, mut reply) = state?;
        loop {
            return Some(match running.next().await {
                Ok(Some((prompt, update))) => match events(reply.take(prompt, update)) {
                    text if text.is_empty() => continue,
                    text => (text, Some((running, reply))),
                },
                Ok(None) => (events(reply.end()) + "data: [DONE]\n\n", None),
                Err(refusal) => (events([refusal.body()]), None),
            });
        }
    });
    let all = stream::iter([events(chunks)]).chain(rest).map(Ok::<_, Infallible>);
    let headers = [(header::CONTENT_TYPE, "text/event-stream"), (header::CACHE_CONTROL, "no-cache")];
    Ok((headers, Body::from_stream(all)).into_response())
}

fn events(chunks: impl IntoIterator<Item = Value>) -> String {
    chunks.into_iter().map(|chunk| format!("data: {chunk}\n\n")).collect()
}

/// For an echo with log-probabilities.
fn scorings(order: &Order) -> Vec<(usize, Box<dyn Strategy>)> {
    let plans = order.plans.iter().enumerate().filter(|(_, plan)| order.echoes.is_some() && plan.prompt.len() > 1);
    let scoring = |(prompt, plan): (usize, &Arc<Plan>)| {
        let scoring = Scoring::new(plan.language.isa, plan.prompt.clone(), 1, false);
        Some((prompt, Box::new(scoring.describing(&plan.language, plan.settings.logprobs?)) as Box<dyn Strategy>))
    };
    plans.filter_map(scoring).collect()
}
