//! What the examples on ONNX models share.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use vkgraph::hub::{Hub, ModelName};
use vkgraph::onnx::{Model, Session};
use vkgraph::{Device, DeviceId, DeviceOptions};

pub type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

/// A local file, or the download of `owner/repo:PATH` with the files that it `needs`.
pub fn fetch(name: &Path, needs: fn(&Path) -> vkgraph::Result<Vec<String>>) -> Outcome<PathBuf> {
    match ModelName::unless_local(name)? {
        Some(name) => Ok(Hub::from_env()?.fetch_file(&name, needs, |_| {})?),
        None => Ok(name.to_owned()),
    }
}

pub fn load(model: &Model, device: Option<DeviceId>) -> Outcome<Session> {
    let device = Device::open_with(device, &DeviceOptions::default())?;
    eprintln!("device: {}", device.info().name);
    Ok(model.load(&device)?)
}

pub fn exit_code(outcome: Outcome) -> ExitCode {
    u8::from(outcome.inspect_err(|error| eprintln!("error: {error}")).is_err()).into()
}
