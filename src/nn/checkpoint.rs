//! A whole `State` as a safetensors file.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use super::progress::{ACCUMULATED, PENDING, RUNS, SKIPS, UNKNOWN_PENDING, WAITS};
use crate::dtype::{DType, TensorInfo};
use crate::error::{Error, Result};
use crate::formats::{Safetensors, write_safetensors};
use crate::runtime::State;

/// The key of the format's version, in the file's metadata.
const VERSION_KEY: &str = "vkgraph.checkpoint";
const VERSION: &str = "2";
const UNRECORDED: &str = "this checkpoint does not say how many runs its optimizer accumulated";

/// Writes every tensor of the state under its name: the parameters, and all else that the next run
/// depends on. Until the file is complete, an older one of that name stays whole.
///
/// # Errors
/// [`Error::Io`] if the file cannot be written, [`Error::InvalidState`] after a failed run, and
/// [`Error::Invalid`] if the state has a quantized tensor.
pub fn save_checkpoint(state: &State, path: impl AsRef<Path>) -> Result<()> {
    let data = |name: &str| state.get_bytes(name);
    write_safetensors(path.as_ref(), &[(VERSION_KEY, VERSION)], state.tensors(), data)
}

/// Restores what [`save_checkpoint`] wrote, so that the same program goes on bit for bit.
///
/// The program may [`accumulate`](super::Optimizer::accumulate) another number of runs than the
/// one that wrote the file. `docs/training.md` says what becomes of a half-accumulated gradient.
///
/// # Errors
/// [`Error::Io`] if the file cannot be read. [`Error::Format`] if it is no checkpoint, or has other
/// tensors than the state. The state is then left as it was.
pub fn load_checkpoint(state: &State, path: impl AsRef<Path>) -> Result<()> {
    let file = Safetensors::open(path)?;
    let refusal = |message: String| Err(Error::format(file.path(), message));
    let is_version_1 = match file.metadata(VERSION_KEY) {
        Some(VERSION) => false,
        Some("1") => true,
        Some(other) => {
            return refusal(format!("this checkpoint has version {other:?}, not 1 to {VERSION}"));
        }
        None => {
            return refusal(
                "this is no checkpoint; `load_pretrained` reads a model's weights".into(),
            );
        }
    };
    let mut changes = Changes::default();
    for prefix in state.tensors().iter().filter_map(|info| prefix_of(&info.name, RUNS)) {
        // Version 1 skipped no updates, and has no count of them.
        if is_version_1 {
            changes.counts.insert(format!("{prefix}{SKIPS}"), 0);
        }
        changes.adapt_optimizer(&file, state, prefix)?;
    }

    let is_copied =
        |name: &str| !changes.counts.contains_key(name) && !changes.left_out.contains(name);
    let copied: Vec<_> = state.tensors().iter().filter(|info| is_copied(&info.name)).collect();
    for &info in &copied {
        let stored = file.info(&info.name)?;
        if stored != info {
            return refusal(format!("it has {stored}, but the state has {info}"));
        }
    }
    if let Some(name) = file.names().find(|name| is_copied(name) && !state.contains(name)) {
        return refusal(format!("it has {name:?}, which the state does not"));
    }
    state.reset()?;
    copied.iter().try_for_each(|info| state.set_bytes(&info.name, file.data(&info.name)?))?;
    let mut counts = changes.counts.iter().filter(|(name, _)| state.contains(name));
    counts.try_for_each(|(name, &count)| state.set(name, &[count]))
}

/// The module's part of `name`, with its dot, if the rest is `last`.
fn prefix_of<'a>(name: &'a str, last: &str) -> Option<&'a str> {
    name.strip_suffix(last).filter(|prefix| prefix.is_empty() || prefix.ends_with('.'))
}

/// The tensors that are not copied from the file as they are.
#[derive(Default)]
struct Changes {
    /// Counts with the values that they get instead.
    counts: HashMap<String, i32>,
    /// Accumulated gradients that only the file has, or only the state, where they stay zero.
    left_out: HashSet<String>,
}

impl Changes {
    /// Fits the counts and sums of one optimizer to the number of runs that it accumulates now.
    fn adapt_optimizer(&mut self, file: &Safetensors, state: &State, prefix: &str) -> Result<()> {
        let [runs, waits, pending] = [RUNS, WAITS, PENDING].map(|name| format!("{prefix}{name}"));
        // A graph that was saved before these counts existed reads its own checkpoints unchanged.
        if !state.contains(&waits) {
            return Ok(());
        }
        let sums = |tensors: &[TensorInfo]| -> Vec<String> {
            let is_sum = |name: &&String| {
                let parameter = name.strip_suffix(ACCUMULATED).and_then(|it| it.strip_suffix('.'));
                parameter.is_some_and(|it| it.starts_with(prefix) && state.contains(it))
            };
            tensors.iter().map(|info| &info.name).filter(is_sum).cloned().collect()
        };
        let (stored_sums, has_counts) = (sums(file.tensors()), file.contains(&waits));
        let accumulated =
            if has_counts { file.contains(&pending) } else { !stored_sums.is_empty() };
        if !has_counts {
            self.counts.insert(waits.clone(), 0);
        }
        match (accumulated, state.contains(&pending)) {
            (false, true) => {
                self.counts.insert(pending, 0);
                self.left_out
                    .extend(sums(state.tensors()).into_iter().filter(|it| !file.contains(it)));
            }
            (true, true) if !has_counts => {
                tracing::warn!("{UNRECORDED}, so the program's number is taken for it");
                self.counts.insert(pending, UNKNOWN_PENDING);
            }
            (true, false) => {
                let lost = if has_counts { read_count(file, &pending)? } else { UNKNOWN_PENDING };
                if lost < 0 {
                    let remedy = "load it with the same `accumulate`, run once, and save it again";
                    return Err(Error::format(file.path(), format!("{UNRECORDED}; {remedy}")));
                }
                if lost > 0 {
                    tracing::warn!(
                        "the gradients of the last {lost} runs were never applied, so {runs} goes back by {lost}"
                    );
                }
                for name in [runs, waits] {
                    let count = read_count(file, &name)?.saturating_sub(lost);
                    self.counts.insert(name, count);
                }
                self.left_out.extend(stored_sums.into_iter().filter(|it| !state.contains(it)));
                self.left_out.insert(pending);
            }
            _ => {}
        }
        Ok(())
    }
}

fn read_count(file: &Safetensors, name: &str) -> Result<i32> {
    let info = file.info(name)?;
    match file.data(name)?.try_into() {
        Ok(bytes) if info.dtype == DType::I32 => Ok(i32::from_le_bytes(bytes)),
        _ => Err(Error::format(file.path(), format!("{info} is not one I32 count"))),
    }
}
