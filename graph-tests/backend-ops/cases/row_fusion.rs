//! Elementwise work inside ops on rows, totals inside elementwise work, and their near misses.

use vkgraph::DType::{BF16, F16, F32, I32};
use vkgraph::Tensor;

use super::{INF, NAN, dims};
use crate::case::Suite;
use crate::data::Fill;
use crate::scene::Scene;

type Build = fn(&Scene);
type RowOp = for<'g> fn(Tensor<'g>) -> Tensor<'g>;

pub fn add(suite: &mut Suite) {
    prologues(suite);
    totals(suite);
    sinkhorn(suite);
}

fn add_declined(suite: &mut Suite, op: &'static str, rule: &'static str, near: &[(&str, Build)]) {
    for (i, &(name, build)) in near.iter().enumerate() {
        suite.case(op, format!("unfusable: {name}"), build).sums().declines(rule).quick_if(i == 0);
    }
}

fn prologues(suite: &mut Suite) {
    const RULE: &str = "elementwise_prologue";
    let ops: [(&str, RowOp); 9] = [
        ("soft_max", |x| x.softmax()),
        ("norm", |x| x.layer_norm(1e-5)),
        ("rms_norm", |x| x.rms_norm(1e-5)),
        ("sum_rows", |x| x.sum(-1)),
        ("argmax", |x| x.max(-1)),
        ("cumsum", |x| x.cumsum(-1)),
        ("top_k", |x| x.top_k(20).1),
        ("argsort", |x| x.argsort()),
        ("fwht", |x| x.slice(1, ..64).fwht()),
    ];
    for (i, (op, function)) in ops.into_iter().enumerate() {
        // The last two are cut into parts.
        for (j, shape) in [[7, 67], [33, 256], [2, 70_001], [1, 131_072]].into_iter().enumerate() {
            // A sum is correctly rounded, so that no order can change.
            let case = suite.case(op, format!("fused with its input {}", dims(&shape)), move |s| {
                s.output(function(s.floats(shape) + s.input(F16, [shape[1]], Fill::Typical)));
            });
            case.sums().fuses(RULE).quick_if(matches!((i, j), (1, 2) | (5, 0)));
            if op == "sum_rows" {
                case.terms((2.0 * shape[1] as f64).sqrt());
            }
        }
    }
    let fused: [(&str, &str, Build); 3] = [
        ("argsort", "fused casts still round", |s| {
            s.output(s.floats([3, 500]).cast(BF16).argsort())
        }),
        ("sum_rows", "fused integers", |s| {
            s.output((s.ints([5, 301], Fill::ids(1 << 20)) * 3001).sum(-1))
        }),
        ("sum_cols", "fused with its input", |s| {
            s.output((s.floats([300, 40]) * s.floats([300, 1])).abs().sum(0))
        }),
    ];
    for (op, name, build) in fused {
        suite.case(op, name, build).fuses(RULE).full();
    }
    let near: [(&str, Build); 4] = [
        ("the state of its input changes in between", |s| {
            let state = s.state(F32, [9, 70]);
            let scores = state * 2.0;
            state.assign(s.floats([9, 70]));
            s.output(scores.softmax());
        }),
        ("it overwrites its input's state", |s| {
            let state = s.state(F32, [9, 70]);
            state.assign((state * s.floats([70])).softmax());
        }),
        ("its input is an output", |s| {
            let scores = s.floats([9, 70]) * 2.0;
            s.output(scores);
            s.output(scores.softmax());
        }),
        ("its input has a large transposed term", |s| {
            s.output((s.floats([256, 300]) + s.floats([300, 256]).transpose(0, 1)).softmax())
        }),
    ];
    add_declined(suite, "soft_max", RULE, &near);
}

fn totals(suite: &mut Suite) {
    const RULE: &str = "elementwise_row_total";
    let ops: [(&str, &str, RowOp); 3] = [
        ("mean", "taken from its row", |x| x - x.mean(-1)),
        ("l2_norm", "in one dispatch", |x| x.l2_norm(1e-12)),
        ("soft_max", "step by step", |x| {
            let weights = (x - x.max(-1)).exp();
            weights / weights.sum(-1)
        }),
    ];
    for (i, (op, name, function)) in ops.into_iter().enumerate() {
        for (j, shape) in [[7, 67], [300, 12], [5, 4096], [3, 9001]].into_iter().enumerate() {
            let case = suite.case(op, format!("fused, {name} {}", dims(&shape)), move |s| {
                s.output(function(s.input(F32, shape, Fill::Typical.with(NAN, |at| at == 5))));
            });
            case.sums().fuses(RULE).dispatches(1).quick_if((i, j) == (2, 0));
        }
    }
    let in_place = suite.case("mean", "taken from its row of state", |s| {
        let state = s.state(F32, [5, 3000]);
        state.assign(state - state.mean(-1));
    });
    in_place.sums().full();
    let hidden = suite.case("soft_max", "sinks of hidden rows", |s| {
        let scores = s.input(F32, [4, 3, 70], Fill::Typical.with(-INF, |at| at / 70 % 3 == 1));
        s.output(scores.softmax_with_sinks(s.input(F32, [4, 1, 1], Fill::cycle(&[0.5, -INF]))));
    });
    hidden.dispatches(1).full();

    let near: [(&str, Build); 5] = [
        ("a row's total goes to a column", |s| {
            let x = s.floats([33, 33]);
            s.output(x - x.mean(-1).transpose(0, 1));
        }),
        ("a row's total goes to longer rows", |s| {
            s.output(s.floats([5, 40]) - s.floats([5, 20]).mean(-1))
        }),
        ("a row's total is an output", |s| {
            let x = s.floats([5, 40]);
            let mean = x.mean(-1);
            s.output(mean);
            s.output(x - mean);
        }),
        ("a row's total is of integers", |s| {
            let x = s.input(I32, [5, 40], Fill::ids(1 << 25));
            s.output(x - x.sum(-1));
        }),
        ("a row is too long for one team", |s| {
            let x = s.floats([1, 1_000_003]);
            s.output(x - x.mean(-1));
        }),
    ];
    add_declined(suite, "mean", RULE, &near);
}

fn sinkhorn(suite: &mut Suite) {
    const OP: &str = "dsv4_hc_comb";
    fn start(s: &Scene) -> Tensor<'_> {
        s.floats([9, 4, 4]).softmax() + 0.01
    }
    for (shape, iterations) in [([70, 4, 4], 20), ([3, 8, 8], 1), ([5, 3, 3], 2)] {
        let case = suite.case(OP, format!("fused {iterations} on {}", dims(&shape)), move |s| {
            s.output((s.floats(shape) * 0.5 + s.floats(&shape[1..])).sinkhorn(iterations, 1e-6));
        });
        case.sums().fuses("sinkhorn").dispatches(1).full();
    }
    let near: [(&str, Build); 5] = [
        ("rows are divided first", |s| {
            let m = start(s);
            s.output(m / (m.sum(-1) + 0.01));
        }),
        ("eps differs", |s| {
            let m = start(s);
            s.output(m / (m.sum(-2) + 0.5));
        }),
        ("the sums are of other matrices", |s| s.output(start(s) / (start(s).sum(-2) + 0.01))),
        ("the start is an output", |s| {
            let m = start(s);
            s.output(m);
            s.output(m / (m.sum(-2) + 0.01));
        }),
        ("the matrices are too large", |s| s.output(s.floats([2, 9, 9]).sinkhorn(2, 1e-6))),
    ];
    add_declined(suite, OP, "sinkhorn", &near);
}
