//! Reading by index, and writing state.

use vkgraph::DType::{F16, F32, I32, I64, IQ2_S, IQ4_NL, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0};

use super::{CACHE_TYPES, COMMON_TYPES, dims, weight_types, whole_blocks};
use crate::case::Suite;
use crate::data::Fill;

/// For a table of 11 entries.
const STRAY_IDS: &[f64] = &[3.0, -1.0, 11.0, 10.0, i32::MAX as f64, 0.0, i32::MIN as f64, 65_541.0];

pub fn add(suite: &mut Suite) {
    get_rows(suite);
    set_rows(suite);
    assign(suite);
    ordering(suite);
}

fn get_rows(suite: &mut Suite) {
    for dtype in weight_types().chain([I32]) {
        let len = whole_blocks(dtype, 67);
        suite
            .case("get_rows", format!("{dtype} ids out of range"), move |s| {
                s.output(
                    s.weight(dtype, [11, len]).get_rows(s.ints([2, 4], Fill::cycle(STRAY_IDS))),
                );
            })
            .quick_if(COMMON_TYPES.contains(&dtype) || matches!(dtype, I32 | IQ2_S));
        suite
            .case("get_rows", format!("{dtype} from row 3"), move |s| {
                let table = s.weight(dtype, [8, dtype.block_len()]).slice(0, 3..);
                s.output(table.get_rows(s.ints([6], Fill::ids(6))));
            })
            .quick_if(matches!(dtype, Q4_0 | F16));
        suite
            .case("get_rows", format!("{dtype} strided entries and ids"), move |s| {
                let table = s.weight(dtype, [3, 9, len]).transpose(0, 1).slice_by(0, 1.., 2);
                s.output(table.get_rows(s.ints([5, 3], Fill::ids(4)).transpose(0, 1)));
            })
            .quick_if(dtype == Q8_0);
        suite
            .case("get_rows", format!("{dtype} embeddings"), move |s| {
                s.output(s.weight(dtype, [500, 4096]).get_rows(s.ints([130], Fill::ids(500))));
            })
            .full();
    }
    suite.case("get_rows", "one id in a vector", |s| {
        s.output(s.floats([50]).get_rows(s.ints([], Fill::ids(50))));
    });
    suite.case("get_rows", "columns", |s| {
        s.output(s.floats([13, 9]).transpose(0, 1).get_rows(s.ints([20], Fill::ids(9))));
    });
    for dtype in [F32, I32, F16] {
        suite
            .case("gather", format!("{dtype} ids out of range"), move |s| {
                let x = s.input(dtype, [2, 3, 11], Fill::Typical);
                s.output(x.take_along_rows(s.ints([2, 3, 5], Fill::cycle(STRAY_IDS))));
            })
            .exact()
            .quick_if(dtype != F16);
    }
    suite.case("gather", "views", |s| {
        let ids = s.ints([4], Fill::ids(40)).broadcast_to([9, 4]);
        s.output(s.floats([40, 9]).transpose(0, 1).take_along_rows(ids));
    });
}

fn set_rows(suite: &mut Suite) {
    suite
        .case("set_rows", "i64 ids", |s| {
            // The low words of the large ones would be in range.
            let wide =
                Fill::cycle(&[3.0, -1.0, 4_294_967_301.0, 0.0, -4_294_967_295.0, 9.0, 3e9, 7.0]);
            let ids = s.input(I64, [8], wide).cast(I32);
            s.state(F16, [11, 8]).set_rows(ids, s.floats([8, 8]));
            s.output(ids);
        })
        .exact();
    for &dtype in CACHE_TYPES.iter().chain(&[I32, Q4_1, Q5_0, Q5_1, IQ4_NL]) {
        // Odd rows of a 16-bit type share words with their neighbours.
        let len = whole_blocks(dtype, 33);
        suite
            .case("set_rows", format!("{dtype} ids out of range"), move |s| {
                let ids = s.ints([8], Fill::cycle(STRAY_IDS));
                s.state(dtype, [11, len]).set_rows(ids, s.input(F32, [8, len], Fill::bell(9.0)));
            })
            .exact();
        suite
            .case("set_rows", format!("{dtype} view of heads"), move |s| {
                let cache =
                    s.state(dtype, [3, 20, len]).transpose(0, 1).slice(0, 1..).slice(1, 1..);
                let values = s.input(F16, [2, 7, len], Fill::Typical).transpose(0, 1);
                cache.set_rows(s.ints([7], Fill::distinct_ids(7, 19)), values);
            })
            .exact()
            .quick_if(matches!(dtype, F16 | Q8_0));
        for shape in [[1, 8, 128], [130, 2, 64]] {
            suite
                .case("set_rows", format!("{dtype} {}", dims(&shape)), move |s| {
                    let [tokens, heads, len] = shape;
                    let ids = s.ints([tokens], Fill::distinct_ids(tokens, 200));
                    s.state(dtype, [200, heads, len]).set_rows(ids, s.floats(shape));
                })
                .exact()
                .full();
        }
    }
    suite
        .case("set_rows", "f16 single elements, broadcast", |s| {
            s.state(F16, [41]).set_rows(s.ints([30], Fill::distinct_ids(30, 41)), s.floats([1]));
        })
        .exact();
    for dtype in [Q8_0, Q4_0] {
        suite
            .case("set_rows", format!("{dtype} zeros and outliers"), move |s| {
                let fill = Fill::Typical.with(0.0, |i| i < 32).with(-3e4, |i| i == 70);
                s.state(dtype, [3, 64]).set_rows(s.graph.arange(2), s.input(F32, [2, 64], fill));
            })
            .quick_if(dtype == Q4_0);
    }
}

fn assign(suite: &mut Suite) {
    for &dtype in CACHE_TYPES.iter().chain(&[I32, Q4_1, Q5_0, Q5_1, IQ4_NL]) {
        let len = whole_blocks(dtype, 65);
        suite
            .case("cpy", format!("into {dtype} state"), move |s| {
                s.state(dtype, [7, len]).slice_by(0, 1.., 2).assign(s.input(
                    F32,
                    [3, len],
                    Fill::bell(9.0),
                ));
            })
            .exact()
            .quick_if(matches!(dtype, Q4_0 | Q8_0 | I32));
        if !dtype.is_quantized() {
            suite
                .case("set", format!("{dtype} transposed window"), move |s| {
                    let window = s.state(dtype, [9, 21]).slice(0, 2..7).slice(1, 3..14);
                    window.transpose(0, 1).assign(s.input(dtype, [11, 5], Fill::Typical));
                })
                .exact()
                .quick_if(matches!(dtype, F32 | F16));
        }
    }
    suite.case("acc", "window", |s| {
        let window = s.state(F32, [9, 21]).slice(0, 2..7).slice(1, 3..14);
        window.assign(window + s.floats([5, 11]));
    });
}

/// Reads and writes of one state tensor happen in the order in which they were built.
fn ordering(suite: &mut Suite) {
    for dtype in [F32, F16] {
        suite
            .case("set", format!("{dtype} read, overwrite an overlap, read"), move |s| {
                let state = s.state(dtype, [3001]);
                let (read, written) = (state.slice(0, ..2001), state.slice(0, 999..));
                let before = -read;
                written.assign(s.floats([2002]));
                s.output(before - read);
                s.output(read);
            })
            .exact()
            .quick_if(dtype == F32);
        suite
            .case("set", format!("{dtype} neighbours and overlaps"), move |s| {
                let state = s.state(dtype, [40]);
                for (start, len) in [(1, 6), (7, 8), (15, 1), (4, 7)] {
                    state.slice(0, start..start + len).assign(s.floats([len]));
                }
            })
            .exact()
            .quick_if(dtype == F16);
    }
    suite.case("set", "shifted onto itself", |s| {
        let state = s.state(F32, [5000]);
        state.slice(0, 1..).assign(state.slice(0, ..4999) * 2.0);
    });
    suite.case("set", "transposed onto itself", |s| {
        let state = s.state(F32, [70, 70]);
        state.assign(state.transpose(0, 1));
    });
    suite.case("set", "two tensors swapped", |s| {
        let (a, b) = (s.state(F32, [300]), s.state(F32, [300]));
        let kept = a.contiguous();
        a.assign(b);
        b.assign(kept);
    });
    suite.case("set_rows", "ids from state, then read back", |s| {
        let (cache, ids) =
            (s.state(F16, [16, 64]), s.state_of(I32, [3], Fill::distinct_ids(3, 15)));
        cache.set_rows(ids, s.floats([3, 64]));
        ids.assign(ids + 1);
        s.output(cache.get_rows(ids));
    });
}
