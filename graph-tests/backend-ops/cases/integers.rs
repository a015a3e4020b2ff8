//! `I64` and `U8`.

use vkgraph::DType::{Bool, F16, F32, I32, I64, U8};
use vkgraph::Padding;

use super::{INF, NAN};
use crate::case::Suite;
use crate::data::Fill;
use crate::golden::golden;

pub fn add(suite: &mut Suite) {
    against_pytorch(suite);
    for (name, dtype) in [("i64", I64), ("u8", U8)] {
        suite.case("cpy", format!("{name} saturates"), move |s| {
            let values = Fill::cycle(&[NAN, INF, -INF, 1e19, -1e19, 255.9, 256.0, -0.9, -1.0]);
            let [x, half] = [F32, F16].map(|of| s.input(of, [13], values.clone()).cast(dtype));
            for y in [x, half, x.cast(Bool), x.cast(U8), x.cast(F16), x.gt(0).cast(dtype)] {
                s.output(y);
            }
        });
        suite.case("set_rows", format!("{name} by i64"), move |s| {
            let state = s.state(dtype, [9, 7]);
            let ids = s.input(I64, [4], Fill::cycle(&[8.0, -1.0, 4_294_967_297.0, 2.0]));
            state.set_rows(ids, s.weight(dtype, [4, 7]));
            state.slice(1, 1..).assign(state.slice(1, ..6));
            state.slice(0, 5..6).assign(s.input(F32, [7], Fill::bell(300.0)));
            s.state(F32, [9, 7]).assign(state);
            s.output(state.transpose(0, 1));
        });
        for limits in ["max_binding_bytes=4096", "max_buffer_bytes=65536"] {
            let rows = 160_000 / 50 / dtype.block_bytes();
            let case = suite.case("get_rows", format!("large {name}"), move |s| {
                let table = s.weight(dtype, [rows, 50]);
                s.output(table.get_rows(s.input(I64, [9], Fill::ids(rows))));
                s.state(dtype, [rows, 50]).assign(table);
            });
            case.limits(limits).quick_if(dtype == I64 && limits.contains("buffer"));
        }
    }
    suite.case("div", "i64 of any size", |s| {
        let sizes = Fill::each(|_, rng| rng.uniform(0.0..62.0).exp2() * rng.pick(&[-1.0, 1.0]));
        let (x, y) = (s.input(I64, [1001], Fill::Typical), s.input(I64, [1001], sizes));
        [x.floor_div(y), x.remainder(y), x * y].into_iter().for_each(|it| s.output(it));
    });
    suite.case("cumsum", "long i64", |s| {
        let x = s.input(I64, [70_001], Fill::Typical);
        [x.cumsum(0), x.sum(0), x.max(0)].into_iter().for_each(|it| s.output(it));
    });
}

fn against_pytorch(suite: &mut Suite) {
    let mut golden = golden!(suite, "integers");
    golden.case("add", "i64", |[x, y]| vec![x + y, y + 1]);
    golden.case("sub", "i64", |[x, y]| vec![x - y, -y, y.abs()]);
    golden.case("mul", "i64", |[x, y]| vec![x * y, y * -3]);
    golden.case("div", "i64", |[x, y]| vec![x.floor_div(y)]);
    golden.case("remainder", "i64", |[x, y]| vec![x.remainder(y)]).full();
    golden.case("fmod", "i64", |[x, y]| vec![x.fmod(y)]);
    golden.case("clamp", "i64", |[x, y]| vec![x.minimum(y), x.maximum(y), y.relu()]).full();
    golden.case("step", "i64", |[x, y]| vec![x.lt(y), x.ge(y), x.equals(y)]);
    golden.case("masked_fill", "i64", |[c, x]| vec![c.gt(0).select(x, -7)]).full();
    golden.case("cpy", "i64 to f32", |[x]| vec![x.cast(F32)]).exact();
    golden.case("cpy", "f32 to i64", |[x]| vec![x.cast(I64)]);
    golden.case("cpy", "i64 to i32", |[x]| vec![x.cast(I32)]).full();
    golden.case("sum_rows", "i64", |[x]| vec![x.sum(0), x.sum(1)]).full();
    golden.case("cumsum", "i64", |[x]| vec![x.cumsum(0), x.cumsum(1)]).full();
    golden.case("max", "i64", |[x]| vec![x.max(1), x.min(0)]).full();
    golden.case("max", "i32", |[x]| vec![x.max(1), x.min(0)]);
    golden.case("argmax", "i64", |[x]| vec![x.argmax()]).full();
    golden.case("concat", "i64", |[x, y]| {
        vec![x.graph().concat(&[x, y.transpose(0, 1).slice(1, 1..)], 1)]
    });
    let padded = golden.case("pad", "i64", |[x]| {
        vec![x.pad([[1, 2]], Padding::Constant(-1.0)), x.flip([1]), x.triu(1)]
    });
    padded.full();
    golden.case("get_rows", "i64", |[x, ids]| vec![x.get_rows(ids), x.take(1, ids)]);
    golden.case("gather", "by i64", |[x, ids]| vec![x.gather(0, ids), x.index(&[ids])]).exact();
    golden.case("scatter_add", "i64", |[x, ids, y]| vec![x.scatter_add(0, ids, y)]).full();
    golden.case("cross_entropy_loss", "by i64", |[x, ids]| vec![x.cross_entropy(ids)]).full();

    golden.case("cpy", "u8", |[x, y]| {
        vec![x / 255, x.transpose(0, 1), y.cast(U8), (x * 2).cast(U8) + 0.5]
    });
    golden.case("add", "u8", |[x, y]| vec![x + y, x - y, x * y, x.sum(1), x.max(1)]);
    golden.case("concat", "u8", |[x, y]| {
        vec![x.graph().concat(&[x, y, x], 1), x.pad([[1, 2]], Padding::Constant(9.0))]
    });
    golden.case("get_rows", "u8", |[x, ids]| vec![x.get_rows(ids), x.get_rows(ids) * 0.5]);
}
