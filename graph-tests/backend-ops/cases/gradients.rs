//! The corners of the gradient rules: kinks, overlapping views, shared operands and state.

use vkgraph::{DType, Pairing};

use crate::case::Suite;
use crate::golden::{Goldens, golden};

pub fn add(suite: &mut Suite) {
    let mut golden = golden!(suite, "gradients");
    functions(&mut golden);
    views_and_state(&mut golden);
    products(&mut golden);
    packed_transposes(suite);
}

fn functions(golden: &mut Goldens<'_>) {
    golden.case("relu", "at the kink", |[x]| vec![x.relu()]);
    golden.case("abs", "at the kink", |[x]| vec![x.abs()]);
    golden.case("clamp", "at the bounds", |[x]| vec![x.clamp(-1, 0)]);
    golden.case("clamp", "equal operands", |[x, y]| vec![x.maximum(y), x.minimum(y)]);
    golden.case("gelu", "far out", |[x]| vec![x.gelu()]);
    golden.case("div", "of a number", |[x]| vec![2.0 / x]);
    golden.case("complex_angle", "as atan2", |[y, x]| vec![y.atan2(x)]);
    golden.case("gelu_erf", "as erf", |[x]| vec![x.erf()]);
    golden.case("mul", "broadcast apart", |[x, y]| vec![x * y]);
    golden.case("argmax", "equal maxima", |[x]| vec![x.max(-1)]);
    golden.case("cumsum", "backward", |[x]| vec![x.cumsum(1), x.cumsum(0)]).sums();
    golden.case("top_k", "backward", |[x]| vec![x.top_k(3).0]);
    let case = golden.case("layer_norm", "second order", |[x, w]| {
        let y = x.linear(w).tanh().layer_norm(0.1).softmax().slice(1, ..1).sum(0);
        x.graph().gradients(y, &[x])
    });
    case.sums().stages(2);
}

fn views_and_state(golden: &mut Goldens<'_>) {
    golden.case("slice", "bands", |[x]| {
        let band = |columns| x.slice(1, columns);
        let grid = x.slice_by(0, .., 2).slice_by(1, 1.., 3);
        vec![
            band(0..2),
            band(2..5) * band(7..10),
            band(1..8),
            band(0..2).exp(),
            x.slice(0, 1..2),
            grid,
        ]
    });
    golden.case("view", "overlapping windows", |[x]| {
        vec![x.windows(1, 3, 2, 1).windows(2, 3, 1, 1), x.windows(2, 3, 3, 2)]
    });
    golden.case("view", "far apart", |[x]| vec![x.as_strided([20, 20], [1, 1], 700)]);
    golden.case("set_rows", "versions", |[old, band, rows, ids]| {
        let state = old.graph().state("state", DType::F32, old.shape());
        state.assign(old);
        let before = state * state;
        state.slice(1, 1..3).assign(band);
        let between = state.sin();
        state.set_rows(ids, rows);
        vec![before, between, state.exp()]
    });
    golden.case("get_rows_back", "backward", |[x, ids]| vec![x.index_add(ids, 4)]).sums();
}

fn products(golden: &mut Goldens<'_>) {
    let case = golden.case("rope_table", "learned tables", |[x, cosines, sines]| {
        vec![x.rotate_pairs(cosines, sines, Pairing::Adjacent)]
    });
    case.sums();
    golden.case("mul_mat", "broadcast batches", |[x, w]| vec![x.matmul(w)]).sums();
    golden.case("mul_mat", "shared matrix", |[x, w, v]| vec![x.linear(w), v.linear(w)]).sums();
    for name in ["backward 1", "backward 2"] {
        golden.case("mul_mat_id", name, |[x, w, ids]| vec![x.expert_linear(w, ids)]).sums();
    }
}

/// Large enough for the backward pass to pack its transposes, and to run on tiles.
fn packed_transposes(suite: &mut Suite) {
    for dtype in [DType::Q8_0, DType::F16, DType::Q4_K] {
        let case = suite.case("out_prod", format!("gradient through {dtype}"), move |s| {
            let (x, dy) = (s.floats([66, 256]), s.floats([66, 72]));
            let y = x.linear(s.weight(dtype, [72, 256]));
            s.output(s.graph.gradients((y * dy).sum(1).sum(0), &[x])[0]);
        });
        case.factors(DType::F16).quick_if(dtype == DType::Q8_0);
    }
}
