//! Finds a model in the cache, or else on the hub.

use std::fmt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::cache::RepoCache;
use super::client::Client;
use super::download;
use super::name::{ModelName, RepoFile};
use super::progress::{Progress, Reporter};
use super::select::{self, Format, Wanted};
use super::verify::Verifier;
use crate::error::{Error, Result};

const TIMEOUT: Duration = Duration::from_secs(30);

/// Where models come from and where they are kept.
#[derive(Clone)]
pub struct Hub {
    pub(super) cache: PathBuf,
    pub(super) endpoint: String,
    pub(super) token: Option<String>,
    pub(super) offline: bool,
    pub(super) symlinks: bool,
    pub(super) timeout: Duration,
    pub(super) listing_timeout: Duration,
    /// Where verified files are noted if the cache is read-only.
    pub(super) spare_records: Option<PathBuf>,
}

impl Hub {
    /// The public hub, without a token, cached in the folder `cache`.
    pub fn new(cache: impl Into<PathBuf>) -> Self {
        Self {
            cache: cache.into(),
            endpoint: "https://huggingface.co".into(),
            token: None,
            offline: false,
            symlinks: true,
            timeout: TIMEOUT,
            listing_timeout: TIMEOUT,
            spare_records: None,
        }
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
        Self { timeout: bounded(timeout), listing_timeout: bounded(timeout), ..self }
    }

    /// The local path of a model, downloaded if need be: a GGUF file (the first part of a split
    /// one, with the others beside it), or a folder with a safetensors checkpoint.
    ///
    /// Every file is verified by its hash. A model that was fetched before is returned without a
    /// look at the network.
    ///
    /// # Errors
    /// [`Error::Network`] if the model is not in the cache and cannot be downloaded whole. Others
    /// if the name fits no model of the repository or several, or the cache cannot be written.
    pub fn fetch(&self, name: &ModelName, progress: impl FnMut(Progress)) -> Result<PathBuf> {
        self.fetch_checked(name, |_| Ok(()), progress)
    }

    /// Like [`fetch`](Self::fetch), but before a checkpoint's weights are downloaded, `check` gets
    /// the folder with its settings and its tokenizer, and can refuse it.
    ///
    /// # Errors
    /// Those of `fetch` and of `check`.
    pub fn fetch_checked(
        &self,
        name: &ModelName,
        check: impl FnOnce(&Path) -> Result<()>,
        mut progress: impl FnMut(Progress),
    ) -> Result<PathBuf> {
        self.get(Wanted { name, format: Format::Any }, check, &mut progress)
    }

    /// Like [`fetch_checked`](Self::fetch_checked), but takes the safetensors checkpoint even
    /// where there are GGUF files.
    ///
    /// # Errors
    /// Those of `fetch_checked`, and [`Error::Invalid`] if the name has a `:QUANT`.
    pub fn fetch_checkpoint(
        &self,
        name: &ModelName,
        check: impl FnOnce(&Path) -> Result<()>,
        mut progress: impl FnMut(Progress),
    ) -> Result<PathBuf> {
        if name.quant.is_some() {
            return Err(Error::Invalid(format!("{name} is a GGUF file, and not a checkpoint")));
        }
        self.get(Wanted { name, format: Format::Checkpoint }, check, &mut progress)
    }

    /// Like [`fetch_checked`](Self::fetch_checked), but `owner/repo:FILE` may also name a file that
    /// accompanies a model, such as `mtp-*.gguf`.
    ///
    /// # Errors
    /// Those of `fetch_checked`.
    pub fn fetch_drafter(
        &self,
        name: &ModelName,
        check: impl FnOnce(&Path) -> Result<()>,
        mut progress: impl FnMut(Progress),
    ) -> Result<PathBuf> {
        self.get(Wanted { name, format: Format::Drafter }, check, &mut progress)
    }

    /// The local path of the `mmproj` file with which a GGUF model sees images, if its repository
    /// has one. A checkpoint holds its projector itself.
    ///
    /// # Errors
    /// Those of [`fetch`](Self::fetch).
    pub fn fetch_projector(
        &self,
        name: &ModelName,
        mut progress: impl FnMut(Progress),
    ) -> Result<Option<PathBuf>> {
        let path =
            self.get(Wanted { name, format: Format::Projector }, |_| Ok(()), &mut progress)?;
        Ok(path.is_file().then_some(path))
    }

    /// The local path of the file that `owner/repo:PATH` names. `needs` gets that path, and lists
    /// the files that must come with it, relative to its folder.
    ///
    /// # Errors
    /// Those of [`fetch`](Self::fetch) and of `needs`.
    pub fn fetch_file(
        &self,
        name: &ModelName,
        needs: fn(&Path) -> Result<Vec<String>>,
        mut progress: impl FnMut(Progress),
    ) -> Result<PathBuf> {
        if name.quant.is_none() {
            return Err(Error::Invalid(format!("{name} names no file; add :PATH")));
        }
        self.get(Wanted { name, format: Format::File(needs) }, |_| Ok(()), &mut progress)
    }

    fn get(
        &self,
        wanted: Wanted,
        check: impl FnOnce(&Path) -> Result<()>,
        report: Reporter,
    ) -> Result<PathBuf> {
        let name = wanted.name;
        let cache = RepoCache::new(&self.cache, name, self.symlinks);
        let verifier = Verifier::new(&cache, self.spare_records.as_deref());
        let mut find_cached = |commit: &str, files: &[RepoFile]| {
            let snapshot = cache.snapshot(commit);
            let provide =
                |file: &RepoFile| match verifier.holds(&file.path_in(&snapshot), file, report)? {
                    true => Ok(()),
                    false => Err(Error::Network(format!("{} is not in the cache", file.path))),
                };
            select::gather(wanted, files, &snapshot, |_| Ok(()), provide).ok()
        };
        if let Some(commit) = cache.main_commit()
            && let Some(files) = cache.saved_listing(&commit)
            && let Some(path) = find_cached(&commit, &files)
        {
            return Ok(path);
        }

        let client = |timeout| Client::new(&self.endpoint, self.token.as_deref(), timeout, name);
        let ask = || {
            if self.offline {
                return Err(Error::Network(format!(
                    "{name} is not complete in {}, and offline mode (HF_HUB_OFFLINE or \
                     TRANSFORMERS_OFFLINE) is on",
                    self.cache.display()
                )));
            }
            let client = client(self.listing_timeout)?;
            let commit = client.main_commit()?;
            Ok((client.list_files(&commit)?, commit))
        };
        let (files, commit) = match ask() {
            Ok(listed) => listed,
            // Without the hub, an older revision will do, and so will another program's download.
            Err(error) => {
                let found = cache.commits().iter().find_map(|commit| {
                    let saved = cache.saved_listing(commit);
                    find_cached(commit, &saved.unwrap_or_else(|| cache.present_files(commit)))
                });
                if found.is_some() && !self.offline {
                    tracing::warn!("{error}; using the copy in the cache");
                }
                return found.ok_or(error);
            }
        };

        let client = client(self.timeout)?;
        let path = select::gather(wanted, &files, &cache.snapshot(&commit), check, |file| {
            download::download(&client, &cache, &verifier, &commit, file, report)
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

pub(super) fn bounded(timeout: Duration) -> Duration {
    timeout.clamp(Duration::from_millis(1), Duration::from_hours(24))
}
