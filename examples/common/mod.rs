//! What the examples on Hugging Face checkpoints share: flags, loading, and weights by name.

use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use vkgraph::files::read_json;
use vkgraph::hub::{Hub, ModelName};
use vkgraph::{DType, Device, DeviceId, DeviceOptions, Graph, Tensor, Weights};

pub type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

#[derive(clap::Args)]
pub struct Flags {
    /// A folder with a safetensors checkpoint, or a Hugging Face owner/repo
    pub model: PathBuf,
    /// cpu or vulkan:N [default: the best GPU, else the CPU]
    #[arg(long)]
    pub device: Option<DeviceId>,
    /// Rounds matrices and filters to F16, which a GPU multiplies several times as fast
    #[arg(long)]
    pub half: bool,
}

pub struct Checkpoint {
    folder: PathBuf,
    pub device: Device,
    pub weights: Weights,
}

impl Checkpoint {
    /// Refuses a checkpoint that is none of `model_types`, before its weights are downloaded.
    pub fn open(Flags { model, device, half }: &Flags, model_types: &[&str]) -> Outcome<Self> {
        let check = |folder: &Path| {
            let config: serde_json::Value = read_json(folder.join("config.json"))?;
            match config["model_type"].as_str() {
                Some(found) if !model_types.contains(&found) => Err(vkgraph::Error::Unsupported(
                    format!("the model_type is {found:?}, not {}", model_types.join(" or ")),
                )),
                _ => Ok(()),
            }
        };
        let folder = match ModelName::unless_local(model)? {
            Some(name) => Hub::from_env()?.fetch_checkpoint(&name, check, |_| {})?,
            None => model.clone(),
        };
        check(&folder)?;
        let device = Device::open_with(*device, &DeviceOptions::default())?;
        eprintln!("device: {}", device.info().name);
        let weights = if *half {
            device.load_safetensors_as(&folder, DType::F16)?
        } else {
            device.load_safetensors(&folder)?
        };
        Ok(Self { folder, device, weights })
    }

    pub fn json<T: DeserializeOwned>(&self, name: &str) -> Outcome<T> {
        Ok(read_json(self.folder.join(name))?)
    }
}

/// The weights whose names start with one prefix, as PyTorch names a module's.
#[derive(Clone)]
pub struct Module<'g> {
    pub graph: &'g Graph,
    weights: &'g Weights,
    prefix: String,
}

impl<'g> Module<'g> {
    pub fn root(graph: &'g Graph, weights: &'g Weights) -> Self {
        Self { graph, weights, prefix: String::new() }
    }

    pub fn child(&self, name: impl std::fmt::Display) -> Self {
        Self { prefix: format!("{}{name}.", self.prefix), ..*self }
    }

    pub fn get(&self, name: &str) -> vkgraph::Result<Tensor<'g>> {
        Ok(self.graph.weight(self.weights.info(&format!("{}{name}", self.prefix))?))
    }

    pub fn linear(&self, name: &str, x: Tensor<'g>) -> vkgraph::Result<Tensor<'g>> {
        let layer = self.child(name);
        let product = x.linear(layer.get("weight")?);
        Ok(layer.get("bias").map_or(product, |bias| product + bias))
    }
}

pub fn exit_code(outcome: Outcome) -> std::process::ExitCode {
    u8::from(outcome.inspect_err(|error| eprintln!("error: {error}")).is_err()).into()
}
