//! Each fusion of ggml's Vulkan back end, written as ggml writes it, and the conditions under which
//! it would be wrong. `docs/fusions.md` lists them. `fusion` and `moe` vary the types and sizes.

use vkgraph::DType::{F16, F32, I32};
use vkgraph::Pairing::Halves;
use vkgraph::{Rope, Tensor};

use super::INF;
use crate::case::{Case, Suite};
use crate::data::Fill;
use crate::scene::Scene;

type Build = fn(&Scene);

pub fn add(suite: &mut Suite) {
    routers(suite);
    norms(suite);
    ropes(suite);
    products(suite);
    chains(suite);
    filters(suite);
    sparse_attention(suite);
}

/// The fusion `name` leaves so many dispatches.
fn fused<'a>(
    suite: &'a mut Suite,
    op: &'static str,
    name: &str,
    dispatches: usize,
    build: Build,
) -> &'a mut Case {
    suite.case(op, format!("ggml fusion {name}"), build).sums().dispatches(dispatches)
}

/// A graph that looks like the fusion `name`, but for which ggml's kernel would be wrong.
fn unlike<'a>(suite: &'a mut Suite, op: &'static str, name: &str, build: Build) -> &'a mut Case {
    suite.case(op, format!("unlike ggml fusion {name}"), build).sums().full()
}

fn also<'g>(s: &'g Scene, tensor: Tensor<'g>) -> Tensor<'g> {
    s.output(tensor);
    tensor
}

fn logits(s: &Scene) -> Tensor<'_> {
    s.input(F32, [3, 16], Fill::spaced(16))
}

/// The `weights` at the first 4 places of `order`, which are an output.
fn chosen<'g>(s: &'g Scene, weights: Tensor<'g>, order: Tensor<'g>) -> Tensor<'g> {
    weights.take_along_rows(also(s, order.slice(-1, ..4)))
}

fn best<'g>(s: &'g Scene, scores: Tensor<'g>) -> Tensor<'g> {
    chosen(s, scores, scores.argsort_descending())
}

fn best_with_bias<'g>(s: &'g Scene, scores: Tensor<'g>, bias: &[usize]) -> Tensor<'g> {
    renormalized(chosen(s, scores, (scores + s.floats(bias)).argsort_descending()))
}

fn renormalized(weights: Tensor<'_>) -> Tensor<'_> {
    weights / weights.sum(-1).clamp(6.1e-5, f32::INFINITY)
}

fn routers(suite: &mut Suite) {
    let routers: [(&str, Build); 6] = [
        ("early_softmax", |s| s.output(best(s, logits(s).softmax()))),
        ("early_softmax_norm", |s| s.output(renormalized(best(s, logits(s).softmax())))),
        ("late_softmax", |s| s.output(best(s, logits(s)).softmax())),
        ("sigmoid_norm_bias", |s| s.output(best_with_bias(s, logits(s).sigmoid(), &[16]))),
        ("sqrt_softplus_norm_bias", |s| {
            s.output(best_with_bias(s, logits(s).softplus().sqrt(), &[16]))
        }),
        ("scale", |s| s.output(renormalized(best(s, logits(s).softmax())) * 2.5 + 0.25)),
    ];
    for (name, build) in routers {
        fused(suite, "topk_moe", &format!("topk_moe_{name}"), 1, build).fuses("argsort_top_k");
    }
    let near: [(&str, Option<&str>, Build); 9] = [
        ("the sort ascends", Some("argsort_top_k"), |s| {
            let scores = logits(s).softmax();
            s.output(chosen(s, scores, scores.argsort()));
        }),
        ("later places are taken", None, |s| {
            let scores = logits(s).softmax();
            s.output(renormalized(chosen(s, scores, scores.argsort_descending().slice(-1, 2..))));
        }),
        ("the rest of the sort is read", Some("argsort_top_k"), |s| {
            let scores = logits(s).softmax();
            s.output(best(s, scores));
            s.output(scores.argsort_descending().slice(-1, 4..));
        }),
        ("the softmax has a scale and a mask", None, |s| {
            s.output(best(
                s,
                (logits(s) * -0.5 + s.input(F16, [16], Fill::cycle(&[0.0, -INF]))).softmax(),
            ));
        }),
        ("the softmax has sinks", Some("topk_moe_early_softmax"), |s| {
            s.output(best(s, logits(s).softmax_with_sinks(s.floats([1]))));
        }),
        ("other scores are gathered", Some("topk_moe"), |s| {
            s.output(chosen(s, logits(s).softmax(), logits(s).argsort_descending()));
        }),
        ("the bias differs between tokens", None, |s| {
            s.output(best_with_bias(s, logits(s).sigmoid(), &[3, 16]))
        }),
        ("the scores are an output", Some("topk_moe_early_softmax"), |s| {
            s.output(best(s, also(s, logits(s).softmax())))
        }),
        ("the weights overwrite the logits", Some("topk_moe_scale"), |s| {
            let logits = s.state_of(F32, [3, 16], Fill::spaced(16));
            logits.reshape([12, 4]).slice(0, 4..7).assign(best(s, logits.softmax()));
        }),
    ];
    add_near(suite, "topk_moe", "topk_moe", &near);
}

/// Each with the rule that must not match, unless ours is right for it too.
fn add_near(
    suite: &mut Suite,
    op: &'static str,
    fusion: &str,
    near: &[(&str, Option<&'static str>, Build)],
) {
    for (i, &(condition, rule, build)) in near.iter().enumerate() {
        let case = unlike(suite, op, &format!("{fusion}: {condition}"), build).quick_if(i == 0);
        if let Some(rule) = rule {
            case.declines(rule);
        }
    }
}

/// 3 tokens of 2 heads.
fn heads(s: &Scene) -> Tensor<'_> {
    s.floats([3, 2, 32])
}

fn normed<'g>(s: &'g Scene, x: Tensor<'g>) -> Tensor<'g> {
    x.rms_norm(1e-5) * s.weight(F32, [x.extent(-1)])
}

fn rotated(x: Tensor<'_>) -> Tensor<'_> {
    x.rope(x.graph().arange(3), &Rope::new(Halves, 32, 1e4))
}

fn cache<'g>(s: &'g Scene, rows: Tensor<'g>) {
    let count = rows.extent(0);
    s.state(F16, [9, rows.extent(1)]).set_rows(s.ints([count], Fill::distinct_ids(count, 9)), rows);
}

fn norms(suite: &mut Suite) {
    let op = "rms_norm";
    fused(suite, op, "rms_norm_mul", 1, |s| s.output(normed(s, heads(s))));
    fused(suite, op, "rms_norm_mul_add", 1, |s| s.output(normed(s, heads(s)) + heads(s)));
    fused(suite, op, "rms_norm_mul_add_mul", 1, |s| {
        s.output((normed(s, heads(s)) + heads(s)) * s.floats([1]))
    });
    fused(suite, op, "rms_norm_view_set_rows", 1, |s| {
        cache(s, heads(s).rms_norm(1e-5).reshape([3, 64]))
    });
    let near: [(&str, Option<&str>, Build); 4] = [
        ("the scale has several elements", None, |s| {
            s.output((normed(s, heads(s)) + heads(s)) * s.floats([2, 1]))
        }),
        ("the norm is tiled", Some("rms_norm_mul"), |s| {
            s.output(s.floats([32]).rms_norm(1e-5) * heads(s))
        }),
        ("the norm is an output", Some("rms_norm_mul"), |s| {
            s.output(also(s, heads(s).rms_norm(1e-5)) * s.floats([32]))
        }),
        ("the result overlaps the input", Some("elementwise_epilogue"), |s| {
            let rows = s.state(F32, [4, 32]);
            rows.slice(0, 1..).assign(normed(s, rows.slice(0, ..3)));
        }),
    ];
    add_near(suite, op, "rms_norm_mul", &near);

    // The addition ends one product, and each that follows takes the norm itself.
    fused(suite, op, "add_rms_partials", 2, |s| {
        let residual = also(s, project(s, s.floats([1, 64])) + s.floats([1, 64]));
        s.output(project(s, normed(s, residual)));
    });
    let near: [(&str, Option<&str>, Build); 2] = [
        ("the sum changes in between", Some("rms_norm_mul_matmul"), |s| {
            let sum = s.state(F32, [1, 64]);
            sum.assign(sum + s.floats([1, 64]));
            let old = normed(s, sum);
            sum.assign(s.floats([1, 64]));
            s.output(project(s, old));
        }),
        ("the norm reads a part of the sum", None, |s| {
            s.output(project(
                s,
                normed(s, also(s, s.floats([1, 96]) + s.floats([1, 96])).slice(1, 32..)),
            ));
        }),
    ];
    add_near(suite, op, "add_rms_partials", &near);
}

/// The table of angles is one dispatch, which all layers of a model share.
fn ropes(suite: &mut Suite) {
    let op = "rope";
    fused(suite, op, "rms_norm_mul_rope", 2, |s| s.output(rotated(normed(s, heads(s)))));
    fused(suite, op, "rms_norm_mul_rope_view_set_rows", 2, |s| {
        cache(s, rotated(normed(s, heads(s))).reshape([3, 64]))
    });
    fused(suite, op, "rope_view_set_rows", 2, |s| cache(s, rotated(heads(s)).reshape([3, 64])));
    let near: [(&str, Option<&str>, Build); 4] = [
        ("the view is a part", Some("rope_set_rows"), |s| {
            cache(s, rotated(heads(s)).reshape([3, 64]).slice(1, 8..))
        }),
        ("each head has an index", None, |s| cache(s, rotated(heads(s)).reshape([6, 32]))),
        ("the keys are an output", Some("rope_set_rows"), |s| {
            cache(s, also(s, rotated(heads(s))).reshape([3, 64]))
        }),
        ("the cache is the input", Some("rope_set_rows"), |s| {
            let cache = s.state(F32, [5, 2, 32]);
            cache.set_rows(s.graph.arange(4).slice(0, 1..), rotated(cache.slice(0, ..3)));
        }),
    ];
    add_near(suite, op, "rope_view_set_rows", &near);
}

fn project<'g>(s: &'g Scene, x: Tensor<'g>) -> Tensor<'g> {
    x.linear(s.weight_of(F32, [64, 64], Fill::bell(0.125)))
}

/// 2 of 5 experts, for one token.
fn choice(s: &Scene) -> Tensor<'_> {
    s.ints([1, 2], Fill::ids(5))
}

fn experts<'g>(s: &'g Scene, ids: Tensor<'g>) -> Tensor<'g> {
    s.floats([1, 2, 64]).expert_linear(s.weight_of(F32, [5, 33, 64], Fill::bell(0.125)), ids)
}

fn biased_experts(s: &Scene) -> Tensor<'_> {
    let ids = choice(s);
    experts(s, ids) + s.weight(F32, [5, 33]).get_rows(ids)
}

fn products(suite: &mut Suite) {
    fused(suite, "linear", "mul_mat_add", 1, |s| {
        s.output(project(s, s.floats([1, 64])) + s.floats([64]))
    });
    fused(suite, "linear", "mul_mat_add_add", 1, |s| {
        s.output(project(s, s.floats([1, 64])) + s.floats([64]) + s.floats([1, 64]));
    });
    let op = "mul_mat_id";
    fused(suite, op, "mul_mat_id_add_id", 1, |s| s.output(biased_experts(s)));
    fused(suite, op, "mul_mat_id_mul", 1, |s| s.output(experts(s, choice(s)) * s.floats([2, 1])));
    fused(suite, op, "mul_mat_id_add_id_mul", 1, |s| {
        s.output(biased_experts(s) * s.floats([2, 1]))
    });
    let near: [(&str, Option<&str>, Build); 4] = [
        ("the bias has other ids", None, |s| {
            let stray = s.ints([1, 2], Fill::cycle(&[-1.0, 4.0]));
            s.output(experts(s, choice(s)) + s.weight(F32, [5, 33]).get_rows(stray));
        }),
        ("the scale varies along the row", None, |s| s.output(biased_experts(s) * s.floats([33]))),
        ("the result overlaps the input", Some("matmul_epilogue"), |s| {
            let x = s.state(F32, [1, 2, 64]);
            x.slice(2, ..33).assign(x.expert_linear(s.weight(F32, [5, 33, 64]), choice(s)));
        }),
        ("the result overlaps the bias", Some("elementwise_lookup"), |s| {
            let (ids, bias) = (choice(s), s.state(F32, [5, 33]));
            bias.slice(0, ..2).assign((experts(s, ids) + bias.get_rows(ids)).reshape([2, 33]));
        }),
    ];
    add_near(suite, op, "mul_mat_id_add_id_mul", &near);
}

fn snake<'g>(s: &'g Scene, x: Tensor<'g>, per_channel: &[usize]) -> Tensor<'g> {
    let wave = (x * s.weight(F32, per_channel)).sin();
    wave * wave * s.weight(F32, per_channel)
}

fn chains(suite: &mut Suite) {
    fused(suite, "add", "multi_add", 1, |s| {
        s.output((0..9).fold(heads(s), |sum, _| sum + heads(s)))
    });
    add_near(
        suite,
        "add",
        "multi_add",
        &[("a partial sum is an output", Some("elementwise"), |s| {
            s.output(also(s, heads(s) + heads(s)) + heads(s));
        })],
    );

    fused(suite, "mul", "unary_mul", 4, |s| {
        s.output(heads(s).gelu() * heads(s));
        s.output(heads(s).sigmoid() * s.floats([32]));
        s.output(heads(s) * s.floats([3, 1, 1]).silu());
        s.output(heads(s) * s.floats([2, 8]).softplus().repeat([4]));
    });
    let near: [(&str, Option<&str>, Build); 2] = [
        ("the activation has another reader", Some("elementwise"), |s| {
            s.output(heads(s) * also(s, s.floats([32]).silu()))
        }),
        ("the product does not read it", Some("elementwise"), |s| {
            let x = heads(s);
            s.output(x.silu());
            s.output(x * heads(s));
        }),
    ];
    add_near(suite, "mul", "unary_mul", &near);

    fused(suite, "snake", "snake", 1, |s| {
        let x = s.floats([5, 33]);
        s.output(x + snake(s, x, &[5, 1]));
    });
    let near: [(&str, Option<&str>, Build); 2] = [
        ("another tensor is added", None, |s| {
            s.output(s.floats([5, 33]) + snake(s, s.floats([5, 33]), &[5, 1]))
        }),
        ("the factors vary in time", None, |s| {
            let x = s.floats([5, 33]);
            s.output(x + snake(s, x, &[33]));
        }),
    ];
    add_near(suite, "snake", "snake", &near);
}

fn filtered<'g>(s: &'g Scene, x: Tensor<'g>) -> Tensor<'g> {
    x.ssm_conv(s.weight(F32, [9, 4]))
}

fn filters(suite: &mut Suite) {
    let op = "ssm_conv";
    fused(suite, op, "ssm_conv_silu", 1, |s| s.output(filtered(s, s.floats([2, 9, 8])).silu()));
    fused(suite, op, "ssm_conv_bias_silu", 1, |s| {
        s.output((filtered(s, s.floats([2, 9, 8])) + s.floats([9])).silu())
    });
    let near: [(&str, Option<&str>, Build); 3] = [
        ("the result overlaps the input", None, |s| {
            let x = s.state(F32, [9, 700]);
            x.slice(1, 3..).transpose(0, 1).assign(filtered(s, x).silu());
        }),
        ("the activation is another", None, |s| s.output(filtered(s, s.floats([9, 8])).tanh())),
        ("the bias varies in time", None, |s| {
            s.output((filtered(s, s.floats([9, 8])) + s.floats([5, 1])).silu())
        }),
    ];
    add_near(suite, op, "ssm_conv_bias_silu", &near);
}

/// The scores `(2, 3, 48)` of each token for each cell, from those of the cell's block.
fn expanded(s: &Scene) -> Tensor<'_> {
    let blocks = s.ints([2, 48], Fill::ids(6)) + s.graph.arange(2).unsqueeze(-1) * 6;
    s.floats([12, 3]).get_rows(blocks).transpose(1, 2).contiguous()
}

fn mask<'g>(s: &'g Scene, shape: &[usize]) -> Tensor<'g> {
    s.input(F16, shape, Fill::Typical.with(-INF, |at| at % 7 == 0)).cast(F32)
}

fn sparse_attention(suite: &mut Suite) {
    fused(suite, "top_k", "topk_qsa", 1, |s| {
        s.output((expanded(s) + mask(s, &[2, 3, 48])).top_k(9).1)
    });
    fused(suite, "top_k", "topk_qsa of many cells", 1, |s| {
        let scores = s.floats([750, 3]).get_rows(s.ints([3000], Fill::ids(750)));
        s.output((scores.transpose(0, 1).contiguous() + mask(s, &[3, 3000])).top_k(512).1)
    });
    let near: [(&str, Option<&str>, Build); 4] = [
        ("the mask is tiled", None, |s| s.output((expanded(s) + mask(s, &[48])).top_k(9).1)),
        ("the permutation is another", None, |s| {
            s.output((expanded(s).transpose(0, 1) + mask(s, &[3, 2, 48])).top_k(9).1)
        }),
        ("each step is an output", None, |s| {
            let sum = also(s, expanded(s)) + also(s, mask(s, &[2, 3, 48]));
            s.output(also(s, sum).top_k(9).1);
        }),
        ("the result overlaps the blocks", None, |s| {
            let blocks = s.state_of(I32, [48], Fill::ids(6));
            let scores = s.floats([6, 3]).get_rows(blocks).transpose(0, 1) + mask(s, &[3, 48]);
            blocks.slice(0, ..27).assign(scores.top_k(9).1.reshape([27]));
        }),
    ];
    add_near(suite, "top_k", "topk_qsa", &near);
}
