//! Reads a request's body within the limits, and writes an answer's a chunk at a time.

use std::time::Duration;

use axum::body::Body;
use axum::http::StatusCode;
use futures_util::{Stream, StreamExt, stream};

use super::budget::Account;
use super::lanes::Lane;
use crate::encoding::MIB;
use crate::openai::lazy_json::Fragments;
use crate::openai::refusal::Refusal;

const BODY_LIMIT_MIB: usize = 2;
/// About as much of an answer as is written at one time.
pub const CHUNK_BYTES: usize = 32 << 10;

/// Charges the body's capacity to `account`.
pub async fn read(body: Body, account: &Account, timeout: Duration) -> Result<Vec<u8>, Refusal> {
    let too_large = || {
        let message = format!("the body is cut short, or larger than the limit of {BODY_LIMIT_MIB} MiB");
        Refusal::new(StatusCode::PAYLOAD_TOO_LARGE, "request_too_large", message)
    };
    let reading = async {
        let mut chunks = body.into_data_stream();
        let mut kept = Ok(Vec::new());
        let mut length = 0;
        // A body that the budget refuses is still read to its end, or its client would not get to hear why.
        while let Some(chunk) = chunks.next().await {
            let chunk = chunk.map_err(|_| too_large())?;
            length += chunk.len();
            if length > BODY_LIMIT_MIB * MIB {
                return Err(too_large());
            }
            kept = kept.and_then(|mut bytes: Vec<u8>| {
                let capacity = length.next_power_of_two();
                account.admit(capacity.saturating_sub(bytes.capacity()))?;
                bytes.reserve_exact(capacity - bytes.len());
                bytes.extend_from_slice(&chunk);
                Ok(bytes)
            });
        }
        kept
    };
    let late = |_| Refusal::new(StatusCode::REQUEST_TIMEOUT, "timeout", "the body did not arrive in time");
    tokio::time::timeout(timeout, reading).await.map_err(late)?
}

/// Each chunk is written in `lane` when it is asked for, so a client that stops reading stops the writing.
pub fn chunks(text: Fragments, lane: Lane) -> impl Stream<Item = Result<String, Refusal>> + Send {
    stream::try_unfold((Some(text), lane), |(text, lane)| async move {
        let Some(text) = text else { return Ok(None) };
        let (chunk, rest) = lane.run(|| text.write(CHUNK_BYTES)).await?;
        Ok(Some((chunk, (rest, lane))))
    })
}

/// `held` is dropped when the body is: once it is sent, or its client has gone.
pub fn sending(
    chunks: impl Stream<Item = Result<String, Refusal>> + Send + 'static,
    held: impl Send + 'static,
) -> Body {
    Body::from_stream(chunks.map(move |chunk| {
        let _held = &held;
        chunk.map_err(|_| "the answer could not be written")
    }))
}
