//! What the Fourier transforms promise beyond agreeing with PyTorch: precision, cost, and results
//! that do not depend on a frame's place.

use std::f64::consts::TAU;

use vkgraph::DType::F32;
use vkgraph::{Device, Graph, Limits, Options, Plan, Stft, Tensor, Weights};

use crate::devices::{cpu, vulkan};

fn noise(len: usize) -> Vec<f32> {
    let next = |state: &u32| Some(state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223));
    let states = std::iter::successors(Some(1), next).skip(3).take(len);
    states.map(|state| (state >> 8) as f32 / (1 << 23) as f32 - 1.0).collect()
}

fn run(device: &Device, x: &[f32], op: impl for<'g> Fn(Tensor<'g>) -> Tensor<'g>) -> Vec<f32> {
    let g = Graph::new();
    g.output("y", op(g.input("x", F32, [x.len()])));
    let mut program = device.compile(&g, &Weights::default()).unwrap();
    program.set("x", x).unwrap();
    program.compute().unwrap();
    program.get("y").unwrap()
}

/// The largest error of an `fft` of `len` points, over the size of a typical part of a bin. The
/// truth is the defining sum in `f64`.
fn peak_error(device: &Device, len: usize) -> f64 {
    let x = noise(2 * len);
    let bin = |k: usize| {
        x.as_chunks().0.iter().enumerate().fold([0.0; 2], |[re, im], (j, &[a, b])| {
            let (sin, cos) = (-TAU * (j * k % len) as f64 / len as f64).sin_cos();
            let (a, b) = (f64::from(a), f64::from(b));
            [re + a * cos - b * sin, im + a * sin + b * cos]
        })
    };
    let want: Vec<f64> = (0..len).flat_map(bin).collect();
    let got = run(device, &x, |x| x.reshape([len, 2]).fft());
    let errors = || got.iter().zip(&want).map(|(&got, want)| (f64::from(got) - want).abs());
    let typical = (want.iter().map(|x| x * x).sum::<f64>() / want.len() as f64).sqrt();
    let mean = (errors().map(|x| x * x).sum::<f64>() / want.len() as f64).sqrt() / typical;
    let peak = errors().fold(0.0, f64::max) / typical;
    println!("{len} points on {}: {mean:.2e} in the mean, {peak:.2e} at most", device.info().id);
    assert!(mean.is_finite());
    peak
}

#[test]
fn the_error_at_512_points_is_below_a_millionth() {
    for device in [cpu(), vulkan()] {
        assert!(peak_error(&device, 512) < 1e-6);
    }
}

#[test]
fn every_length_is_transformed() {
    let device = cpu();
    for len in (1..=75).chain([127, 400, 509]) {
        assert!(peak_error(&device, len) < 2e-6, "{len}");
        let x = noise(len);
        let back = run(&device, &x, |x| x.rfft().irfft(len));
        assert!(x.iter().zip(back).all(|(x, back)| (x - back).abs() < 2e-6), "{len}");
    }
}

#[test]
fn a_stream_gives_the_bits_of_the_whole_signal() {
    // Direct stages, and Bluestein's way.
    [30, 37].into_iter().for_each(stream);
}

fn stream(n_fft: usize) {
    let (hop, frames) = (7, 301);
    let (signal, stft) = (noise(n_fft + (frames - 1) * hop), Stft::new(n_fft, hop).center(false));
    for device in [cpu(), vulkan()] {
        let bits = |first: usize, count: usize| -> Vec<u32> {
            let chunk = &signal[first * hop..][..n_fft + (count - 1) * hop];
            let y = run(&device, chunk, |x| x.stft(x.graph().constant(&noise(26), [26]), &stft));
            y.into_iter().map(f32::to_bits).collect()
        };
        let whole = bits(0, frames);
        let frame_len = whole.len() / frames;
        for (first, count) in [(300, 1), (13, 2)] {
            assert_eq!(bits(first, count), whole[first * frame_len..][..count * frame_len]);
        }
    }
}

#[test]
fn a_stage_is_one_dispatch() {
    let mut limits = Limits::default();
    limits.max_bindings = 32;
    for (len, stages) in [(400, 4), (512, 3), (4096, 4)] {
        let g = Graph::new();
        g.output("y", g.input("x", F32, [100, len, 2]).fft());
        let plan = Plan::new(&g, &limits, &Options::default()).unwrap();
        assert_eq!(plan.dispatches(), stages, "{len}");
    }
}
