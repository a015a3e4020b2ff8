//! Ops that take an axis: views, reductions, sorting and scattering. And the LSTM and the GRU.

use vkgraph::DType::{BF16, F16, F32, Q8_0};
use vkgraph::{Shape, Tensor};

use super::sources::with_strided_twins;
use crate::case::Suite;
use crate::data::Fill;
use crate::golden::golden;

pub fn add(suite: &mut Suite) {
    for family in [views, reductions, sorts, scatters] {
        with_strided_twins(suite, family);
    }
    cells(suite);
}

fn views(suite: &mut Suite) {
    let mut golden = golden!(suite, "axes");
    golden.case("squeeze", "", |[x]| vec![x.squeeze(-2), x.squeeze(0)]).exact();
    let flat = golden.case("flatten", "", |[x]| {
        vec![x.flatten(1, -1), x.transpose(0, 2).flatten(0, 1), x.reshape([2, Shape::INFER, 3])]
    });
    flat.exact();
    golden
        .case("stack", "", |[a, b]| [0, 1, -1].map(|axis| a.graph().stack(&[a, b, a], axis)).into())
        .exact();
    golden.case("split", "", |[x]| x.split(1, [1, 4, 2]).into()).exact();
    golden.case("flip", "", |[x, n]| vec![x.flip([0, -1]), x.flip([1]), n.flip([1])]).exact();
}

fn reductions(suite: &mut Suite) {
    let mut golden = golden!(suite, "axes");
    golden.case("max", "", |[x]| vec![x.max(0), x.max(1)]).exact();
    golden.case("min", "", |[x]| vec![x.min(0), x.min(1)]).exact();
    golden.case("min", "not finite", |[x]| vec![x.min(1)]).exact().full();
    golden.case("argmin", "along axes", |[x, n]| vec![x.argmin_along(0), x.argmin(), n.argmin()]);
    golden
        .case("argmax", "along axes", |[x, n]| vec![x.argmax_along(0), x.argmax(), n.argmax()])
        .full();
    golden.case("var", "", |[x]| vec![x.var(1, 1), x.var(-1, 0)]).sums();
    golden.case("var", "far from zero", |[x]| vec![x.var(1, 1)]).sums().full();
    golden.case("std", "", |[x]| vec![x.std(1, 1), x.std(0, 1)]).sums();
    golden.case("any", "", |[x]| vec![x.any(0), x.any(1)]).exact();
    golden.case("all", "", |[x]| vec![x.all(0), x.all(1)]).exact();
    golden
        .case("soft_max", "along axes", |[x]| vec![x.softmax_along(0), x.softmax_along(1)])
        .full();
    golden.case("log_softmax", "", |[x]| vec![x.log_softmax(1), x.log_softmax(-1)]).sums();
    golden.case("log_softmax", "wide", |[x]| vec![x.log_softmax(1)]).full();
}

fn sorts(suite: &mut Suite) {
    fn both<'g>(pairs: &[(Tensor<'g>, Tensor<'g>)]) -> Vec<Tensor<'g>> {
        pairs.iter().flat_map(|&(values, positions)| [values, positions]).collect()
    }
    let mut golden = golden!(suite, "axes");
    golden.case("sort", "", |[x]| both(&[x.sort(1), x.sort_descending(0)])).exact();
    let ties =
        golden.case("sort", "ties", |[x, n]| both(&[x.sort(0), x.sort_descending(0), n.sort(1)]));
    ties.exact().full();
    golden.case("argsort", "along an axis", |[x]| vec![x.argsort_along(0)]).full();
    golden.case("top_k", "along an axis", |[x]| both(&[x.top_k_along(1, 2)])).exact().full();
}

fn scatters(suite: &mut Suite) {
    let mut golden = golden!(suite, "axes");
    golden.case("scatter", "", |[x, ids, values]| vec![x.scatter(1, ids, values)]).exact();
    let repeated =
        golden.case("scatter", "repeated ids", |[x, ids, values]| vec![x.scatter(0, ids, values)]);
    repeated.exact().full();
    let one = golden.case("scatter", "one integer", |[x, ids]| {
        vec![x.scatter(-1, ids, x.graph().constant(&[(1 << 30) + 1], []))]
    });
    one.full();
    for name in ["", "integers"] {
        let case = golden
            .case("scatter_add", name, |[x, ids, values]| vec![x.scatter_add(1, ids, values)]);
        case.sums().quick_if(name.is_empty());
    }
    let stray = suite.case("scatter", "long rows with stray ids", |s| {
        let ids = s.ints([3, 2501], Fill::uniform(-50.0..750.0));
        s.output(s.input(F16, [3, 700], Fill::Typical).scatter(1, ids, s.floats([3, 2501])));
    });
    stray.exact().full();
}

/// A large matrix from a small one, as in the script.
fn tiled(small: Tensor<'_>, rows: usize, columns: usize) -> Tensor<'_> {
    let counts = [rows.div_ceil(small.extent(0)), columns.div_ceil(small.extent(1))];
    small.repeat(counts).slice(0, ..rows).slice(1, ..columns) / 16
}

fn cells(suite: &mut Suite) {
    let mut golden = golden!(suite, "axes");
    let all = golden.case("gru", "", |[x, w, u, input_bias, hidden_bias, h]| {
        <[_; 2]>::from(x.gru(w, u, Some((input_bias, hidden_bias)), Some(h))).into()
    });
    all.sums();
    golden
        .case("gru", "from zeros", |[x, w, u]| <[_; 2]>::from(x.gru(w, u, None, None)).into())
        .sums()
        .full();
    golden
        .case("lstm", "of many steps", |[x, w, u]| <[_; 3]>::from(x.lstm(w, u, None, None)).into())
        .sums()
        .full();
    let wide = golden.case("lstm", "wide", |[x, w, u]| {
        vec![x.lstm(tiled(w, 1200, 2) * 16, tiled(u, 1200, 300), None, None).1]
    });
    wide.sums().full();
    let wide = golden.case("gru", "wide", |[x, w, u]| {
        vec![x.gru(tiled(w, 900, 2) * 16, tiled(u, 900, 300), None, None).1]
    });
    wide.sums().full();

    let sizes = [
        (F32, 1000, 1, 128, ""),
        (F16, 9, 3, 256, ""),
        (BF16, 70_000, 1, 1, ""),
        (Q8_0, 40, 5, 32, "max_binding_bytes=16384"),
        (F32, 3, 90, 17, "max_binding_bytes=16384"),
        (F32, 5, 2, 64, "max_binding_bytes=16384"),
        (F32, 90, 7, 11, "max_buffer_bytes=16384"),
        (Q8_0, 4, 70, 288, ""),
    ];
    for (dtype, steps, batch, len, limits) in sizes {
        for (op, gates) in [("lstm", 4), ("gru", 3)] {
            let case = suite.case(op, format!("{dtype} {steps}x{batch}x{len}"), move |s| {
                let x = s.floats([steps, batch, 2]);
                let w = s.weight_of(F32, [gates * len, 2], Fill::bell(0.5));
                let u = s.weight_of(dtype, [gates * len, len], Fill::bell(0.05));
                let (bias, h) = (s.floats([gates * len]), s.floats([batch, len]));
                s.output(match op {
                    "lstm" => x.lstm(w, u, Some(bias), Some((h, -h))).0,
                    _ => x.gru(w, u, Some((bias, -bias)), Some(h)).0,
                });
            });
            case.factors(dtype).full();
            if !limits.is_empty() {
                case.limits(limits);
            }
        }
    }
}
