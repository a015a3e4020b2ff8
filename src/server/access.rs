//! Who may use the server: the `Host`, the `Origin` and the key.

use std::net::IpAddr;

use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, StatusCode, header};
use subtle::ConstantTimeEq;

use super::error::{ApiError, ApiResult};
use super::options::ServerOptions;

/// Refuses what a foreign web page could send: a request across origins, or one to a name of its
/// own that it has pointed at this machine. Returns the origin if it needs CORS headers.
pub fn check_site(options: &ServerOptions, headers: &HeaderMap) -> ApiResult<Option<HeaderValue>> {
    let forbidden = |message| Err(ApiError::new(StatusCode::FORBIDDEN, message));
    let host = headers.get(header::HOST).and_then(|host| host.to_str().ok()).unwrap_or("");
    if !host.parse().is_ok_and(|host: Authority| is_own_host(options, host.host())) {
        return forbidden(format!("the host {host:?} is not allowed; see --allow-host"));
    }
    let Some(origin) = headers.get(header::ORIGIN) else { return Ok(None) };
    let text = origin.to_str().unwrap_or("");
    let is_listed = |allowed: &String| allowed.trim_end_matches('/').eq_ignore_ascii_case(text);
    if options.allowed_origins.iter().any(is_listed) {
        return Ok(Some(origin.clone()));
    }
    match text.split_once("://") {
        Some(("http" | "https", site)) if site.eq_ignore_ascii_case(host) => Ok(None),
        _ => forbidden(format!("the origin {text:?} is not allowed; see --allow-origin")),
    }
}

fn is_own_host(options: &ServerOptions, host: &str) -> bool {
    // A public server may be reached through any address that is forwarded to it.
    let is_own = |address: IpAddr| address.is_loopback() || !options.address.ip().is_loopback();
    host.eq_ignore_ascii_case("localhost")
        || host.trim_matches(['[', ']']).parse().is_ok_and(is_own)
        || options.allowed_hosts.iter().any(|allowed| allowed.eq_ignore_ascii_case(host))
}

/// The number of the request's key, or 0 if the server has none.
pub fn tenant(options: &ServerOptions, headers: &HeaderMap) -> ApiResult<u64> {
    if options.api_keys.is_empty() {
        return Ok(0);
    }
    let text = |name| headers.get(name).and_then(|value| value.to_str().ok());
    let bearer = text("authorization")
        .and_then(|value| value.split_once(' '))
        .and_then(|(scheme, key)| scheme.eq_ignore_ascii_case("bearer").then_some(key.trim()));
    let mut tenant = None;
    for given in [text("x-api-key"), bearer].into_iter().flatten() {
        for (number, key) in (0..).zip(&options.api_keys) {
            if given.as_bytes().ct_eq(key.as_bytes()).into() {
                tenant = Some(number);
            }
        }
    }
    tenant.ok_or_else(|| ApiError {
        code: Some("invalid_api_key"),
        ..ApiError::new(StatusCode::UNAUTHORIZED, "the API key is missing or wrong")
    })
}
