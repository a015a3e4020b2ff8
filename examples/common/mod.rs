//! What the examples on Hugging Face checkpoints share: flags, loading, and weights by name.

use std::fs;
use std::path::PathBuf;

use safetensors::{Dtype, SafeTensors};
use serde::de::DeserializeOwned;
use vkgraph::hub::Hub;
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
    pub fn open(Flags { model, device, half }: &Flags) -> Outcome<Self> {
        let folder = match model.exists() {
            true => model.clone(),
            false => Hub::from_env()?.fetch(&model.to_string_lossy().parse()?, |_| {})?,
        };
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
        let read =
            || -> Outcome<T> { Ok(serde_json::from_slice(&fs::read(self.folder.join(name))?)?) };
        read().map_err(|error| format!("{}: {error}", self.folder.join(name).display()).into())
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
