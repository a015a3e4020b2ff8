//! Building errors name the op, the shapes and the caller's line.

use vkgraph::DType::{F16, F32, F64, I32, Q4_0, Q4_K};
use vkgraph::Interpolation::{Cubic, Nearest};
use vkgraph::Padding::{Circular, Constant, Reflect};
use vkgraph::{
    Attention, Conv, Error, Graph, GridSample, Pairing, Pool, Recurrence, Rope, Stft, Tensor,
    UpFirDn, Weights, Yarn,
};

use crate::devices::cpu;

/// Each row is the op, a part of its message, and a statement that fails. `x` is `F32 (2, 3)`.
macro_rules! errors {
    (|$g:ident, $x:ident, $ids:ident| $($op:literal, $part:literal, $statement:expr;)*) => {$({
        let $g = Graph::new();
        let ($x, $ids) = ($g.input("x", F32, [2, 3]), $g.input("ids", I32, [4]));
        let _ = ($x, $ids, $statement);
        check(&$g, $op, $part, stringify!($statement));
    })*};
}

fn check(graph: &Graph, expected_op: &str, part: &str, statement: &str) {
    let Err(Error::Graph { op, message, location, .. }) = graph.check() else {
        panic!("{statement} gave no building error");
    };
    assert_eq!(op, expected_op, "{statement}: {message}");
    assert!(message.contains(part), "{statement}: {message}");
    // The line that it names is the row of the table that it came from.
    let place = location.strip_prefix(file!()).unwrap_or_else(|| panic!("{statement}: {location}"));
    let line = place.split(':').nth(1).unwrap();
    let source =
        include_str!("building.rs").lines().nth(line.parse::<usize>().unwrap() - 1).unwrap();
    let squeezed = |text: &str| text.split_whitespace().collect::<String>();
    assert!(squeezed(source).contains(&squeezed(statement)), "{statement} is not at {location}");
}

#[test]
fn sources_and_views_are_checked() {
    errors! { |g, x, ids|
        "input", "more than 8 axes", g.input("y", F32, [1; 9]);
        "input", "too many elements", g.input("y", F32, [usize::MAX, 2]);
        "input", "F64", g.input("y", F64, [2]);
        "input", "declared before as \"x\" F32 (2, 3)", g.input("x", F16, [2, 3]);
        "state", "Q4_0 (2, 33) are not whole blocks of 32", g.state("s", Q4_0, [2, 33]);
        "constant", "2 values for (3)", g.constant(&[1, 2], [3]);
        "arange", "does not fit in I32", g.arange(1 << 31);
        "output", "already an output named \"y\"", [g.output("y", x), g.output("y", x)];
        "output", "cast Q4_0", g.output("y", g.input("q", Q4_0, [32]));
        "reshape", "(2, 3) as (4, 2)", x.reshape([4, 2]);
        "permute", "[1, 1] is not an order of the axes of (2, 3)", x.permute([1, 1]);
        "transpose", "(2, 3) has no axis -3", x.transpose(0, -3);
        "transpose", "must keep its rows whole", g.input("q", Q4_0, [32, 32]).transpose(0, 1);
        "slice", "1..4 is backwards or outside axis 1 of (2, 3)", x.slice(1, 1..4);
        "slice", "the step is 0", x.slice_by(1, .., 0);
        "broadcast_to", "(2, 3) to (3, 3)", x.broadcast_to([3, 3]);
        "unsqueeze", "no axis 3", x.unsqueeze(3);
        "concat", "F32 (2, 3) and F32 (3, 2) along axis 0", g.concat(&[x, x.transpose(0, 1)], 0);
        "concat", "nothing to join", g.concat(&[], 0);
    }
}

#[test]
fn ops_are_checked() {
    let other = Graph::new();
    let rope = Rope::new(Pairing::Halves, 8, 1e4);
    errors! { |g, x, ids|
        "add", "(2, 3) and (4) do not broadcast", x + ids;
        "maximum", "(2, 3) and (4) do not broadcast", x.clamp(ids, 1);
        "concat", "another graph", g.concat(&[x, other.full([2, 3], 1.0)], 0);
        "cast", "Q4_K cannot be written", x.cast(Q4_K);
        "cast", "not whole blocks of 32", x.cast(Q4_0);
        "get_rows", "the ids must be I32, not F32 (2, 3)", x.get_rows(x);
        "take_along_rows", "(2, 3) and the ids (4)", x.take_along_rows(ids);
        "assign", "only state", x.assign(x);
        "assign", "(2, 3) to (3, 2)", g.state("s", F32, [3, 2]).assign(x);
        "assign", "a broadcast", g.state("s", F32, [3]).broadcast_to([2, 3]).assign(x);
        "assign", "Q4_K cannot be written", g.state("s", Q4_K, [256]).assign(g.full([1], 0.0));
        "set_rows", "(2, 3) to (4, 3)", g.state("s", F32, [9, 3]).set_rows(ids, x);
        "sum", "(2, 3) has no axis 2", x.sum(2);
        "softmax", "not I32 (4)", ids.softmax();
        "rms_norm", "eps is -1", x.rms_norm(-1.0);
        "layer_norm", "eps is NaN", x.layer_norm(f32::NAN);
        "top_k", "cannot take 4 of (2, 3)", x.top_k(4);
        "rope", "(2, 3) and the positions (4)", x.rope(ids, &rope);
        "rope", "(4, 1, 6) do not hold 4 pairs", g.full([4, 1, 6], 0.0).rope(ids, &rope);
        "linear", "(2, 3) and of the matrix (3, 2)", x.linear(x.transpose(0, 1));
        "linear", "(2, 1, 3) and (4, 5, 3)", x.unsqueeze(1).linear(g.full([4, 5, 3], 0.0));
        "matmul", "(2, 3) by (2, 3)", x.matmul(x);
        "expert_linear", "3 axes, not the shape (2, 3)", x.expert_linear(x, ids);
        "attention", "do not fit (..., T, H, D)", x.attention(x, x, Attention::new());
        "solve_tri", "(2, 3) and (2, 3) do not fit", x.solve_tri(x);
    }
}

#[test]
fn composite_ops_are_checked() {
    let rope = || Rope::new(Pairing::Halves, 2, 1e4);
    let (sections, late) = (rope().sections([1, 1]), rope().offset(9));
    let squeezed = rope().yarn(Yarn::new(1e4, 0.0, 64));
    let (wide, padded) = (Pool::new([3, 3]), Pool::new([2]).padding([2]));
    errors! { |g, x, ids|
        "leaky_relu", "the slope is NaN", x.leaky_relu(f32::NAN);
        "snake", "in mul, (2, 3) and (4) do not broadcast", x.snake(ids, ids);
        "swiglu_oai", "the limit is -1", x.swiglu_oai(x, 1.702, -1.0);
        "chunk", "axis -1 of (2, 3) has no 2 equal parts", x.chunk::<2>(-1);
        "pad", "(2, 3) has fewer than 3 axes", x.pad([[1, 1]; 3], Circular);
        "pad", "cannot reflect 0 and 3 elements of axis 1", x.pad([[0, 3]], Reflect);
        "pad", "do not fit in I32", x.pad([[usize::MAX, 1]], Circular);
        "pad", "cannot pad I32 with 0.5", ids.pad([[1, 1]], Constant(0.5));
        "roll", "(4) has fewer than 2 axes", ids.roll([isize::MIN, 1]);
        "repeat", "too many elements", x.repeat([usize::MAX, usize::MAX]);
        "tril", "(4) has no axis -2", ids.tril(0);
        "quantize_q8_1", "not whole blocks of 32", x.quantize_q8_1();
        "as_strided_scatter", "overlap itself", x.as_strided_scatter(x, [1, 1], 0);
        "as_strided_scatter", "element 6 is outside", x.as_strided_scatter(x, [3, 1], 1);
        "group_norm", "(2, 3) has no 4 groups", x.group_norm(4, 1e-5);
        "l2_norm", "eps is -1", x.l2_norm(-1.0);
        "softmax_with_sinks", "(4) to (2, 1)", x.softmax_with_sinks(ids);
        "alibi_slopes", "0 heads", g.alibi_slopes(0, 8.0);
        "max_pool", "a window of 3 reaches past the padded (2, 3)", x.max_pool(&wide);
        "avg_pool", "the padding 2 is not less", x.avg_pool(&padded);
        "interpolate", "an extent of [0] is 0", x.interpolate([0], Nearest);
        "interpolate", "a is NaN", x.interpolate([5], Cubic { a: f32::NAN, align_corners: true });
        "im2col", "does not fit axis 2", x.unsqueeze(0).im2col([4], &Conv::new());
        "col2im_1d", "not windows of 0", x.col2im_1d(0, 1, 0);
        "col2im_1d", "leaves nothing of 4 outputs", x.col2im_1d(3, 1, 2);
        "ssm_conv", "(2, 3) and the weight (3, 2)", x.ssm_conv(x.transpose(0, 1));
        "fwht", "not a power of two", x.fwht();
        "sinkhorn", "0 iterations", x.sinkhorn(0, 1e-6);
        "mix_streams", "(2, 3) and the mixing (3, 2)", x.mix_streams(x.transpose(0, 1));
        "lightning_indexer", "the queries must have 4 axes", x.lightning_indexer(x, x);
        "timestep_embedding", "the length 1", x.timestep_embedding(1, 1e4);
        "rope", "a stream for each", g.full([1, 1, 2], 0.0).rope(ids.reshape([4, 1]), &sections);
        "rope", "9..2 is backwards", g.full([4, 1, 2], 0.0).rope(ids, &late);
        "rope", "a frequency is not finite", g.full([4, 1, 2], 0.0).rope(ids, &squeezed);
    }
}

#[test]
fn recurrences_are_checked() {
    fn error(steps: &[usize], options: for<'g> fn(&'g Graph) -> Recurrence<'g>) -> String {
        let g = Graph::new();
        let x = g.full(steps, 0.0);
        let _ = x.rwkv_wkv7(x, x, x, x, x, options(&g));
        g.check().unwrap_err().to_string()
    }
    fn from_zeros(g: &Graph) -> Recurrence<'_> {
        Recurrence::new(g.full([2, 3, 4, 4], 0.0))
    }

    for (error, part) in [
        (error(&[5, 3, 4], from_zeros), "the values must have 4 axes"),
        (error(&[2, 5, 3, 8], from_zeros), "the state is (2, 3, 4, 4), but must fit (2, 3, 8, 8)"),
        (error(&[2, 5, 3, 4], |g| from_zeros(g).snapshots(0)), "in recurrence, there must be"),
        (error(&[2, 5, 3, 4], |g| from_zeros(g).sequences(g.arange(5))), "the sequence ids (5)"),
    ] {
        assert!(error.starts_with(&format!("rwkv_wkv7: {part}")), "{error}");
    }
}

#[test]
fn signal_ops_are_checked() {
    const HUGE: usize = usize::MAX;
    errors! { |g, x, ids|
        "fft", "(..., n, 2), not (2, 3)", x.fft();
        "rfft", "longer than the limit", g.full([1 << 40], 0.0).rfft();
        "irfft", "3 bins do not make a row of 6", x.transpose(0, 1).irfft(6);
        "stft", "a window of 4 does not fit frames of 3", x.stft(ids, &Stft::new(3, 1));
        "stft", "3 samples are too few for frames of 6", x.stft(ids, &Stft::new(6, 1));
        "stft", "the hop is 0", x.stft(ids, &Stft::new(4, 0));
        "stft", "does not fit in I32", x.stft(ids, &Stft::new(HUGE, HUGE));
        "istft", "a hop of 5 leaves gaps", g.full([1, 3, 2], 0.0).istft(ids, &Stft::new(4, 5), 9);
        "istft", "the length is 0", g.full([1, 3, 2], 0.0).istft(ids, &Stft::new(4, 2), 0);
        "complex_abs", "(..., 2), not (2, 3)", x.complex_abs();
        "gather", "the ids (4) do not fit (2, 3)", x.gather(0, ids);
        "index", "3 indices for (2, 3)", x.index(&[ids; 3]);
        "index", "the ids must be I32, not F32 (2, 3)", x.index(&[x]);
        "nonzero", "the capacity is 0", x.nonzero(0);
        "nonzero", "does not fit in I32", x.nonzero(HUGE);
        "randn", "the seed must be I32", x.randn([2]);
        "randn_truncated", "from 1 to NaN is empty", ids.randn_truncated([2], 1.0, f32::NAN);
        "advance_seed", "must be (4), not (3)", g.arange(3).advance_seed(1);
        "sample_logits", "the temperature is -1", x.sample_logits(ids, -1.0, 0, 1.0);
        "sample_logits", "top_p is 2", x.sample_logits(ids, 1.0, 0, 2.0);
        "segment_softmax_stats", "no segment", ids.segment_softmax_stats(g.arange(1));
        "vq_encode", "(2, 3) does not fit codewords of 2", x.vq_encode(x.transpose(0, 1));
        "fsq_quantize", "1 levels are not 2 to", x.fsq_quantize(&[3, 1, 3]);
        "fsq_quantize", "exceed I32", x.fsq_quantize(&[1 << 24; 3]);
        "lstm", "hidden weight must be (12, 3), not (2, 3)", x.unsqueeze(0).lstm(x, x, None, None);
        "batch_norm", "the mean must be (3), not (4)", x.batch_norm(ids, ids, ids, ids, 0.0);
        "batch_norm_train", "fewer than two values", x.slice(0, 1..).batch_norm_train(x, x, x, x, 0.1, 0.0);
    }
}

#[test]
fn ops_along_an_axis_are_checked() {
    errors! { |g, x, ids|
        "squeeze", "(2, 3) has no axis 2", x.squeeze(2);
        "flatten", "axis -1 of (2, 3) comes after axis 0", x.flatten(-1, 0);
        "reshape", "cannot view (2, 3) as", x.reshape([4, vkgraph::Shape::INFER]);
        "reshape", "only one extent", x.reshape([vkgraph::Shape::INFER; 2]);
        "stack", "cannot stack (2, 3) and (4)", g.stack(&[x, ids], 0);
        "stack", "nothing to join", g.stack(&[], 0);
        "split", "do not add up to axis 1", x.split(1, [usize::MAX, 4]);
        "flip", "axis 1 is listed twice", x.flip([1, -1]);
        "var", "has no axis -3", x.var(-3, 1);
        "sort", "has no axis 2", x.sort(2);
        "scatter", "the ids (4) do not fit (2, 3)", x.scatter(0, ids, x);
        "scatter", "the values (2, 3) do not cover the ids (1, 4)", x.scatter(1, ids.unsqueeze(0), x);
        "scatter_add", "cannot write F32 values into I32", ids.scatter_add(0, ids, ids * 0.5);
        "gru", "hidden weight must be (9, 3), not (2, 3)", x.unsqueeze(0).gru(x, x, None, None);
    }
}

#[test]
fn image_ops_are_checked() {
    fn ones<const RANK: usize>(g: &Graph, shape: [usize; RANK]) -> Tensor<'_> {
        g.full(shape, 1.0)
    }
    fn image(g: &Graph) -> Tensor<'_> {
        ones(g, [1, 2, 4, 6])
    }
    fn attend(g: &Graph, levels: &[[usize; 2]]) -> String {
        let (locations, weights) = (ones(g, [1, 1, 4, 1, 3, 2]), ones(g, [1, 1, 4, 1, 3]));
        let _ = image(g).ms_deform_attn(levels, locations, weights);
        g.check().unwrap_err().to_string()
    }

    let (conv, grid, fir) = (Conv::new(), GridSample::new(), UpFirDn::new());
    errors! { |g, x, ids|
        "grid_sample", "must be (1, 2, 4, 2)", image(&g).grid_sample(image(&g), &grid);
        "deform_conv", "(1, 48, 1, 1)", image(&g).deform_conv(image(&g), image(&g), None, &conv);
        "modulated_conv", "be (1, 2)", image(&g).modulated_conv(image(&g), x, None, &conv);
        "upfirdn", "a factor is 0", image(&g).upfirdn(x, &fir.down([1, 0]));
        "upfirdn", "too large", image(&g).upfirdn(x, &fir.padding([[isize::MIN; 2]; 2]));
        "upfirdn", "2 taps reach past", image(&g).upfirdn(x, &fir.padding([[-3, 0]; 2]));
        "window_partition", "4 does not divide the sides [4, 6]", image(&g).window_partition(4);
        "window_reverse", "not whole images of 4", ones(&g, [6, 1, 2, 2]).window_reverse(4, 4);
        "pixel_shuffle", "does not divide 2 channels", image(&g).pixel_shuffle(usize::MAX);
        "pixel_unshuffle", "0 does not divide", image(&g).pixel_unshuffle(0);
        "adaptive_avg_pool", "[1, 0] is 0", x.adaptive_avg_pool([1, 0]);
        "adaptive_avg_pool", "do not fit in I32", x.adaptive_avg_pool([usize::MAX]);
    }
    assert!(attend(&Graph::new(), &[[3, 1]]).contains("have 3 cells, not 2"));
    assert!(attend(&Graph::new(), &[[usize::MAX; 2]]).contains("sides must be 1 to"));
    assert!(attend(&Graph::new(), &[]).contains("the weights must be (1, 1, 4, 0, 3)"));
}

#[test]
fn attention_is_checked() {
    fn attend<'g>(g: &'g Graph, heads: usize, options: Attention<'g>) -> String {
        let cache = g.full([7, 2, 8], 0.0);
        let _ = g.full([5, heads, 8], 0.0).attention(cache, cache, options);
        g.check().unwrap_err().to_string()
    }

    type Options = for<'g> fn(&'g Graph) -> Attention<'g>;
    let wrong: [(usize, Options, &str); 9] = [
        (3, |_| Attention::new(), "queries (5, 3, 8), keys (7, 2, 8)"),
        (4, |_| Attention::new().scale(f32::INFINITY), "the scale is inf"),
        (4, |_| Attention::new().soft_cap(0.0), "the soft cap is 0"),
        (4, |g| Attention::new().ranges(g.arange(5)), "the ranges are (5)"),
        (4, |g| Attention::new().mask(g.full([5, 7], 0.0)), "cannot broadcast (5, 7) to (5, 4, 7)"),
        (4, |g| Attention::new().sinks(g.full([2], 0.0)), "cannot broadcast (2) to (4)"),
        (4, |_| Attention::new().max_bias(8.0), "max_bias needs a mask"),
        (4, |g| Attention::new().mask(g.full([7], 0.0)).max_bias(-1.0), "max_bias is -1"),
        (4, |g| Attention::new().sequences(g.arange(3), g.arange(2)), "there are 3 starts"),
    ];
    for (heads, options, part) in wrong {
        let g = Graph::new();
        let error = attend(&g, heads, options(&g));
        assert!(error.starts_with(&format!("attention: {part}")), "{error}");
    }
}

#[test]
fn compile_returns_the_first_error() {
    let g = Graph::new();
    let (wrong, line) = (g.input("x", F32, [2, 3]).reshape([7]), line!());
    g.output("y", wrong.linear(wrong).softmax().slice(5, 9..).top_k(9).1.mean(3));
    let error = cpu().compile(&g, &Weights::default()).err().unwrap().to_string();
    let start = format!("reshape: cannot view (2, 3) as (7) (at {}:{line}:", file!());
    assert!(error.starts_with(&start), "{error}");
}
