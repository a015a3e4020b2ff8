//! Views, copies, conversions and joins.

use vkgraph::DType::{BF16, F16, F32, I32};
use vkgraph::Tensor;

use super::{INF, NAN, dims, weight_types, whole_blocks};
use crate::case::Suite;
use crate::data::Fill;

type View = for<'g> fn(Tensor<'g>) -> Tensor<'g>;

/// Of a tensor (6, 10, 35).
const VIEWS: &[(&str, &str, View)] = &[
    ("dup", "whole", |x| x),
    ("view", "odd offset", |x| x.reshape([2100]).slice(0, 1..2098)),
    ("reshape", "of a transpose", |x| x.transpose(0, 2).reshape([7, 300])),
    ("permute", "rotated", |x| x.permute([2, 0, 1])),
    ("transpose", "inner", |x| x.transpose(1, 2)),
    ("slice", "steps", |x| x.slice_by(2, 1..34, 3).slice_by(0, 1.., 2)),
    ("repeat", "middle", |x| x.slice(1, 4..5).broadcast_to([2, 6, 3, 35])),
    ("cont", "eight axes", |x| {
        x.reshape([2, 3, 2, 5, 5, 7, 1, 1]).permute([5, 0, 7, 3, 1, 4, 6, 2])
    }),
    ("slice", "one element", |x| x.slice(0, 5..).slice(1, 9..).slice(2, 33..34)),
    ("permute", "outer", |x| x.permute([1, 0, 2])),
];

/// Ties and overflows of each type that they are converted to.
const HARD: &[f64] = &[
    0.0,
    -0.5,
    2.5,
    -3.99,
    2049.0,
    2051.0,
    257.0,
    259.0,
    65504.0,
    65519.0,
    65520.0,
    -1e5,
    6e-5,
    1e-6,
    -2e-8,
    16_777_217.0,
    2_147_483_520.0,
    3e9,
    -3e9,
    3.4e38,
    INF,
    -INF,
    NAN,
];

pub fn add(suite: &mut Suite) {
    let types = [F32, F16, I32, BF16];
    for (i, &(op, name, view)) in VIEWS.iter().enumerate() {
        for (j, dtype) in types.into_iter().enumerate() {
            suite
                .case(op, format!("{dtype} {name}"), move |s| {
                    s.output(view(s.input(dtype, [6, 10, 35], Fill::Typical)));
                })
                .exact()
                .quick_if(i % 4 == j);
        }
    }
    suite
        .case("transpose", "large", |s| s.output(s.floats([1030, 2050]).transpose(0, 1)))
        .exact()
        .full();
    suite
        .case("dup", "constant", |s| s.output(s.graph.constant(&[1.5_f32, -2.0, 3.0], [3])))
        .exact();

    for (from, to) in types.into_iter().flat_map(|from| types.map(|to| (from, to))) {
        suite
            .case("cpy", format!("{from} to {to}"), move |s| {
                let fill = Fill::each(|i, rng| HARD.get(i).copied().unwrap_or(rng.bell() * 99.0));
                s.output(s.input(from, [3, 167], fill).cast(to));
            })
            .exact()
            .quick_if((from == F32) != (to == F32) || (from, to) == (BF16, F16));
    }
    for (i, dtype) in weight_types().filter(|dtype| dtype.is_quantized()).enumerate() {
        let len = 3 * dtype.block_len();
        suite.case("dequantize", dtype, move |s| s.output(s.weight(dtype, [5, len]).cast(F32)));
        suite
            .case("dequantize", format!("{dtype} rows of a view to f16"), move |s| {
                s.output(
                    s.weight(dtype, [3, 7, len]).slice_by(1, 1.., 2).transpose(0, 1).cast(F16),
                );
            })
            .quick_if(i == 0);
        suite
            .case("add", format!("{dtype} input"), move |s| {
                let len = whole_blocks(dtype, 512);
                s.output(s.input(dtype, [len], Fill::Typical) + s.floats([3, len]));
            })
            .quick_if(i == 3);
    }
    concat(suite);
}

fn concat(suite: &mut Suite) {
    let joins: [(usize, &[usize]); 5] =
        [(2, &[3, 1, 7]), (0, &[1, 2]), (1, &[4, 5]), (2, &[1; 11]), (2, &[64, 128])];
    for (i, (axis, extents)) in joins.into_iter().enumerate() {
        for (j, dtype) in [F16, F32, I32, BF16].into_iter().enumerate() {
            suite
                .case("concat", format!("{dtype} {} along {axis}", dims(extents)), move |s| {
                    let part = |(number, &extent): (usize, &usize)| {
                        let mut shape = [3, 5, 7];
                        shape[axis] = extent;
                        if number % 2 == 0 {
                            return s.input(dtype, shape, Fill::Typical);
                        }
                        shape.reverse();
                        s.input(dtype, shape, Fill::Typical).transpose(0, 2)
                    };
                    let parts: Vec<_> = extents.iter().enumerate().map(part).collect();
                    s.output(s.graph.concat(&parts, axis as isize));
                })
                .exact()
                .quick_if(i == j);
        }
    }
    suite
        .case("concat", "of computed parts, one twice", |s| {
            let x = -s.floats([4, 9]);
            s.output(s.graph.concat(&[x, x.abs(), x], 1).relu());
        })
        .exact();
}
