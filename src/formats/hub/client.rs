//! The hub's HTTP interface: redirects, errors, retries and paging.

use std::io::Read;
use std::time::Duration;
use std::{env, thread};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use ureq::http::Uri;
use ureq::tls::{RootCerts, TlsConfig};

use super::name::{ModelName, RepoFile, is_hash, is_safe_path};
use super::proxy;
use crate::error::{Error, Result};

/// A request is given up after this many failures in a row.
const ATTEMPTS: u32 = 4;
const FIRST_PAUSE: Duration = Duration::from_millis(200);
/// A server that asks for a longer pause gets an error instead.
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
const MAX_REDIRECTS: usize = 10;
/// The hub lists 1,000 entries a page.
const MAX_PAGES: usize = 200;
const MAX_JSON_BYTES: u64 = 16 << 20;
const ESCAPED: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'/').remove(b'-').remove(b'.').remove(b'_').remove(b'~');

pub(super) type Response = ureq::http::Response<ureq::Body>;

/// Why one attempt failed.
pub(super) enum Failure {
    /// Another attempt would fail too.
    Final(Error),
    /// Worth another attempt, after the pause that the server asked for, if any.
    Passing(String, Option<Duration>),
    /// The attempt got further than any before it, so it does not count.
    Interrupted,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Final(error)
    }
}

/// Requests about one repository.
pub(super) struct Client<'a> {
    agent: ureq::Agent,
    endpoint: &'a str,
    origin: Origin,
    /// The proxy, and the variable that names it.
    proxy: Option<(String, ureq::Proxy)>,
    token: Option<&'a str>,
    repo: &'a str,
    timeout: Duration,
}

impl<'a> Client<'a> {
    pub fn new(
        endpoint: &'a str,
        token: Option<&'a str>,
        timeout: Duration,
        name: &'a ModelName,
    ) -> Result<Self> {
        let origin = Origin::of(endpoint).ok_or_else(|| {
            Error::Invalid(format!("HF_ENDPOINT must be an http or https URL, not {endpoint:?}"))
        })?;
        if token.is_some_and(|token| !token.bytes().all(|b| b.is_ascii_graphic())) {
            return Err(Error::Invalid("the hub token (HF_TOKEN) is not one ASCII word".into()));
        }
        let variable = |name: &str| Some(env::var_os(name)?.to_string_lossy().into_owned());
        let proxy = proxy::from_variables(origin.secure, variable)?;
        let config = ureq::Agent::config_builder()
            .proxy(proxy.as_ref().map(|(_, proxy)| proxy.clone()))
            .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
            .user_agent(concat!("vkgraph/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            // `get` follows them, and decides at each step whether the token goes along.
            .max_redirects(0)
            .timeout_resolve(Some(timeout))
            .timeout_connect(Some(timeout))
            .timeout_send_request(Some(timeout))
            .timeout_recv_response(Some(timeout))
            .timeout_per_read(Some(timeout))
            .build();
        Ok(Self { agent: config.into(), endpoint, origin, proxy, token, repo: &name.repo, timeout })
    }

    /// The longest that a working download can go without receiving a byte.
    pub fn patience(&self) -> Duration {
        self.timeout * (ATTEMPTS + 1)
    }

    /// The commit at the head of `main`. Everything else is asked of that commit, so that a push
    /// during a download cannot mix revisions.
    pub fn main_commit(&self) -> Result<String> {
        #[derive(Deserialize)]
        struct Revision {
            sha: String,
        }
        let url = format!("{}/api/models/{}/revision/main", self.endpoint, self.repo);
        let (Revision { sha }, _) = self.get_json(&url)?;
        if is_hash(&sha) { Ok(sha) } else { Err(self.error("the hub named an invalid commit")) }
    }

    pub fn list_files(&self, commit: &str) -> Result<Vec<RepoFile>> {
        #[derive(Deserialize)]
        struct Entry {
            r#type: String,
            path: String,
            #[serde(flatten)]
            content: Content,
            lfs: Option<Content>,
        }
        #[derive(Default, Deserialize)]
        #[serde(default)]
        struct Content {
            oid: String,
            size: u64,
        }

        let mut files = Vec::new();
        let mut url =
            format!("{}/api/models/{}/tree/{commit}?recursive=true", self.endpoint, self.repo);
        for _ in 0..MAX_PAGES {
            let (entries, next): (Vec<Entry>, _) = self.get_json(&url)?;
            for entry in entries.into_iter().filter(|entry| entry.r#type == "file") {
                if is_safe_path(&entry.path) {
                    let Content { oid, size } = entry.lfs.unwrap_or(entry.content);
                    files.push(RepoFile { path: entry.path, size, hash: oid });
                } else {
                    tracing::warn!("{}: ignoring the unsafe file name {:?}", self.repo, entry.path);
                }
            }
            match next {
                Some(next) => url = resolve(&url, &next),
                None => return Ok(files),
            }
        }
        Err(self.error(&format!("the file listing has more than {MAX_PAGES} pages")))
    }

    /// Asks for a file from byte `start` on. The server may send all of it instead.
    pub fn get_file(&self, commit: &str, path: &str, start: u64) -> Result<Response, Failure> {
        let path = utf8_percent_encode(path, ESCAPED);
        self.get(&format!("{}/{}/resolve/{commit}/{path}", self.endpoint, self.repo), start)
    }

    /// The answer, and the link to the next page.
    fn get_json<T: DeserializeOwned>(&self, url: &str) -> Result<(T, Option<String>)> {
        self.retry(|| {
            let response = self.get(url, 0)?;
            let next = header(&response, "link").and_then(next_page).map(str::to_owned);
            let mut json = Vec::new();
            (response.into_body().into_reader().take(MAX_JSON_BYTES).read_to_end(&mut json))
                .map_err(|error| {
                    Failure::Passing(format!("the answer broke off: {error}"), None)
                })?;
            let value = serde_json::from_slice(&json).map_err(|error| {
                self.error(&format!("{} does not answer like a hub ({error})", self.origin.host))
            })?;
            Ok((value, next))
        })
    }

    fn get(&self, url: &str, start: u64) -> Result<Response, Failure> {
        let mut url = url.to_owned();
        for _ in 0..=MAX_REDIRECTS {
            let origin = Origin::of(&url)
                .filter(|origin| origin.secure || !self.origin.secure)
                .ok_or_else(|| self.error("the hub pointed to an invalid or unencrypted URL"))?;
            let mut request = self.agent.get(&url).header("accept-encoding", "identity");
            if let Some(token) = self.token.filter(|_| origin == self.origin) {
                request = request.header("authorization", format!("Bearer {token}"));
            }
            if start > 0 {
                request = request.header("range", format!("bytes={start}-"));
            }
            let response = request.call().map_err(|error| {
                let (host, route) = (&origin.host, self.route(&url));
                Failure::Passing(format!("no answer from {host}{route} ({error})"), None)
            })?;
            match (response.status().as_u16(), header(&response, "location")) {
                (200 | 206, _) => return Ok(response),
                (301..=303 | 307 | 308, Some(location)) => url = resolve(&url, location),
                _ => return Err(self.refusal(&response, &origin)),
            }
        }
        Err(self.error("too many redirects").into())
    }

    /// For a message: the proxy that `url` is reached through, if any.
    fn route(&self, url: &str) -> String {
        match &self.proxy {
            Some((variable, proxy)) if !url.parse().is_ok_and(|uri| proxy.is_no_proxy(&uri)) => {
                format!(" through the {} proxy in {variable}", proxy.protocol())
            }
            _ => String::new(),
        }
    }

    fn refusal(&self, response: &Response, origin: &Origin) -> Failure {
        let status = response.status();
        let mut message = format!("{} answered {status}", origin.host);
        if let Some(reason) = header(response, "x-error-message") {
            message += &format!(" ({reason})");
        }
        let remedy = match (status.as_u16(), header(response, "x-error-code")) {
            (408 | 429 | 500.., _) => return Failure::Passing(message, requested_pause(response)),
            _ if *origin != self.origin => "try again later",
            (_, Some("GatedRepo")) => GATED,
            (_, Some("EntryNotFound" | "RevisionNotFound")) => "the file or branch does not exist",
            // The hub does not tell a private repository from a missing one.
            (401 | 403 | 404, _) if self.token.is_some() => {
                "check the name, and that the token (HF_TOKEN) is valid and may read it"
            }
            (401 | 403 | 404, _) => "check the name, or set HF_TOKEN if it is private or gated",
            _ => "the request was not understood",
        };
        self.error(&format!("{message}; {remedy}")).into()
    }

    /// Repeats `attempt`, with growing pauses, until it works or is hopeless.
    pub fn retry<T>(&self, mut attempt: impl FnMut() -> Result<T, Failure>) -> Result<T> {
        let mut failures = 0;
        loop {
            match attempt() {
                Ok(value) => return Ok(value),
                Err(Failure::Final(error)) => return Err(error),
                Err(Failure::Interrupted) => failures = 0,
                Err(Failure::Passing(message, pause)) => {
                    let pause = pause.unwrap_or(FIRST_PAUSE * (1 << failures));
                    failures += 1;
                    if pause > LONGEST_PAUSE {
                        let seconds = pause.as_secs();
                        return Err(self.error(&format!("{message}; try again in {seconds} s")));
                    } else if failures == ATTEMPTS {
                        return Err(self.error(&format!("{message}; tried {ATTEMPTS} times")));
                    }
                    thread::sleep(pause);
                }
            }
        }
    }

    pub fn error(&self, message: &str) -> Error {
        // Parts of the message come from the server, and it ends up in a terminal.
        let message = message.replace(char::is_control, " ");
        Error::Network(format!("cannot download {}: {message}", self.repo))
    }
}

pub(super) const GATED: &str =
    "the repository is gated: accept its terms on the hub, and set HF_TOKEN";

#[derive(Debug, PartialEq)]
struct Origin {
    secure: bool,
    host: String,
    port: u16,
}

impl Origin {
    fn of(url: &str) -> Option<Self> {
        let uri: Uri = url.parse().ok()?;
        let (secure, default_port) = match uri.scheme_str()? {
            "https" => (true, 443),
            "http" => (false, 80),
            _ => return None,
        };
        let port = uri.port_u16().unwrap_or(default_port);
        Some(Self { secure, host: uri.host()?.to_ascii_lowercase(), port })
    }
}

pub(super) fn header<'r>(response: &'r Response, name: &str) -> Option<&'r str> {
    response.headers().get(name)?.to_str().ok()
}

/// From `Retry-After: 5`, or the hub's `RateLimit: "api";r=0;t=5`.
fn requested_pause(response: &Response) -> Option<Duration> {
    let until_reset = || {
        let limit = header(response, "ratelimit").filter(|_| response.status() == 429)?;
        limit.split(';').find_map(|field| field.trim().strip_prefix("t="))
    };
    header(response, "retry-after").or_else(until_reset)?.parse().ok().map(Duration::from_secs)
}

/// The target of `<URL>; rel="next"` in a `Link` header.
fn next_page(links: &str) -> Option<&str> {
    links.split('<').find_map(|link| {
        let (url, parameters) = link.split_once('>')?;
        parameters.replace('"', "").contains("rel=next").then_some(url)
    })
}

/// The URL that `reference` means when the server at `base` sends it.
fn resolve(base: &str, reference: &str) -> String {
    let base = base.split('?').next().unwrap_or(base);
    let (scheme, rest) = base.split_once("://").unwrap_or_default();
    let authority = rest.split('/').next().unwrap_or(rest);
    if reference.split(['/', '?']).next().is_some_and(|first| first.ends_with(':')) {
        reference.to_owned()
    } else if reference.starts_with("//") {
        format!("{scheme}:{reference}")
    } else if reference.starts_with('/') {
        format!("{scheme}://{authority}{reference}")
    } else if reference.starts_with('?') {
        format!("{base}{reference}")
    } else {
        let folder = rest.rsplit_once('/').map_or(rest, |(folder, _)| folder);
        format!("{scheme}://{folder}/{reference}")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn references_resolve_against_the_url_that_sent_them() {
        for (reference, url) in [
            ("https://cdn.example/x?y=/z", "https://cdn.example/x?y=/z"),
            ("//cdn.example/x", "https://cdn.example/x"),
            ("/x?from=http://y", "https://hub.example/x?from=http://y"),
            ("?cursor=2", "https://hub.example/a/b?cursor=2"),
            ("c", "https://hub.example/a/c"),
        ] {
            assert_eq!(resolve("https://hub.example/a/b?q=/1", reference), url);
        }
    }

    #[test]
    fn an_origin_is_scheme_host_and_port() {
        let hub = Origin::of("https://hub.example");
        assert_eq!(Origin::of("https://HUB.example:443/x"), hub);
        for other in [
            "http://hub.example",
            "https://hub.example:444",
            "https://cdn.hub.example",
            "https://hub.example@other.example",
        ] {
            assert_ne!(Origin::of(other), hub, "{other}");
        }
    }
}
