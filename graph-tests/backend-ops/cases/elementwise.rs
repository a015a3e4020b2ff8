//! Elementwise functions, activations and gates, in every type and with broadcasting.

use std::ops::Range;

use vkgraph::DType::{BF16, F16, F32, I32};
use vkgraph::Tensor;

use super::{FLOAT_TYPES, INF, NAN, dims};
use crate::case::Suite;
use crate::data::Fill;
use crate::golden::golden;
use crate::scene::Scene;

type Unary = for<'g> fn(Tensor<'g>) -> Tensor<'g>;
type Binary = for<'g> fn(Tensor<'g>, Tensor<'g>) -> Tensor<'g>;

/// Where an activation overflows if it is written naively.
const EXTREMES: &[f64] = &[
    0.0, 1e-30, -1e-6, 1e-3, -0.1, 0.5, 1.0, -1.0, 2.0, -5.0, 10.0, -10.0, 19.9, 20.625, -20.625,
    45.0, -45.0, 89.0, -89.0, 100.0, -100.0, 200.0, -200.0, 1e5, -1e5, 1e30, -1e30, NAN,
];

const HALVES: &[f64] =
    &[0.5, -0.5, 2.5, -2.5, 0.49999997, -1.0, 8388607.5, 8388609.0, -3e9, INF, -INF, NAN];

fn gelu_quick(x: Tensor<'_>) -> Tensor<'_> {
    x * (x * 1.702).sigmoid()
}

/// Each function with ordinary arguments, and the hard ones for which Vulkan defines a result.
const UNARY: &[(&str, Unary, Range<f64>, &[f64])] = &[
    ("neg", |x| -x, -4.0..4.0, &[0.0, INF, -INF, NAN, 3e38]),
    ("abs", |x| x.abs(), -4.0..4.0, &[0.0, INF, -INF, NAN, -3e38]),
    ("floor", |x| x.floor(), -9.0..9.0, &[-0.5, -1.0, 8388607.5, -3e9, 1e30, INF, NAN]),
    ("ceil", |x| x.ceil(), -9.0..9.0, HALVES),
    ("trunc", |x| x.trunc(), -9.0..9.0, HALVES),
    ("round", |x| x.round(), -9.0..9.0, HALVES),
    ("sgn", |x| x.sign(), -4.0..4.0, &[0.0, 1e-30, INF, -INF, NAN]),
    ("expm1", |x| x.expm1(), -4.0..4.0, &[0.0, 1e-30, -1e-6, 0.34, -0.36, -INF, 30.0, NAN]),
    ("sqr", |x| x * x, -4.0..4.0, &[1e19, -1e20, NAN]),
    ("sqrt", |x| x.sqrt(), 0.0..9.0, &[0.0, 1e-30, 1e30, INF]),
    ("rsqrt", |x| x.rsqrt(), 0.01..9.0, &[1e-30, 1e30, 4.0]),
    ("exp", |x| x.exp(), -9.0..9.0, &[0.0, -INF, -200.0, -20.0, 30.0, 100.0, INF, NAN]),
    ("log", |x| x.log(), 0.01..9.0, &[1.0, 1e-30, 1e30, 0.999]),
    ("sin", |x| x.sin(), -7.0..7.0, &[0.0, 100.0, -1000.5, 32767.0, 131071.0]),
    // The last is reduced to a little beyond π.
    ("cos", |x| x.cos(), -7.0..7.0, &[0.0, 100.0, -1000.5, 32767.0, 131071.0, 398998.0]),
    ("scale", |x| x * 1.5 + 0.25, -4.0..4.0, &[INF, NAN]),
    ("clamp", |x| x.clamp(-0.5, 2), -4.0..4.0, &[INF, -INF, NAN]),
    ("step", |x| x.gt(0), -4.0..4.0, &[0.0, 1e-30, INF, -INF, NAN]),
    ("relu", |x| x.relu(), -4.0..4.0, &[0.0, INF, -INF, NAN]),
    ("leaky_relu", |x| x.leaky_relu(0.125), -4.0..4.0, EXTREMES),
    ("elu", |x| x.elu(1.5), -4.0..4.0, EXTREMES),
    ("hardsigmoid", |x| x.hardsigmoid(), -4.0..4.0, EXTREMES),
    ("hardswish", |x| x.hardswish(), -4.0..4.0, EXTREMES),
    ("xielu", |x| x.xielu(0.3, -0.8, 0.5, -1e-6), -4.0..4.0, EXTREMES),
    ("gelu_quick", gelu_quick, -4.0..4.0, EXTREMES),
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
    ("geglu_quick", |a, b| gelu_quick(a) * b),
    ("swiglu", |a, b| a.silu() * b),
    ("swiglu_oai", |a, b| a.swiglu_oai(b, 1.702, 0.75)),
    ("swiglu_clamp", |a, b| a.minimum(0.75).silu() * b.clamp(-0.75, 0.75)),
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
    functions_against_pytorch(suite);
    arithmetic_against_pytorch(suite);
    unary(suite);
    arithmetic(suite);
    choices(suite);
    for (i, &(op, gate)) in GATES.iter().enumerate() {
        suite.case(op, "halves of a row", move |s| {
            let [a, b] = s.floats([5, 2 * 37]).chunk(-1);
            s.output(gate(a, b));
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

/// The device meets these functions in the other cases, so PyTorch's answers are in the full set.
fn functions_against_pytorch(suite: &mut Suite) {
    let mut golden = golden!(suite, "elementwise");
    for &(op, function, ..) in UNARY {
        golden.case(op, "", move |[x]| vec![function(x)]).full();
        if !matches!(op, "floor" | "ceil" | "trunc" | "round" | "clamp" | "xielu") {
            golden.case(op, "wide", move |[x]| vec![function(x)]).full();
        }
    }
    for &(op, gate) in GATES {
        match op {
            "swiglu_oai" | "swiglu_clamp" => golden.case(op, "", move |[a, b]| vec![gate(a, b)]),
            _ => golden.case(op, "both ways", move |[x]| {
                let [a, b] = x.chunk(-1);
                vec![gate(a, b), gate(b, a)]
            }),
        }
        .full();
    }
    golden.case("snake", "", |[x, alpha, beta]| vec![x.snake(alpha, beta)]).sums();
    golden
        .case("snake", "tiny divisors", |[x, beta]| vec![x.snake(x.graph().full([], 0.5), beta)])
        .sums();
}

fn arithmetic_against_pytorch(suite: &mut Suite) {
    let mut golden = golden!(suite, "elementwise");
    for &(op, function) in ARITHMETIC {
        golden.case(op, "", move |[x, y]| vec![function(x, y)]).full();
    }
    golden.case("add", "tiled", |[a, b]| vec![a + b.repeat([2, 2])]);
    golden.case("sub", "from a number", |[x]| vec![2.0 - x]).full();
    golden.case("add1", "", |[x, y]| vec![x + y]).full();
    golden.case("add", "integers", |[i]| vec![(-(i * 3 - 4)).abs().clamp(1, 4) + i]).full();
    golden.case("div", "integers", |[i]| vec![i / 2]).full();
    golden.case("clamp", "minimum and maximum", |[x, y]| vec![x.minimum(y), x.maximum(y)]).full();
    golden
        .case("step", "comparisons", |[x]| vec![x.lt(0), x.le(0), x.gt(0), x.ge(0), x.equals(0)])
        .full();
    golden.case("masked_fill", "select", |[mask, x, y]| vec![mask.select(x, y)]).full();
    golden.case("fill", "", |[x]| vec![x.graph().full(x.shape(), 1.5)]).full();
    golden
        .case("arange", "", |[x]| vec![x.graph().arange(5), x.graph().arange(5) * 0.75 - 1.0])
        .full();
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
                .through(if matches!(*op, "scale" | "gelu_quick") { dtype } else { F32 })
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
            let is_seen = s.graph.full([17, 21], 1.0).tril(4);
            s.output(is_seen.select(s.floats([2, 17, 21]), f32::NEG_INFINITY));
        })
        .exact();
}
