//! A whole `State` as a safetensors file.

use std::path::Path;

use super::optimizer::SKIPS;
use crate::dtype::TensorInfo;
use crate::error::{Error, Result};
use crate::formats::{Safetensors, write_safetensors};
use crate::runtime::State;

/// The key of the format's version, in the file's metadata.
const VERSION_KEY: &str = "vkgraph.checkpoint";
const VERSION: &str = "2";

/// Writes every tensor of the state under its name: the parameters, and all else that the next run
/// depends on. Until the file is complete, an older one of that name stays whole.
pub fn save_checkpoint(state: &State, path: impl AsRef<Path>) -> Result<()> {
    let data = |name: &str| state.get_bytes(name);
    write_safetensors(path.as_ref(), &[(VERSION_KEY, VERSION)], state.tensors(), data)
}

/// Restores what [`save_checkpoint`] wrote, so that the same program goes on bit for bit.
///
/// The file must have exactly the state's tensors. If it does not, the state is left as it was.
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
    // Version 1 has no counts of skipped updates, and skipped none: those stay zero.
    let is_stored =
        |info: &&TensorInfo| !is_version_1 || info.name.rsplit('.').next() != Some(SKIPS);
    let tensors: Vec<&TensorInfo> = state.tensors().iter().filter(is_stored).collect();
    for &info in &tensors {
        let stored = file.info(&info.name)?;
        if stored != info {
            return refusal(format!("it has {stored}, but the state has {info}"));
        }
    }
    if file.names().count() > tensors.len() {
        let is_extra = |name: &&str| tensors.iter().all(|info| info.name != *name);
        let name = file.names().find(is_extra).unwrap_or_default();
        return refusal(format!("it has {name:?}, which the state does not"));
    }
    state.reset()?;
    tensors.iter().try_for_each(|info| state.set_bytes(&info.name, file.data(&info.name)?))
}
