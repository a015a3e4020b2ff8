//! Elementwise functions, activations and gates, in every type and with broadcasting.

use std::ops::Range;

use vkgraph::DType::{BF16, F16, F32, I32};
use vkgraph::Tensor;

use super::{FLOAT_TYPES, INF, NAN, dims};
use crate::case::Suite;
use crate::data::Fill;
use crate::scene::Scene;

type Unary = for<'g> fn(Tensor<'g>) -> Tensor<'g>;
type Binary = for<'g> fn(Tensor<'g>, Tensor<'g>) -> Tensor<'g>;

/// Where an activation overflows if it is written naively.
const EXTREMES: &[f64] = &[
    0.0, 1e-30, -1e-6, 1e-3, -0.1, 0.5, 1.0, -1.0, 2.0, -5.0, 10.0, -10.0, 19.9, 20.625, -20.625,
    45.0, -45.0, 89.0, -89.0, 100.0, -100.0, 200.0, -200.0, 1e5, -1e5, 1e30, -1e30, NAN,
];

/// Each function with ordinary arguments, and the hard ones for which Vulkan defines a result.
const UNARY: &[(&str, Unary, Range<f64>, &[f64])] = &[
    ("neg", |x| -x, -4.0..4.0, &[0.0, INF, -INF, NAN, 3e38]),
    ("abs", |x| x.abs(), -4.0..4.0, &[0.0, INF, -INF, NAN, -3e38]),
    ("floor", |x| x.floor(), -9.0..9.0, &[-0.5, -1.0, 8388607.5, -3e9, 1e30, INF, NAN]),
    ("sqr", |x| x * x, -4.0..4.0, &[1e19, -1e20, NAN]),
    ("sqrt", |x| x.sqrt(), 0.0..9.0, &[0.0, 1e-30, 1e30, INF]),
    ("rsqrt", |x| x.rsqrt(), 0.01..9.0, &[1e-30, 1e30, 4.0]),
    ("exp", |x| x.exp(), -9.0..9.0, &[0.0, -INF, -200.0, -20.0, 30.0, 100.0, INF, NAN]),
    ("log", |x| x.log(), 0.01..9.0, &[1.0, 1e-30, 1e30, 0.999]),
    ("sin", |x| x.sin(), -7.0..7.0, &[0.0, 100.0, -1000.5, 32767.0, 131071.0]),
    ("cos", |x| x.cos(), -7.0..7.0, &[0.0, 100.0, -1000.5, 32767.0, 131071.0]),
    ("scale", |x| x * 1.5 + 0.25, -4.0..4.0, &[INF, NAN]),
    ("clamp", |x| x.clamp(-0.5, 2), -4.0..4.0, &[INF, -INF, NAN]),
    ("step", |x| x.gt(0), -4.0..4.0, &[0.0, 1e-30, INF, -INF, NAN]),
    ("relu", |x| x.relu(), -4.0..4.0, &[0.0, INF, -INF, NAN]),
    ("tanh", |x| x.tanh(), -4.0..4.0, EXTREMES),
    ("sigmoid", |x| x.sigmoid(), -9.0..9.0, EXTREMES),
    ("silu", |x| x.silu(), -9.0..9.0, EXTREMES),
    ("gelu", |x| x.gelu(), -4.0..4.0, EXTREMES),
    ("gelu_erf", |x| x.gelu_erf(), -4.0..4.0, EXTREMES),
    ("softplus", |x| x.softplus(), -9.0..25.0, EXTREMES),
];

const ARITHMETIC: &[(&str, Binary)] =
    &[("add", |x, y| x + y), ("sub", |x, y| x - y), ("mul", |x, y| x * y), ("div", |x, y| x / y)];

/// Each under the op that is closest to it.
const COMPARISONS: &[(&str, &str, Binary)] = &[
    ("clamp", "minimum", |x, y| x.minimum(y)),
    ("clamp", "maximum", |x, y| x.maximum(y)),
    ("step", "lt", |x, y| x.lt(y)),
    ("step", "le", |x, y| x.le(y)),
    ("step", "gt", |x, y| x.gt(y)),
    ("step", "ge", |x, y| x.ge(y)),
    ("step", "equals", |x, y| x.equals(y)),
];

const GATES: &[(&str, Binary)] = &[
    ("reglu", |a, b| a.relu() * b),
    ("geglu", |a, b| a.gelu() * b),
    ("geglu_erf", |a, b| a.gelu_erf() * b),
    ("swiglu", |a, b| a.silu() * b),
];

const BROADCASTS: &[(&[usize], &[usize])] = &[
    (&[3, 5, 67], &[67]),
    (&[4, 1, 8], &[1, 6, 1]),
    (&[], &[]),
    (&[2, 1, 3, 1, 2, 1, 3, 2], &[2, 1, 2, 1, 3, 1, 2]),
    (&[16, 1024], &[16, 1024]),
    (&[1], &[1031]),
    (&[33, 128], &[33, 1]),
    (&[7, 1, 64], &[7, 3, 64]),
    (&[512, 4096], &[4096]),
];

pub fn add(suite: &mut Suite) {
    unary(suite);
    arithmetic(suite);
    choices(suite);
    for (i, &(op, gate)) in GATES.iter().enumerate() {
        suite.case(op, "halves of a row", move |s| {
            let x = s.floats([5, 2 * 37]);
            s.output(gate(x.slice(1, ..37), x.slice(1, 37..)));
        });
        suite
            .case(op, "f16", move |s| {
                let [a, b] = [(); 2].map(|()| s.input(F16, [3, 256], Fill::Typical));
                s.output(gate(a, b));
            })
            .through(F16)
            .quick_if(i == 0);
    }
    for (dtype, len) in [(F32, 1001), (F16, 33), (BF16, 1), (I32, 7)] {
        let build = move |s: &Scene| s.output(s.graph.full([len], -2.7).cast(dtype));
        suite.case("fill", format!("{dtype} {len}"), build).exact().quick_if(len > 7);
    }
    suite.case("arange", "i32", |s| s.output(s.graph.arange(1001)));
    suite.case("arange", "strided and scaled", |s| {
        s.output(s.graph.arange(600).reshape([20, 30]).transpose(0, 1).slice_by(0, 3.., 2) * 0.5);
    });
}

fn unary(suite: &mut Suite) {
    for (i, (op, function, range, hard)) in UNARY.iter().enumerate() {
        for (j, &dtype) in FLOAT_TYPES.iter().enumerate() {
            suite
                .case(op, dtype, move |s| {
                    // The few hard arguments go among many ordinary ones, which set the scale.
                    let is_hard = move |index| dtype == F32 && index < hard.len();
                    let fill = Fill::each(move |index, rng| match is_hard(index) {
                        true => hard[index],
                        false => rng.uniform(range.clone()),
                    });
                    s.output(function(s.input(dtype, [7, 143], fill)));
                })
                .through(if *op == "scale" { dtype } else { F32 })
                .quick_if(j == 0 || i % 8 == j);
        }
        suite
            .case(op, "strided", move |s| {
                let x = s.input(F32, [4, 9, 40], Fill::uniform(range.clone()));
                s.output(function(x.permute([1, 2, 0]).slice_by(1, 1.., 3)));
            })
            .full();
        suite
            .case(op, "i32", move |s| {
                let fill = Fill::uniform(if range.start < 0.0 { range.clone() } else { 1.0..99.0 });
                s.output(function(s.ints([131], fill)));
            })
            .quick_if(matches!(*op, "neg" | "abs" | "relu" | "sqrt"));
    }
}

fn arithmetic(suite: &mut Suite) {
    let away_from_zero = || Fill::each(|_, rng| rng.uniform(1.0..9.0) * rng.pick(&[-1.0, 1.0]));
    let types = [(F16, F16), (I32, I32), (F32, BF16), (I32, F32), (BF16, BF16), (F16, F32)];
    for (i, &(op, function)) in ARITHMETIC.iter().enumerate() {
        for (j, &(a, b)) in BROADCASTS.iter().enumerate() {
            suite
                .case(op, format!("({}) by ({})", dims(a), dims(b)), move |s| {
                    s.output(function(s.floats(a), s.input(F32, b, away_from_zero())));
                })
                .quick_if(j < 8 && j % 4 == i);
        }
        for (j, (a, b)) in types.into_iter().enumerate() {
            suite
                .case(op, format!("{a} by {b}"), move |s| {
                    let y = s.input(b, [5, 1, 33], away_from_zero());
                    s.output(function(s.input(a, [3, 33], Fill::Typical), y));
                })
                .quick_if(j % 4 == i);
        }
        suite
            .case(op, "views", move |s| {
                let x = s.floats([9, 70]).slice(1, 3..68).transpose(0, 1);
                s.output(function(
                    x,
                    s.input(F16, [66, 19], away_from_zero()).slice(0, 1..).slice_by(1, 1.., 2),
                ));
            })
            .quick_if(i == 0);
    }
    suite.case("add", "i32 wraps", |s| {
        let x = s.ints([5], Fill::cycle(&[i32::MAX.into(), i32::MIN.into(), 16_777_217.0, -1.0]));
        s.output((x + x) * 65_537 - 3);
    });
    suite.case("add", "infinities and nan", |s| {
        let specials = || Fill::cycle(&[INF, -INF, NAN, 1.0, 3e38]);
        s.output(s.input(F32, [5, 1], specials()) + s.input(F32, [5], specials()));
    });
    suite.case("add1", "f32", |s| s.output(s.floats([9, 31]) + s.floats([1])));
    suite.case("div", "of a number", move |s| s.output(2.0 / s.input(F32, [65], away_from_zero())));
}

fn choices(suite: &mut Suite) {
    let values = || Fill::cycle(&[0.0, -0.0, 1.0, -1.0, 2.5, 1000.0, INF, -INF, NAN]);
    for (i, &(op, name, function)) in COMPARISONS.iter().enumerate() {
        for dtype in [F32, I32, F16] {
            suite
                .case(op, format!("{name} {dtype}"), move |s| {
                    s.output(function(
                        s.input(dtype, [9, 1], values()),
                        s.input(dtype, [9], values()),
                    ));
                })
                .exact()
                .quick_if(dtype == F32 || dtype == I32 && i % 3 == 0);
        }
    }
    for (mask, dtype) in [(I32, F32), (F32, I32), (F16, F16), (I32, I32), (F32, BF16)] {
        suite
            .case("masked_fill", format!("{dtype} by {mask}"), move |s| {
                let mask = s.input(mask, [4, 1, 9], Fill::ids(2));
                s.output(
                    mask.select(
                        s.input(dtype, [3, 9], values()),
                        s.input(dtype, [9], Fill::Typical),
                    ),
                );
            })
            .exact()
            .quick_if(mask != dtype && dtype != BF16);
    }
    suite
        .case("diag_mask_inf", "from positions", |s| {
            let future = s.graph.arange(21).gt(s.graph.arange(17).unsqueeze(-1) + 4);
            s.output(future.select(f32::NEG_INFINITY, s.floats([2, 17, 21])));
        })
        .exact();
}
