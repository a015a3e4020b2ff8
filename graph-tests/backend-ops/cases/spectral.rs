//! Fourier transforms and complex arithmetic.

use vkgraph::DType::{BF16, F16};
use vkgraph::{Stft, Tensor};

use super::sources::with_strided_twins;
use crate::case::Suite;
use crate::data::Fill;
use crate::golden::golden;

pub fn add(suite: &mut Suite) {
    with_strided_twins(suite, against_pytorch);
    transforms(suite);
    arithmetic(suite);
}

fn angle(x: Tensor<'_>) -> Tensor<'_> {
    x.slice(-1, 1..).atan2(x.slice(-1, ..1))
}

/// Of tensors `(..., 1)`.
fn polar<'g>(size: Tensor<'g>, angle: Tensor<'g>) -> Tensor<'g> {
    size * size.graph().arange(2).select(angle.sin(), angle.cos())
}

fn against_pytorch(suite: &mut Suite) {
    let mut golden = golden!(suite, "spectral");
    for len in [1, 6, 20, 22, 37] {
        golden.case("fft", len, |[x]| vec![x.fft()]).sums().quick_if(len == 20);
        golden.case("ifft", len, |[x]| vec![x.ifft()]).sums().quick_if(len == 6);
    }
    for len in [1, 2, 9, 12, 37, 74] {
        golden.case("rfft", len, |[x]| vec![x.rfft()]).sums().quick_if(len == 9);
        golden.case("irfft", len, move |[x]| vec![x.irfft(len)]).sums().quick_if(len == 2);
    }
    for (name, stft, len) in [
        ("centred", Stft::new(6, 2), 19),
        ("short window", Stft::new(9, 4), 23),
        ("normalized", Stft::new(8, 3).center(false).normalized(true), 20),
    ] {
        let quick = name == "centred";
        golden.case("stft", name, move |[x, w]| vec![x.stft(w, &stft)]).sums().quick_if(quick);
        let inverse = golden.case("istft", name, move |[x, w]| vec![x.istft(w, &stft, len)]);
        inverse.sums().quick_if(quick);
    }
    golden.case("stft", "whisper", |[x, w]| vec![x.stft(w, &Stft::new(400, 160))]).sums().full();
    golden.case("complex_mul", "", |[a, b]| vec![a.complex_mul(b)]).sums();
    golden.case("complex_abs", "", |[x]| vec![x.complex_abs()]);
    golden.case("complex_angle", "", |[x]| vec![angle(x)]);
    golden.case("complex_from_polar", "", |[size, angle]| vec![polar(size, angle)]).sums();
}

fn transforms(suite: &mut Suite) {
    for len in [31, 210, 257, 1024] {
        suite.case("fft", len, move |s| s.output(s.floats([3, len, 2]).fft())).sums().full();
    }
    let planar = suite.case("ifft", "planar f16 columns", |s| {
        s.output(s.input(F16, [2, 15, 3], Fill::Typical).permute([2, 1, 0]).ifft());
    });
    planar.sums().full();
    let few_bindings = suite.case("fft", "64", |s| s.output(s.floats([5, 64, 2]).fft()));
    few_bindings.sums().limits("max_bindings=8").full();
    let strided = suite.case("rfft", "strided bf16", |s| {
        s.output(s.input(BF16, [2, 3, 50], Fill::Typical).slice_by(-1, 1.., 2).rfft());
    });
    strided.sums().full();
    let cropped = suite.case("irfft", "cropped", |s| {
        s.output(s.floats([2, 3, 20, 2]).slice(2, 2..15).irfft(25));
    });
    cropped.sums().full();
    let sparse = suite.case("stft", "hop past the frame", |s| {
        s.output(s.floats([40, 3]).transpose(0, 1).stft(s.floats([5]), &Stft::new(5, 7)));
    });
    sparse.sums().full();
    let uncovered = suite.case("istft", "samples that no window covers", |s| {
        let window = s.input(F16, [8], Fill::uniform(0.5..1.0).with(0.0, |at| at == 0));
        s.output(s.floats([2, 2, 4, 5, 2]).istft(window, &Stft::new(8, 8).center(false), 37));
    });
    uncovered.sums().full();
}

fn arithmetic(suite: &mut Suite) {
    let product = suite.case("complex_mul", "planar by f16", |s| {
        let planar = s.floats([2, 7, 1]).permute([1, 2, 0]);
        s.output(planar.complex_mul(s.input(F16, [33, 2], Fill::Typical)));
    });
    product.sums().full();
    let magnitudes = suite.case("complex_abs", "f16 beyond its squares", |s| {
        s.output(s.input(F16, [3, 67, 2], Fill::bell(1e4)).complex_abs());
    });
    magnitudes.full();
    let angles = suite.case("complex_angle", "planar", |s| {
        s.output(angle(s.floats([2, 301]).transpose(0, 1)));
    });
    angles.full();
    let turns = suite.case("complex_from_polar", "many turns", |s| {
        s.output(polar(s.floats([67, 1]), s.input(F16, [3, 67, 1], Fill::bell(300.0))));
    });
    turns.sums().full();
}
