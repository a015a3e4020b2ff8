//! The file in the cache folder that keeps the tuning of one device and driver.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::info::DeviceInfo;
use crate::error::{Error, Result};
use crate::formats::{read_json, write_atomically};
use crate::options::Tuning;

const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct TuningFile {
    version: u32,
    tuning: Tuning,
}

fn tuning_path(folder: &Path, device: &DeviceInfo) -> PathBuf {
    let name = format!("{} {}", device.name, device.driver);
    let words = name.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
    let mut name = words.collect::<Vec<_>>().join("-");
    name.truncate(200);
    folder.join(format!("tuning-{name}.json"))
}

/// A missing or damaged file gives no entries, so the default kernels are used.
pub(super) fn read(folder: &Path, device: &DeviceInfo) -> Tuning {
    let path = tuning_path(folder, device);
    match path.exists().then(|| read_json::<TuningFile>(&path)) {
        Some(Ok(TuningFile { version: VERSION, tuning })) => tuning,
        Some(_) => {
            tracing::warn!("{} cannot be read, so the default kernels are used", path.display());
            Tuning::default()
        }
        None => Tuning::default(),
    }
}

/// Replaces the file, and returns its path.
pub(super) fn write(folder: &Path, device: &DeviceInfo, tuning: Tuning) -> Result<PathBuf> {
    let path = tuning_path(folder, device);
    let json = serde_json::json!(TuningFile { version: VERSION, tuning });
    std::fs::create_dir_all(folder).map_err(Error::io(folder))?;
    write_atomically(&path, format!("{json:#}\n").as_bytes())?;
    Ok(path)
}
