//! An HTTP server that speaks OpenAI's protocol.
//!
//! One thread serves the connections and does nothing slow. One runs the session (`worker`), and a few more read
//! requests and write answers (`lanes`). What a request holds on its way is counted against one `budget`.

mod body;
pub mod budget;
pub mod channel;
mod completions;
mod connections;
mod guard;
pub mod job;
mod lanes;
mod log;
mod memory;
pub mod metrics;
mod routes;
mod socket;
mod tokens;
pub mod worker;

use std::net::TcpListener;
use std::pin::pin;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use budget::Budget;
use connections::Connections;
use futures_util::future::select;
pub use guard::Guard;
use lanes::Lanes;
use log::Log;
use metrics::Metrics;
use routes::routes;
use tokio::sync::Semaphore;
use worker::Worker;

use crate::checkpoint::catalog::presets;
use crate::error::{fail, fault};
use crate::openai::Endpoint;
use crate::openai::reply::now;
use crate::openai::request::Served;
use crate::record::Provenance;
use crate::{Model, PrefixCache, Result, SessionOptions, Think};

pub struct Server {
    pub model: Model,
    /// The name that the model was loaded by.
    pub given_name: String,
    /// Further names. The first is reported in place of the model's own.
    pub aliases: Vec<String>,
    /// For the chat requests that say nothing of thinking.
    pub think: Option<Think>,
    /// Called with a line for each request, on a thread of its own.
    pub write_log: fn(&str),
    pub listener: TcpListener,
    pub guard: Guard,
    pub batch_size: usize,
    /// Requests that may wait beyond the batch.
    pub queue: usize,
    /// The bytes that all requests together may hold outside the KV cache.
    pub request_memory: usize,
    /// How long a client may take to send a body, or may leave its answer unread.
    pub client_timeout: Duration,
    /// How long the requests in flight may take once it is told to stop.
    pub grace: Duration,
}

struct Shared {
    served: Served,
    fingerprint: String,
    started: u64,
    jobs: mpsc::Sender<job::Job>,
    /// One for each request that may run or wait.
    permits: Arc<Semaphore>,
    metrics: Arc<Metrics>,
    budget: Arc<Budget>,
    lanes: Lanes,
    client_timeout: Duration,
}

impl Server {
    /// Serves until `must_stop` says so. False if requests were cut off at the deadline.
    pub fn run(self, must_stop: impl Fn() -> bool) -> Result<bool> {
        let Self { model, given_name, aliases, think, listener, guard, batch_size, queue, client_timeout, .. } = self;
        let failed = |why: std::io::Error| fault!(Io, "cannot serve: {why}");
        let provenance = Provenance::of(&model)?;
        let metrics = Arc::new(Metrics::new(model.cache_size()));
        let budget = Budget::new(self.request_memory);
        let (log, log_thread) = Log::start(self.write_log).map_err(failed)?;

        // One short request may run beside the batch.
        let options = SessionOptions::default().batch_size(batch_size + 1).prefix_cache(PrefixCache::Retained);
        let worker = Worker::new(model.session_with(&options), batch_size, Arc::clone(&budget), Arc::clone(&metrics));
        let (jobs, arrivals) = mpsc::channel();
        let engine_thread = std::thread::Builder::new().spawn(move || worker.run(&arrivals)).map_err(failed)?;

        let preset =
            presets().into_iter().find(|preset| preset.repository == provenance.model).map(|preset| preset.name);
        let (most_connections, most_requests) = connections::limits(batch_size + queue);
        let shared = Arc::new(Shared {
            fingerprint: provenance.fingerprint(),
            served: Served {
                model,
                names: aliases.into_iter().chain([provenance.model, given_name]).chain(preset).collect(),
                think,
            },
            started: now(),
            permits: Arc::new(Semaphore::new(most_requests)),
            lanes: Lanes::new(),
            jobs,
            budget,
            client_timeout,
            metrics,
        });

        let runtime = tokio::runtime::Builder::new_current_thread()
            .max_blocking_threads(shared.lanes.threads())
            .enable_all()
            .build()
            .map_err(failed)?;
        let outcome = runtime.block_on(async {
            listener.set_nonblocking(true).map_err(failed)?;
            let listener = tokio::net::TcpListener::from_std(listener).map_err(failed)?;
            let mut connections = Connections::new(routes(shared, guard, log), most_connections, client_timeout);
            select(pin!(connections.accept(listener)), pin!(until(|| must_stop() || engine_thread.is_finished())))
                .await;
            // The worker recovers from a panic in a step. After any other, a supervisor can only restart the process.
            if engine_thread.is_finished() {
                engine_thread.join().unwrap_or(Ok(()))?;
                fail!(Device, "the engine stopped after an internal error; start the server again");
            }
            Ok(tokio::time::timeout(self.grace, connections.finish()).await.is_ok())
        });
        runtime.shutdown_background();
        // The last lines are still on their way. If nobody reads the log, that must not keep the process from ending.
        let deadline = Instant::now() + Duration::from_secs(1);
        while !log_thread.is_finished() && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(5));
        }
        outcome
    }
}

async fn until(is_time: impl Fn() -> bool) {
    while !is_time() {
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
}
