//! The two requests that the hub is sent: what a file is, and its bytes.

use std::io::{self, Read};
use std::sync::Arc;
use std::time::Duration;

use ureq::config::RedirectAuthHeaders;
use ureq::http::{Response, StatusCode};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::typestate::WithoutBody;
use ureq::{Agent, Body, RequestBuilder};

use crate::checkpoint::cache::is_commit;
use crate::checkpoint::environment::{self, PUBLIC_HUB};
use crate::checkpoint::location::is_plain_path;

const MOST_REDIRECTS: usize = 10;

pub struct Client {
    agent: Agent,
    endpoint: String,
    token: Option<String>,
}

/// One version of one file.
pub struct Listing {
    pub commit: String,
    /// Its name among the blobs, which is usually a hash of its contents.
    pub etag: String,
    pub size: Option<u64>,
}

/// None of these holds a URL or a response's body, in which there may be credentials.
pub enum Trouble {
    Status(StatusCode),
    Silence(Duration),
    Connection(String),
    NotAHub,
    Damaged,
    Disk(io::Error),
}

impl Client {
    pub fn from_environment() -> Self {
        #[allow(deprecated, reason = "it lacks post-quantum key exchange, but aws-lc adds minutes to the first build")]
        let cryptography = Arc::new(rustls::crypto::ring::default_provider());
        let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier);
        let patience = Some(environment::patience());
        let config = Agent::config_builder()
            .tls_config(tls.unversioned_rustls_crypto_provider(cryptography).build())
            .user_agent(concat!("nextok/", env!("CARGO_PKG_VERSION")))
            .accept_encoding("identity")
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .timeout_resolve(patience)
            .timeout_connect(patience)
            .timeout_per_read(patience);
        Self { agent: config.build().into(), endpoint: environment::endpoint(), token: environment::token() }
    }

    fn send(&self, request: RequestBuilder<WithoutBody>) -> Result<Response<Body>, Trouble> {
        let sign = |request: RequestBuilder<_>, token| request.header("Authorization", format!("Bearer {token}"));
        Ok(self.token.iter().fold(request, sign).call()?)
    }

    /// `path` is `owner/name/resolve/revision/file`.
    pub fn describe(&self, path: &str) -> Result<Listing, Trouble> {
        let mut url = format!("{}/{path}", self.endpoint);
        for _ in 0..MOST_REDIRECTS {
            let response = self.send(self.agent.head(&url).config().max_redirects(0).build())?;
            let header = |name: &str| response.headers().get(name)?.to_str().ok();
            let target = header("location").filter(|_| response.status().is_redirection());
            // A renamed model redirects within the hub. A file that is kept elsewhere is described by its redirect.
            match target.filter(|_| header("x-linked-etag").is_none()).and_then(|target| self.within_hub(&url, target))
            {
                Some(next) => url = next,
                None => {
                    let commit = header("x-repo-commit").filter(|commit| is_commit(commit));
                    let etag = header("x-linked-etag").or(header("etag"));
                    let etag = etag.map(|etag| etag.trim_start_matches("W/").trim_matches('"'));
                    let etag = etag.filter(|etag| is_plain_path(etag) && !etag.contains('/'));
                    let size = header("x-linked-size").or(header("content-length").filter(|_| target.is_none()));
                    let (commit, etag) = commit.zip(etag).ok_or(Trouble::NotAHub)?;
                    let size = size.and_then(|size| size.parse().ok());
                    return Ok(Listing { commit: commit.into(), etag: etag.into(), size });
                }
            }
        }
        Err(Trouble::NotAHub)
    }

    /// Where a redirect leads, if the token may go there.
    fn within_hub(&self, from: &str, target: &str) -> Option<String> {
        let origin = |url: &str| url.splitn(4, '/').take(3).collect::<Vec<_>>().join("/");
        let url = if target.starts_with('/') { origin(from) + target } else { target.to_owned() };
        [&origin(&self.endpoint), PUBLIC_HUB].contains(&origin(&url).as_str()).then_some(url)
    }

    /// The bytes from `start` on, and where they really start: a server may ignore the range.
    pub fn read(&self, path: &str, start: u64) -> Result<(impl Read + use<>, u64), Trouble> {
        let mut request = self.agent.get(format!("{}/{path}", self.endpoint));
        if start > 0 {
            request = request.header("Range", format!("bytes={start}-"));
        }
        let response = self.send(request)?;
        let start = if response.status() == StatusCode::PARTIAL_CONTENT { start } else { 0 };
        Ok((response.into_body().into_reader(), start))
    }
}

impl From<ureq::Error> for Trouble {
    fn from(why: ureq::Error) -> Self {
        match why {
            ureq::Error::StatusCode(status) => StatusCode::from_u16(status).map_or(Self::NotAHub, Self::Status),
            ureq::Error::Timeout(_) => Self::Silence(environment::patience()),
            ureq::Error::BadUri(_) | ureq::Error::Http(_) => {
                Self::Connection("HF_ENDPOINT is no address, or HF_TOKEN no token".into())
            }
            ureq::Error::Io(why) => Self::Connection(why.to_string()),
            other => Self::Connection(other.to_string()),
        }
    }
}

impl Trouble {
    /// Whether to try again at once.
    pub fn may_pass(&self) -> bool {
        match self {
            Self::Status(status) => status.is_server_error(),
            Self::Connection(_) | Self::Damaged => true,
            Self::Silence(_) | Self::NotAHub | Self::Disk(_) => false,
        }
    }

    pub fn advice(&self) -> String {
        match self {
            Self::Status(StatusCode::UNAUTHORIZED) => {
                "the hub asks for a login (401). Check the spelling; for a private or gated model, set HF_TOKEN".into()
            }
            Self::Status(StatusCode::FORBIDDEN) => {
                "the hub denies access (403). Check the spelling, and accept the model's terms with HF_TOKEN's account"
                    .into()
            }
            Self::Status(StatusCode::TOO_MANY_REQUESTS) => {
                "too many requests (429). Wait a few minutes, or set HF_TOKEN".into()
            }
            Self::Status(status) => format!("the hub answered {status}. Try again later"),
            Self::Silence(patience) => format!(
                "the hub sent nothing for {patience:?}. Check the network and run this again, \
                 or raise HF_HUB_DOWNLOAD_TIMEOUT"
            ),
            Self::Connection(cause) => {
                format!(
                    "the connection to the hub failed ({cause}). Check the network and HF_ENDPOINT, and run this again"
                )
            }
            Self::NotAHub => "the answer names no commit or no file, so it is not a hub's. Check HF_ENDPOINT".into(),
            Self::Damaged => {
                "it arrived damaged and was thrown away. Check any proxy or HF_ENDPOINT, and run this again".into()
            }
            Self::Disk(why) => format!("{why}. Make room in the cache, or set HF_HOME"),
        }
    }
}
