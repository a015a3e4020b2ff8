//! Downloads models from the Hugging Face hub into the cache that Python's `huggingface_hub` uses.
//!
//! ```no_run
//! use vkgraph::hub::Hub;
//!
//! let name = "HuggingFaceTB/SmolLM2-135M-Instruct".parse()?;
//! let path = Hub::from_env()?.fetch(&name, |p| eprintln!("{}: {}/{}", p.file, p.done, p.total))?;
//! # Ok::<(), vkgraph::Error>(())
//! ```

mod cache;
mod client;
mod download;
mod name;
mod select;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fmt, fs};

use crate::error::{Error, Result};
use cache::RepoCache;
use client::Client;
pub use download::Progress;
pub use name::ModelName;
use name::RepoFile;

/// Where models come from and where they are kept.
#[derive(Clone)]
pub struct Hub {
    cache: PathBuf,
    endpoint: String,
    token: Option<String>,
    offline: bool,
    timeout: Duration,
}

impl Hub {
    /// The public hub, without a token, cached in the folder `cache`.
    pub fn new(cache: impl Into<PathBuf>) -> Self {
        Self {
            cache: cache.into(),
            endpoint: "https://huggingface.co".into(),
            token: None,
            offline: false,
            timeout: Duration::from_secs(30),
        }
    }

    /// The hub as Python's `huggingface_hub` sees it: reads `HF_HOME`, `HF_HUB_CACHE`, `HF_TOKEN`
    /// (or the token file), `HF_ENDPOINT`, `HF_HUB_OFFLINE` and `HF_HUB_DOWNLOAD_TIMEOUT`.
    pub fn from_env() -> Result<Self> {
        Self::from_variables(env::home_dir(), |name| env::var_os(name))
    }

    fn from_variables(
        user_home: Option<PathBuf>,
        variable: impl Fn(&str) -> Option<OsString>,
    ) -> Result<Self> {
        let variable = |name| variable(name).filter(|value| !value.is_empty());
        let text = |name| variable(name).map(|value| value.to_string_lossy().trim().to_owned());
        let path = |name| {
            let path = PathBuf::from(variable(name)?);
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

        let cache = path("HF_HUB_CACHE").or(in_home("hub")).ok_or_else(|| {
            Error::Invalid("there is no home folder to keep downloads in; set HF_HOME".into())
        })?;
        let mut hub = Self::new(cache);
        let token_file = || fs::read_to_string(path("HF_TOKEN_PATH").or(in_home("token"))?).ok();
        if let Some(token) = text("HF_TOKEN").or_else(token_file) {
            hub = hub.token(token);
        }
        if let Some(endpoint) = text("HF_ENDPOINT") {
            hub = hub.endpoint(endpoint);
        }
        if let Some(seconds) = text("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|text| text.parse().ok()) {
            hub = hub.timeout(Duration::from_secs(seconds));
        }
        let offline = text("HF_HUB_OFFLINE").unwrap_or_default().to_lowercase();
        Ok(hub.offline(matches!(offline.as_str(), "1" | "true" | "yes" | "on")))
    }

    /// Uses the mirror at `url`.
    pub fn endpoint(self, url: impl AsRef<str>) -> Self {
        Self { endpoint: url.as_ref().trim_end_matches('/').to_owned(), ..self }
    }

    /// Sends this access token to the endpoint, and to no other scheme, host or port.
    pub fn token(self, token: impl AsRef<str>) -> Self {
        let token = token.as_ref().trim();
        Self { token: (!token.is_empty()).then(|| token.to_owned()), ..self }
    }

    /// Uses only what is in the cache.
    pub fn offline(self, offline: bool) -> Self {
        Self { offline, ..self }
    }

    /// How long the server may stay silent before a request counts as failed: 30 s unless set.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: timeout.clamp(Duration::from_millis(1), Duration::from_hours(24)), ..self }
    }

    /// The local path of a model, downloaded if need be: a GGUF file (the first part of a split
    /// one, with the others beside it), or a folder with a safetensors checkpoint.
    ///
    /// A model that was fetched before is returned at once, without a look at the network.
    pub fn fetch(&self, name: &ModelName, mut progress: impl FnMut(Progress)) -> Result<PathBuf> {
        let cache = RepoCache::new(&self.cache, name);
        if let Some(commit) = cache.main_commit()
            && let Some(files) = cache.saved_listing(&commit)
            && let Ok(path) = find_cached(name, &files, &cache.snapshot(&commit))
        {
            return Ok(path);
        }

        if self.offline {
            return find_in_any_snapshot(name, &cache).ok_or_else(|| {
                Error::Network(format!(
                    "{name} is not complete in {}, and offline mode (HF_HUB_OFFLINE) is on",
                    self.cache.display()
                ))
            });
        }
        let client = Client::new(&self.endpoint, self.token.as_deref(), self.timeout, name)?;
        let commit = match client.main_commit() {
            Ok(commit) => commit,
            Err(error) => {
                let Some(path) = find_in_any_snapshot(name, &cache) else { return Err(error) };
                tracing::warn!("{error}; using the copy in the cache");
                return Ok(path);
            }
        };

        let files = client.list_files(&commit)?;
        let path = select::gather(name, &files, &cache.snapshot(&commit), |file| {
            download::download(&client, &cache, &commit, file, &mut progress)
        })?;
        // Last, so that an interrupted download leaves the previous revision in use. The model is
        // whole by now, so a cache that cannot be written (a shared, read-only one) is no failure.
        if let Err(error) = cache.set_main(&commit, &files) {
            tracing::warn!("{error}; the hub will be asked again next time");
        }
        Ok(path)
    }
}

impl fmt::Debug for Hub {
    /// Leaves out the token.
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Hub")
            .field("cache", &self.cache)
            .field("endpoint", &self.endpoint)
            .field("offline", &self.offline)
            .finish_non_exhaustive()
    }
}

fn find_cached(name: &ModelName, files: &[RepoFile], snapshot: &Path) -> Result<PathBuf> {
    select::gather(name, files, snapshot, |file| {
        if cache::has_size(&file.path_in(snapshot), file.size) {
            Ok(())
        } else {
            Err(Error::Network(format!("{} is not in the cache", file.path)))
        }
    })
}

/// Without the hub, an older revision will do, and so will what another program downloaded.
fn find_in_any_snapshot(name: &ModelName, cache: &RepoCache) -> Option<PathBuf> {
    cache.commits().iter().find_map(|commit| {
        let files = cache.saved_listing(commit).unwrap_or_else(|| cache.present_files(commit));
        find_cached(name, &files, &cache.snapshot(commit)).ok()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hub(variables: &[(&str, &str)]) -> Hub {
        let variable = |name: &str| variables.iter().find(|v| v.0 == name).map(|v| v.1.into());
        Hub::from_variables(Some("user".into()), variable).unwrap()
    }

    #[test]
    fn the_most_specific_variable_places_the_cache() {
        let all = [("XDG_CACHE_HOME", "xdg"), ("HF_HOME", "~/hf"), ("HF_HUB_CACHE", "models")];
        let caches =
            ["user/.cache/huggingface/hub", "xdg/huggingface/hub", "user/hf/hub", "models"];
        for (count, cache) in caches.into_iter().enumerate() {
            assert_eq!(hub(&all[..count]).cache, Path::new(cache));
        }
        assert!(Hub::from_variables(None, |_| None).unwrap_err().to_string().contains("HF_HOME"));
    }

    #[test]
    fn the_token_comes_from_the_variable_or_else_the_file_and_is_never_shown() {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("token"), "from-file\n").unwrap();
        let home = ("HF_HOME", folder.path().to_str().unwrap());
        assert_eq!(hub(&[home, ("HF_TOKEN", "")]).token.unwrap(), "from-file");
        let hub = hub(&[home, ("HF_TOKEN", "secret")]);
        assert!(!format!("{hub:?}").contains("secret"));
        assert_eq!(hub.token.unwrap(), "secret");
    }

    #[test]
    fn endpoint_and_offline_mode_are_read() {
        let set = hub(&[("HF_ENDPOINT", "https://mirror.example/hf/"), ("HF_HUB_OFFLINE", "True")]);
        assert_eq!((set.endpoint.as_str(), set.offline), ("https://mirror.example/hf", true));
        assert!(!hub(&[("HF_HUB_OFFLINE", "0")]).offline);
    }
}
