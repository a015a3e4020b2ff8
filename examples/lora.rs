//! Fine-tunes a language model on a text file with LoRA, and writes a GGUF adapter:
//!
//! ```sh
//! cargo run --release --example lora -- MODEL.gguf TEXT.txt -o adapter.gguf
//! vkgraph run MODEL.gguf --lora adapter.gguf
//! ```
//!
//! The model's own weights stay frozen, and quantized if they are. Forward pass, loss, backward
//! pass and AdamW are one program.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use clap::Parser;
use vkgraph::files::{check_output, read_text};
use vkgraph::gguf::{Metadata, Writer};
use vkgraph::llm::{Lora, Model};
use vkgraph::nn::{Init, Module, Optimizer};
use vkgraph::tokenizer::{EncodeOptions, Tokenizer};
use vkgraph::{DType, Device, DeviceId, DeviceOptions, Graph, TensorInfo};

/// The matrices that are adapted.
const TARGETS: [&str; 5] = ["attn_q", "attn_k", "attn_v", "attn_qkv", "attn_output"];

/// Fine-tunes a language model on a text file with LoRA, and writes a GGUF adapter
#[derive(Parser)]
struct Arguments {
    /// A GGUF file
    model: PathBuf,
    /// A text file. Each step takes the next piece, and starts again at the end
    text: PathBuf,
    /// The adapter to write
    #[arg(short, long, default_value = "adapter.gguf")]
    output: PathBuf,
    /// cpu or vulkan:N [default: the best GPU, else the CPU]
    #[arg(long)]
    device: Option<DeviceId>,
    /// How many updates to make
    #[arg(long, default_value_t = 100)]
    steps: usize,
    /// The tokens in each step, if the text has that many
    #[arg(long, default_value_t = 512, value_parser = clap::value_parser!(u32).range(1..))]
    tokens: u32,
    /// The rank of each update
    #[arg(long, default_value_t = 16, value_parser = clap::value_parser!(u16).range(1..))]
    rank: u16,
    /// The learning rate of the first step. It falls evenly towards 0
    #[arg(long, default_value_t = 1e-3)]
    rate: f32,
    /// Chooses the adapter's first values
    #[arg(long, default_value_t = 0)]
    seed: u64,
}

fn train(arguments: &Arguments) -> Result<(), Box<dyn std::error::Error>> {
    let model = Model::open(&arguments.model)?;
    check_output(&arguments.output, model.file().parts().chain([&*arguments.text]))?;
    let text = read_text(&arguments.text)?;
    let ids = Tokenizer::from_gguf(model.file())?.encode(&text, EncodeOptions::default());
    let ids: Vec<i32> = ids.into_iter().map(u32::cast_signed).collect();
    if ids.len() < 2 {
        return Err(format!("{} has fewer than two tokens", arguments.text.display()).into());
    }
    let len = (arguments.tokens as usize).min(ids.len() - 1);

    let graph = Graph::new();
    let (net, rank) = (Module::new(&graph), usize::from(arguments.rank));
    let alpha = 2.0 * rank as f32;
    let mut lora = Lora::new(alpha);
    for TensorInfo { name, shape, .. } in model.file().tensors() {
        let is_target = TARGETS.iter().any(|target| name.ends_with(&format!(".{target}.weight")));
        if let (true, &[outputs, inputs]) = (is_target, &shape[..]) {
            let a = net.at(name).parameter("lora_a", [rank, inputs], Init::fan_in(inputs));
            let b = net.at(name).parameter("lora_b", [outputs, rank], Init::Constant(0.0));
            lora.insert(name, a, b);
        }
    }
    let tokens = graph.input("tokens", DType::I32, [len + 1]);
    let loss = model.forward(tokens.slice(0, ..len), &lora)?.cross_entropy(tokens.slice(0, 1..));
    let rate = graph.input("rate", DType::F32, []);
    graph.output("norm", Optimizer::adamw().clip_norm(1.0).minimize(&net, loss, rate));
    graph.output("loss", loss);

    let mut metadata = Metadata::new();
    metadata.insert("general.architecture", model.file().architecture()?);
    metadata.insert("general.type", "adapter");
    metadata.insert("adapter.type", "lora");
    metadata.insert("adapter.lora.alpha", alpha);
    let describe =
        |(name, it): (String, vkgraph::Tensor<'_>)| TensorInfo::new(name, DType::F32, it.shape());
    let matrices: Vec<TensorInfo> = net.parameters().into_iter().map(describe).collect();
    // A path that cannot be written should fail now, and not after the training.
    drop(Writer::create(&arguments.output, &metadata, &matrices)?);

    let device = Device::open_with(arguments.device, &DeviceOptions::default())?;
    eprintln!("training on {} tokens, {len} a step, on {}", ids.len(), device.info().name);
    let mut program = device.compile(&graph, &device.load_from_gguf(model.file(), |_| true)?)?;
    net.initialize(program.state(), arguments.seed)?;
    if let Some(plan) = program.plan() {
        eprintln!("a step has {} dispatches and {} barriers", plan.dispatches(), plan.barriers());
    }

    let (mut out, steps, mut times) = (io::stdout(), arguments.steps, Vec::new());
    for step in 0..steps {
        let started = Instant::now();
        // The last piece reaches back as far as it must to be whole.
        let start = (step % (ids.len() - 1).div_ceil(len) * len).min(ids.len() - 1 - len);
        program.set("tokens", &ids[start..=start + len])?;
        program.set("rate", &[arguments.rate * (1.0 - step as f32 / steps as f32)])?;
        program.compute()?;
        let (loss, norm) = (program.get::<f32>("loss")?[0], program.get::<f32>("norm")?[0]);
        let ms = *times.push_mut(started.elapsed().as_secs_f64() * 1e3);
        writeln!(out, "step {}/{steps}: loss {loss:.5}, gradient {norm:.3}, {ms:.1} ms", step + 1)?;
        if !norm.is_finite() {
            return Err("the training has diverged; try a lower --rate".into());
        }
    }

    let mut writer = Writer::create(&arguments.output, &metadata, &matrices)?;
    matrices.iter().try_for_each(|it| writer.write(&program.state().get_bytes(&it.name)?))?;
    writer.finish()?;
    eprintln!("wrote {}", arguments.output.display());
    times.sort_by(f64::total_cmp);
    if let Some(median) = times.get(steps / 2) {
        writeln!(out, "median step: {median:.2} ms")?;
    }
    Ok(())
}

fn main() -> ExitCode {
    let outcome = train(&Arguments::parse()).inspect_err(|error| eprintln!("error: {error}"));
    outcome.map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
