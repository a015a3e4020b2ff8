//! Times the models of the examples on the checkpoints that `race_torch.py` writes.
//!
//! Inputs and results stay in device memory, as they do on PyTorch's side.

#[path = "../examples/common/mod.rs"]
mod common;
#[path = "../examples/classify/resnet.rs"]
mod resnet;
#[expect(dead_code, reason = "the decoder is not timed")]
#[path = "../examples/whisper/model.rs"]
mod whisper;

use std::process::ExitCode;
use std::time::{Duration, Instant};

use clap::Parser;
use common::{Checkpoint, Flags, Module, Outcome};
use vkgraph::{DType, Graph};

#[derive(Parser)]
struct Arguments {
    #[command(flatten)]
    flags: Flags,
    /// Images in one run of a ResNet
    #[arg(long, default_value_t = 1)]
    batch: usize,
    /// Also writes the time of each dispatch to stderr
    #[arg(long)]
    profile: bool,
    /// Passed by `cargo bench`
    #[arg(long, hide = true)]
    bench: bool,
}

fn time(Arguments { flags, batch, profile, .. }: Arguments) -> Outcome {
    let checkpoint = Checkpoint::open(&flags, &["resnet", "whisper"])?;
    let config: serde_json::Value = checkpoint.json("config.json")?;
    let (g, whisper_config);
    g = Graph::new();
    let root = Module::root(&g, &checkpoint.weights);
    let (input, result);
    if config["model_type"] == "whisper" {
        whisper_config = serde_json::from_value(config)?;
        let model = whisper::Whisper::new(root, &whisper_config)?;
        input = g.state("input", DType::F32, [3000, whisper_config.num_mel_bins]);
        result = model.encode(input)?;
    } else {
        let depths: Vec<usize> = serde_json::from_value(config["depths"].clone())?;
        input = g.state("input", DType::F32, [batch, 3, 224, 224]);
        result = resnet::logits(&root, &depths, input)?;
    }
    g.state("result", DType::F32, result.shape()).assign(result);

    let mut program = checkpoint.device.compile(&g, &checkpoint.weights)?;
    let noise: Vec<f32> = (0..input.shape().elements()).map(|i| (i as f32 * 1.7).sin()).collect();
    program.state().set("input", &noise)?;
    let (started, mut times) = (Instant::now(), Vec::new());
    while times.len() < 5 || started.elapsed() < Duration::from_secs(1) {
        let lap = Instant::now();
        program.compute()?;
        times.push(lap.elapsed());
    }
    times.sort();
    println!(
        "{}",
        serde_json::json!({ "milliseconds": times[times.len() / 2].as_secs_f64() * 1e3 })
    );
    if profile {
        for dispatch in program.profile()?.dispatches {
            eprintln!("{:9.1} µs  {}", dispatch.duration.as_secs_f64() * 1e6, dispatch.label);
        }
    }
    Ok(())
}

fn main() -> ExitCode {
    common::exit_code(time(Arguments::parse()))
}
