//! Writes of state that share a dispatch or spare a copy, and their near misses.

use vkgraph::DType::{F16, F32};
use vkgraph::Tensor;

use crate::case::Suite;
use crate::scene::Scene;

const SHAPE: [usize; 2] = [45, 45];

/// From two state tensors and an input to the writes.
type Writes = for<'g> fn(&'g Scene, [Tensor<'g>; 3]);

fn operands(s: &Scene) -> [Tensor<'_>; 3] {
    [s.state(F32, SHAPE), s.state(F32, SHAPE), s.floats(SHAPE)]
}

pub fn add(suite: &mut Suite) {
    joint(suite);
    concatenated(suite);
}

fn joint(suite: &mut Suite) {
    let fused: [(&str, Writes); 4] = [
        ("three in a row", |s, [a, b, x]| {
            let c = s.state(F32, SHAPE);
            a.assign(a * 0.9 + x);
            b.assign(b * 0.5 + x * x);
            c.assign(c - a * b * s.floats([1]));
        }),
        ("a copy of the one before", |_, [a, b, x]| {
            a.assign(a + x);
            b.assign(a);
        }),
        ("copies of one input", |_, [a, b, x]| {
            a.assign(x);
            b.transpose(0, 1).assign(x);
        }),
        ("windows", |_, [a, b, x]| {
            a.slice(1, 1..8).assign(x.slice(1, ..7).exp());
            b.slice(0, 3..10).assign(a.slice(1, 1..8).reshape([7, 45]) * 2.0);
        }),
    ];
    for (i, (name, writes)) in fused.into_iter().enumerate() {
        let case =
            suite.case("cpy", format!("joint writes: {name}"), move |s| writes(s, operands(s)));
        case.sums().fuses("joint_writes").dispatches(1).quick_if(i == 0);
    }
    let near: [(&str, Writes); 6] = [
        ("the second reads the first transposed", |_, [a, b, x]| {
            a.assign(a + x);
            b.assign(a.transpose(0, 1) + x);
        }),
        ("the second overwrites what the first reads", |_, [a, b, x]| {
            a.assign(b.transpose(0, 1) + x);
            b.assign(x);
        }),
        ("both write one tensor", |_, [a, _, x]| {
            a.slice(0, 1..).assign(x.slice(0, 1..));
            a.slice(0, ..44).assign(x.slice(0, 1..) * 2.0);
        }),
        ("the first rounds", |s, [_, b, x]| {
            let halves = s.state(F16, SHAPE);
            halves.assign(x);
            b.assign(x - halves.cast(F32));
        }),
        ("their sizes differ", |_, [a, b, x]| {
            a.assign(x);
            b.slice(0, 1..).assign(a.slice(0, ..44));
        }),
        ("they have no operand in common", |s, [a, b, x]| {
            a.assign(x);
            b.assign(s.floats(SHAPE));
        }),
    ];
    for (i, (name, writes)) in near.into_iter().enumerate() {
        let name = format!("unfusable writes: {name}");
        let case = suite.case("cpy", name, move |s| writes(s, operands(s)));
        case.sums().declines("joint_writes").quick_if(i == 0);
    }
}

fn concatenated(suite: &mut Suite) {
    const RULE: &str = "concat_in_place";
    let fused = suite.case("concat", "fused into a window of state", |s| {
        let joined = s.graph.concat(&[s.floats([9, 5]), s.floats([9, 12])], 1);
        s.state(F32, [20, 9]).slice(0, 3..).transpose(0, 1).assign(joined);
    });
    fused.exact().fuses(RULE).dispatches(2);
    let near: [(&str, Writes); 3] = [
        ("a part is the state itself", |s, [a, _, x]| {
            a.assign(s.graph.concat(&[x.slice(0, ..5), a.slice(0, ..40)], 0))
        }),
        ("the result is scaled", |s, [a, b, x]| {
            a.assign(s.graph.concat(&[x.slice(0, ..5), b.slice(0, ..40)], 0) * 2.0)
        }),
        ("the state has another type", |s, [a, _, x]| {
            s.state(F16, [90, 45]).assign(s.graph.concat(&[x, a], 0))
        }),
    ];
    for (i, (name, writes)) in near.into_iter().enumerate() {
        let case =
            suite.case("concat", format!("unfusable: {name}"), move |s| writes(s, operands(s)));
        case.exact().declines(RULE).quick_if(i == 0);
    }
}
