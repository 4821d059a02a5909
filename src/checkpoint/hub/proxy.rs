//! Which proxy a request goes through, by the rules of the HTTP client that `huggingface_hub` uses.
//!
//! `ureq` reads the same variables, but takes the first that is set whatever the address's scheme.

use std::collections::HashMap;
use std::net::IpAddr;

use ipnet::IpNet;
use ureq::Proxy;
use ureq::http::Uri;

use super::failure::Failure;

/// The variables whose names end in `_proxy`, by their names in lower case.
#[derive(Default)]
pub struct Proxies(HashMap<String, String>);

impl Proxies {
    pub(super) fn from_environment() -> Self {
        let variables = std::env::vars_os();
        Self::from_variables(
            variables.filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok())),
        )
    }

    /// A name may be in either case. The one in lower case wins, even if it is empty.
    pub fn from_variables(variables: impl IntoIterator<Item = (String, String)>) -> Self {
        let mut variables = Vec::from_iter(variables);
        variables.retain(|(name, _)| name.to_ascii_lowercase().ends_with("_proxy"));
        variables.sort_by_key(|(name, _)| name.ends_with("_proxy"));
        Self(variables.into_iter().map(|(name, value)| (name.to_ascii_lowercase(), value.trim().to_owned())).collect())
    }

    fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str).filter(|value| !value.is_empty())
    }

    /// `None` for a direct connection. A proxy that cannot be used is an error, and is never bypassed.
    pub fn for_url(&self, url: &Uri) -> Result<Option<Proxy>, Failure> {
        let exemptions = self.get("no_proxy").unwrap_or_default().to_ascii_lowercase();
        if exemptions.split(',').any(|pattern| is_exempt(url, pattern.trim())) {
            return Ok(None);
        }
        let names = [format!("{}_proxy", url.scheme_str().unwrap_or_default()), "all_proxy".into()];
        let Some((address, name)) = names.into_iter().find_map(|name| Some((self.get(&name)?, name))) else {
            return Ok(None);
        };
        // Python lets a SOCKS5 proxy resolve host names, which ureq does only for the scheme socks5h.
        let address = address.strip_prefix("socks5://").map_or_else(|| address.into(), |at| format!("socks5h://{at}"));
        Proxy::new(&address).map(Some).map_err(|_| Failure::BadProxy(name))
    }
}

/// Whether one entry of `no_proxy` covers `url`. An entry is `*`, a network, or `[scheme://]host[:port]`.
fn is_exempt(url: &Uri, pattern: &str) -> bool {
    let pattern = match pattern.split_once("://") {
        Some((scheme, rest)) if scheme == "all" || Some(scheme) == url.scheme_str() => rest.trim_end_matches('/'),
        Some(_) => return false,
        None => pattern,
    };
    let host = url.host().unwrap_or_default().to_ascii_lowercase();
    if let Ok(network) = pattern.parse::<IpNet>() {
        return ip_address(&host).is_some_and(|address| network.contains(&address));
    }
    let name = match pattern.rsplit_once(':').filter(|_| ip_address(pattern).is_none()) {
        Some((name, wanted)) if wanted.parse() == Ok(port(url)) => name,
        Some(_) => return false,
        None => pattern,
    };
    match name {
        "" => false,
        "*" => true,
        _ if ip_address(name).is_some() => ip_address(name) == ip_address(&host),
        // `.example.com` and `*.example.com` cover only the subdomains, and `example.com` covers itself too.
        _ if name.starts_with('.') || name.starts_with("*.") => host.ends_with(name.trim_start_matches('*')),
        _ => host == name || host.ends_with(&format!(".{name}")),
    }
}

fn ip_address(host: &str) -> Option<IpAddr> {
    host.strip_prefix('[').and_then(|host| host.strip_suffix(']')).unwrap_or(host).parse().ok()
}

pub(super) fn port(url: &Uri) -> u16 {
    url.port_u16().unwrap_or(if url.scheme_str() == Some("https") { 443 } else { 80 })
}
