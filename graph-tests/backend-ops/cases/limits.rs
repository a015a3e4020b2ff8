//! Work that is too large for one binding, buffer, grid or submission. Lowered limits shrink most
//! of it to a few kilobytes.

use vkgraph::DType::{F16, F32, Q4_0, Q4_K, Q8_0};
use vkgraph::{Conv, DType, Pairing, Rope};

use super::attention::{BASE, Problem, Sight};
use super::moe::Experts;
use crate::case::{Case, Set, Suite};
use crate::data::Fill;

type Restriction = fn(&mut Case);

pub fn add(suite: &mut Suite) {
    // Each with the number of rows that makes a tensor too large for it.
    let restrictions: [(usize, Restriction); 5] = [
        (70, |case| _ = case.limits("max_binding_bytes=4096")),
        (1100, |case| _ = case.limits("max_binding_bytes=65536").full()),
        (300, |case| _ = case.limits("max_workgroups=7")),
        (200, |case| _ = case.limits("max_workgroups=2,max_binding_bytes=16384").full()),
        (300, |case| {
            let quick =
                case.set == Set::Quick && ["add", "set_rows", "mul_mat_id"].contains(&case.op);
            case.limits("max_buffer_bytes=32768").quick_if(quick);
        }),
    ];
    for (rows, restrict) in restrictions {
        let first = suite.cases.len();
        by_rows(suite, rows);
        products(suite, rows);
        suite.cases[first..].iter_mut().for_each(restrict);
    }
    suite
        .case("set_rows", "then a read across buffers", |s| {
            let cache = s.state(F32, [300, 64]);
            cache.set_rows(s.ints([3], Fill::distinct_ids(3, 300)), s.floats([3, 64]));
            s.output(cache.sum(-1));
        })
        .sums()
        .limits("max_buffer_bytes=32768");
    suite
        .case("soft_max", "of columns that span many bindings", |s| {
            s.output(s.floats([300, 8]).transpose(0, 1).softmax());
        })
        .limits("max_binding_bytes=4096");
    segments(suite);
    few_registers(suite);
    real_sizes(suite);
}

/// The kernels of GPUs with few registers: without prefetching, and with heads in slices.
fn few_registers(suite: &mut Suite) {
    let prompt = Problem { queries: 70, cells: 192, sight: Sight::Causal(150), ..BASE };
    for (i, limits) in ["max_registers=128", "max_registers=192"].into_iter().enumerate() {
        for (j, depth) in [64, 96, 128, 256].into_iter().enumerate() {
            let prompt = Problem { depths: [depth; 2], ..prompt };
            let masked = Problem { sight: Sight::Masked, sinks: true, ..prompt };
            let blocks = Problem { types: [Q8_0; 2], ..prompt };
            let decoding = Problem { queries: 1, cells: 1024, sight: Sight::All, ..blocks };
            for (k, problem) in [prompt, masked, blocks, decoding].into_iter().enumerate() {
                problem.case(suite).limits(limits).quick_if(i + j == 0 && k != 2);
            }
            super::paged_attention::shuffled(suite, prompt, 64).limits(limits).full();
        }
        for (dtype, tokens) in [(Q4_K, 70), (F16, 70), (F32, 70), (Q4_0, 3)] {
            let name = format!("{dtype} 100x2304 tokens={tokens}");
            let case = suite.case("mul_mat", name, move |s| {
                s.output(s.floats([tokens, 2304]).linear(s.weight(dtype, [100, 2304])));
            });
            case.factors(dtype).limits(limits).quick_if(i == 0 && dtype == Q4_K);
        }
    }
}

fn by_rows(suite: &mut Suite, rows: usize) {
    suite.case("add", "split", move |s| {
        s.output(s.floats([rows, 65]) + s.floats([65]) * s.floats([rows, 1]))
    });
    suite
        .case("cpy", "split f16 vector", move |s| s.output(s.floats([rows * 67 + 1]).cast(F16)))
        .exact();
    suite
        .case("transpose", "split", move |s| s.output(s.floats([rows, 40]).transpose(0, 1)))
        .exact()
        .full();
    suite
        .case("concat", "split", move |s| {
            s.output(s.graph.concat(&[s.floats([rows, 9]), s.floats([rows, 30])], 1))
        })
        .exact()
        .full();
    suite.case("rms_norm", "split", move |s| {
        s.output(s.floats([rows, 96]).rms_norm(1e-5) * s.floats([96]))
    });
    suite.case("soft_max", "split", move |s| s.output(s.floats([rows, 50]).softmax())).full();
    suite.case("sum_rows", "split", move |s| s.output(s.floats([rows, 130]).sum(-1))).sums().full();
    suite.case("top_k", "split", move |s| s.output(s.floats([rows, 60]).top_k(20).1)).full();
    suite
        .case("im2col", "split", move |s| {
            s.output(s.floats([1, 1, rows, 4]).im2col([3, 3], &Conv::new().padding([1, 1])));
        })
        .exact()
        .quick_if(rows < 100);
    suite
        .case("rope", "split", move |s| {
            let rope = Rope::new(Pairing::Halves, 32, 1e4);
            s.output(s.floats([rows, 2, 32]).rope(s.ints([rows], Fill::ids(999)), &rope));
        })
        .sums()
        .full();
    for dtype in [Q4_0, F16] {
        suite
            .case("get_rows", format!("split {dtype}"), move |s| {
                let ids = s.ints([rows / 4], Fill::ids(rows + 2));
                s.output(s.weight(dtype, [rows, 256]).get_rows(ids));
            })
            .quick_if(dtype == Q4_0);
        suite
            .case("set_rows", format!("split {dtype}"), move |s| {
                let ids = s.ints([rows / 4], Fill::distinct_ids(rows / 4, rows + 2));
                s.state(dtype, [rows, 256]).set_rows(ids, s.floats([rows / 4, 256]));
            })
            .exact()
            .quick_if(dtype == F16);
    }
}

fn products(suite: &mut Suite, rows: usize) {
    let sizes: [(DType, usize); 5] = [(Q4_0, 1), (F16, 20), (Q4_K, 20), (F32, 3), (Q8_0, 70)];
    for (i, (dtype, tokens)) in sizes.into_iter().enumerate() {
        suite
            .case("mul_mat", format!("split {dtype} tokens={tokens}"), move |s| {
                let product = s.floats([tokens, 256]).linear(s.weight(dtype, [rows, 256]));
                s.output(product + s.weight(F32, [rows]));
            })
            .factors(dtype)
            .quick_if(i < 2);
        // One expert fits in a binding, or not even that.
        let rows = if i % 2 == 0 { rows / 4 } else { rows };
        Experts { rows, count: 4, ..Experts::small(dtype, tokens) }
            .case(suite, " split", None)
            .quick_if(i == 0 || i == 2);
    }
    for (queries, dtype) in [(1, F16), (20, F16), (3, Q8_0)] {
        let sight = Sight::Causal(rows - 9);
        Problem {
            queries,
            cells: rows,
            depths: [32; 2],
            types: [dtype; 2],
            sight,
            sinks: true,
            ..BASE
        }
        .case(suite)
        .quick_if(dtype == F16);
    }
}

fn segments(suite: &mut Suite) {
    for (name, dispatches, ms) in [("3 dispatches", 3, f64::INFINITY), ("1 µs", usize::MAX, 1e-3)]
    {
        suite
            .case("mul_mat", format!("a chain in segments of {name}"), move |s| {
                let weight = s.weight_of(F32, [64, 64], Fill::bell(0.125));
                s.output((0..10).fold(s.floats([2, 64]), |x, _| x.linear(weight)));
            })
            .sums()
            .segments(dispatches, ms);
    }
    suite
        .case("mul_mat", "one node over the time bound", |s| {
            s.output(s.floats([130, 256]).linear(s.weight(F16, [300, 256])));
        })
        .factors(F16)
        .segments(usize::MAX, 1e-2);
    for queries in [1, 64] {
        Problem { queries, cells: 2000, groups: 1, sight: Sight::Causal(1900), ..BASE }
            .case(suite)
            .segments(usize::MAX, 1e-2)
            .quick_if(queries > 1);
    }
}

/// Beyond 65,535 workgroups, under the device's own limits.
fn real_sizes(suite: &mut Suite) {
    suite
        .case("fill", "f16 33685504", |s| s.output(s.graph.full([33_685_504], 1.5).cast(F16)))
        .exact()
        .full();
    for (tokens, rows) in [(2_703_360, 1), (1, 2_703_360)] {
        suite
            .case("mul_mat", format!("f32 {rows}x4 tokens={tokens}"), move |s| {
                s.output(s.floats([tokens, 4]).linear(s.weight(F32, [rows, 4])));
            })
            .terms(2.0)
            .full();
    }
    suite.case("rms_norm", "of 70000x8", |s| s.output(s.floats([70_000, 8]).rms_norm(1e-5))).full();
}
