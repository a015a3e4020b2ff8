//! Sorting, running sums and scattering, and reductions of rows so long that they are cut.

use vkgraph::DType::{F16, F32, I32};

use super::{INF, NAN, dims};
use crate::case::{Set, Suite};
use crate::data::Fill;
use crate::golden::golden;

const SHAPES: &[[usize; 2]] =
    &[[70, 7], [2, 2500], [1, 70_001], [3, 1], [5, 1024], [300, 130], [2, 1 << 20]];

pub fn add(suite: &mut Suite) {
    against_pytorch(suite);
    for (i, &shape) in SHAPES.iter().enumerate() {
        for (j, dtype) in [F32, I32, F16].into_iter().enumerate() {
            let name = format!("{dtype} {}", dims(&shape));
            suite
                .case("argsort", &name, move |s| {
                    let fill = Fill::bell(30.0).with(NAN, |i| i % 97 == 5).with(INF, |i| i == 1);
                    let x = s.input(dtype, shape, fill);
                    s.output(if (i + j) % 2 == 0 { x.argsort() } else { x.argsort_descending() });
                })
                .quick_if(i < 2 && i == j);
            suite
                .case("cumsum", &name, move |s| {
                    s.output(s.input(dtype, shape, Fill::Typical).cumsum(-1));
                })
                .sums()
                .quick_if(i < 3 && (i + j) % 3 == 1);
        }
    }
    for shape in [[2100, 40], [3, 5000], [70_000, 3]] {
        suite
            .case("cumsum", format!("down {}", dims(&shape)), move |s| {
                s.output(s.floats(shape).cumsum(0));
            })
            .sums()
            .quick_if(shape[1] == 40);
        suite
            .case("sum_cols", format!("and maxima of {}", dims(&shape)), move |s| {
                let x = s.floats(shape);
                s.output(x.sum(0));
                s.output(x.max(0));
            })
            .terms((shape[0] as f64).sqrt())
            .quick_if(shape[1] == 40);
    }
    suite.case("argsort", "columns", |s| s.output(s.floats([33, 9]).transpose(0, 1).argsort()));
    suite.case("sum_rows", "i32 1x70001", |s| s.output(s.ints([1, 70_001], Fill::Typical).sum(-1)));
    million(suite);
    scatter(suite);
}

fn million(suite: &mut Suite) {
    const SHAPE: [usize; 2] = [1, 1_000_003];
    for set in [Set::Full, Set::Perf] {
        for k in [1, 50, 256, 5000] {
            let case = suite.case("top_k", format!("{k} of a million"), move |s| {
                let (values, positions) = s.floats(SHAPE).top_k(k);
                s.output(values);
                s.output(positions);
            });
            case.exact().set(set);
        }
        suite.case("argsort", "of a million", |s| s.output(s.floats(SHAPE).argsort())).set(set);
        suite.case("soft_max", "of a million", |s| s.output(s.floats(SHAPE).softmax())).set(set);
        suite
            .case("cumsum", "of a million", |s| s.output(s.floats(SHAPE).cumsum(1)))
            .sums()
            .set(set);
    }
}

fn scatter(suite: &mut Suite) {
    for (i, [count, rows, len]) in
        [[40, 11, 67], [1500, 9, 1], [1, 5, 4], [512, 20_000, 64], [5000, 3, 130]]
            .into_iter()
            .enumerate()
    {
        suite
            .case("get_rows_back", format!("{count} into {rows}x{len}"), move |s| {
                let ids = Fill::ids(rows).with(-1.0, |i| i == 3).with(rows as f64, |i| i == 7);
                s.output(s.floats([count, len]).index_add(s.ints([count], ids), rows));
            })
            .sums()
            .quick_if(i < 2);
    }
    suite
        .case("get_rows_back", "f16 view", |s| {
            let entries = s.input(F16, [30, 40], Fill::Typical).transpose(0, 1);
            s.output(entries.index_add(s.ints([40], Fill::ids(70)), 70));
        })
        .sums()
        .limits("max_binding_bytes=4096");
    suite
        .case("get_rows_back", "4096 into 128256x1024", |s| {
            s.output(s.floats([4096, 1024]).index_add(s.ints([4096], Fill::ids(128_256)), 128_256));
        })
        .set(Set::Perf);
    for shape in [[130, 131], [67, 515]] {
        suite
            .case("transpose", format!("in tiles {}", dims(&shape)), move |s| {
                s.output(s.floats(shape).transpose(0, 1) + s.floats([shape[1], shape[0]]));
            })
            .exact()
            .quick_if(shape[0] == 130);
    }
}

fn against_pytorch(suite: &mut Suite) {
    let mut golden = golden!(suite, "sort");
    golden.case("argsort", "", |[x, n]| vec![x.argsort(), x.argsort_descending(), n.argsort()]);
    golden.case("top_k", "few", |[x]| <[_; 2]>::from(x.top_k(4)).into()).exact();
    golden.case("top_k", "many", |[x]| <[_; 2]>::from(x.top_k(260)).into()).exact();
    golden.case("cumsum", "", |[x, n]| vec![x.cumsum(-1), x.cumsum(0), n.cumsum(1)]).sums();
    golden.case("get_rows_back", "", |[dy, ids]| vec![dy.index_add(ids, 6)]).sums();
}
