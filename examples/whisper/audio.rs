//! From an audio file to Whisper's log-mel features.

use std::f64::consts::PI;
use std::io::{self, Read};
use std::path::Path;

use vkgraph::{DType, Device, Graph, Stft, Weights};

use crate::common::Outcome;
use crate::file;

pub const RATE: usize = 16_000;
pub const HOP: usize = 160;
const FRAME_LEN: usize = 400;
const BINS: usize = FRAME_LEN / 2 + 1;

/// The mean of the channels, at [`RATE`]. The path `-` is stdin.
pub fn read(path: &Path) -> Outcome<Vec<f32>> {
    let mut bytes = Vec::new();
    match path == "-" {
        true => io::stdin().read_to_end(&mut bytes)?,
        false => std::fs::File::open(path)?.read_to_end(&mut bytes)?,
    };
    let (samples, rate) = file::decode(bytes)?;
    if !(1000..=1_000_000).contains(&rate) {
        return Err(format!("{rate} Hz is no rate for speech").into());
    }
    Ok(if rate as usize == RATE { samples } else { resample(&samples, rate) })
}

/// With a windowed sinc, which is long because the features see 80 dB below the peak.
fn resample(samples: &[f32], rate: u32) -> Vec<f32> {
    const ZEROS: f64 = 96.0;
    const POINTS_EACH: f64 = 4096.0;
    let point = |i: usize| {
        let angle = PI * (i as f64 + 0.5) / POINTS_EACH;
        angle.sin() / angle * (angle / ZEROS / 2.0).cos().powi(4)
    };
    let sinc: Vec<f64> = (0..=(ZEROS * POINTS_EACH) as usize + 1).map(point).collect();
    let step = f64::from(rate) / RATE as f64;
    let cutoff = 0.955 / step.max(1.0);
    let at = |center: f64| {
        let [start, end] = [-ZEROS, ZEROS].map(|zeros| (center + zeros / cutoff).ceil() as usize);
        let weight =
            |tap: usize| sinc[((tap as f64 - center).abs() * cutoff * POINTS_EACH) as usize];
        let terms =
            (start..end.min(samples.len())).map(|tap| f64::from(samples[tap]) * weight(tap));
        (cutoff * terms.sum::<f64>()) as f32
    };
    (0..(samples.len() as f64 / step) as usize).map(|i| at(i as f64 * step)).collect()
}

/// `(bands, BINS)`: triangles of equal area on Slaney's mel scale.
fn mel_filters(bands: usize) -> Vec<f32> {
    let log_step = 6.4_f64.ln() / 27.0;
    let hertz = |mel: f64| match mel {
        ..15.0 => mel * 200.0 / 3.0,
        _ => 1000.0 * ((mel - 15.0) * log_step).exp(),
    };
    let highest = 15.0 + 8.0_f64.ln() / log_step;
    let weight = |index: usize| {
        let corner = |i: usize| hertz(highest * (index / BINS + i) as f64 / (bands + 1) as f64);
        let (low, peak, high) = (corner(0), corner(1), corner(2));
        let frequency = (index % BINS * RATE / FRAME_LEN) as f64;
        let height = ((frequency - low) / (peak - low)).min((high - frequency) / (high - peak));
        (height.max(0.0) * 2.0 / (high - low)) as f32
    };
    (0..bands * BINS).map(weight).collect()
}

/// `(samples / HOP, bands)`, computed on the device.
pub fn log_mel(device: &Device, samples: &[f32], bands: usize) -> vkgraph::Result<Vec<f32>> {
    let g = Graph::new();
    let hann = 0.5 - 0.5 * (g.arange(FRAME_LEN) * (2.0 * PI / FRAME_LEN as f64) as f32).cos();
    let signal = g.input("samples", DType::F32, [samples.len()]);
    let frames = samples.len() / HOP;
    let spectrum = signal.stft(hann, &Stft::new(FRAME_LEN, HOP)).slice(0, ..frames);
    let [real, imaginary] = spectrum.chunk(-1);
    let power = (real * real + imaginary * imaginary).reshape([frames, BINS]);
    let mel = power.linear(g.constant(&mel_filters(bands), [bands, BINS]));
    let decades = mel.maximum(1e-10).log() * std::f32::consts::LOG10_E;
    g.output("features", (decades.maximum(decades.max(1).max(0) - 8.0) + 4.0) / 4.0);

    let mut program = device.compile(&g, &Weights::default())?;
    program.set("samples", samples)?;
    program.compute()?;
    program.get("features")
}
