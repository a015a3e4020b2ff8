//! The variables of Python's `huggingface_hub`.

use std::env;
use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use super::fetch::{Hub, bounded};
use crate::error::{Error, Result};
use crate::formats::text::read_text;
use crate::options::Cache;

impl Hub {
    /// The hub as Python's `huggingface_hub` sees it: reads `HF_HOME`, `HF_HUB_CACHE`, `HF_TOKEN`
    /// (or the token file), `HF_ENDPOINT`, `HF_HUB_OFFLINE` and their like.
    ///
    /// # Errors
    /// If no variable names a cache and there is no home folder.
    pub fn from_env() -> Result<Self> {
        let spare_records = Cache::Default.folder().map(|folder| folder.join("verified"));
        Ok(Self { spare_records, ..hub(env::home_dir(), |name| env::var_os(name))? })
    }
}

fn hub(user_home: Option<PathBuf>, lookup: impl Fn(&str) -> Option<OsString>) -> Result<Hub> {
    let variable = |name: &str| lookup(name).filter(|value| !value.is_empty());
    let text = |name: &str| variable(name).map(|value| value.to_string_lossy().trim().to_owned());
    let flag = |name| {
        text(name).map(|value| matches!(&*value.to_lowercase(), "1" | "true" | "yes" | "on"))
    };
    let seconds = |name| text(name)?.parse().ok().filter(|&n| n > 0).map(Duration::from_secs);
    let path = |name| {
        let value = variable(name)?;
        let path = PathBuf::from(value.to_str().map_or(value.clone(), |it| expand(it, &lookup)));
        match (path.strip_prefix("~"), &user_home) {
            (Ok(rest), Some(home)) => Some(home.join(rest)),
            _ => Some(path),
        }
    };
    let home = path("HF_HOME").or_else(|| {
        let caches = path("XDG_CACHE_HOME").or(user_home.as_ref().map(|p| p.join(".cache")));
        Some(caches?.join("huggingface"))
    });
    let in_home = |name| Some(home.as_ref()?.join(name));

    let cache = path("HF_HUB_CACHE").or(path("HUGGINGFACE_HUB_CACHE")).or(in_home("hub"));
    let mut hub = Hub::new(cache.ok_or_else(|| {
        Error::Invalid("there is no home folder to keep downloads in; set HF_HOME".into())
    })?);
    let token_file = || read_text(path("HF_TOKEN_PATH").or(in_home("token"))?).ok();
    if flag("HF_HUB_DISABLE_IMPLICIT_TOKEN") != Some(true)
        && let Some(token) = text("HF_TOKEN").or(text("HUGGING_FACE_HUB_TOKEN")).or_else(token_file)
    {
        hub = hub.token(token);
    }
    if let Some(endpoint) = text("HF_ENDPOINT") {
        hub = hub.endpoint(endpoint);
    }
    if let Some(timeout) = seconds("HF_HUB_DOWNLOAD_TIMEOUT") {
        hub = hub.timeout(timeout);
    }
    hub.listing_timeout = seconds("HF_HUB_ETAG_TIMEOUT").map_or(hub.timeout, bounded);
    hub.symlinks = flag("HF_HUB_DISABLE_SYMLINKS") != Some(true);
    Ok(hub.offline(flag("HF_HUB_OFFLINE").or(flag("TRANSFORMERS_OFFLINE")) == Some(true)))
}

/// Replaces `$NAME` and `${NAME}`, which `.env` files leave as they are. Unknown names stay.
fn expand(text: &str, lookup: impl Fn(&str) -> Option<OsString>) -> OsString {
    let mut pieces = text.split('$');
    let mut expanded = OsString::from(pieces.next().unwrap_or_default());
    for piece in pieces {
        let end = piece.find(|c: char| !c.is_ascii_alphanumeric() && c != '_');
        let braced = piece.strip_prefix('{').and_then(|rest| rest.split_once('}'));
        let (name, rest) = braced.unwrap_or(piece.split_at(end.unwrap_or(piece.len())));
        match lookup(name) {
            Some(value) => expanded.extend([value, rest.into()]),
            None => expanded.push(format!("${piece}")),
        }
    }
    expanded
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;

    fn hub(variables: &[(&str, &str)]) -> Hub {
        let variable = |name: &str| variables.iter().find(|v| v.0 == name).map(|v| v.1.into());
        super::hub(Some("user".into()), variable).unwrap()
    }

    #[test]
    fn the_most_specific_variable_places_the_cache() {
        let all = [
            ("XDG_CACHE_HOME", "xdg"),
            ("HF_HOME", "~/hf"),
            ("HUGGINGFACE_HUB_CACHE", "$XDG_CACHE_HOME/${XDG_CACHE_HOME}2/$UNSET"),
            ("HF_HUB_CACHE", "models"),
        ];
        let caches = [
            "user/.cache/huggingface/hub",
            "xdg/huggingface/hub",
            "user/hf/hub",
            "xdg/xdg2/$UNSET",
            "models",
        ];
        for (count, cache) in caches.into_iter().enumerate() {
            assert_eq!(hub(&all[..count]).cache, Path::new(cache));
        }
        assert!(super::hub(None, |_| None).unwrap_err().to_string().contains("HF_HOME"));
    }

    #[test]
    fn the_token_comes_from_a_variable_or_else_the_file_and_is_never_shown() {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("token"), "from-file\n").unwrap();
        let home = ("HF_HOME", folder.path().to_str().unwrap());
        assert_eq!(hub(&[home, ("HF_TOKEN", "")]).token.unwrap(), "from-file");
        assert_eq!(hub(&[home, ("HUGGING_FACE_HUB_TOKEN", "old")]).token.unwrap(), "old");
        assert_eq!(hub(&[home, ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")]).token, None);
        let hub = hub(&[home, ("HF_TOKEN", "secret")]);
        assert!(!format!("{hub:?}").contains("secret"));
        assert_eq!(hub.token.unwrap(), "secret");
    }

    #[test]
    fn endpoint_timeouts_and_switches_are_read() {
        let set = hub(&[("HF_ENDPOINT", "https://mirror.example/hf/"), ("HF_HUB_OFFLINE", "True")]);
        assert_eq!((set.endpoint.as_str(), set.offline), ("https://mirror.example/hf", true));
        assert!(hub(&[("TRANSFORMERS_OFFLINE", "1")]).offline);
        assert!(!hub(&[("HF_HUB_OFFLINE", "0"), ("TRANSFORMERS_OFFLINE", "1")]).offline);
        assert!(hub(&[]).symlinks && !hub(&[("HF_HUB_DISABLE_SYMLINKS", "1")]).symlinks);
        let set = hub(&[("HF_HUB_DOWNLOAD_TIMEOUT", "5"), ("HF_HUB_ETAG_TIMEOUT", "7")]);
        assert_eq!([set.timeout, set.listing_timeout], [5, 7].map(Duration::from_secs));
    }
}
