//! Transcribes speech: `cargo run --release --example whisper -- openai/whisper-tiny speech.wav`.

mod audio;
#[path = "../common/mod.rs"]
mod common;
mod file;
mod model;
mod tokens;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use common::{Checkpoint, Flags, Module, Outcome};
use model::{Config, Whisper};
use tokens::Rules;
use vkgraph::{DType, Graph, Program};

#[derive(Parser)]
struct Arguments {
    #[command(flatten)]
    flags: Flags,
    /// A WAV, FLAC or MP3 file of any rate, depth and length, or - for stdin
    audio: PathBuf,
}

/// The encoder and one step of the decoder, on one state.
fn compile(checkpoint: &Checkpoint, config: &Config) -> Outcome<[Program; 2]> {
    let Checkpoint { device, weights, .. } = checkpoint;
    let graphs = [Graph::new(), Graph::new()];
    let model = |graph| Whisper::new(Module::root(graph, weights), config);
    let (encoder, decoder) = (model(&graphs[0])?, model(&graphs[1])?);
    let window = [2 * config.max_source_positions, config.num_mel_bins];
    encoder.remember(encoder.encode(graphs[0].input("features", DType::F32, window))?)?;
    let [token, position] =
        ["token", "position"].map(|name| graphs[1].input(name, DType::I32, [1]));
    graphs[1].output("logits", decoder.decode(token, position)?);

    let decoder = device.compile(&graphs[1], weights)?;
    Ok([device.compile_with(&graphs[0], &[weights], decoder.state())?, decoder])
}

fn step(decoder: &mut Program, token: usize, position: usize) -> Outcome<Vec<f32>> {
    decoder.set("token", &[token as i32])?;
    decoder.set("position", &[position as i32])?;
    decoder.compute()?;
    Ok(decoder.get("logits")?)
}

/// The start token, the language that the model hears, and the task.
fn prompt(decoder: &mut Program, rules: &Rules, has_times: bool) -> Outcome<Vec<usize>> {
    let mut prompt = vec![rules.decoder_start_token_id];
    let logits = step(decoder, prompt[0], 0)?;
    prompt.extend(tokens::best(&logits, rules.lang_to_id.values().copied()));
    prompt.extend(rules.task_to_id.get("transcribe"));
    prompt.extend((!has_times).then_some(rules.no_timestamps_token_id));
    Ok(prompt)
}

fn transcribe(Arguments { flags, audio: path }: Arguments) -> Outcome {
    let mut samples = audio::read(&path).map_err(|error| format!("{}: {error}", path.display()))?;
    let checkpoint = Checkpoint::open(&flags, &["whisper"])?;
    let config: Config = checkpoint.json("config.json")?;
    let rules: Rules = checkpoint.json("generation_config.json")?;
    let spellings = tokens::spellings(&checkpoint.json("tokenizer.json")?)?;
    let [mut encoder, mut decoder] = compile(&checkpoint, &config)?;

    let (window, bands) = (2 * config.max_source_positions, config.num_mel_bins);
    samples.resize(samples.len().max(window * audio::HOP), 0.0);
    let features = audio::log_mel(&checkpoint.device, &samples, bands)?;
    // Long audio needs timestamps, which say where the next window should start.
    let has_times = features.len() > window * bands;
    let (mut frame, mut start) = (0, Vec::new());
    while frame * bands < features.len() {
        let padded = features[frame * bands..].iter().copied().chain(std::iter::repeat(0.0));
        encoder.set("features", &padded.take(window * bands).collect::<Vec<_>>())?;
        encoder.compute()?;
        if frame == 0 {
            start = prompt(&mut decoder, &rules, has_times)?;
        }

        let mut tokens = start.clone();
        for position in 0..config.max_target_positions - 1 {
            let logits = step(&mut decoder, tokens[position], position)?;
            if position + 1 == tokens.len() {
                let next = rules.choose(&logits, &tokens[start.len()..], has_times);
                let Some(next) = next.filter(|&id| id != rules.eos_token_id) else { break };
                tokens.push(next);
            }
        }
        let tokens = &tokens[start.len()..];
        let cut = rules.unfinished(tokens).filter(|&(_, frames)| has_times && frames > 0);
        let (end, frames) = cut.unwrap_or((tokens.len(), window));
        let bytes = tokens[..end].iter().filter_map(|id| spellings.get(id)).flatten();
        print!("{}", String::from_utf8_lossy(&bytes.copied().collect::<Vec<_>>()));
        io::stdout().flush()?;
        frame += frames;
    }
    println!();
    Ok(())
}

fn main() -> ExitCode {
    common::exit_code(transcribe(Arguments::parse()))
}
