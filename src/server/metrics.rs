//! What `/metrics` reports.

use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

pub const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub struct Metrics {
    pub responses: Family<[(&'static str, u16); 1], Counter>,
    pub waiting: Gauge,
    pub running: Gauge,
    pub paused: Gauge,
    pub steps: Counter,
    pub request_bytes: Gauge,
    pub prompt_tokens: Counter,
    pub cached_tokens: Counter,
    pub generated_tokens: Counter,
    pub first_token: Histogram,
    pub cache_bytes: Gauge,
    registry: Registry,
}

impl Metrics {
    pub fn new(cache_budget: usize) -> Self {
        let mut registry = Registry::with_prefix("nextok");
        macro_rules! registered {
            ($name:literal, $help:literal $(, $metric:expr)?) => {{
                let metric = registered!(@ $($metric)?);
                registry.register($name, $help, Clone::clone(&metric));
                metric
            }};
            (@) => { Default::default() };
            (@ $metric:expr) => { $metric };
        }
        let budget: Gauge = registered!("kv_cache_budget_bytes", "The most that the KV cache may hold");
        budget.set(cache_budget.try_into().unwrap_or(i64::MAX));
        Self {
            responses: registered!("responses", "Responses by HTTP status"),
            waiting: registered!("queue_depth", "Prompts that wait for a place in the batch"),
            running: registered!("running_prompts", "Prompts in the batch"),
            paused: registered!("paused_streams", "Streams that wait for their clients to read"),
            steps: registered!("steps", "Forward passes of the model"),
            request_bytes: registered!("request_memory_bytes", "What requests hold outside the KV cache"),
            prompt_tokens: registered!("prompt_tokens", "Tokens of finished prompts that were computed"),
            cached_tokens: registered!(
                "cached_prompt_tokens",
                "Tokens of finished prompts that were found in the cache"
            ),
            generated_tokens: registered!("generated_tokens", "Tokens generated"),
            first_token: registered!(
                "time_to_first_token_seconds",
                "From a request's arrival to its first token",
                Histogram::new(exponential_buckets(0.005, 2.0, 15))
            ),
            cache_bytes: registered!("kv_cache_used_bytes", "The KV cache that running prompts hold"),
            registry,
        }
    }

    pub fn text(&self) -> String {
        let mut text = String::new();
        encode(&mut text, &self.registry).expect("a string takes any text");
        text
    }
}
