//! Mixtures of experts: their products, and the routers that choose them.

use vkgraph::DType::{self, F16, F32, Q4_0, Q4_K, Q8_0};
use vkgraph::Tensor;

use super::{COMMON_TYPES, weight_types, whole_blocks};
use crate::case::{Case, Suite};
use crate::data::Fill;
use crate::scene::Scene;

/// The shape of an expert product.
#[derive(Clone, Copy)]
pub struct Experts {
    pub dtype: DType,
    pub count: usize,
    pub rows: usize,
    pub len: usize,
    pub tokens: usize,
    pub slots: usize,
    /// Whether a token's experts share their input.
    pub shared: bool,
}

impl Experts {
    pub const fn small(dtype: DType, tokens: usize) -> Self {
        Self { dtype, count: 8, rows: 35, len: 256, tokens, slots: 2, shared: true }
    }

    pub fn case<'a>(self, suite: &'a mut Suite, detail: &str, ids: Option<Fill>) -> &'a mut Case {
        let Self { dtype, count, rows, len, tokens, slots, shared } = self;
        let inputs = if shared { "shared" } else { "apart" };
        let name =
            format!("{dtype} {slots} of {count}x{rows}x{len} tokens={tokens} {inputs}{detail}");
        suite
            .case("mul_mat_id", name, move |s| {
                let x = s.floats([tokens, if shared { 1 } else { slots }, len]);
                let ids = ids.clone().unwrap_or_else(|| Fill::distinct_ids(slots, count));
                s.output(x.expert_linear(
                    s.weight(dtype, [count, rows, len]),
                    s.ints([tokens, slots], ids),
                ));
            })
            .factors(dtype)
    }
}

pub fn add(suite: &mut Suite) {
    for (i, dtype) in weight_types().enumerate() {
        let is_usual = COMMON_TYPES.contains(&dtype) || dtype == DType::MXFP4;
        for (j, tokens) in [1, 40, 3, 130, 9].into_iter().enumerate() {
            for shared in [true, false] {
                let (len, slots) = (whole_blocks(dtype, 131), 2 + j % 3);
                Experts { len, slots, shared, ..Experts::small(dtype, tokens) }
                    .case(suite, "", None)
                    .quick_if(is_usual && j == i % 4 && shared == (i % 3 != 1));
            }
        }
    }
    for (tokens, dtype) in [(2, Q4_0), (70, Q4_0), (2, F16), (70, F16)] {
        let ids = [
            (
                ", ids out of range",
                Fill::cycle(&[7.0, -1.0, 8.0, 0.0, i32::MAX.into(), 3.0, 259.0]),
            ),
            (", all on one expert", Fill::cycle(&[5.0])),
            (", most experts unused", Fill::each(|_, rng| rng.pick(&[1.0, 6.0, 6.0, 6.0]))),
            (", no id in range", Fill::cycle(&[-1.0])),
        ];
        for (detail, ids) in ids {
            Experts::small(dtype, tokens).case(suite, detail, Some(ids)).quick_if(dtype == Q4_0);
        }
    }
    for tokens in [1, 8, 128] {
        let up = Experts {
            dtype: Q4_K,
            count: 128,
            rows: 256,
            len: 2048,
            tokens,
            slots: 8,
            shared: true,
        };
        up.case(suite, "", None).full();
        Experts { dtype: Q8_0, count: 32, rows: 1024, len: 512, shared: false, ..up }
            .case(suite, "", None)
            .full();
        Experts { count: 300, slots: 1, ..Experts::small(F32, tokens) }
            .case(suite, "", None)
            .full();
    }
    for tokens in [2, 33] {
        suite
            .case("mul_mat_id", format!("views tokens={tokens}"), move |s| {
                let experts = s.weight(Q8_0, [5, 40, 64]).slice(0, 1..).slice(1, 19..);
                let ids = s.ints([tokens, 4], Fill::distinct_ids(4, 4)).slice(1, 1..3);
                s.output(s.floats([2, tokens, 64]).transpose(0, 1).expert_linear(experts, ids));
            })
            .factors(Q8_0);
    }
    suite.case("add_id", "f32", |s| {
        s.output(
            s.floats([5, 2, 33]) + s.weight(F32, [8, 33]).get_rows(s.ints([5, 2], Fill::ids(8))),
        );
    });
    routers(suite);
    routed(suite);
}

/// From logits and `k` to weights and ids.
type Router = for<'g> fn(&'g Scene, Tensor<'g>, usize) -> (Tensor<'g>, Tensor<'g>);

fn normalized<'g>((weights, ids): (Tensor<'g>, Tensor<'g>)) -> (Tensor<'g>, Tensor<'g>) {
    (weights / weights.sum(-1).clamp(6.1e-5, f32::INFINITY), ids)
}

/// Chooses by score plus bias, and weighs by score alone.
fn biased<'g>(s: &'g Scene, scores: Tensor<'g>, k: usize) -> (Tensor<'g>, Tensor<'g>) {
    let ids = (scores + s.weight_of(F32, [scores.extent(-1)], Fill::bell(0.3))).top_k(k).1;
    (scores.take_along_rows(ids), ids)
}

const ROUTERS: &[(&str, Router)] = &[
    ("softmax", |_, x, k| x.softmax().top_k(k)),
    ("softmax, normalized", |_, x, k| normalized(x.softmax().top_k(k))),
    ("softmax, divided by the sum and scaled", |_, x, k| {
        let (weights, ids) = x.softmax().top_k(k);
        (weights / weights.sum(-1) * 2.5, ids)
    }),
    ("late softmax", |_, x, k| {
        let (logits, ids) = x.top_k(k);
        (logits.softmax(), ids)
    }),
    ("sigmoid with a bias", |s, x, k| normalized(biased(s, x.sigmoid(), k))),
    ("sqrt softplus with a bias, scaled", |s, x, k| {
        let (weights, ids) = normalized(biased(s, x.softplus().sqrt(), k));
        (weights * 1.5 + 0.25, ids)
    }),
    ("softmax, the sum clamped", |_, x, k| {
        let (weights, ids) = x.softmax().top_k(k);
        (weights / weights.sum(-1).clamp(0.9, 0.95), ids)
    }),
];

/// These look like routers, but a fused one would get them wrong.
const NEAR_ROUTERS: &[(&str, Router)] = &[
    ("scores are an output", |s, x, k| {
        let scores = x.softmax();
        s.output(scores);
        normalized(scores.top_k(k))
    }),
    ("the sum is an output", |s, x, k| {
        let (weights, ids) = x.softmax().top_k(k);
        s.output(weights.sum(-1));
        (weights / weights.sum(-1), ids)
    }),
    ("weights gathered from elsewhere", |s, x, k| {
        let ids = (x.sigmoid() + s.weight(F32, [x.extent(-1)])).top_k(k).1;
        (x.take_along_rows(ids), ids)
    }),
    ("a bias for each token", |s, x, k| {
        let ids = (x.sigmoid() + s.floats(x.shape())).top_k(k).1;
        normalized((x.sigmoid().take_along_rows(ids), ids))
    }),
    ("biased weights", |s, x, k| (x.sigmoid() + s.weight(F32, [x.extent(-1)])).top_k(k)),
    ("summed over tokens", |_, x, k| {
        let (weights, ids) = x.softmax().top_k(k);
        (weights / weights.sum(0), ids)
    }),
];

fn routers(suite: &mut Suite) {
    let sizes = [(22, 8, 4), (1, 128, 8), (5, 60, 6), (4, 4, 4), (130, 512, 10), (3, 32, 1)];
    for (i, &(name, router)) in ROUTERS.iter().chain(NEAR_ROUTERS).enumerate() {
        for (j, (tokens, count, k)) in sizes.into_iter().enumerate() {
            let case =
                suite.case("topk_moe", format!("{name}: {k} of {tokens}x{count}"), move |s| {
                    let (weights, ids) =
                        router(s, s.input(F32, [tokens, count], Fill::spaced(count)), k);
                    s.output(weights);
                    s.output(ids);
                });
            if i < ROUTERS.len() {
                case.fuses("topk_moe").quick_if(j == i % 3);
            } else {
                case.sums().quick_if(j == 3);
            }
        }
    }
}

/// A router with its experts. For few tokens the first product finds its experts itself, and must
/// break ties as the router does.
fn routed(suite: &mut Suite) {
    let sizes = [(3, 13, 4), (1, 128, 8), (4, 300, 10), (2, 5, 5), (1, 512, 16), (9, 32, 2)];
    for (i, (tokens, count, k)) in sizes.into_iter().enumerate() {
        let ties = Fill::each(|_, rng| rng.pick(&[-0.0, 0.0, -1.0, 2.0, f64::NEG_INFINITY]));
        for (j, (name, fill)) in
            [("ties", ties), ("apart", Fill::spaced(count))].into_iter().enumerate()
        {
            suite
                .case("mul_mat_id", format!("routed, {name}: {k} of {tokens}x{count}"), move |s| {
                    let (_, ids) = s.input(F32, [tokens, count], fill.clone()).top_k(k);
                    let x = s.floats([tokens, 1, 64]);
                    s.output(x.expert_linear(s.weight(Q8_0, [count, 35, 64]), ids));
                    s.output(ids);
                })
                .factors(Q8_0)
                .quick_if(i + j == 0);
        }
    }
}
