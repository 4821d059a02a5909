//! An error as OpenAI's clients expect it.

use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use crate::error::{Cause, Error, ErrorKind};

#[derive(Debug, Clone)]
pub struct Refusal {
    status: StatusCode,
    code: Option<&'static str>,
    /// The first name in backquotes is the field at fault.
    message: String,
}

impl Refusal {
    pub fn new(status: StatusCode, code: &'static str, message: impl Into<String>) -> Self {
        Self { status, code: Some(code), message: message.into() }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self { status: StatusCode::BAD_REQUEST, code: None, message: message.into() }
    }

    /// For a panic, whose message is on the server's standard error.
    pub fn internal() -> Self {
        let message = "the server met an internal error, which its log describes; try again";
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, "internal_error", message)
    }

    /// For a forward pass that failed.
    pub fn device_failed(why: &Error) -> Self {
        let code = if why.kind() == ErrorKind::Memory { "out_of_memory" } else { "device_failed" };
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, code, why.to_string().replace('`', ""))
    }

    pub fn body(&self) -> Value {
        let kind = match self.status {
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        };
        let param = self.message.split('`').nth(1).filter(|name| *name != "cache_size");
        json!({"error": {"message": self.message, "type": kind, "param": param, "code": self.code}})
    }
}

impl From<Error> for Refusal {
    fn from(why: Error) -> Self {
        let message = why.to_string().replace("`samples`", "`n`");
        match (why.kind(), why.known_cause()) {
            (_, Some(Cause::ModelGaveNoNumber)) => {
                Self::new(StatusCode::INTERNAL_SERVER_ERROR, "model_failed", message.replace('`', ""))
            }
            (_, Some(Cause::PromptPastContext)) => {
                Self::new(StatusCode::BAD_REQUEST, "context_length_exceeded", message.replace("`truncate`", "truncate"))
            }
            // The message would name the server's files.
            (ErrorKind::Model | ErrorKind::Io, _) => {
                Self::invalid("this model has no working chat template for `messages`; use /v1/completions")
            }
            _ => Self::invalid(message),
        }
    }
}

pub fn json_response(status: StatusCode, body: &Value) -> Response {
    (status, [(header::CONTENT_TYPE, "application/json")], body.to_string()).into_response()
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let mut response = json_response(self.status, &self.body());
        response.headers_mut().extend(match self.status {
            StatusCode::TOO_MANY_REQUESTS => Some((header::RETRY_AFTER, 1.into())),
            StatusCode::UNAUTHORIZED => Some((header::WWW_AUTHENTICATE, header::HeaderValue::from_static("Bearer"))),
            _ => None,
        });
        response
    }
}
