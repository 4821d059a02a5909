//! An HTTP server that speaks OpenAI's protocol. One thread serves the connections, and one runs the engine.

mod completions;
mod guard;
mod metrics;
mod refusal;
mod reply;
pub mod request;
mod worker;

use std::net::TcpListener;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use axum::Router;
use axum::extract::{Path, Request, State};
use axum::http::{StatusCode, header};
use axum::middleware::{from_fn_with_state, map_response_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::serve::ListenerExt;
use futures_util::future::{Either, select};
pub use guard::Guard;
use metrics::Metrics;
use refusal::{Refusal, json_response};
use request::{Endpoint, check_model};
use serde_json::{Value, json};
use tokio::sync::Semaphore;

use crate::api::runtime::Runtime;
use crate::checkpoint::catalog::presets;
use crate::error::{Result, fault};

/// Threads that split prompts and compile schemas.
const PREPARING_THREADS: usize = 4;

pub struct Server {
    pub runtime: Runtime,
    /// The name that the model was loaded by.
    pub model: String,
    pub listener: TcpListener,
    pub guard: Guard,
    pub batch_size: usize,
    /// Requests that may wait beyond the batch.
    pub queue: usize,
    /// How long the requests in flight may take once it is told to stop.
    pub grace: Duration,
}

struct Shared {
    runtime: Arc<Runtime>,
    /// That `model` may have. The first is the one that is reported.
    names: Vec<String>,
    fingerprint: String,
    started: u64,
    jobs: mpsc::Sender<worker::Job>,
    places: Arc<Semaphore>,
    metrics: Arc<Metrics>,
    engine_thread: std::thread::JoinHandle<()>,
}

type Context = State<Arc<Shared>>;

impl Server {
    /// Serves until `must_stop` says so. False if requests were cut off at the deadline.
    pub fn run(self, must_stop: impl Fn() -> bool + Clone + Send + 'static) -> Result<bool> {
        let Self { runtime, model, listener, guard, batch_size, queue, grace } = self;
        let failed = |why: std::io::Error| fault!(Io, "cannot serve: {why}");
        let (made_by, (jobs, inbox)) = (runtime.provenance()?, mpsc::channel());
        let (metrics, runtime) = (Arc::new(Metrics::new(runtime.cache_bytes)), Arc::new(runtime));
        let own = (Arc::clone(&runtime), Arc::clone(&metrics));
        let engine_thread = std::thread::Builder::new().spawn(move || worker::run(&own.0, batch_size, &inbox, &own.1));
        let preset = presets().into_iter().find(|preset| preset.repository == made_by.model).map(|preset| preset.name);
        let shared = Arc::new(Shared {
            fingerprint: format!(
                "nextok-{}-{:.12}-{}-{}",
                env!("CARGO_PKG_VERSION"),
                made_by.checkpoint,
                made_by.weights,
                made_by.device
            ),
            names: [made_by.model, model].into_iter().chain(preset).collect(),
            started: reply::now(),
            places: Arc::new(Semaphore::new(batch_size + queue)),
            engine_thread: engine_thread.map_err(failed)?,
            runtime,
            jobs,
            metrics,
        });

        let serve = async {
            listener.set_nonblocking(true)?;
            let listener =
                tokio::net::TcpListener::from_std(listener)?.tap_io(|connection| _ = connection.set_nodelay(true));
            let serving = axum::serve(listener, routes(shared, guard)).with_graceful_shutdown(until(must_stop.clone()));
            let deadline = async {
                until(must_stop).await;
                tokio::time::sleep(grace).await;
            };
            match select(Box::pin(serving.into_future()), Box::pin(deadline)).await {
                Either::Left((served, _)) => served.map(|()| true),
                Either::Right(_) => Ok(false),
            }
        };
        let threads =
            tokio::runtime::Builder::new_current_thread().max_blocking_threads(PREPARING_THREADS).enable_all().build();
        let threads = threads.map_err(failed)?;
        let outcome = threads.block_on(serve);
        threads.shutdown_background();
        outcome.map_err(failed)
    }
}

async fn until(is_time: impl Fn() -> bool) {
    while !is_time() {
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
}

fn routes(shared: Arc<Shared>, guard: Guard) -> Router {
    let completing =
        |endpoint| post(move |State(shared): Context, request: Request| completions::answer(shared, endpoint, request));
    let lost = async || {
        Refusal::new(
            StatusCode::NOT_FOUND,
            "unknown_url",
            "there is no such route; try POST /v1/completions or /v1/chat/completions",
        )
    };
    let wrong_method = async || {
        Refusal::new(
            StatusCode::METHOD_NOT_ALLOWED,
            "method_not_allowed",
            "completions take POST, and the other routes GET",
        )
    };
    Router::new()
        .route("/v1/completions", completing(Endpoint::Completions))
        .route("/v1/chat/completions", completing(Endpoint::Chat))
        .route("/v1/models", get(list_models))
        .route("/v1/models/{*name}", get(show_model))
        .route("/health", get(health))
        .route(
            "/metrics",
            get(async |State(shared): Context| {
                ([(header::CONTENT_TYPE, metrics::CONTENT_TYPE)], shared.metrics.text())
            }),
        )
        .fallback(lost)
        .method_not_allowed_fallback(wrong_method)
        .layer(from_fn_with_state(Arc::new(guard), guard::admit))
        .layer(map_response_with_state(Arc::clone(&shared), count_response))
        .with_state(shared)
}

async fn count_response(State(shared): Context, response: Response) -> Response {
    shared.metrics.responses.get_or_create(&[("status", response.status().as_u16())]).inc();
    response
}

fn model_object(shared: &Shared) -> Value {
    json!({"id": shared.names[0], "object": "model", "created": shared.started, "owned_by": "nextok", "context_length": shared.runtime.language.context})
}

async fn list_models(State(shared): Context) -> Response {
    json_response(StatusCode::OK, &json!({"object": "list", "data": [model_object(&shared)]}))
}

async fn show_model(State(shared): Context, Path(name): Path<String>) -> Result<Response, Refusal> {
    check_model(&name, &shared.names).map(|()| json_response(StatusCode::OK, &model_object(&shared)))
}

async fn health(State(shared): Context) -> Response {
    match shared.engine_thread.is_finished() {
        true => Refusal::stopping().into_response(),
        false => json_response(StatusCode::OK, &json!({"status": "ok"})),
    }
}
