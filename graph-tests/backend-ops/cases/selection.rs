//! Masks, lookups and counts, and elementwise ops that ggml lacks.

use vkgraph::DType::{BF16, F16, F32, I32, Q8_0};
use vkgraph::Tensor;

use super::NAN;
use super::sources::with_strided_twins;
use crate::case::Suite;
use crate::data::Fill;
use crate::golden::golden;

pub fn add(suite: &mut Suite) {
    with_strided_twins(suite, against_pytorch);
    lookups(suite);
    counts(suite);
}

fn count_above<'g>(x: Tensor<'g>, bounds: Tensor<'g>) -> Tensor<'g> {
    x.unsqueeze(1).gt(bounds.unsqueeze(1)).cast(I32).sum(2).reshape([x.extent(0), 2])
}

fn masked_mean<'g>(x: Tensor<'g>, mask: Tensor<'g>) -> Tensor<'g> {
    mask.unsqueeze(1).select(x, 0).sum(0) / mask.sum(0).maximum(1)
}

fn against_pytorch(suite: &mut Suite) {
    let mut golden = golden!(suite, "selection");
    golden.case("axpby", "nearly cancelling", |[x, y]| {
        vec![(y.cast(F32) * 1024.0 + x.cast(F32) * -1536.0).cast(F16)]
    });
    golden.case("rsqrt", "positive", |[x]| vec![x.rsqrt()]).full();
    golden.case("rsqrt", "edges", |[x]| vec![x.rsqrt()]).full();
    golden.case("round_even", "halves", |[x]| vec![x.round_even()]).exact();
    let fill =
        golden.case("masked_fill", "over NaN", |[x, mask]| vec![mask.select(-f32::INFINITY, x)]);
    fill.exact().full();
    golden.case("threshold", "", |[x]| vec![x.gt(0.25).cast(I32)]);

    golden.case("slice", "crop", |[x]| vec![x.slice(2, 1..4).slice(3, 2..5)]).exact().full();
    golden
        .case("nchw_to_sequence", "", |[x]| vec![x.permute([0, 2, 3, 1]).reshape([20, 3])])
        .exact();
    golden
        .case("sequence_to_nchw", "", |[x]| vec![x.reshape([2, 2, 5, 3]).permute([0, 3, 1, 2])])
        .exact();

    for axis in 0..3 {
        let case =
            golden.case("gather", format!("axis {axis}"), move |[x, i]| vec![x.gather(axis, i)]);
        case.exact().quick_if(axis == 1);
    }
    golden.case("gather", "stray integers", |[x, ids]| vec![x.gather(0, ids)]).full();
    golden.case("index_tensor", "", |[x, i, j]| vec![x.index(&[i, j])]).exact();
    golden.case("index_tensor", "stray", |[x, i, j]| vec![x.index(&[i, j])]).exact().full();
    let masked = golden.case("index_tensor", "by a mask", |[x, mask]| {
        vec![x.index(&mask.nonzero(3).0.chunk::<2>(1)).reshape([3, 4])]
    });
    masked.exact().full();
    for (name, capacity) in [("with room", 30), ("without room", 3), ("of zeros", 2)] {
        let case =
            golden.case("nonzero", name, move |[x]| <[_; 2]>::from(x.nonzero(capacity)).into());
        case.quick_if(capacity == 30);
    }
    golden.case("read_scalar", "", |[x]| vec![x.slice(0, 2..3).slice(1, 1..2).reshape([])]).exact();
    golden.case("slot_mask", "", |[x]| vec![x.as_strided([7], [3], 2).gt(0.5)]).exact();

    golden.case("sum_cols", "of a matrix", |[x]| vec![x.sum(0)]).sums().full();
    golden.case("count_above", "", |[x, bounds]| vec![count_above(x, bounds)]);
    for name in ["", "of no rows"] {
        let case = golden.case("masked_mean_pool", name, |[x, mask]| vec![masked_mean(x, mask)]);
        case.sums().quick_if(name.is_empty());
    }
    for name in ["", "whole"] {
        golden
            .case("segment_softmax_stats", name, |[x, offsets]| {
                vec![x.segment_softmax_stats(offsets)]
            })
            .quick_if(name.is_empty());
    }
}

fn lookups(suite: &mut Suite) {
    let stray = |bound: f64| Fill::uniform(-bound..bound);
    for (axis, dtype) in [(0, F16), (1, BF16), (-2, Q8_0), (-1, Q8_0)] {
        let case = suite.case("gather", format!("{dtype} along axis {axis}"), move |s| {
            let x = s.weight(dtype, [5, 3, 7, 32]);
            s.output(x.gather(axis, s.ints([4, 3, 6, 31], stray(9.0))));
        });
        case.exact().full();
    }
    let rows = suite.case("index_tensor", "quantized rows", move |s| {
        let ids = [s.ints([67, 1], stray(7.0)), s.ints([3], stray(4.0))];
        s.output(s.weight(Q8_0, [5, 3, 64]).index(&ids));
    });
    rows.full();
    let elements = suite.case("index_tensor", "integers on every axis", move |s| {
        let ids = [[33, 1], [1, 5], [33, 5]].map(|shape| s.ints(shape, stray(8.0)));
        s.output(s.ints([5, 6, 7], Fill::Typical).index(&ids));
    });
    elements.full();
}

fn counts(suite: &mut Suite) {
    for (dtype, capacity) in [(F16, 5000), (I32, 700)] {
        let case = suite.case("nonzero", format!("{dtype} into {capacity}"), move |s| {
            let x = s.input(dtype, [3, 37, 41], Fill::ids(3));
            let (coordinates, count) = x.transpose(0, 2).nonzero(capacity);
            [coordinates, count].into_iter().for_each(|y| s.output(y));
        });
        case.full();
    }
    let long = suite.case("count_above", "long rows with NaN", |s| {
        let x = s.input(F32, [3, 5001], Fill::Typical.with(NAN, |at| at % 97 == 0));
        s.output(count_above(x, s.floats([2])));
    });
    long.full();
    let hidden = suite.case("masked_mean_pool", "over hidden NaN", |s| {
        let x = s.input(F16, [301, 7], Fill::Typical.with(NAN, |at| at / 7 % 3 == 1));
        s.output(masked_mean(x, s.input(F32, [301], Fill::cycle(&[1.0, 0.0, 1.0]))));
    });
    hidden.sums().full();
    let segments = suite.case("segment_softmax_stats", "offsets out of range", |s| {
        let offsets = s.ints([7], Fill::cycle(&[-5.0, 1.0, 3.0, 700.0, 700.0, 1400.0, 2e9]));
        s.output(s.input(F16, [1301], Fill::Typical).segment_softmax_stats(offsets));
    });
    segments.full();
}
