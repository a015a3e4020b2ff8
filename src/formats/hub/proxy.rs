//! The proxy that the environment names.

use ureq::Proxy;

use crate::error::{Error, Result};

/// The proxy for an endpoint, and the variable that names it. `ureq`'s own choice passes over a
/// value that it cannot use, and so would connect directly.
pub(super) fn from_variables(
    is_https: bool,
    variable: impl Fn(&str) -> Option<String>,
) -> Result<Option<(String, Proxy)>> {
    let in_either_case = |name: &str| {
        [name.to_lowercase(), name.to_owned()].into_iter().find_map(|name| {
            let value = variable(&name)?.trim().to_owned();
            (!value.is_empty()).then_some((name, value))
        })
    };
    let names = match is_https {
        true => ["HTTPS_PROXY", "ALL_PROXY", "HTTP_PROXY"],
        false => ["HTTP_PROXY", "ALL_PROXY", "HTTPS_PROXY"],
    };
    let Some((name, url)) = names.into_iter().find_map(in_either_case) else { return Ok(None) };
    // The value is not shown, because it may hold a password.
    let invalid = |_| {
        Error::Invalid(format!("{name} is not the URL of an http, https, socks4 or socks5 proxy"))
    };
    let parsed = Proxy::new(&url).map_err(invalid)?;

    let mut proxy = Proxy::builder(parsed.protocol()).host(parsed.host()).port(parsed.port());
    if let Some(username) = parsed.username() {
        proxy = proxy.username(username).password(parsed.password().unwrap_or_default());
    }
    let (_, exempt) = in_either_case("NO_PROXY").unwrap_or_default();
    for host in exempt.split(',').map(str::trim).filter(|host| !host.is_empty()) {
        proxy = proxy.no_proxy(host).no_proxy(&format!(".{host}"));
    }
    let proxy = proxy.build().map_err(invalid)?;
    Ok(Some((name, proxy)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(variables: &[(&str, &str)]) -> Result<Option<(String, Proxy)>> {
        from_variables(true, |name| variables.iter().find(|v| v.0 == name).map(|v| v.1.into()))
    }

    #[test]
    fn the_most_specific_variable_names_the_proxy() {
        let all =
            [("HTTP_PROXY", "a:1"), ("ALL_PROXY", "socks5h://b"), ("https_proxy", "u:p%40@c:3")];
        for count in 1..=3 {
            assert_eq!(chosen(&all[..count]).unwrap().unwrap().0, all[count - 1].0);
        }
        let (_, proxy) = chosen(&all).unwrap().unwrap();
        assert_eq!((proxy.host(), proxy.port(), proxy.password()), ("c", 3, Some("p@")));
        assert!(chosen(&[("ALL_PROXY", "")]).unwrap().is_none());
    }

    #[test]
    fn a_proxy_that_cannot_be_used_is_refused_without_its_password() {
        let error = chosen(&[("all_proxy", "quic://u:secret@a")]).unwrap_err().to_string();
        assert!(error.contains("all_proxy") && !error.contains("secret"), "{error}");
    }

    #[test]
    fn an_exempt_host_takes_its_subdomains_along() {
        let (_, proxy) =
            chosen(&[("ALL_PROXY", "a"), ("NO_PROXY", "x, b.example")]).unwrap().unwrap();
        let is_exempt = |url: &str| proxy.is_no_proxy(&url.parse().unwrap());
        assert!(is_exempt("https://b.example") && is_exempt("https://cdn.b.example"));
        assert!(!is_exempt("https://hub.example"));
    }
}
