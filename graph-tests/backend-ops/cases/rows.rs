//! Ops on one row at a time: reductions, norms, softmax, selection and rotation.

use vkgraph::DType::{BF16, F16, F32};
use vkgraph::Pairing::{Adjacent, Halves};
use vkgraph::{Rope, Tensor};

use super::{INF, NAN, dims};
use crate::case::Suite;
use crate::data::Fill;
use crate::scene::Scene;

type RowOp = for<'g> fn(Tensor<'g>) -> Tensor<'g>;
type Input = dyn Fn(&Scene) -> Tensor<'_> + Send + Sync;

const ROW_OPS: &[(&str, &str, RowOp)] = &[
    ("sum_rows", "of", |x| x.sum(-1)),
    ("argmax", "value of", |x| x.max(-1)),
    ("rms_norm", "of", |x| x.rms_norm(1e-5)),
    ("norm", "of", |x| x.layer_norm(1e-5)),
    ("soft_max", "of", |x| x.softmax()),
    ("argmax", "of", |x| x.argmax()),
];

const SHAPES: &[[usize; 2]] = &[
    [37, 67],
    [3, 4096],
    [300, 5],
    [2, 20_011],
    [5, 1],
    [1, 576],
    [64, 128],
    [9, 1025],
    [1, 151_936],
    [512, 4096],
];

pub fn add(suite: &mut Suite) {
    for (i, &(op, name, function)) in ROW_OPS.iter().enumerate() {
        let mut case = |detail: String, len: usize, quick, input: Box<Input>| {
            let case =
                suite.case(op, format!("{name} {detail}"), move |s| s.output(function(input(s))));
            match op {
                "sum_rows" => case.terms((len as f64).sqrt()),
                "argmax" => case.exact(),
                "norm" => case.sums(),
                _ => case,
            }
            .quick_if(quick);
        };
        for (j, &shape) in SHAPES.iter().enumerate() {
            let quick = j == 0 || j < 5 && (i + j) % 2 == 0;
            case(dims(&shape), shape[1], quick, Box::new(move |s| s.floats(shape)));
        }
        for (j, dtype) in [F16, BF16, F32].into_iter().enumerate() {
            let columns: Box<Input> = Box::new(move |s| {
                s.input(dtype, [3, 45, 7], Fill::Typical).slice(1, 2..).permute([2, 0, 1])
            });
            case(format!("{dtype} columns"), 43, i % 3 == j, columns);
            let window: Box<Input> =
                Box::new(move |s| s.input(dtype, [6, 301], Fill::Typical).slice(1, 1..257));
            case(format!("{dtype} rows at odd offsets"), 256, false, window);
        }
    }
    reductions(suite);
    norms(suite);
    rows_beyond_registers(suite);
    top_k(suite);
    rope(suite);
}

fn reductions(suite: &mut Suite) {
    suite.case("sum_cols", "130x33", |s| s.output(s.floats([130, 33]).sum(0))).sums();
    suite.case("sum_cols", "middle axis", |s| s.output(s.floats([3, 4, 260]).sum(1))).sums();
    suite.case("mean", "9x100", |s| s.output(s.floats([9, 100]).mean(-1))).terms(0.1);
    for len in [3003, 1_000_003] {
        suite
            .case("sum", len, move |s| {
                s.output(s.input(F32, [len], Fill::uniform(0.0..1.0)).sum(0))
            })
            .quick_if(len < 10_000);
    }
    suite.case("sum_rows", "f16 beyond its range", |s| {
        s.output(s.input(F16, [2, 300], Fill::uniform(1e4..6e4)).sum(-1));
    });
    suite.case("argmax", "ties, infinities and nan", |s| {
        let fill = Fill::ids(3).with(-INF, |i| i < 300).with(NAN, |i| i == 555 || i == 580);
        let x = s.input(F32, [5, 300], fill.with(INF, |i| i == 310 || i == 899));
        s.output(x.argmax());
        s.output(x.max(-1));
    });
}

fn norms(suite: &mut Suite) {
    for (op, function) in [
        ("rms_norm", (|x, eps| x.rms_norm(eps)) as for<'g> fn(Tensor<'g>, f32) -> Tensor<'g>),
        ("norm", |x, eps| x.layer_norm(eps)),
    ] {
        suite
            .case(op, "zeros, tiny values and outliers", move |s| {
                let sizes = [0.0, 1e-4, 1.0, 1e15, 1.0];
                let fill = Fill::each(move |i, rng| rng.bell() * sizes[i / 200]);
                s.output(function(s.input(F32, [5, 200], fill.with(1e5, |i| i == 900)), 1e-6));
            })
            .sums();
        suite
            .case(op, "large eps", move |s| s.output(function(s.floats([4, 64]), 10.0)))
            .sums()
            .full();
    }
    // The mean is good to an ulp of 100. Taking the variance as E[x²] - E[x]² would lose far more.
    suite
        .case("norm", "far from zero", |s| {
            s.output(
                s.input(F32, [4, 768], Fill::each(|_, rng| 100.0 + rng.bell())).layer_norm(1e-5),
            );
        })
        .terms(10.0);
    suite
        .case("layer_norm", "with gain and bias", |s| {
            s.output(
                s.floats([7, 384]).layer_norm(1e-12) * s.weight(F32, [384]) + s.weight(F16, [384]),
            );
        })
        .sums();
    for len in [70, 3000, 70_001] {
        suite
            .case("soft_max", format!("masked rows and large values {len}"), move |s| {
                let offsets = [0.0, 0.0, 1000.0, -1000.0, 0.0];
                let fill = Fill::each(move |i, rng| rng.bell() + offsets[i / len]);
                let fill =
                    fill.with(-INF, move |i| i < 2 * len - 3).with(NAN, move |i| i == 4 * len + 9);
                s.output(s.input(F32, [5, len], fill).softmax());
            })
            .quick_if(len == 70);
    }
    suite.case("soft_max", "scaled, with a mask", |s| {
        let mask = s.input(F16, [9, 40], Fill::Typical.with(-INF, |i| i % 40 > i / 40 + 20));
        s.output((s.floats([3, 9, 40]) * 0.3 + mask).softmax());
    });
}

/// Rows whose level rises or falls, so that no two stretches of one have the same mean or maximum.
fn rows_beyond_registers(suite: &mut Suite) {
    let rescales = |op: &str| op.ends_with("norm") || op == "soft_max";
    for &(op, _, function) in ROW_OPS.iter().filter(|(op, ..)| rescales(op)) {
        for (rows, len) in [(3, 20_011), (4, 12_288), (1, 66_000), (40, 148_000)] {
            suite
                .case(op, format!("sloping {rows}x{len}"), move |s| {
                    let slope = move |i| [8.0, -8.0][i / len % 2] / len as f64;
                    let fill = Fill::each(move |i, rng| rng.bell() + slope(i) * (i % len) as f64);
                    s.output(function(s.input(F32, [rows, len], fill)));
                })
                .sums()
                .limits("max_workgroup_size=128")
                .quick_if(rows < 4);
        }
    }
}

fn top_k(suite: &mut Suite) {
    let sizes = [
        (22, 8, 4),
        (3, 1000, 40),
        (5, 33, 33),
        (1, 128, 8),
        (130, 60, 6),
        (2, 1, 1),
        (1, 151_936, 64),
        (2, 2100, 300),
        (3, 70_001, 16),
        (2, 40_000, 17),
        (3, 32_768, 2048),
        (2, 20_011, 9000),
    ];
    for (i, (rows, len, k)) in sizes.into_iter().enumerate() {
        for (j, dtype) in [F32, BF16].into_iter().enumerate() {
            // BF16 has so few values that ties abound.
            suite
                .case(
                    if k == len { "argsort" } else { "top_k" },
                    format!("{dtype} {k} of {rows}x{len}"),
                    move |s| {
                        let (values, ids) = s.input(dtype, [rows, len], Fill::Typical).top_k(k);
                        s.output(values);
                        s.output(ids);
                    },
                )
                .exact()
                .quick_if(i < 3 && i % 2 == j);
        }
    }
    // Many more values tie at the last place than there are places.
    for (len, k) in [(3001, 100), (50_000, 9), (50_000, 700)] {
        let case = suite.case("top_k", format!("{k} of {len} with few distinct"), move |s| {
            let fill = Fill::each(|_, rng| rng.pick(&[0.0, -0.0, 1.0, -INF]));
            let fill = fill.with(-INF, move |i| i >= 2 * len).with(NAN, |i| i % 1999 == 7);
            let (values, ids) = s.input(F32, [3, len], fill).top_k(k);
            s.output(values);
            s.output(ids);
        });
        case.exact().quick_if(k == 100);
    }
    suite
        .case("top_k", "zeros, infinities and nan in columns", |s| {
            let fill =
                Fill::each(|_, rng| rng.pick(&[0.0, -0.0, -1.0, INF, -INF, -INF, NAN, -NAN]));
            let (values, ids) = s.input(F32, [12, 20], fill).transpose(0, 1).top_k(11);
            s.output(values);
            s.output(ids);
        })
        .exact();
}

fn rope(suite: &mut Suite) {
    let sizes = [
        ([7, 3, 64], 64),
        ([2, 5, 81], 20),
        ([1, 32, 128], 128),
        ([40, 2, 2], 2),
        ([512, 8, 256], 128),
    ];
    for (i, (shape, rotated)) in sizes.into_iter().enumerate() {
        for (j, pairing) in [Adjacent, Halves].into_iter().enumerate() {
            for dtype in [F32, F16] {
                suite
                    .case(
                        "rope",
                        format!("{dtype} {pairing:?} {rotated} of {}", dims(&shape)),
                        move |s| {
                            let rope = Rope::new(pairing, rotated, 10_000.0).magnitude(1.1);
                            let positions = s.ints([shape[0]], Fill::ids(131_072));
                            s.output(s.input(dtype, shape, Fill::Typical).rope(positions, &rope));
                        },
                    )
                    .sums()
                    .quick_if(i < 2 && (dtype == F32) == (i == j));
            }
        }
    }
    for pairing in [Adjacent, Halves] {
        suite
            .case("rope", format!("{pairing:?} part of a packed batch"), move |s| {
                let keys = s.floats([2, 5, 7, 32]).slice(2, 4..6);
                s.output(keys.rope(s.ints([2, 5], Fill::ids(4096)), &Rope::new(pairing, 32, 5e5)));
            })
            .sums()
            .quick_if(pairing == Halves);
        suite
            .case("rope_table", format!("{pairing:?} strided"), move |s| {
                let table = s.weight(F16, [6, 1, 9, 2]);
                let [cos, sin] = [0, 1].map(|i| table.slice(3, i..=i).reshape([6, 1, 9]));
                s.output(s.floats([19, 3, 6]).transpose(0, 2).rotate_pairs(cos, sin, pairing));
            })
            .sums()
            .quick_if(pairing == Adjacent);
    }
}
