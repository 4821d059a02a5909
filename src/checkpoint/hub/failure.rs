//! The ways in which a request to the hub fails, and what the user can do about each.

use std::io;
use std::time::Duration;

use ureq::http::HeaderMap;

/// None of these holds a URL or a response's body, in which there may be credentials.
#[derive(Debug)]
pub enum Failure {
    Refused(Refusal),
    Timeout,
    Connection(String),
    BadAddress,
    /// The name of the variable that holds no usable address.
    BadProxy(String),
    NotAHub,
    Damaged,
    Disk(io::Error),
}

/// An answer with an error status.
#[derive(Debug)]
pub struct Refusal {
    pub status: u16,
    /// The hub's name for the error, such as `GatedRepo`.
    code: Option<String>,
    /// The hub's own explanation.
    message: Option<String>,
    retry_after: Option<Duration>,
}

impl Refusal {
    /// `token` is removed from anything that the hub says.
    pub fn new(status: u16, headers: &HeaderMap, token: Option<&str>) -> Self {
        let header = |name: &str| {
            let text = String::from_utf8_lossy(headers.get(name)?.as_bytes());
            let text = token.map_or_else(|| text.to_string(), |token| text.replace(token, "[token]"));
            // In our messages, backticks mark the name of an option.
            Some(format!("{:.300}", text.trim().replace('`', "'"))).filter(|text| !text.is_empty())
        };
        let reset = header("ratelimit").filter(|_| status == 429).and_then(|limit| seconds_until_reset(&limit));
        let retry_after = reset.or_else(|| header("retry-after")?.parse().ok()).map(Duration::from_secs);
        Self { status, code: header("x-error-code"), message: header("x-error-message"), retry_after }
    }

    fn cause(&self) -> String {
        let summary = match self.status {
            401 => "the hub asks for a login",
            403 => "the hub denies access",
            404 => "the hub has no such model, revision or file",
            408 => "the hub timed out",
            429 => "the hub has had too many requests",
            _ => "the hub answered with an error",
        };
        let reason = Vec::from_iter([self.code.as_deref(), self.message.as_deref()].into_iter().flatten()).join(": ");
        match reason.is_empty() {
            true => format!("{summary} ({})", self.status),
            false => format!("{summary} ({}), saying \"{reason}\"", self.status),
        }
    }

    fn advice(&self) -> String {
        let is_unexplained = self.code.is_none() && self.message.is_none();
        let is_gated = self.code.as_deref() == Some("GatedRepo");
        match (self.status, self.retry_after) {
            (401, _) => "check the spelling, and for a private or gated model set HF_TOKEN".into(),
            (403, _) if is_gated => "ask for access on the model's page, with HF_TOKEN's account".into(),
            (403, _) if is_unexplained => {
                "check the spelling, and accept the model's terms with HF_TOKEN's account".into()
            }
            (403, _) => "see to that, or use a copy of the model in a folder".into(),
            (404, _) => "check the spelling, or see 'nextok models list'".into(),
            (_, Some(wait)) if !wait.is_zero() => format!("try again in {wait:?}, as it asks"),
            (429, _) => "wait a few minutes, or set HF_TOKEN".into(),
            _ => "try again later".into(),
        }
    }
}

/// Reads a header such as `"resolvers";r=0;t=55`: no requests remain, and more are allowed in 55 seconds.
fn seconds_until_reset(rate_limit: &str) -> Option<u64> {
    let number = |name: &str| {
        let mut parameters = rate_limit.split([';', ',']).filter_map(|parameter| parameter.split_once('='));
        parameters.find(|(key, _)| key.trim() == name)?.1.trim().parse::<u64>().ok()
    };
    // The hub rounds the seconds down.
    (number("r")? == 0).then_some(number("t")?.saturating_add(1))
}

impl Failure {
    pub fn is_not_found(&self) -> bool {
        matches!(self, Self::Refused(Refusal { status: 404, .. }))
    }

    /// Whether the hub says that only this file is missing. Mirrors often give a 404 no code.
    pub fn is_absent_file(&self) -> bool {
        matches!(self, Self::Refused(Refusal { status: 404, code, .. })
            if !matches!(code.as_deref(), Some("RepoNotFound" | "RevisionNotFound")))
    }

    /// The wait that the hub asked for.
    pub fn retry_after(&self) -> Option<Duration> {
        if let Self::Refused(refusal) = self { refusal.retry_after } else { None }
    }

    pub fn cause(&self) -> String {
        match self {
            Self::Refused(refusal) => refusal.cause(),
            Self::Timeout => "the hub sent nothing for too long".into(),
            Self::Connection(why) => format!("the connection to the hub failed ({why})"),
            Self::BadAddress => "the hub's address or the token cannot be put in a request".into(),
            Self::BadProxy(variable) => format!("{variable} is not the address of a proxy"),
            Self::NotAHub => "the answer leads to no commit or no file, so it is not a hub's".into(),
            Self::Damaged => "it arrived damaged and was thrown away".into(),
            Self::Disk(why) => why.to_string(),
        }
    }

    pub fn advice(&self) -> String {
        match self {
            Self::Refused(refusal) => refusal.advice(),
            Self::Timeout => "check the network and run this again, or raise HF_HUB_DOWNLOAD_TIMEOUT".into(),
            Self::Connection(_) => "check the network, any proxy and HF_ENDPOINT, and run this again".into(),
            Self::BadAddress => "check HF_ENDPOINT and HF_TOKEN".into(),
            Self::BadProxy(_) => "give one such as http://host:3128 or socks5://host:1080, or unset it".into(),
            Self::NotAHub => "check HF_ENDPOINT".into(),
            Self::Damaged => "check any proxy or HF_ENDPOINT, and run this again".into(),
            Self::Disk(_) => "make room there, or set HF_HOME".into(),
        }
    }
}

impl From<ureq::Error> for Failure {
    fn from(why: ureq::Error) -> Self {
        match why {
            ureq::Error::Timeout(_) => Self::Timeout,
            ureq::Error::BadUri(_) | ureq::Error::Http(_) => Self::BadAddress,
            ureq::Error::Io(why) => Self::Connection(why.to_string()),
            other => Self::Connection(other.to_string()),
        }
    }
}
