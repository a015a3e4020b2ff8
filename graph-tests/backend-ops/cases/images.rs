//! Sampling, resampling and rearranging images.

use std::f32::consts::SQRT_2;

use vkgraph::DType::{BF16, F16, F32};
use vkgraph::{Conv, GridSample, Interpolation, Padding, Tensor, UpFirDn};

use super::sources::with_strided_twins;
use super::{INF, NAN};
use crate::case::Suite;
use crate::data::Fill;
use crate::golden::golden;

pub fn add(suite: &mut Suite) {
    for family in [between_pixels, resampling, style_gan, rearranging] {
        with_strided_twins(suite, family);
    }
}

/// Multiples of 1/256, whose places among the pixels are exact. A rounding error in a place would
/// grow with the image's size, and hide others.
fn round_places(low: f64, high: f64) -> Fill {
    Fill::each(move |_, rng| (rng.uniform(low..high) * 256.0).round() / 256.0)
}

fn between_pixels(suite: &mut Suite) {
    let mut golden = golden!(suite, "images");
    let plain = GridSample::new();
    for (name, options) in [
        ("", plain),
        ("edges", plain),
        ("aligned", plain.align_corners(true)),
        ("border", plain.border(true)),
    ] {
        golden
            .case("grid_sample_2d", name, move |[x, grid]| vec![x.grid_sample(grid, &options)])
            .sums()
            .quick_if(name.is_empty());
    }
    let attention = golden.case("ms_deform_attn", "", |[values, locations, weights]| {
        vec![values.ms_deform_attn(&[[3, 4], [2, 1]], locations, weights)]
    });
    attention.sums();
    golden
        .case("deform_conv_2d", "", |[x, w, offsets]| {
            vec![x.deform_conv(w, offsets, None, &Conv::new())]
        })
        .sums();
    let conv = Conv::new().stride([2, 1]).padding([1]).dilation([1, 2]).groups(2);
    let masked = golden.case("deform_conv_2d", "all options", move |[x, w, offsets, mask]| {
        vec![x.deform_conv(w, offsets, Some(mask), &conv)]
    });
    masked.sums().full();

    let unbounded = suite.case("grid_sample_2d", "places that are not finite", move |s| {
        let grid = round_places(-1.2, 1.2).with(NAN, |at| at == 8).with(INF, |at| at % 31 == 0);
        let grid = s.input(F16, [3, 9, 7, 2], grid.with(-INF, |at| at % 37 == 1));
        s.output(s.input(F16, [3, 5, 13, 6], Fill::Typical).grid_sample(grid, &plain));
    });
    unbounded.sums().full();
    let large = suite.case("grid_sample_2d", "33 channels", move |s| {
        let grid = s.input(F32, [1, 67, 65, 2], round_places(-1.1, 1.1));
        s.output(s.floats([1, 33, 9, 11]).grid_sample(grid, &plain));
    });
    large.sums().full();
    let parts = suite.case("ms_deform_attn", "in parts", |s| {
        let locations = s.input(F32, [2, 203, 4, 3, 4, 2], round_places(-0.1, 1.1));
        let values = s.input(BF16, [2, 9 * 13 + 5 * 7 + 1, 4, 16], Fill::Typical);
        let weights = s.floats([2, 203, 4, 12]).softmax().reshape([2, 203, 4, 3, 4]);
        s.output(values.ms_deform_attn(&[[9, 13], [5, 7], [1, 1]], locations, weights));
    });
    parts.sums().full();
    let far = suite.case("deform_conv_2d", "f16 far outside", |s| {
        let offsets = round_places(-3.0, 3.0).with(6e4, |at| at % 53 == 0);
        let offsets = s.input(F16, [1, 36, 9, 11], offsets);
        let (x, w) = (s.input(F16, [1, 10, 9, 11], Fill::Typical), s.weight(F16, [7, 10, 3, 3]));
        s.output(x.deform_conv(w, offsets, None, &Conv::new().padding([1])));
    });
    far.factors(F16).full();
}

fn resampling(suite: &mut Suite) {
    let mut golden = golden!(suite, "images");
    for (name, size) in [("uneven", [3, 2]), ("larger", [9, 6]), ("global", [1, 1])] {
        let case =
            golden.case("adaptive_avg_pool_2d", name, move |[x]| vec![x.adaptive_avg_pool(size)]);
        case.sums().quick_if(name == "uneven");
    }
    let linear = Interpolation::Linear { align_corners: false };
    for (name, len, mode) in [
        ("linear to 11", 11, linear),
        ("linear to 3", 3, linear),
        ("nearest", 4, Interpolation::NearestRounded),
        ("nearest on halves", 4, Interpolation::NearestRounded),
    ] {
        let case = golden.case("resample_1d", name, move |[x]| vec![x.interpolate([len], mode)]);
        case.sums().quick_if(len == 11);
    }
    golden.case("convex_upsample", "", |[x, logits]| vec![x.convex_upsample(logits)]).sums();

    let volume = suite.case("adaptive_avg_pool_2d", "three axes of f16", |s| {
        s.output(s.input(F16, [2, 5, 37, 67], Fill::Typical).adaptive_avg_pool([5, 7, 1]));
    });
    volume.sums().full();
    let eightfold = suite.case("convex_upsample", "one row by 8, with hidden neighbours", |s| {
        let logits = Fill::bell(3.0).with(-INF, |at| at % 7 == 0);
        s.output(s.floats([1, 2, 1, 5]).convex_upsample(s.input(F16, [1, 9, 8, 8, 1, 5], logits)));
    });
    eightfold.sums().full();
}

fn bias_act(x: Tensor<'_>) -> Tensor<'_> {
    (x.leaky_relu(0.2) * SQRT_2).clamp(-2, 2)
}

fn style_gan(suite: &mut Suite) {
    let mut golden = golden!(suite, "images");
    for (name, eps) in [("demodulated", Some(0.125)), ("plain", None)] {
        let case = golden.case("modulated_conv_2d", name, move |[x, w, style]| {
            vec![x.modulated_conv(w, style, eps, &Conv::new().padding([1]))]
        });
        case.sums().quick_if(eps.is_some());
    }
    for (name, up, down, padding) in [
        ("up", [2, 2], [1, 1], [[2, 1], [2, 1]]),
        ("down", [1, 1], [2, 3], [[1, 0], [2, 3]]),
        ("cropped", [3, 1], [2, 2], [[-2, -3], [5, -1]]),
        ("widely padded", [2, 3], [3, 1], [[6, 5], [0, 4]]),
    ] {
        for (name, correlate) in [(name.to_owned(), false), (format!("{name} correlated"), true)] {
            let options = UpFirDn::new().up(up).down(down).padding(padding).correlate(correlate);
            let case =
                golden.case("upfirdn_2d", &name, move |[x, taps]| vec![x.upfirdn(taps, &options)]);
            case.sums().quick_if(name == "down correlated");
        }
    }
    golden.case("bias_act", "", |[x, bias]| vec![bias_act(x + bias)]).sums();
    let filtered = golden.case("filtered_lrelu", "", |[x, bias, up, down]| {
        let fine = (x + bias).upfirdn(up, &UpFirDn::new().up([2, 2]).padding([[2, 2]; 2])) * 4.0;
        vec![bias_act(fine).upfirdn(down, &UpFirDn::new().down([2, 2]))]
    });
    filtered.sums();

    let narrow = suite.case("modulated_conv_2d", "f16 with a stride", |s| {
        let (x, w) = (s.input(F16, [3, 9, 11, 7], Fill::Typical), s.weight(F16, [5, 9, 3, 3]));
        let style = s.input(F16, [3, 9], Fill::bell(300.0));
        s.output(x.modulated_conv(w, style, Some(1e-8), &Conv::new().stride([2])));
    });
    narrow.factors(F16).full();
    let separable = suite.case("upfirdn_2d", "a row of 12 taps", |s| {
        let options = UpFirDn::new().up([1, 4]).down([1, 2]).padding([[0, 0], [9, -2]]);
        s.output(s.input(BF16, [2, 3, 5, 37], Fill::Typical).upfirdn(s.floats([1, 12]), &options));
    });
    separable.sums().full();
}

fn rearranging(suite: &mut Suite) {
    let mut golden = golden!(suite, "images");
    for (name, padding) in [
        ("constant", Padding::Constant(0.0)),
        ("reflect", Padding::Reflect),
        ("replicate", Padding::Replicate),
    ] {
        let case = golden.case("unfold_2d", name, move |[x]| {
            let windows = x.pad([[0, 1], [2, 1]], padding).windows(2, 2, 2, 1).windows(3, 3, 1, 1);
            vec![windows.permute([0, 1, 4, 5, 2, 3]).reshape([2, 2, 6, 2, 4])]
        });
        case.exact().quick_if(name == "reflect");
    }
    golden.case("window_partition", "", |[x]| vec![x.window_partition(2)]).exact();
    golden.case("window_reverse", "", |[x]| vec![x.window_reverse(4, 6)]).exact();
    golden.case("pixel_unshuffle", "", |[x]| vec![x.pixel_unshuffle(2)]).exact();
    let block_major = golden.case("pixel_unshuffle", "block-major", |[x]| {
        vec![x.reshape([1, 3, 2, 2, 1, 2]).permute([0, 3, 5, 1, 2, 4]).reshape([1, 12, 2, 1])]
    });
    block_major.exact().full();
    golden.case("pixel_shuffle", "", |[x]| vec![x.pixel_shuffle(3)]).exact();
    let repeated = golden.case("pixel_shuffle", "of repeated channels", |[x]| {
        vec![x.repeat([3, 1]).reshape([2, 12, 2, 3]).pixel_shuffle(2)]
    });
    repeated.exact().full();
    let unpacked = golden.case("patch_unpack", "", |[tokens]| {
        let patches = tokens.reshape([2, 3, 2, 2, 3]).slice(4, ..2);
        vec![patches.permute([4, 0, 2, 1, 3]).reshape([2, 4, 6])]
    });
    unpacked.exact();
    let channel_major = golden.case("patch_unpack", "channel-major", |[tokens]| {
        let patches = tokens.reshape([2, 3, 3, 2, 2]).slice(2, ..2);
        vec![patches.permute([2, 0, 3, 1, 4]).reshape([2, 4, 6])]
    });
    channel_major.exact().full();
    golden.case("image_normalize", "", |[x, mean, deviation]| vec![(x - mean) / deviation]);
    let bytes = golden.case("image_u8_to_f32", "", |[bytes]| {
        let signed = bytes.permute([0, 3, 1, 2]).cast(F32);
        vec![signed.lt(0).select(signed + 256.0, signed) / 127.5 - 1.0]
    });
    bytes.sums();

    let swin = suite.case("window_reverse", "of shifted f16 windows", |s| {
        let windows = s.input(F16, [2, 14, 21, 3], Fill::Typical).permute([0, 3, 1, 2]);
        s.output(windows.roll([-3, -3]).window_partition(7).relu().window_reverse(14, 21));
    });
    swin.exact().full();
}
