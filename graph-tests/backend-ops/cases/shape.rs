//! Copies that move elements, and PyTorch's answers for views and indexing.

use vkgraph::DType::{BF16, F16, F32, I32, Q4_0, Q8_0};
use vkgraph::Padding::{self, Circular, Constant, Reflect, Replicate};

use super::sweep::Sweep;
use super::{INF, NAN};
use crate::case::{Case, Suite};
use crate::data::Fill;
use crate::golden::golden;

const PADDINGS: [(&str, Padding); 4] = [
    ("constant", Constant(0.0)),
    ("reflect", Reflect),
    ("replicate", Replicate),
    ("circular", Circular),
];

pub fn add(suite: &mut Suite) {
    views_against_pytorch(suite);
    copies_against_pytorch(suite);
    indexing_against_pytorch(suite);
    copies(suite);
    blocks(suite);
}

fn views_against_pytorch(suite: &mut Suite) {
    let mut golden = golden!(suite, "shape");
    golden.case("view", "", |[x]| vec![x.as_strided([3, 4], [5, 2], 3)]).exact();
    golden.case("reshape", "", |[x]| vec![x.transpose(0, -1).reshape([5, 6])]).exact();
    golden.case("permute", "", |[x]| vec![x.permute([2, 0, 1])]).exact();
    golden.case("transpose", "", |[x]| vec![x.transpose(-1, -2)]).exact();
    golden.case("slice", "steps", |[x]| vec![x.slice(1, 1..).slice_by(2, 1..5, 3)]).exact();
    golden.case("cont", "", |[x]| vec![x.transpose(1, 2).contiguous().reshape([10, 3])]).exact();
    golden.case("dup", "", |[x]| vec![x.contiguous()]).exact();
    for (name, dtype) in [("f16", F16), ("bf16", BF16), ("i32", I32)] {
        golden.case("cpy", name, move |[x]| vec![x.cast(dtype)]).exact();
    }
    golden.case("concat", "", |[x]| vec![x.graph().concat(&[x, x.slice(1, ..1), -x], 1)]).exact();
    golden
        .case("repeat", "broadcast", |[x]| vec![x.unsqueeze(1).broadcast_to([2, 3, 2, 4])])
        .exact();
}

fn copies_against_pytorch(suite: &mut Suite) {
    let mut golden = golden!(suite, "shape");
    golden.case("repeat", "", |[x]| vec![x.repeat([2, 1, 3, 2])]).exact();
    for (name, padding) in PADDINGS {
        golden.case("pad", name, move |[x]| vec![x.pad([[0, 2], [3, 1]], padding)]).exact();
    }
    golden
        .case("pad", "a value", |[x]| vec![x.pad([[1, 1], [0, 0], [1, 0]], Constant(-2.5))])
        .exact();
    golden.case("pad", "integers", |[x]| vec![x.pad([[1, 2]], Constant(7.0))]);
    golden.case("pad_reflect_1d", "", |[x]| vec![x.pad([[2, 1]], Reflect)]).exact();
    golden.case("roll", "", |[x]| vec![x.roll([1, 0, -7])]).exact();
    golden.case("diag", "", |[x]| vec![x.diag_embed()]).exact();
    golden.case("tri", "", |[x]| vec![x.triu(0), x.triu(1), x.tril(0), x.tril(-1)]).exact();
    golden.case("diag_mask_inf", "", |[x]| {
        let is_seen = x.graph().full([3, 5], 1.0).tril(1);
        vec![is_seen.select(x, f32::NEG_INFINITY).exp()]
    });
    golden.case("quantize_q8_1", "", |[x]| <[_; 3]>::from(x.quantize_q8_1()).into());
    golden.case("dequantize", "of a cast to q8_0", |[x]| vec![x.cast(Q8_0).cast(F32)]);
}

fn indexing_against_pytorch(suite: &mut Suite) {
    let mut golden = golden!(suite, "shape");
    golden.case("get_rows", "", |[table, ids]| vec![table.get_rows(ids)]).exact();
    golden
        .case("get_rows", "batched", |[table, ids]| {
            let starts = table.graph().arange(2).unsqueeze(-1) * 4;
            vec![table.reshape([8, 5]).get_rows(ids + starts)]
        })
        .exact();
    golden.case("gather", "along rows", |[x, ids]| vec![x.take_along_rows(ids)]).exact();
    golden
        .case("set_rows", "", |[x, ids, rows]| {
            let state = x.graph().state("table", F32, x.shape());
            state.assign(x);
            state.set_rows(ids, rows);
            vec![state]
        })
        .exact();
    golden
        .case("set_rows", "batched", |[x, ids, rows]| {
            let state = x.graph().state("tables", F32, x.shape());
            state.assign(x);
            let ids = ids + x.graph().arange(2).unsqueeze(-1) * 4;
            state.reshape([8, 3]).set_rows(ids.reshape([4]), rows.reshape([4, 3]));
            vec![state]
        })
        .exact();
    golden
        .case("set", "in place", |[x, y]| {
            let state = x.graph().state("matrix", F32, x.shape());
            state.assign(x);
            state.transpose(0, 1).slice(0, 1..).slice_by(1, .., 2).assign(y);
            vec![state]
        })
        .exact();
    golden.case("set", "", |[x, y]| vec![x.as_strided_scatter(y, [2, 11], 4)]).exact();
    golden.case("acc", "", |[x, y]| {
        vec![x.as_strided_scatter(x.as_strided([2, 3], [10, 1], 6) + y, [10, 1], 6)]
    });
}

fn copies(suite: &mut Suite) {
    let sweep = Sweep {
        shapes: &[&[2, 5, 7], &[3, 2, 16, 64], &[3, 33, 1031]],
        types: &[F32, F16, I32, BF16],
        finish: Case::exact,
    };
    for (name, padding) in PADDINGS {
        sweep.add(suite, "pad", name, move |_, x| x.pad([[1, 0], [0, 4], [6, 3]], padding));
    }
    sweep.add(suite, "pad", "a value", |_, x| x.pad([[2, 1], [0, 0]], Constant(-3.0)));
    sweep.add(suite, "pad", "several turns", |_, x| x.pad([[70, 41], [0, 0]], Circular));
    sweep.add(suite, "pad_reflect_1d", "", |_, x| x.pad([[5, 6]], Reflect));
    sweep.add(suite, "roll", "", |_, x| x.roll([-1, 3, 1000]));
    sweep.add(suite, "repeat", "tiled", |_, x| x.repeat([3, 1, 2]));
    sweep.add(suite, "diag", "", |_, x| x.slice(-1, ..7).diag_embed());
    sweep.add(suite, "tri", "upper", |_, x| x.triu(1));
    sweep.add(suite, "tri", "lower", |_, x| x.tril(-2));
    sweep.add(suite, "set", "a copy", |s, x| {
        x.as_strided_scatter(s.input(x.dtype(), [4, 1, 3], Fill::Typical), [3, 0, 17], 5)
    });
    sweep.add(suite, "acc", "a copy", |s, x| {
        let sum = x.as_strided([3, 5], [14, 1], 9) + s.input(x.dtype(), [3, 5], Fill::Typical);
        x.as_strided_scatter(sum, [14, 1], 9)
    });
    suite
        .case("tri", "hides infinities and nan", |s| {
            let x = s.input(F32, [5, 5], Fill::cycle(&[INF, NAN, -INF]));
            s.output(x.tril(0).pad([[1, 1]], Constant(f32::NEG_INFINITY)));
        })
        .exact();
    suite.case("pad", "q4_0", |s| s.output(s.weight(Q4_0, [3, 32]).pad([[1, 2]], Reflect))).full();
    suite
        .case("pad", "split", |s| s.output(s.floats([9, 20, 30]).pad([[1, 2], [3, 4]], Replicate)))
        .exact()
        .limits("max_binding_bytes=4096")
        .full();
}

fn blocks(suite: &mut Suite) {
    // Each block reaches the end of its range, so the scale is 1 and no quant is near a tie.
    let whole_steps = |largest: f64| {
        let fill =
            Fill::each(move |_, rng| rng.uniform(1.0 - largest..largest - 1.0).round() + 0.25);
        fill.with(-largest, |at| at % 32 == 5)
    };
    for (dtype, largest) in [(Q8_0, 127.0), (Q4_0, 8.0)] {
        for from in [F32, F16] {
            suite
                .case("cpy", format!("{from} through {dtype}"), move |s| {
                    let x = s.input(from, [3, 2, 96], whole_steps(largest));
                    let blocks = (-x).reshape([3, 192]).cast(dtype);
                    s.output(blocks.cast(F32));
                    s.output(blocks.get_rows(s.ints([4], Fill::ids(3))));
                })
                .quick_if((dtype == Q8_0) == (from == F32));
        }
    }
    for (dtype, rows) in [(F32, 3), (F16, 130)] {
        suite
            .case("quantize_q8_1", format!("{dtype} {rows} rows"), move |s| {
                let fill = whole_steps(127.0).with(0.0, |at| at < 32);
                let (quants, scales, sums) = s.input(dtype, [rows, 160], fill).quantize_q8_1();
                [quants, scales, sums].into_iter().for_each(|part| s.output(part));
            })
            .quick_if(dtype == F32);
    }
}
