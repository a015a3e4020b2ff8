//! Results that are known without a reference, on the CPU and on Vulkan. `backend-ops` compares the
//! two with each other, which cannot find a fault that they share.

use vkgraph::DType::{F16, F32, I32, Q8_0};
use vkgraph::{Attention, Conv, Device, Graph, Interpolation, Padding, Pool, Tensor, Weights};

use crate::devices::{both, vulkan};

/// The output `y` of a graph without inputs.
fn computed(graph: &Graph, device: &Device) -> Vec<f32> {
    let mut program = device.compile(graph, &Weights::default()).unwrap();
    program.compute().unwrap();
    program.get("y").unwrap()
}

#[track_caller]
fn assert_gives(build: impl Fn(&Graph) -> Tensor<'_>, expected: &[f32], tolerance: f32) {
    let graph = Graph::new();
    graph.output("y", build(&graph).cast(F32));
    for device in both() {
        let got = computed(&graph, &device);
        let is_close =
            |(a, b): (&f32, &f32)| a == b || (a - b).abs() <= tolerance * b.abs().min(f32::MAX);
        let agrees = got.len() == expected.len() && got.iter().zip(expected).all(is_close);
        assert!(agrees, "{device:?} gives {got:?}, not {expected:?}");
    }
}

#[test]
fn an_epsilon_is_not_folded_away() {
    assert_gives(|g| (1.0 - g.constant(&[1.0_f32], [1]) + 1e-8).log(), &[-18.420_68], 1e-5);
    assert_gives(
        |g| g.constant(&[2.0_f32, -2.0], [2]) / 0.0,
        &[f32::INFINITY, f32::NEG_INFINITY],
        0.0,
    );
}

#[test]
fn means_of_integers_do_not_wrap() {
    fn samples(g: &Graph) -> Tensor<'_> {
        g.constant(&[32767], []).broadcast_to([1, 70_000])
    }
    assert_gives(|g| samples(g).mean(-1), &[32767.0], 1e-6);
    assert_gives(|g| samples(g).adaptive_avg_pool([1]), &[32767.0], 1e-6);
    assert_gives(|g| (samples(g) * 4).adaptive_avg_pool([2]), &[131_068.0; 2], 1e-6);
}

#[test]
fn constant_rows_and_channels_normalize_to_zero() {
    assert_gives(|g| g.full([3, 768], 12345.67).layer_norm(1e-12).abs().max(-1), &[0.0; 3], 0.0);
    assert_gives(
        |g| {
            let [mean, variance] = ["mean", "variance"].map(|name| g.state(name, F32, [1]));
            let (x, one) = (g.full([7, 1, 111], 12345.67), g.full([1], 1.0));
            let y = x.batch_norm_train(mean, variance, one, one * 0.0, 0.1, 1e-5);
            y.abs().reshape([777]).max(0)
        },
        &[0.0],
        0.0,
    );
}

#[test]
fn a_long_index_add_keeps_its_precision() {
    const COUNT: usize = 400_000;
    assert_gives(
        |g| g.full([COUNT], 0.1).index_add(g.arange(1).broadcast_to([COUNT]), 1),
        &[40_000.0],
        1e-6,
    );
}

#[test]
fn quantized_weights_may_exceed_f16() {
    let expected = 32.0 * 127.0 * 1024.0;
    fn product(g: &Graph) -> [Tensor<'_>; 2] {
        let x = g.full([32, 32], 1.0);
        [x, x.linear(g.full([32, 32], 127.0 * 1024.0).cast(Q8_0))]
    }
    assert_gives(|g| product(g)[1].slice(0, 9..10), &[expected; 32], 1e-3);
    assert_gives(
        |g| {
            let [x, y] = product(g);
            g.gradients(y.reshape([1024]).sum(0), &[x])[0].slice(0, 9..10)
        },
        &[expected; 32],
        1e-3,
    );
}

#[test]
fn an_infinite_sample_reaches_only_the_outputs_that_read_it() {
    const INF: f32 = f32::INFINITY;
    fn signal(g: &Graph) -> Tensor<'_> {
        g.constant(&[1.0, INF, 1.0], [1, 1, 3])
    }
    let strided = Conv::new().stride([2]);
    let spread = [1.0, 1.0, INF, INF, INF, 1.0, 1.0];
    assert_gives(|g| signal(g).conv_transpose(g.full([1, 1, 3], 1.0), &strided), &spread, 0.0);
    let linear = Interpolation::Linear { align_corners: true };
    assert_gives(|g| signal(g).interpolate([5], linear), &[1.0, INF, INF, INF, 1.0], 0.0);
}

/// Causal attention over 16 tokens, of which 4 are left padding under a finite mask. All scores are
/// 0, so a query spreads its weight evenly: over all keys where it sees none.
fn gradient_of_values_under_left_padding() -> Vec<f32> {
    let of_key = |key: usize| {
        (key.max(4)..16).filter(|_| key >= 4).map(|t| 1.0 / (t - 3) as f32).sum::<f32>()
    };
    (0..16).map(|key| 4.0 / 16.0 + of_key(key)).collect()
}

#[test]
fn probabilities_under_a_finite_mask_sum_to_one_in_the_backward_pass() {
    let expected = gradient_of_values_under_left_padding();
    for low in [-1e9, f32::MIN] {
        let build = |g: &'_ Graph, of_mask: bool| {
            let (places, zeros) = (g.arange(16), g.full([16, 1, 8], 0.0));
            let mask = (places.le(places.reshape([16, 1, 1])) & places.ge(4)).select(0.0, low);
            let values = places.cast(F32).reshape([16, 1, 1]) + 0.0;
            let loss = zeros.attention(zeros, values, Attention::new().mask(mask)).sum(0);
            let gradients = g.gradients(loss, &[values, mask]);
            g.output("y", if of_mask { gradients[1].slice(0, ..1) } else { gradients[0] });
        };
        // A hidden query's output is the mean of the values, 7.5.
        let of_mask: Vec<f32> = (0..16).map(|key| (key as f32 - 7.5) / 16.0).collect();
        for (expected, is_of_mask) in [(&expected, false), (&of_mask, true)] {
            let graph = Graph::new();
            build(&graph, is_of_mask);
            for device in both() {
                let got = computed(&graph, &device);
                assert!(got.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-5), "{got:?}");
            }
        }
    }
}

#[test]
fn attention_that_is_split_weighs_its_halves_under_a_finite_mask() {
    let g = Graph::new();
    let values = g.arange(600).cast(F32).reshape([600, 1, 1]);
    let mask = Attention::new().mask(g.full([], -1e9));
    g.output("y", g.full([1, 1, 1], 0.0).attention(values, values, mask));
    let mean = computed(&g, &vulkan().with_limits("max_binding_bytes=1024").unwrap())[0];
    assert!((mean - 299.5).abs() < 1e-3, "{mean}");
}

#[test]
fn an_op_that_changes_nothing_still_copies_state() {
    let ops: [for<'g> fn(Tensor<'g>) -> Tensor<'g>; 8] = [
        |x| x.roll([2]),
        |x| x.pad([[0, 0]], Padding::Constant(0.0)),
        |x| x.repeat([1]),
        |x| x.repeat([3, 1]),
        |x| x.interpolate([2], Interpolation::Nearest),
        |x| x.max_pool(&Pool::new([1])).0,
        |x| x.im2col([1, 1], &Conv::new()),
        |x| x.pixel_shuffle(1),
    ];
    for dtype in [F32, F16, I32] {
        let graph = Graph::new();
        let state = graph.state("state", dtype, [1, 1, 1, 2]);
        let is_defined = |&(i, _): &(usize, _)| dtype != I32 || i != 5;
        let copies: Vec<_> =
            ops.iter().enumerate().filter(is_defined).map(|(_, op)| op(state)).collect();
        state.assign(graph.full([], 7.0));
        graph.output(
            "y",
            graph.concat(
                &copies
                    .iter()
                    .map(|x| x.cast(F32).reshape([x.shape().elements()]))
                    .collect::<Vec<_>>(),
                0,
            ),
        );
        for device in both() {
            assert!(computed(&graph, &device).iter().all(|&x| x == 0.0), "{dtype}");
        }
    }
}
