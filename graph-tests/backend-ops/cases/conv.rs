//! Convolutions and their transposes.

use vkgraph::DType::{BF16, F16, F32, I8};
use vkgraph::{Conv, DType, Tensor};

use super::dims;
use crate::case::{Case, Set, Suite};
use crate::data::Fill;
use crate::golden::golden;

/// An op, an input, filters, and a stride, padding, dilation and group count.
type Problem = (&'static str, &'static [usize], &'static [usize], [usize; 4]);

const PROBLEMS: &[Problem] = &[
    ("conv_2d", &[2, 5, 9, 11], &[19, 5, 3, 2], [1, 1, 1, 1]),
    ("conv_2d", &[3, 32, 8, 8], &[24, 32, 1, 1], [2, 0, 1, 1]),
    ("conv_3d", &[1, 12, 4, 5, 6], &[20, 6, 2, 3, 3], [2, 2, 2, 2]),
    ("conv_2d_dw", &[2, 6, 13, 12], &[6, 1, 3, 3], [1, 1, 1, 6]),
    ("conv_2d", &[1, 3, 20, 21], &[7, 3, 5, 5], [2, 2, 1, 1]),
    ("conv_transpose_1d", &[2, 16, 33], &[16, 5, 8], [4, 2, 1, 1]),
    ("conv_transpose_2d", &[1, 10, 5, 7], &[10, 6, 3, 3], [2, 1, 1, 2]),
    ("conv_2d", &[1, 80, 301], &[96, 80, 3], [2, 1, 1, 1]),
    ("conv_2d", &[2, 3, 61, 59], &[64, 3, 7, 7], [2, 3, 1, 1]),
    ("conv_2d", &[1, 512, 7, 7], &[130, 512, 3, 3], [1, 1, 1, 1]),
    ("conv_2d", &[3, 4, 190, 190], &[2, 4, 188, 188], [1, 0, 1, 1]),
    ("conv_2d", &[1, 9, 2, 2], &[9, 9, 1, 1], [3, 5, 1, 1]),
    ("conv_2d_dw", &[1, 40, 33, 17], &[80, 1, 7, 7], [2, 3, 2, 40]),
    ("conv_3d", &[2, 40, 3, 10, 9], &[70, 40, 3, 3, 3], [1, 1, 1, 1]),
    ("conv_transpose_2d", &[2, 24, 6, 6], &[24, 17, 3, 3], [1, 1, 2, 1]),
    // So large that a thread sums several positions: below each other, and along a row.
    ("conv_2d_dw", &[3, 64, 203, 131], &[128, 1, 3, 3], [2, 2, 2, 64]),
    ("conv_2d_dw", &[2, 40, 131, 130], &[40, 1, 3, 3], [1, 1, 1, 40]),
    ("conv_2d_dw", &[1, 70, 20_011], &[70, 1, 7], [1, 3, 1, 70]),
];

/// The shapes in `docs/performance.md`, and two layers of image models.
const TIMED: &[Problem] = &[
    ("conv_3d", &[1, 320, 8, 38, 26], &[1280, 320, 3, 3, 3], [1, 1, 1, 1]),
    ("conv_3d", &[1, 320, 8, 76, 52], &[1280, 320, 3, 3, 3], [1, 1, 1, 1]),
    ("conv_3d", &[1, 320, 8, 152, 104], &[1280, 320, 3, 3, 3], [1, 1, 1, 1]),
    ("conv_2d", &[16, 256, 19, 19], &[4096, 256, 4, 4], [1, 0, 1, 1]),
    ("conv_2d", &[8, 128, 16, 16], &[512, 128, 3, 3], [1, 0, 1, 1]),
    ("conv_2d", &[1, 32, 1536, 1536], &[64, 32, 3, 3], [1, 0, 1, 1]),
    ("conv_2d", &[1, 3, 224, 224], &[8, 3, 3, 3], [1, 0, 1, 1]),
    ("conv_2d_dw", &[16, 256, 128, 128], &[256, 1, 3, 3], [1, 1, 1, 256]),
    ("conv_transpose_2d", &[1, 256, 64, 64], &[256, 128, 4, 4], [2, 1, 1, 1]),
];

pub fn add(suite: &mut Suite) {
    against_pytorch(suite);
    for (i, &problem) in PROBLEMS.iter().enumerate() {
        for (j, dtype) in [F16, F32, I8, BF16].into_iter().enumerate() {
            plain(suite, problem, dtype).quick_if(i < 7 && j == [0, 0, 1, 0, 2, 0, 3][i]);
        }
    }
    for (i, &problem) in PROBLEMS[..7].iter().enumerate() {
        variations(suite, problem, i == 0);
    }
    TIMED.iter().for_each(|&problem| _ = plain(suite, problem, F16).set(Set::Perf));
    [TIMED[4], TIMED[6]].into_iter().for_each(|problem| chained(suite, problem));
}

fn name((_, x, filters, [stride, padding, dilation, groups]): Problem) -> String {
    format!("{} by {} s{stride} p{padding} d{dilation} g{groups}", dims(x), dims(filters))
}

#[track_caller]
fn apply<'g>(problem: Problem, x: Tensor<'g>, filters: Tensor<'g>) -> Tensor<'g> {
    let (op, _, _, [stride, padding, dilation, groups]) = problem;
    let conv = Conv::new().stride([stride]).padding([padding]).dilation([dilation]).groups(groups);
    if op.contains("transpose") { x.conv_transpose(filters, &conv) } else { x.conv(filters, &conv) }
}

fn plain(suite: &mut Suite, problem: Problem, dtype: DType) -> &mut Case {
    let (op, x, filters, _) = problem;
    suite
        .case(op, format!("{dtype} {}", name(problem)), move |s| {
            s.output(apply(problem, s.floats(x), s.weight(dtype, filters)));
        })
        .factors(dtype)
}

/// Timestamps between its dispatches would lengthen a short convolution.
fn chained(suite: &mut Suite, problem: Problem) {
    const LINKS: usize = 64;
    let (op, x, filters, _) = problem;
    let case = suite.case(op, format!("chained f16 {}", name(problem)), move |s| {
        let (filters, depth) = (s.weight(F16, filters), filters[1..].iter().product::<usize>());
        let buffers = [(); 2].map(|()| s.state(F32, [1 << 20]));
        let start = |buffer: usize, shape: &[usize]| {
            buffers[buffer].slice(0, ..shape.iter().product::<usize>()).reshape(shape)
        };
        for i in 0..LINKS {
            let y = apply(problem, start(i % 2, x), filters) / (depth as f32).sqrt();
            start(1 - i % 2, &y.shape()).assign(y);
        }
    });
    case.set(Set::Perf).links = Some(LINKS);
}

fn variations(suite: &mut Suite, problem: Problem, quick: bool) {
    let ((op, x, filters, _), name) = (problem, name(problem));
    suite
        .case(op, format!("{name} channels last, bias, residual and relu"), move |s| {
            let last: Vec<usize> = [&x[..1], &x[2..], &x[1..2]].concat();
            let order: Vec<usize> = [0, x.len() - 1].into_iter().chain(1..x.len() - 1).collect();
            let x = s.input(F16, last, Fill::Typical).permute(order);
            let y = apply(problem, x, s.weight(F16, filters));
            let bias = s.floats([&y.shape()[1..2], &[1; 3][5 - y.shape().len()..]].concat());
            s.output((y + bias + s.floats(y.shape())).relu());
        })
        .factors(F16)
        .fuses(if op.contains("transpose") { "elementwise" } else { "conv_epilogue" })
        .quick_if(quick);
    suite
        .case(op, format!("{name} beyond f16"), move |s| {
            s.output(apply(problem, s.input(F32, x, Fill::bell(1e7)), s.weight(F16, filters)));
        })
        .factors(F16)
        .quick_if(quick);
    suite
        .case(op, format!("{name} below f16"), move |s| {
            s.output(apply(problem, s.input(F32, x, Fill::bell(1e-7)), s.weight(F16, filters)));
        })
        .factors(F16)
        .quick_if(quick);
    suite
        .case(op, name, move |s| s.output(apply(problem, s.floats(x), s.weight(F16, filters))))
        .factors(F16)
        .limits("max_binding_bytes=4096")
        .quick_if(quick);
}

fn against_pytorch(suite: &mut Suite) {
    let mut golden = golden!(suite, "conv");
    golden.case("conv_2d", "plain", |[x, w]| vec![x.conv(w, &Conv::new())]).sums();
    let conv = Conv::new().stride([3, 2]).padding([1, 2]).dilation([2, 1]).groups(2);
    golden
        .case("conv_2d", "all options", move |[x, w, b]| {
            vec![x.conv(w, &conv) + b.reshape([6, 1, 1])]
        })
        .sums();
    let conv = Conv::new().padding([4]).padding_after([0]).dilation([2]);
    golden.case("conv_2d", "causal 1d", move |[x, w]| vec![x.conv(w, &conv)]).sums();
    golden.case("conv_2d", "int8", |[x, w, scale]| vec![x.conv(w, &Conv::new()) * scale]).sums();
    let conv = Conv::new().stride([2]).padding([1]).groups(3);
    golden.case("conv_2d_dw", "", move |[x, w]| vec![x.conv(w, &conv)]).sums();
    let conv = Conv::new().stride([1, 2, 1]).padding([1, 1, 0]).dilation([1, 1, 2]).groups(2);
    golden.case("conv_3d", "", move |[x, w]| vec![x.conv(w, &conv)]).sums();
    for (name, [stride, padding, extra, dilation]) in [
        ("plain", [1, 0, 0, 1]),
        ("dilated", [1, 3, 0, 2]),
        ("strided", [3, 1, 2, 1]),
        ("stride past the filter", [5, 7, 0, 1]),
        ("strided and dilated", [2, 1, 1, 3]),
    ] {
        let conv = Conv::new().stride([stride]).padding([padding]).dilation([dilation]);
        let conv = conv.output_padding([extra]).groups(2);
        golden
            .case("conv_transpose_1d", name, move |[x, w]| vec![x.conv_transpose(w, &conv)])
            .sums();
    }
    let conv = Conv::new().stride([2, 3]).padding([1, 0]).output_padding([1, 0]);
    golden.case("conv_transpose_2d", "", move |[x, w]| vec![x.conv_transpose(w, &conv)]).sums();
}
