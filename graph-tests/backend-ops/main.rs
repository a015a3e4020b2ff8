//! Conformance: compares a device with the CPU reference, times its kernels, and lists what it
//! supports. See `docs/conformance.md`.

mod case;
mod cases;
mod compare;
mod compile;
mod data;
mod golden;
mod grad;
mod models;
mod onnx;
mod ops;
mod perf;
mod scene;
mod sizes;
mod soak;
mod stress;
mod support;
mod test;
mod tier;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::{Args, Parser};
use vkgraph::{Device, DeviceId, DeviceOptions, Limits, Specialization};

use case::{Case, Set};

type Outcome<T = ()> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// Checks a device against vkgraph's CPU reference.
#[derive(Parser)]
#[command(name = "backend-ops", version)]
enum Mode {
    /// Compares outputs and state with the CPU's, on each tier of the device
    Test {
        #[command(flatten)]
        common: Common,
        #[command(flatten)]
        options: test::Options,
    },
    /// Compares gradients with PyTorch's and with finite differences, on each tier of the device
    Grad {
        #[command(flatten)]
        common: Common,
        #[command(flatten)]
        options: test::Options,
    },
    /// Has the driver build each case's pipelines, and runs nothing
    Compile {
        #[command(flatten)]
        common: Common,
        #[command(flatten)]
        options: compile::Options,
    },
    /// Runs a folder of ONNX models, and compares their outputs with recorded ones
    Onnx {
        #[command(flatten)]
        common: Common,
        /// It has NAME.onnx and NAME.safetensors for each case
        folder: std::path::PathBuf,
    },
    /// Times cases of the sizes found in models
    Perf {
        #[command(flatten)]
        common: Common,
        /// Also times up to this many tile and workgroup choices for each kernel
        #[arg(long, value_name = "N", conflicts_with = "json")]
        variants: Option<usize>,
    },
    /// Counts, for each op, the cases that the device can compile
    Support {
        #[command(flatten)]
        common: Common,
        #[command(flatten)]
        options: support::Options,
    },
    /// Runs work that is too large for one buffer or one submission, and times the submissions
    Stress {
        #[command(flatten)]
        common: Common,
        #[command(flatten)]
        options: stress::Options,
    },
    /// Compiles models for many sizes of input, and counts and times the pipelines that this takes
    Sizes {
        #[command(flatten)]
        common: Common,
        #[command(flatten)]
        options: sizes::Options,
    },
    /// Checks that memory stays flat over many steps and many compilations
    Soak {
        #[command(flatten)]
        common: Common,
        #[command(flatten)]
        options: soak::Options,
    },
}

#[derive(Args)]
struct Common {
    /// Only these ops, separated by commas
    #[arg(short, long, value_name = "OP", value_delimiter = ',', value_parser = ops::parse)]
    op: Vec<&'static str>,
    /// Only the case with this name, or else those whose names contain it
    #[arg(long, value_name = "SUBSTRING")]
    case: Option<String>,
    /// Prints JSON
    #[arg(long)]
    json: bool,
    /// cpu or vulkan:N [default: the best GPU, else the CPU]
    #[arg(long)]
    device: Option<DeviceId>,
    /// Lowers the device's limits, as in no_f16,max_binding_bytes=65536
    #[arg(long, value_name = "LIST", value_parser = parse_limits)]
    limits: Option<String>,
    /// Compiles every node on its own
    #[arg(long)]
    no_fusion: bool,
    /// Uses pipelines that read all sizes and literals at run time. Tests also compare their results
    /// with those of specialized ones, bit for bit
    #[arg(long)]
    shared: bool,
    /// The most dispatches in one submission
    #[arg(long, value_name = "N")]
    max_segment_dispatches: Option<usize>,
    /// The longest that one submission is estimated to take
    #[arg(long, value_name = "T")]
    max_segment_ms: Option<f64>,
}

fn parse_limits(list: &str) -> vkgraph::Result<String> {
    Limits::default().lowered(list).map(|_| list.to_owned())
}

impl Common {
    /// Each case is compiled as if it were the first, whatever came before it.
    fn open_device(&self) -> Outcome<Device> {
        self.open_device_with(Specialization::First)
    }

    fn open_device_with(&self, specialization: Specialization) -> Outcome<Device> {
        self.open_device_as(&DeviceOptions::default(), specialization)
    }

    fn open_device_as(
        &self,
        options: &DeviceOptions,
        specialization: Specialization,
    ) -> Outcome<Device> {
        // The self-check would hide a faulty tier by turning it off.
        let mut options = options.clone();
        options.self_check = false;
        let device = Device::open_with(self.device, &options)?;
        if let Some(reason) = device.fallback_reason() {
            eprintln!("note: using the CPU: {reason}");
        }
        let info = device.info();
        eprintln!("device {}: {} ({})", info.id, info.name, info.driver);
        self.configured(&device, if self.shared { Specialization::Never } else { specialization })
    }

    fn configured(&self, device: &Device, specialization: Specialization) -> Outcome<Device> {
        let mut options = device.options().clone();
        options.specialization = specialization;
        options.fusion = !self.no_fusion;
        options.max_segment_ms = self.max_segment_ms.unwrap_or(options.max_segment_ms);
        options.max_segment_dispatches =
            self.max_segment_dispatches.unwrap_or(options.max_segment_dispatches);
        Ok(device.with_limits(self.limits.as_deref().unwrap_or(""))?.with_options(options))
    }

    fn wants(&self, op: &str) -> bool {
        self.op.is_empty() || self.op.contains(&op)
    }

    fn select(&self, sets: &[Set]) -> Vec<Case> {
        let mut cases = cases::all();
        cases.retain(|case| sets.contains(&case.set) && self.wants(case.op));
        match &self.case {
            Some(name) if cases.iter().any(|case| case.name == *name) => {
                cases.retain(|case| case.name == *name);
            }
            Some(part) => cases.retain(|case| case.name.contains(part)),
            None => {}
        }
        cases
    }

    /// The arguments that give the same device again.
    fn device_arguments(&self, device: &Device) -> String {
        let arguments = [
            Some(format!("--device {}", device.info().id)),
            self.limits.as_ref().map(|list| format!("--limits '{list}'")),
            self.shared.then(|| "--shared".to_owned()),
            self.no_fusion.then(|| "--no-fusion".to_owned()),
            self.max_segment_dispatches.map(|count| format!("--max-segment-dispatches {count}")),
            self.max_segment_ms.map(|ms| format!("--max-segment-ms {ms}")),
        ];
        arguments.into_iter().flatten().collect::<Vec<_>>().join(" ")
    }
}

/// Like `println!`, but a closed pipe is an error and not a panic.
fn print(line: impl std::fmt::Display) -> Outcome {
    Ok(writeln!(io::stdout(), "{line}")?)
}

fn main() -> ExitCode {
    let outcome = match Mode::parse() {
        Mode::Test { common, options } => test::run(&common, &options),
        Mode::Grad { common, options } => grad::run(&common, &options),
        Mode::Compile { common, options } => compile::run(&common, &options),
        Mode::Onnx { common, folder } => onnx::run(&common, &folder),
        Mode::Perf { common, variants } => perf::run(&common, variants),
        Mode::Support { common, options } => support::run(&common, &options),
        Mode::Stress { common, options } => stress::run(&common, &options),
        Mode::Sizes { common, options } => sizes::run(&common, &options),
        Mode::Soak { common, options } => soak::run(&common, &options),
    };
    outcome
        .inspect_err(|error| eprintln!("error: {error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
