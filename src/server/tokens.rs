//! One request to turn text into tokens or back, which needs no engine.

use std::sync::Arc;

use axum::extract::Request;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use futures_util::stream;

use super::{Shared, body};
use crate::openai::lazy_json::Fragments;
use crate::openai::refusal::{JSON_HEADER, Refusal};
use crate::openai::request::Served;

/// Makes the answer to a body.
pub type Convert = fn(&[u8], &Served) -> Result<Fragments, Refusal>;

pub async fn answer(shared: Arc<Shared>, convert: Convert, request: Request) -> Result<Response, Refusal> {
    let account = shared.budget.open_account();
    let body = body::read(request.into_body(), &account, shared.client_timeout).await?;
    let (lane, server) = (shared.lanes.for_body(&body), Arc::clone(&shared));
    let (text, _) = lane.run(move || convert(&body, &server.served).map(|json| json.write(usize::MAX))).await??;
    account.admit(text.len())?;
    let length = [(header::CONTENT_LENGTH, text.len())];
    let body = body::sending(stream::iter([Ok(text)]), account);
    Ok((JSON_HEADER, length, body).into_response())
}
