//! Values at the ends of `f32`'s range, where a driver's algebra, a padded lane or a narrow
//! intermediate gives another result than the one that was written.

use vkgraph::DType::{Bool, F16, F32, I32, Q4_K, Q8_0};
use vkgraph::{Attention, Conv, Recurrence, Tensor};

use super::{INF, NAN};
use crate::case::Suite;
use crate::data::{Fill, Rng};
use crate::ops::RANDOM;
use crate::scene::Scene;

const EXTREMES: &[f64] = &[0.0, 1.0, -1.0, 3.0, 0.1, 1e-8, 1e8, -1e30, 3e38, INF, -INF, NAN];

pub fn add(suite: &mut Suite) {
    for seed in 0..200 {
        let case = suite.case(RANDOM, format!("extreme chain {seed}"), move |scene| {
            let mut rng = Rng::new(&format!("extremes {seed}"));
            (0..6).for_each(|_| scene.output(chain(scene, &mut rng)));
        });
        case.exact().quick_if(seed < 4);
    }
    suite.case("log", "of 1 - p + 1e-8 at p = 1", |scene| {
        scene.output((1.0 - scene.input(F32, [4], Fill::cycle(&[1.0, 0.5])) + 1e-8).log());
    });
    suite.case("div", "by a literal zero and a computed one", |scene| {
        let x = scene.input(F32, [12], Fill::cycle(EXTREMES));
        [x / 0.0, x * 0.0, 0.0 / x, x / scene.graph.full([], 0.0), x / scene.graph.arange(1)]
            .into_iter()
            .for_each(|y| scene.output(y));
    });
    suite.case("threshold", "of Bool inputs, state and outputs", |scene| {
        for len in [7, 64] {
            let (flags, state) =
                (scene.input(Bool, [len], Fill::Typical), scene.state(Bool, [len]));
            let is_large = scene.floats([len]).gt(0.5);
            scene.output((flags & !is_large) | (state ^ flags));
            state.slice(0, 1..).assign(scene.floats([len - 1]).relu());
        }
    });
    padded_lanes(suite);
    wide_ranges(suite);
    long_sums(suite);
}

/// Functions that IEEE 754 rounds exactly, so that the device must give the reference's bits.
fn chain<'g>(scene: &'g Scene, rng: &mut Rng) -> Tensor<'g> {
    let mut tensors = vec![scene.input(F32, [160], Fill::each(|_, rng| rng.pick(EXTREMES)))];
    for _ in 0..2 + rng.below(4) {
        let (x, y) = (tensors[tensors.len() - 1], rng.pick(&tensors));
        let number = rng.pick(EXTREMES) as f32;
        tensors.push(match rng.below(11) {
            0 | 1 => x + number,
            2 => number - x,
            3 => x + y,
            4 => x - y,
            5 => x * if number == 1e-8 { 0.5 } else { number },
            6 => x * 3.0 - y,
            7 => x.maximum(number),
            8 => x.lt(y).select(x, number),
            9 => x.equals(y) * x,
            _ => x.abs().floor(),
        });
    }
    tensors[tensors.len() - 1]
}

/// An infinity next to padding stays an infinity, and stays where it belongs.
fn padded_lanes(suite: &mut Suite) {
    let positive = || Fill::uniform(0.5..1.5);
    for (dtype, tokens) in [(F32, 1), (F32, 20), (F16, 20)] {
        let name = format!("{dtype} infinite last weights, {tokens} tokens");
        let case = suite.case("mul_mat", name, move |scene| {
            let weight = scene.weight_of(dtype, [9, 40], positive().with(INF, |i| i == 79));
            scene.output(scene.input(F32, [tokens, 40], positive()).linear(weight));
        });
        case.factors(dtype);
    }
    for (dtype, stride, dilation) in [(F32, 2, 1), (F16, 3, 1), (F32, 2, 3), (F32, 4, 2)] {
        let name = format!("{dtype} an infinite pixel, stride {stride} dilation {dilation}");
        let case = suite.case("conv_transpose_2d", name, move |scene| {
            let x = scene.input(F32, [1, 3, 5, 4], positive().with(INF, |i| i == 46));
            let conv = Conv::new().stride([stride]).dilation([dilation]).padding([1]);
            scene
                .output(x.conv_transpose(scene.weight_of(dtype, [3, 10, 3, 4], positive()), &conv));
        });
        case.factors(dtype);
    }
    for (dtype, tokens, cells) in [(F16, 1, 21), (F16, 1, 700), (F16, 80, 80), (F32, 80, 80)] {
        let name = format!("{dtype} infinite values under a causal mask, {tokens} by {cells}");
        let case = suite.case("flash_attn_ext", name, move |scene| {
            let last = (cells - 1) * 32;
            let values = Fill::Typical.with(INF, move |i| [last, last - 600].contains(&i));
            let values = values.with(-INF, move |i| [last + 9, last - 88].contains(&i));
            let values =
                scene.input(dtype, [cells, 1, 32], values.with(NAN, move |i| i == last - 61));
            let keys = scene.input(dtype, [cells, 1, 32], Fill::Typical);
            scene.output(scene.floats([tokens, 2, 32]).attention(
                keys,
                values,
                Attention::new().causal(),
            ));
        });
        case.factors(dtype);
    }
    let case = suite.case("gated_linear_attn", "an infinite value in heads of 6", move |scene| {
        let [query, keys, gates] = [0; 3].map(|_| scene.input(F32, [1, 3, 1, 6], positive()));
        let values = scene.input(F32, [1, 3, 1, 6], positive().with(INF, |i| i == 8));
        let start = Recurrence::new(scene.graph.full([1, 1, 6, 6], 1.0));
        scene.output(query.gated_linear_attn(keys, values, gates, 1.0, start).0);
    });
    case.sums();
}

/// Values that f16 cannot hold, and masks beside which f32 cannot hold a score.
fn wide_ranges(suite: &mut Suite) {
    for dtype in [Q8_0, Q4_K] {
        let huge = || Fill::each(|i, rng| rng.bell() * if i / 256 % 5 == 3 { 1e5 } else { 3e3 });
        let case = suite.case("mul_mat", format!("{dtype} weights beyond f16"), move |scene| {
            let [gate, up] = [0; 2].map(|_| scene.weight_of(dtype, [37, 256], huge()));
            let x = scene.floats([19, 256]);
            scene.output(x.linear(gate) - x.linear(up));
            let dy = scene.floats([19, 37]);
            let loss = (x.linear(scene.weight_of(dtype, [37, 256], huge())) * dy)
                .reshape([19 * 37])
                .sum(0);
            scene.output(scene.graph.gradients(loss, &[x])[0]);
        });
        case.factors(dtype).quick_if(dtype == Q8_0);
    }
    let case = suite.case("flash_attn_ext", "a q8_0 cache beyond f16", |scene| {
        let [keys, values] = [0; 2].map(|_| scene.input(Q8_0, [80, 1, 32], Fill::bell(1e5)));
        let queries = scene.input(F32, [80, 1, 32], Fill::bell(1e-5));
        scene.output(queries.attention(keys, values, Attention::new()));
    });
    case.factors(Q8_0);
    for (low, limits) in [(-1e9, ""), (f32::MIN, ""), (-1e9, "max_binding_bytes=1024")] {
        let name = format!("gradients of left padding under a mask of {low:e}");
        let case = suite.case("flash_attn_ext", name, move |scene| {
            let (g, places) = (&scene.graph, scene.graph.arange(24));
            let mask = (places.le(places.reshape([24, 1, 1])) & places.ge(4)).select(0.0, low);
            let [q, k, v] = [0; 3].map(|_| scene.floats([24, 1, 16]));
            let y = q.attention(k, v, Attention::new().mask(mask));
            let loss = (y * scene.floats([24, 1, 16])).sum(-1).reshape([24]).sum(0);
            scene.output(y);
            g.gradients(loss, &[q, k, v]).into_iter().for_each(|gradient| scene.output(gradient));
        });
        case.stages(2).sums();
        if !limits.is_empty() {
            case.limits(limits);
        }
    }
    for len in [768, 5000, 70_000] {
        let case = suite.case("layer_norm", format!("constant rows of {len}"), move |scene| {
            let constants = [0.1, 3.3, 12345.67, -3e38];
            let x = scene.input(F32, [4, len], Fill::each(move |i, _| constants[i / len]));
            scene.output(x.layer_norm(1e-12));
        });
        case.exact();
    }
}

/// Equal terms make the rounding errors of a plain sum add up.
fn long_sums(suite: &mut Suite) {
    const LEN: usize = 300_000;
    suite.case("get_rows_back", "300,000 entries in three rows", |scene| {
        let ids = scene.input(
            I32,
            [LEN],
            Fill::each(|i, _| [1.0, 3.0, 1.0, 1.0][i % 4]).with(0.0, |i| i < 7),
        );
        scene.output(scene.input(F32, [LEN, 2], Fill::cycle(&[0.1])).index_add(ids, 5));
    });
    suite.case("sum_cols", "two long columns", |scene| {
        let x = scene.input(F32, [LEN, 2], Fill::cycle(&[0.1]));
        scene.output(x.sum(0));
        scene.output(x.cumsum(0).slice(0, LEN - 1..));
    });
}
