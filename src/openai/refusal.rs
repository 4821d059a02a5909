//! An error as OpenAI's clients expect it.

use std::fmt::Display;

use axum::http::{HeaderName, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use crate::option_names::is_option;
use crate::wording::in_backquotes;
use crate::{Cause, Error, ErrorKind};

#[derive(Debug, Clone)]
pub struct Refusal {
    status: StatusCode,
    code: Option<&'static str>,
    /// The request's field that is at fault.
    param: Option<String>,
    pub(super) message: String,
}

impl Refusal {
    pub fn new(status: StatusCode, code: &'static str, message: impl Into<String>) -> Self {
        Self { status, code: Some(code), param: None, message: message.into() }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self { status: StatusCode::BAD_REQUEST, code: None, param: None, message: message.into() }
    }

    /// A request whose field `name` is at fault. `complaint` follows the name.
    pub fn of_field(name: &str, complaint: impl Display) -> Self {
        Self { param: Some(name.into()), ..Self::invalid(format!("{} {complaint}", in_backquotes(name))) }
    }

    pub fn with_code(self, status: StatusCode, code: &'static str) -> Self {
        Self { status, code: Some(code), ..self }
    }

    /// For a panic, whose message is on the server's standard error.
    pub fn internal() -> Self {
        let message = "the server met an internal error, which its log describes; try again";
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, "internal_error", message)
    }

    /// For a forward pass that failed.
    pub fn device_failed(why: &Error) -> Self {
        let code = if why.kind() == ErrorKind::Memory { "out_of_memory" } else { "device_failed" };
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, code, why.with_bare_options())
    }

    /// The message for a log. It may name a field or a tool, but any text that it quotes from the request comes after a
    /// colon or in double quotes, and is left out.
    pub fn reason(&self) -> String {
        let own_words = self.message.split([':', '"']).next().unwrap_or_default();
        format!("{:.200}", own_words.trim_end())
    }

    pub fn body(&self) -> Value {
        let kind = match self.status {
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        };
        json!({"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}})
    }
}

/// OpenAI's name for one of our options.
fn field_name(option: &str) -> &str {
    match option {
        "samples" => "n",
        "template_arg" => "chat_template_kwargs",
        _ => option,
    }
}

impl From<Error> for Refusal {
    fn from(why: Error) -> Self {
        match (why.kind(), why.known_cause()) {
            (_, Some(Cause::ModelGaveNoNumber)) => {
                Self::new(StatusCode::INTERNAL_SERVER_ERROR, "model_failed", why.with_bare_options())
            }
            (_, Some(Cause::PromptPastContext)) => {
                Self::new(StatusCode::BAD_REQUEST, "context_length_exceeded", why.with_bare_options())
            }
            // The message would name the server's files.
            (ErrorKind::Model | ErrorKind::Io, _) => {
                let message = "this model has no working chat template for `messages`; use /v1/completions";
                Self { param: Some("messages".into()), ..Self::invalid(message) }
            }
            _ => Self {
                // An option such as `cache_size` is the server's own, and no field of a request.
                param: why.options().next().filter(|&option| is_option(option)).map(|option| field_name(option).into()),
                ..Self::invalid(why.spelled(|option| in_backquotes(field_name(option))))
            },
        }
    }
}

pub const JSON_HEADER: [(HeaderName, &str); 1] = [(header::CONTENT_TYPE, "application/json")];

pub fn json_response(status: StatusCode, body: &Value) -> Response {
    (status, JSON_HEADER, body.to_string()).into_response()
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let mut response = json_response(self.status, &self.body());
        response.headers_mut().extend(match self.status {
            StatusCode::TOO_MANY_REQUESTS => Some((header::RETRY_AFTER, 1.into())),
            StatusCode::UNAUTHORIZED => Some((header::WWW_AUTHENTICATE, header::HeaderValue::from_static("Bearer"))),
            _ => None,
        });
        response.extensions_mut().insert(self);
        response
    }
}
