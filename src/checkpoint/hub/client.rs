//! The requests that the hub is sent: which files a model has, what one of them is, and its bytes.
//!
//! Redirects are followed here and not by `ureq`, because each address decides anew whether the token goes along and
//! which proxy is used.

use std::cell::Cell;
use std::io::Read;
use std::sync::Arc;
use std::time::Duration;

use fluent_uri::UriRef;
use ureq::Agent;
use ureq::http::{self, Method, StatusCode, Uri};
use ureq::tls::{RootCerts, TlsConfig};

use super::failure::{Failure, Refusal};
use super::proxy::{Proxies, port};
use crate::checkpoint::cache::is_commit;
use crate::checkpoint::environment::{self, PUBLIC_HUB};
use crate::checkpoint::files::is_plain_path;

const MOST_REDIRECTS: usize = 10;

type Response = http::Response<ureq::Body>;

pub struct Settings {
    /// Where requests go: the public hub, or a mirror of it.
    pub endpoint: String,
    /// Only this and the endpoint ever get the token. A mirror sends requests for gated files on to here.
    pub public_hub: String,
    pub token: Option<String>,
    /// How long the hub may stay silent.
    pub timeout: Duration,
    pub proxies: Proxies,
}

impl Settings {
    pub(super) fn from_environment() -> Self {
        Self {
            endpoint: environment::endpoint(),
            public_hub: PUBLIC_HUB.into(),
            token: environment::token(),
            timeout: environment::timeout(),
            proxies: Proxies::from_environment(),
        }
    }
}

pub struct Client {
    agent: Agent,
    settings: Settings,
    /// Once set, requests go without the token, since a public model needs none.
    token_was_rejected: Cell<bool>,
}

/// One version of one file.
pub struct Listing {
    pub commit: String,
    /// Its name among the blobs, which is usually a hash of its contents.
    pub etag: String,
    pub size: Option<u64>,
}

/// The files of one commit.
pub struct Contents {
    pub commit: String,
    pub names: Vec<String>,
}

/// A file's bytes as they arrive.
pub struct Body {
    pub bytes: Box<dyn Read>,
    /// Where in the file they start. A server may ignore the range that it was asked for.
    pub start: u64,
    /// Whether they can stop short of the file's end without an error: they are a range, or have no stated length.
    pub may_end_early: bool,
}

struct Request {
    method: Method,
    /// The first byte that is wanted.
    start: u64,
    timeout: Duration,
}

impl Client {
    pub fn new(settings: Settings) -> Self {
        #[allow(deprecated, reason = "it lacks post-quantum key exchange, but aws-lc adds minutes to the first build")]
        let cryptography = Arc::new(rustls::crypto::ring::default_provider());
        let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier);
        let config = Agent::config_builder()
            .tls_config(tls.unversioned_rustls_crypto_provider(cryptography).build())
            .user_agent(concat!("nextok/", env!("CARGO_PKG_VERSION")))
            .accept_encoding("identity")
            .http_status_as_error(false)
            .max_redirects(0)
            .proxy(None);
        Self { agent: config.build().into(), settings, token_was_rejected: Cell::new(false) }
    }

    pub fn token_was_rejected(&self) -> bool {
        self.token_was_rejected.get()
    }

    /// `path` is `owner/name/resolve/revision/file`. A `timeout` can only shorten the usual one.
    pub fn describe(&self, path: &str, timeout: Option<Duration>) -> Result<Listing, Failure> {
        let timeout = timeout.unwrap_or(Duration::MAX).min(self.settings.timeout);
        // A renamed model redirects within the hub. A file that is kept elsewhere is described by its redirect.
        let follows =
            |answer: &Response, target: &Uri| header(answer, "x-linked-etag").is_none() && self.is_hub(target);
        let answer = self.send(&Request { method: Method::HEAD, start: 0, timeout }, path, follows)?;

        let commit = header(&answer, "x-repo-commit").filter(|commit| is_commit(commit));
        let etag = header(&answer, "x-linked-etag").or(header(&answer, "etag"));
        let etag = etag.map(|etag| etag.trim_start_matches("W/").trim_matches('"'));
        let etag = etag.filter(|etag| is_plain_path(etag) && !etag.contains('/'));
        let (commit, etag) = commit.zip(etag).ok_or(Failure::NotAHub)?;
        let length = header(&answer, "content-length").filter(|_| answer.status().is_success());
        let size = header(&answer, "x-linked-size").or(length).and_then(|size| size.parse().ok());
        Ok(Listing { commit: commit.into(), etag: etag.into(), size })
    }

    /// `path` is `api/models/owner/name/revision/revision`.
    pub fn contents(&self, path: &str) -> Result<Contents, Failure> {
        const LIMIT: u64 = 16 << 20;
        let mut body = Vec::new();
        self.read(path, 0)?.bytes.take(LIMIT).read_to_end(&mut body).map_err(ureq::Error::from)?;
        let model: serde_json::Value = serde_json::from_slice(&body).map_err(|_| Failure::NotAHub)?;
        let commit = model["sha"].as_str().filter(|commit| is_commit(commit)).ok_or(Failure::NotAHub)?;
        let names = model["siblings"].as_array().into_iter().flatten().filter_map(|file| file["rfilename"].as_str());
        Ok(Contents {
            commit: commit.into(),
            names: names.filter(|name| is_plain_path(name)).map(String::from).collect(),
        })
    }

    /// The file's bytes from `start` on.
    pub fn read(&self, path: &str, start: u64) -> Result<Body, Failure> {
        let request = Request { method: Method::GET, start, timeout: self.settings.timeout };
        let answer = match self.send(&request, path, |_, _| true) {
            Err(Failure::Refused(Refusal { status: 416, .. })) if start > 0 => return self.read(path, 0),
            answer => answer?,
        };
        let is_range = answer.status() == StatusCode::PARTIAL_CONTENT;
        Ok(Body {
            start: if is_range { start } else { 0 },
            may_end_early: is_range || header(&answer, "content-length").is_none(),
            bytes: Box::new(answer.into_body().into_reader()),
        })
    }

    /// The answer at the end of the redirects that `follows` accepts.
    fn send(
        &self,
        request: &Request,
        path: &str,
        follows: impl Fn(&Response, &Uri) -> bool,
    ) -> Result<Response, Failure> {
        let mut url: Uri = format!("{}/{path}", self.settings.endpoint).parse().map_err(|_| Failure::BadAddress)?;
        let mut token = self.settings.token.as_deref().filter(|_| !self.token_was_rejected());
        for _ in 0..MOST_REDIRECTS {
            // After a redirect to another host the token is dropped for good, even if that host redirects back.
            token = token.filter(|_| self.is_hub(&url));
            let answer = self.send_once(request, &url, token)?;
            match answer.status().as_u16() {
                401 if token.is_some() => {
                    self.token_was_rejected.set(true);
                    token = None;
                }
                status @ 400.. => {
                    return Err(Failure::Refused(Refusal::new(
                        status,
                        answer.headers(),
                        self.settings.token.as_deref(),
                    )));
                }
                300.. => {
                    let target = header(&answer, "location").and_then(|location| resolve(&url, location));
                    match target.ok_or(Failure::NotAHub)? {
                        target if follows(&answer, &target) => url = target,
                        _ => return Ok(answer),
                    }
                }
                _ => return Ok(answer),
            }
        }
        Err(Failure::NotAHub)
    }

    fn send_once(&self, request: &Request, url: &Uri, token: Option<&str>) -> Result<Response, Failure> {
        let mut builder = if request.method == Method::HEAD { self.agent.head(url) } else { self.agent.get(url) };
        if let Some(token) = token {
            builder = builder.header("Authorization", format!("Bearer {token}"));
        }
        if request.start > 0 {
            builder = builder.header("Range", format!("bytes={}-", request.start));
        }
        let timeout = Some(request.timeout);
        let config = builder.config().proxy(self.settings.proxies.for_url(url)?);
        Ok(config.timeout_resolve(timeout).timeout_connect(timeout).timeout_per_read(timeout).build().call()?)
    }

    fn is_hub(&self, url: &Uri) -> bool {
        let origin = |url: &Uri| (url.scheme().cloned(), url.host().map(str::to_ascii_lowercase), port(url));
        let hubs = [&self.settings.endpoint, &self.settings.public_hub];
        hubs.iter().filter_map(|hub| hub.parse().ok()).any(|hub| origin(&hub) == origin(url))
    }
}

fn header<'a>(answer: &'a Response, name: &str) -> Option<&'a str> {
    answer.headers().get(name)?.to_str().ok()
}

/// The address that a redirect's `location` means, which may be relative to `base`.
fn resolve(base: &Uri, location: &str) -> Option<Uri> {
    // Signed addresses can have characters in their query that a strict parser refuses, so it is given no query.
    let location = location.split('#').next()?;
    let (reference, query) = location.split_at(location.find('?').unwrap_or(location.len()));
    let base = base.to_string();
    let base = fluent_uri::Uri::parse(base.split('?').next()?).ok()?;
    let target = UriRef::parse(reference).ok()?.resolve_against(&base).ok()?;
    format!("{target}{query}").parse().ok()
}
