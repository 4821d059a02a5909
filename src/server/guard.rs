//! Who may call: checks the API key, and the Host and Origin headers against DNS rebinding and cross-site requests.

use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};

use crate::openai::refusal::Refusal;

pub struct Guard {
    /// Hashes are compared in constant time, and hide the key's length.
    key: Option<blake3::Hash>,
    hosts: Vec<String>,
    origins: Vec<String>,
    /// DNS rebinding needs a host name, so a server that is not bound to loopback accepts any IP address as its Host.
    accepts_any_address: bool,
}

impl Guard {
    pub fn new(key: Option<&str>, hosts: &[String], origins: &[String], bound: IpAddr) -> Self {
        Self {
            key: key.map(|key| blake3::hash(key.as_bytes())),
            hosts: hosts.iter().map(|host| host_name(host).unwrap_or_else(|| host.clone())).collect(),
            origins: origins.iter().map(|origin| origin.trim_end_matches('/').to_lowercase()).collect(),
            accepts_any_address: !bound.is_loopback(),
        }
    }

    fn check_site(&self, headers: &HeaderMap) -> Result<(), Refusal> {
        let text = |name| headers.get(name).map(|value| String::from_utf8_lossy(value.as_bytes()).to_lowercase());
        let lists = |list: &[String], name: &str| list.iter().any(|allowed| allowed == name || allowed == "*");
        let host = text(header::HOST).unwrap_or("localhost".into());
        let is_ours = host_name(&host).is_some_and(|name| {
            let address = name.trim_matches(['[', ']']).parse::<IpAddr>();
            address.is_ok_and(|address| address.is_loopback() || self.accepts_any_address)
                || name == "localhost"
                || lists(&self.hosts, &name)
        });
        if !is_ours {
            let message = "the Host header does not name this server; start it with --allow-host to add a name";
            return Err(Refusal::new(StatusCode::FORBIDDEN, "host_not_allowed", message));
        }
        if text(header::ORIGIN)
            .is_some_and(|origin| origin != format!("http://{host}") && !lists(&self.origins, &origin))
        {
            let message = "pages from this Origin may not call the server; start it with --allow-origin to let them";
            return Err(Refusal::new(StatusCode::FORBIDDEN, "origin_not_allowed", message));
        }
        Ok(())
    }

    fn has_key(&self, headers: &HeaderMap) -> bool {
        let given = headers.get(header::AUTHORIZATION).and_then(|value| value.as_bytes().split_at_checked(7));
        let given = given.filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"bearer "));
        self.key.is_none() || self.key == given.map(|(_, key)| blake3::hash(key.trim_ascii()))
    }
}

fn host_name(host: &str) -> Option<String> {
    Some(host.parse::<Authority>().ok().filter(|_| !host.contains('@'))?.host().to_lowercase())
}

pub async fn admit(State(guard): State<Arc<Guard>>, request: Request, next: Next) -> Response {
    if let Err(refusal) = guard.check_site(request.headers()) {
        return refusal.into_response();
    }
    let [origin, wanted] =
        [header::ORIGIN, header::ACCESS_CONTROL_REQUEST_HEADERS].map(|name| request.headers().get(name).cloned());
    let mut response = if request.method() == Method::OPTIONS {
        (StatusCode::NO_CONTENT, [(header::ACCESS_CONTROL_ALLOW_METHODS, "GET, POST")]).into_response()
    } else if request.uri().path() == "/health" || guard.has_key(request.headers()) {
        next.run(request).await
    } else {
        let message = "the API key is missing or wrong; send it as 'Authorization: Bearer KEY'";
        Refusal::new(StatusCode::UNAUTHORIZED, "invalid_api_key", message).into_response()
    };
    let headers = response.headers_mut();
    headers.insert(header::VARY, HeaderValue::from_static("Origin"));
    headers.extend(origin.map(|origin| (header::ACCESS_CONTROL_ALLOW_ORIGIN, origin)));
    headers.extend(wanted.map(|wanted| (header::ACCESS_CONTROL_ALLOW_HEADERS, wanted)));
    response
}
