//! The flags that several commands share.

use std::fmt::Display;
use std::path::PathBuf;
use std::thread::{self, ScopedJoinHandle};

use clap::Args;
use clap::builder::RangedU64ValueParser;
use vkgraph::llm::{Model, Placement, Session, SessionOptions};
use vkgraph::{DType, Device, DeviceId, DeviceOptions, Error, Limits, Options};

use crate::console::{Outcome, note};

/// A GPU with no room for this many tokens beside the weights gets the CPU's help.
const LEAST_CONTEXT: usize = 4096;

#[derive(Args)]
#[command(next_help_heading = "Device")]
pub struct DeviceFlags {
    /// Where to run. With several, the model fills them in order [default: the best GPU, or else
    /// the CPU]
    #[arg(long, value_name = "cpu|vulkan:N,..", value_delimiter = ',')]
    device: Vec<DeviceId>,
    /// Lowers the device's limits: max_binding_bytes=N, max_buffer_bytes=N, max_bindings=N,
    /// max_workgroups=N, max_workgroup_size=N, max_shared_bytes=N, memory_bytes=N, max_registers=N,
    /// no_subgroups, no_f16, no_int_dot, no_int_reductions, no_coopmat, no_matrix_layout,
    /// no_device_fences, composed_matrices
    #[arg(long, value_name = "LIST", value_parser = limit_list)]
    limits: Vec<String>,
    /// Runs each op as a kernel of its own
    #[arg(long)]
    no_fusion: bool,
    /// The most dispatches in one submission
    #[arg(long, value_name = "N", value_parser = at_least_one(),
        default_value_t = Options::default().max_segment_dispatches)]
    max_segment_dispatches: usize,
    /// The longest that one submission is estimated to take
    #[arg(long, value_name = "T", value_parser = above_zero,
        default_value_t = Options::default().max_segment_ms)]
    max_segment_ms: f64,
}

impl DeviceFlags {
    /// Opens the devices as one, and says which they are.
    pub fn open(&self) -> Outcome<Device> {
        self.open_with(&DeviceOptions::default())
    }

    pub fn open_with(&self, options: &DeviceOptions) -> Outcome<Device> {
        if self.device.len() < 2 {
            return self.open_one(self.device.first().copied(), &self.limits.join(","), options);
        }
        // In a list the CPU takes what the GPUs cannot hold, so the limits spare it.
        let limits = |id| if id == DeviceId::Cpu { String::new() } else { self.limits.join(",") };
        let members = self.device.iter().map(|&id| self.open_one(Some(id), &limits(id), options));
        Ok(Device::group(&members.collect::<Outcome<Vec<_>>>()?)?)
    }

    fn open_one(
        &self,
        id: Option<DeviceId>,
        limits: &str,
        options: &DeviceOptions,
    ) -> Outcome<Device> {
        let device = Device::open_with(id, options)?;
        if let Some(reason) = device.fallback_reason() {
            note(format_args!("notice: no GPU can be used, so this runs on the CPU: {reason}"));
        }
        note(format_args!("device: {} ({})", device.info().id, device.info().name));
        let mut options = device.options().clone();
        options.fusion = !self.no_fusion;
        options.max_segment_dispatches = self.max_segment_dispatches;
        options.max_segment_ms = self.max_segment_ms;
        Ok(device.with_limits(limits)?.with_options(options))
    }
}

#[derive(Args)]
#[command(next_help_heading = "Session")]
pub struct SessionFlags {
    /// The most tokens that a sequence can hold
    #[arg(short, long, value_name = "N", value_parser = at_least_one())]
    pub context: Option<usize>,
    /// The most tokens in one step
    #[arg(short, long, value_name = "N", value_parser = at_least_one(),
        default_value_t = SessionOptions::default().batch)]
    pub batch: usize,
    /// How the KV cache is stored
    #[arg(long, value_name = "f32|f16|q8_0|q4_0", value_parser = cache_type, default_value = "f16")]
    cache_type: DType,
}

impl SessionFlags {
    /// `context` applies unless the flag is given.
    pub fn options(&self, context: Option<usize>) -> SessionOptions {
        let mut options = SessionOptions::default();
        options.context = self.context.or(context);
        options.batch = self.batch;
        options.cache_type = self.cache_type;
        options
    }
}

#[derive(Args)]
#[command(next_help_heading = "Session")]
pub struct AdapterFlag {
    /// A LoRA adapter for the model
    #[arg(long, value_name = "FILE.gguf")]
    pub lora: Option<PathBuf>,
}

impl AdapterFlag {
    pub fn apply(&self, model: Model) -> vkgraph::Result<Model> {
        self.lora.iter().try_fold(model, |model, path| model.with_adapter(path))
    }
}

/// Says what the model needs, and loads it while the pipelines for the first prompt are built.
pub fn load(
    model: &Model,
    device: &Device,
    options: &SessionOptions,
    prompt_len: usize,
) -> Outcome<Session> {
    let placement = place(model, device, options)?;
    thread::scope(|scope| {
        let preparing = scope.spawn(|| placement.prepare(prompt_len));
        let session = placement.load()?;
        join(preparing)?;
        Ok(session)
    })
}

pub fn place(model: &Model, device: &Device, options: &SessionOptions) -> Outcome<Placement> {
    let placement =
        offloading(model, device, options, |device| Placement::new(model, device, options))?;
    note_memory(placement.context(), placement.memory(), placement.device());
    Ok(placement)
}

/// Calls `load` with the device, or with it and the CPU if it is a GPU that the model does not fit.
pub fn offloading<T>(
    model: &Model,
    device: &Device,
    options: &SessionOptions,
    load: impl Fn(&Device) -> vkgraph::Result<T>,
) -> vkgraph::Result<T> {
    if !matches!(device.info().id, DeviceId::Vulkan(_)) {
        return load(device);
    }
    let mut useful = options.clone();
    let least = LEAST_CONTEXT.max(options.expected_tokens).min(model.trained_context());
    useful.context = options.context.or(Some(least));
    let fits = Placement::fits(model, device, &useful)?;
    match fits.then(|| load(device)) {
        None | Some(Err(Error::OutOfMemory(_))) => {}
        Some(loaded) => return loaded,
    }
    let id = device.info().id;
    note(format_args!(
        "notice: the model and its cache do not fit {id}, so a part runs on the CPU"
    ));
    load(&Device::group(&[device.clone(), Device::open(DeviceId::Cpu)?])?)
}

pub fn note_memory(context: usize, memory: impl Display, device: &Device) {
    note(format_args!("context: {context} tokens; memory: {memory}"));
    for (member, bytes) in device.shares() {
        note(format_args!("{} holds {}", member.info().id, indicatif::HumanBytes(bytes)));
    }
    if let count @ 1.. = device.offloaded_layers() {
        note(format_args!("the experts of {count} layer(s) are on the CPU"));
    }
}

pub fn join<T>(thread: ScopedJoinHandle<'_, T>) -> T {
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

pub fn at_least_one() -> RangedU64ValueParser<usize> {
    (1..=u64::from(u32::MAX)).into()
}

pub fn above_zero(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|&number| number > 0.0).ok_or("expected a number above 0")
}

fn limit_list(list: &str) -> vkgraph::Result<String> {
    Limits::default().lowered(list).map(|_| list.to_owned())
}

fn cache_type(name: &str) -> Result<DType, &'static str> {
    match name.parse() {
        Ok(dtype @ (DType::F32 | DType::F16 | DType::Q8_0 | DType::Q4_0)) => Ok(dtype),
        _ => Err("expected f32, f16, q8_0 or q4_0"),
    }
}
