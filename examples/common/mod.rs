//! What the examples on Hugging Face checkpoints share: flags, loading, and weights by name.

use std::fs;
use std::path::{Path, PathBuf};

use safetensors::{Dtype, SafeTensors};
use serde::de::DeserializeOwned;
use vkgraph::hub::{Hub, ModelName};
use vkgraph::tools::read_json;
use vkgraph::{DType, Device, DeviceId, DeviceOptions, Graph, Tensor, TensorInfo, Weights};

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
            let config: serde_json::Value = read_json(&folder.join("config.json"))?;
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
            rounded(&device, &fs::read(folder.join("model.safetensors"))?)?
        } else {
            device.load_safetensors(&folder)?
        };
        Ok(Self { folder, device, weights })
    }

    pub fn json<T: DeserializeOwned>(&self, name: &str) -> Outcome<T> {
        Ok(read_json(&self.folder.join(name))?)
    }
}

fn rounded(device: &Device, file: &[u8]) -> Outcome<Weights> {
    let mut tensors = Vec::new();
    for (name, view) in SafeTensors::deserialize(file)?.iter() {
        let stored = match view.dtype() {
            Dtype::F32 => DType::F32,
            Dtype::F16 => DType::F16,
            Dtype::BF16 => DType::BF16,
            _ => continue,
        };
        let dtype = if view.shape().len() > 1 { DType::F16 } else { DType::F32 };
        let bytes = dtype.encode(&stored.decode(view.data())?)?;
        tensors.push((TensorInfo::new(name, dtype, view.shape()), bytes));
    }
    Ok(device.load_slices(tensors.iter().map(|(info, bytes)| (info.clone(), &bytes[..])))?)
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
