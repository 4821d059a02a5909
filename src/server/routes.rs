//! The routes, and the answers of those that need no engine.

use std::sync::Arc;

use axum::Router;
use axum::extract::{Path, Request, State};
use axum::http::{StatusCode, header};
use axum::middleware::{from_fn_with_state, map_response_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use serde_json::{Value, json};

use super::log::{self, Log};
use super::{Endpoint, Guard, Shared, completions, guard, metrics, tokens};
use crate::openai::refusal::{Refusal, json_response};
use crate::openai::tokens::{detokenize, tokenize};

type Context = State<Arc<Shared>>;

pub(super) fn routes(shared: Arc<Shared>, guard: Guard, log: Log) -> Router {
    let completing =
        |endpoint| post(move |State(shared): Context, request: Request| completions::answer(shared, endpoint, request));
    let converting = |convert: tokens::Convert| {
        post(move |State(shared): Context, request: Request| tokens::answer(shared, convert, request))
    };
    let not_found = async || {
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
            "completions, /tokenize and /detokenize take POST, and the other routes GET",
        )
    };
    Router::new()
        .route("/v1/completions", completing(Endpoint::Completions))
        .route("/v1/chat/completions", completing(Endpoint::Chat))
        .route("/tokenize", converting(tokenize))
        .route("/detokenize", converting(detokenize))
        .route("/v1/models", get(list_models))
        .route("/v1/models/{*name}", get(show_model))
        .route("/health", get(health))
        .route("/metrics", get(show_metrics))
        .fallback(not_found)
        .method_not_allowed_fallback(wrong_method)
        .layer(from_fn_with_state(Arc::new(guard), guard::admit))
        .layer(map_response_with_state(Arc::clone(&shared), count_response))
        .layer(from_fn_with_state(log, log::record))
        .with_state(shared)
}

async fn count_response(State(shared): Context, response: Response) -> Response {
    shared.metrics.responses.get_or_create(&[("status", response.status().as_u16())]).inc();
    response
}

fn model_object(shared: &Shared) -> Value {
    json!({
        "id": shared.served.names[0], "object": "model", "created": shared.started, "owned_by": "nextok",
        "context_length": shared.served.model.context_length(),
    })
}

async fn list_models(State(shared): Context) -> Response {
    json_response(StatusCode::OK, &json!({"object": "list", "data": [model_object(&shared)]}))
}

async fn show_model(State(shared): Context, Path(name): Path<String>) -> Result<Response, Refusal> {
    shared.served.check_name(&name).map(|()| json_response(StatusCode::OK, &model_object(&shared)))
}

async fn show_metrics(State(shared): Context) -> impl IntoResponse {
    shared.metrics.request_bytes.set(shared.budget.used() as i64);
    ([(header::CONTENT_TYPE, metrics::CONTENT_TYPE)], shared.metrics.text())
}

/// The process exits if the engine stops, so a server that answers is healthy.
async fn health() -> Response {
    json_response(StatusCode::OK, &json!({"status": "ok"}))
}
