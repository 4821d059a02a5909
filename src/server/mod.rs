//! An HTTP server that speaks OpenAI's protocol. One thread serves the connections, and one runs the engine.

mod completions;
mod fields;
mod guard;
mod logprobs;
mod metrics;
mod refusal;
mod reply;
pub mod request;
mod routes;
mod worker;

use std::net::TcpListener;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use axum::serve::ListenerExt;
use futures_util::future::{Either, select};
pub use guard::Guard;
use metrics::Metrics;
use routes::routes;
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
