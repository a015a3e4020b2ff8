//! Turns phonemes into speech with a Piper voice:
//!
//! ```sh
//! cargo run --release --example speak -- \
//!     rhasspy/piper-voices:en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx "həlˈoʊ wˈɜːld" -o hello.wav
//! ```
//!
//! `espeak-ng -q --ipa TEXT` prints a text's phonemes.

#[path = "common/onnx.rs"]
mod common;

use std::collections::HashMap;
use std::io::Cursor;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::Parser;
use common::Outcome;
use serde::Deserialize;
use unicode_normalization::UnicodeNormalization;
use vkgraph::DeviceId;
use vkgraph::files::{check_output, read_json, write_atomically};
use vkgraph::onnx::Model;

#[derive(Parser)]
struct Arguments {
    /// VOICE.onnx, with VOICE.onnx.json beside it, or the same as owner/repo:PATH on the hub
    voice: PathBuf,
    /// In the International Phonetic Alphabet
    phonemes: String,
    /// The WAV file to write
    #[arg(short, long)]
    output: PathBuf,
    /// Of a voice that has several
    #[arg(long, default_value_t = 0)]
    speaker: i64,
    /// cpu or vulkan:N [default: the best GPU, else the CPU]
    #[arg(long)]
    device: Option<DeviceId>,
}

#[derive(Deserialize)]
struct Voice {
    audio: Audio,
    inference: Scales,
    phoneme_id_map: HashMap<String, Vec<i64>>,
}

#[derive(Deserialize)]
struct Audio {
    sample_rate: u32,
}

#[derive(Deserialize)]
struct Scales {
    noise_scale: f32,
    length_scale: f32,
    noise_w: f32,
}

impl Voice {
    /// Between a mark for the start and one for the end, with a pause after each.
    fn ids(&self, phonemes: &str) -> Outcome<Vec<i64>> {
        let words = Vec::from_iter(phonemes.split_whitespace()).join(" ");
        let symbols = ['^'].into_iter().chain(words.nfd()).flat_map(|it| [it, '_']).chain(['$']);
        let ids = |symbol: char| {
            let found = self.phoneme_id_map.get(&symbol.to_string()).cloned();
            found.ok_or_else(|| format!("the voice has no phoneme {symbol:?}"))
        };
        Ok(symbols.map(ids).collect::<Result<Vec<_>, _>>()?.concat())
    }
}

fn settings_name(voice: &Path) -> String {
    format!("{}.json", voice.file_name().unwrap_or_default().display())
}

fn speak(Arguments { voice, phonemes, output, speaker, device }: Arguments) -> Outcome {
    let path = common::fetch(&voice, |path| Ok(vec![settings_name(path)]))?;
    let (model, settings) = (Model::open(&path)?, path.with_file_name(settings_name(&path)));
    check_output(&output, [&path, &settings])?;
    let voice: Voice = read_json(settings)?;
    let (ids, scales) = (voice.ids(&phonemes)?, &voice.inference);

    let mut session = common::load(&model, device)?;
    session.set("input", [1, ids.len()], &ids)?;
    session.set("input_lengths", [1], &[ids.len() as i64])?;
    session.set("scales", [3], &[scales.noise_scale, scales.length_scale, scales.noise_w])?;
    if speaker != 0 || model.inputs().iter().any(|input| input.name == "sid") {
        session.set("sid", [1], &[speaker])?;
    }
    session.compute()?;

    let (sample_rate, sample_format) = (voice.audio.sample_rate.max(1), hound::SampleFormat::Int);
    let format = hound::WavSpec { channels: 1, sample_rate, bits_per_sample: 16, sample_format };
    let mut file = Cursor::new(Vec::new());
    let mut writer = hound::WavWriter::new(&mut file, format)?;
    for sample in session.get::<f32>("output")? {
        writer.write_sample((sample * 32768.0).round() as i16)?;
    }
    eprintln!("{:.2} s of speech", f64::from(writer.duration()) / f64::from(sample_rate));
    writer.finalize()?;
    Ok(write_atomically(output, file.get_ref())?)
}

fn main() -> ExitCode {
    common::exit_code(speak(Arguments::parse()))
}
