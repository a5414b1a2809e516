//! Who may use the server: the Host, Origin and key checks, made before a body is read.
//!
//! A page on another site can make a browser call a local port, directly (its Origin gives it away) or through a
//! name that it points at this machine (its Host does). With a key the Host does not matter, as the page lacks the key.

use std::net::IpAddr;

use axum::http::header::{AUTHORIZATION, HOST, ORIGIN};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, StatusCode};

use crate::error::ApiError;

/// What a request must show.
#[derive(Clone, Default)]
pub struct Access {
    /// Only the digest is kept. Digests compare in constant time, and do not give away the key's length.
    key: Option<blake3::Hash>,
    hosts: Vec<String>,
    origins: Vec<String>,
}

/// A setting that no request could ever match.
#[derive(Debug, thiserror::Error)]
pub enum AccessError {
    /// The key cannot be sent in a header.
    #[error("the API key must be one or more printable ASCII characters, without spaces")]
    Key,
    /// Not a host name.
    #[error("the allowed host `{0}` must be a bare name such as `llm.example`, or `*`")]
    Host(String),
    /// Not an origin.
    #[error("the allowed origin `{0}` must look like `https://app.example` or `http://localhost:3000`, or be `*`")]
    Origin(String),
}

impl Access {
    /// Asks for `key`, if any, and admits these host names and origins besides the server's own. `*` admits all.
    pub fn new(key: Option<&str>, hosts: &[String], origins: &[String]) -> Result<Self, AccessError> {
        if key.is_some_and(|key| key.is_empty() || !key.bytes().all(|byte| byte.is_ascii_graphic())) {
            return Err(AccessError::Key);
        }
        let host = |host: &String| match host.trim() {
            "*" => Ok("*".into()),
            name => host_name(name).filter(|name| !name.contains('*')).ok_or_else(|| AccessError::Host(host.clone())),
        };
        let origin = |origin: &String| {
            let bare = origin.trim().trim_end_matches('/').to_ascii_lowercase();
            let whole = bare.split_once("://").is_some_and(|(_, host)| !host.contains(['/', '*']));
            if whole || bare == "*" || bare == "null" { Ok(bare) } else { Err(AccessError::Origin(origin.clone())) }
        };
        Ok(Self {
            key: key.map(|key| blake3::hash(key.as_bytes())),
            hosts: hosts.iter().map(host).collect::<Result<_, _>>()?,
            origins: origins.iter().map(origin).collect::<Result<_, _>>()?,
        })
    }

    pub(crate) fn has_key(&self) -> bool {
        self.key.is_some()
    }

    /// Refuses a request that another site may have made a browser send.
    pub(crate) fn check_site(&self, headers: &HeaderMap) -> Result<(), ApiError> {
        let text = |name| headers.get(name).map(|value| String::from_utf8_lossy(value.as_bytes()).to_lowercase());
        let host = text(HOST);
        if let Some(host) = &host
            && !self.has_key()
            && !self.admits_host(host)
        {
            let message = format!("the host `{host}` is not allowed; start the server with --allow-host or --api-key");
            return Err(ApiError::new(StatusCode::FORBIDDEN, "host_not_allowed", message));
        }
        let Some(origin) = text(ORIGIN) else { return Ok(()) };
        let authority = origin.strip_prefix("http://").or_else(|| origin.strip_prefix("https://"));
        if (authority.is_some() && authority == host.as_deref()) || is_listed(&self.origins, &origin) {
            return Ok(());
        }
        let message = format!("the origin `{origin}` is not allowed; start the server with --allow-origin");
        Err(ApiError::new(StatusCode::FORBIDDEN, "origin_not_allowed", message))
    }

    fn admits_host(&self, host: &str) -> bool {
        host_name(host).is_some_and(|name| {
            matches!(name.as_str(), "localhost" | "host.docker.internal")
                || name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
                || is_listed(&self.hosts, &name)
        })
    }

    /// Refuses a request without the key, if there is one.
    pub(crate) fn check_key(&self, headers: &HeaderMap) -> Result<(), ApiError> {
        let Some(key) = self.key else { return Ok(()) };
        let text = |name: &str| headers.get(name).and_then(|value| value.to_str().ok());
        let bearer = text(AUTHORIZATION.as_str())
            .and_then(|value| value.split_once(' '))
            .and_then(|(scheme, token)| scheme.eq_ignore_ascii_case("bearer").then_some(token));
        if [bearer, text("x-api-key")].into_iter().flatten().any(|given| blake3::hash(given.trim().as_bytes()) == key) {
            return Ok(());
        }
        let message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`";
        Err(ApiError::new(StatusCode::UNAUTHORIZED, "invalid_api_key", message))
    }
}

fn is_listed(list: &[String], name: &str) -> bool {
    list.iter().any(|entry| entry == "*" || entry == name)
}

/// The name in `name[:port]`, in lower case and without a final dot.
fn host_name(authority: &str) -> Option<String> {
    let parsed = authority.parse::<Authority>().ok().filter(|_| !authority.contains('@'))?;
    Some(parsed.host().trim_end_matches('.').to_ascii_lowercase())
}
