//! Layers of networks: norms, linear maps, attention, the LSTM, and the parts of a diffusion model.

use vkgraph::DType::{BF16, F16, F32, Q8_0};
use vkgraph::{Attention, Conv, Padding, Pairing, Tensor};

use super::sources::{in_state, with_strided_twins};
use crate::case::Suite;
use crate::data::Fill;
use crate::golden::golden;

pub fn add(suite: &mut Suite) {
    for family in [norms, linear_maps, attention, positions, lstm, diffusion] {
        with_strided_twins(suite, family);
    }
}

fn norms(suite: &mut Suite) {
    let mut golden = golden!(suite, "layers");
    let affine = golden
        .case("layer_norm", "affine", |[x, gain, bias]| vec![x.layer_norm(1e-5) * gain + bias]);
    affine.sums().full();
    let with_statistics = golden.case("layer_norm", "with statistics", |[x, gain, bias]| {
        let mean = x.mean(-1);
        let deviations = x - mean;
        let scale = ((deviations * deviations).mean(-1) + 1e-5).rsqrt();
        vec![x.layer_norm(1e-5) * gain + bias, mean, scale]
    });
    with_statistics.sums().full();
    golden.case("l2_norm_additive_eps", "", |[x]| vec![x.rms_norm(0.25 / 5.0) / 5_f32.sqrt()]);
    for name in ["images", "rows"] {
        let frozen = golden.case("batch_norm", name, |[x, mean, variance, gain, bias]| {
            vec![x.batch_norm(mean, variance, gain, bias, 1e-3)]
        });
        frozen.sums().quick_if(name == "images");
        let training = golden.case("batch_norm_train", name, |[x, mean, variance, gain, bias]| {
            let (mean, variance) = (in_state("mean", mean), in_state("variance", variance));
            vec![x.batch_norm_train(mean, variance, gain, bias, 0.25, 1e-3), mean, variance]
        });
        training.sums().quick_if(name == "images");
    }
    let alone = golden.case("batch_norm_train", "result alone", |[x, gain, bias]| {
        let [mean, variance] = ["mean", "variance"].map(|name| x.graph().state(name, F32, [3]));
        vec![x.batch_norm_train(mean, variance, gain, bias, 0.1, 1e-5)]
    });
    alone.sums().full();

    let fused = suite.case("batch_norm", "after a convolution", |s| {
        let y = s.floats([2, 3, 9, 7]).conv(s.floats([5, 3, 3, 3]), &Conv::new());
        let [mean, variance, gain, bias] =
            [(); 4].map(|()| s.weight_of(F16, [5], Fill::uniform(0.1..2.0)));
        s.output(y.batch_norm(mean, variance, gain, bias, 1e-5).relu());
    });
    fused.sums().fuses("conv_epilogue").full();
    for (dtype, shape) in [(F16, [1, 3, 4099]), (BF16, [67, 5, 3])] {
        let case = suite.case("batch_norm_train", format!("{dtype} off centre"), move |s| {
            let x = s.input(dtype, shape, Fill::uniform(4.0..8.0));
            let [mean, variance] = [F32, F16].map(|dtype| s.state(dtype, [shape[1]]));
            let [gain, bias] = [(); 2].map(|()| s.floats([shape[1]]));
            s.output(x.batch_norm_train(mean, variance, gain, bias, 0.1, 1e-5));
        });
        case.sums().full();
    }
}

fn linear_maps(suite: &mut Suite) {
    let mut golden = golden!(suite, "layers");
    golden.case("linear", "added on", |[x, w, b, y]| vec![x.linear(w) + b + y]).sums().full();
    let activations = golden.case("linear", "each activation", |[x, w, b]| {
        let r = x.linear(w) + b;
        vec![r.relu(), r.gelu(), r.gelu_erf(), r.silu(), r * (r * 1.702).sigmoid()]
    });
    activations.sums().full();
    let gated = golden.case("linear", "gated to half width", |[x, w, b]| {
        let r = x.linear(w) + b;
        let [gate, up] = r.chunk(-1);
        vec![r.slice_by(-1, .., 2) * r.slice_by(-1, 1.., 2).gelu_erf(), gate.silu() * up]
    });
    gated.sums().full();
    golden
        .case("linear", "scaled int8 rows", |[x, w, scale]| vec![x.linear(w) * scale])
        .factors(vkgraph::DType::I8)
        .full();
}

/// Stacked weights `(4, 8, 8)` and biases `(4, 8)`, for queries, keys, values and the output.
#[derive(Clone, Copy)]
struct Projections<'g>(Tensor<'g>, Tensor<'g>);

impl<'g> Projections<'g> {
    fn apply(self, i: usize, x: Tensor<'g>) -> Tensor<'g> {
        let x = x.reshape([x.extent(0), 8]);
        x.linear(self.0.slice(0, i..=i).reshape([8, 8])) + self.1.slice(0, i..=i)
    }

    fn heads(self, x: Tensor<'g>, context: Tensor<'g>) -> [Tensor<'g>; 3] {
        [(0, x), (1, context), (2, context)]
            .map(|(i, x)| self.apply(i, x).reshape([x.extent(0), 2, 4]))
    }

    fn attend(self, x: Tensor<'g>, context: Tensor<'g>, options: Attention<'g>) -> Tensor<'g> {
        let [q, k, v] = self.heads(x, context);
        self.apply(3, q.attention(k, v, options))
    }
}

fn only_valid(keys: Tensor<'_>) -> Attention<'_> {
    Attention::new().mask(keys.select(0.0, -f32::INFINITY))
}

fn attention(suite: &mut Suite) {
    let mut golden = golden!(suite, "layers");
    let cross = golden.case("multi_head_attention", "cross", |[x, context, w, b, valid]| {
        vec![Projections(w, b).attend(x, context, only_valid(valid))]
    });
    cross.sums();
    let causal = golden.case("multi_head_attention", "causal", |[x, w, b, valid]| {
        vec![Projections(w, b).attend(x, x, only_valid(valid).causal()) * valid.unsqueeze(1)]
    });
    causal.sums().full();
    let mapped = golden.case("attention_with_map", "", |[x, context, w, b, bias]| {
        let [q, k, v] = Projections(w, b).heads(x, context).map(|it| it.transpose(0, 1));
        let map = (q.linear(k) * 0.5 + bias).softmax();
        vec![Projections(w, b).apply(3, map.matmul(v).transpose(0, 1)), map.mean(0).reshape([3, 5])]
    });
    mapped.sums();
    let biased = golden.case("attention_with_bias", "", |[x, w, b, bias]| {
        vec![Projections(w, b).attend(x, x, Attention::new().scale(1.0).mask(bias.transpose(0, 1)))]
    });
    biased.sums();
    let moments = golden.case("attention_token_moments", "", |[map]| {
        let (cell, mass) = (map.graph().arange(12).unsqueeze(1), map.sum(0).transpose(0, 1));
        let places = map.graph().arange(2).select(cell - cell.floor_div(4) * 4, cell.floor_div(4));
        vec![mass, map.transpose(0, 1).matmul(places.cast(F32)) / mass.maximum(1e-8)]
    });
    moments.sums();
    golden.case("causal_mask_row", "", |[q]| vec![q.graph().arange(7).le(q).cast(F32)]).exact();
    let append = golden.case("kv_cache_append", "from a length", |[keys, values, k, v, len]| {
        let (keys, values) = (in_state("keys", keys), in_state("values", values));
        keys.set_rows(len.graph().arange(2) + len, k);
        values.set_rows(len.graph().arange(2) + len, v);
        vec![keys, values]
    });
    append.exact().full();
}

fn positions(suite: &mut Suite) {
    let mut golden = golden!(suite, "layers");
    let whole = golden.case("attention_decomposed_rel_pos", "", |[qkv, vertical, horizontal]| {
        let [q, k, v] = qkv.chunk(0).map(|x| x.reshape([2, 2, 3, 2, 4]));
        vec![q.decomposed_rel_pos_attention(k, v, vertical, horizontal, 0.4)]
    });
    whole.sums();
    let windows =
        golden.case("attention_decomposed_rel_pos", "windows", |[qkv, vertical, horizontal]| {
            let planes = qkv.reshape([3, 3, 5, 4]).permute([0, 3, 1, 2]);
            let tiles = planes.pad([[0, 1]; 2], Padding::Constant(0.0)).window_partition(2);
            let [q, k, v] = tiles.permute([0, 2, 3, 1]).unsqueeze(3).chunk(0);
            let y = q.decomposed_rel_pos_attention(k, v, vertical, horizontal, 0.4);
            let y = y.reshape([6, 2, 2, 4]).permute([0, 3, 1, 2]).window_reverse(4, 6);
            vec![y.slice(2, ..3).slice(3, ..5).permute([0, 2, 3, 1]).unsqueeze(3)]
        });
    windows.sums().full();
    let skewed = golden.case("rel_pos_bias_xl", "", |[q, p]| {
        let products = q.transpose(0, 1).linear(p.transpose(0, 1));
        vec![products.as_strided([2, 4, 4], [4 * 7, 7 - 1, 1], 4 - 1)]
    });
    skewed.sums();

    for name in ["by token", "by head"] {
        golden
            .case("rope_table", name, |[x, cos, sin]| {
                vec![x.rotate_pairs(cos, sin, Pairing::Adjacent)]
            })
            .sums()
            .full();
    }
    let packed = golden.case("rope_table", "packed and by position", |[qkv, cos, sin, at]| {
        let [cos, sin] = [cos, sin].map(|table| table.get_rows(at.reshape([3, 1, 1])));
        let qkv = in_state("qkv", qkv);
        qkv.slice(1, ..2).assign(qkv.slice(1, ..2).rotate_pairs(cos, sin, Pairing::Adjacent));
        vec![qkv]
    });
    packed.sums().full();
    let sections = golden.case("rope_table_multi", "", |[x, t, h, w, at]| {
        let [at_t, at_h, at_w] = at.chunk(0).map(|at| at.reshape([3]));
        let table = x.graph().concat(&[t.get_rows(at_t), h.get_rows(at_h), w.get_rows(at_w)], -1);
        vec![x.rotate_pairs(table.slice(1, ..1), table.slice(1, 1..), Pairing::Adjacent)]
    });
    sections.sums();

    let large = suite.case("attention_decomposed_rel_pos", "9x11 f16", |s| {
        let [q, k, v] = [(); 3].map(|()| s.input(F16, [1, 9, 11, 3, 16], Fill::bell(0.5)));
        s.output(q.decomposed_rel_pos_attention(
            k,
            v,
            s.floats([17, 16]),
            s.floats([21, 16]),
            0.25,
        ));
    });
    large.factors(F16).full();
}

fn lstm(suite: &mut Suite) {
    let mut golden = golden!(suite, "layers");
    let all = golden.case("lstm", "", |[x, w, u, input_bias, hidden_bias, h, c]| {
        <[_; 3]>::from(x.lstm(w, u, Some(input_bias + hidden_bias), Some((h, c)))).into()
    });
    all.sums();
    let plain = golden
        .case("lstm", "from zeros", |[x, w, u]| <[_; 3]>::from(x.lstm(w, u, None, None)).into());
    plain.sums().full();

    for (dtype, batch) in [(F32, 9), (Q8_0, 1)] {
        let case = suite.case("lstm", format!("{dtype} on state, batch {batch}"), move |s| {
            let [w, u] = [64, 32].map(|len| s.weight_of(dtype, [128, len], Fill::bell(0.1)));
            let [h, c] = [(); 2].map(|()| s.state(F32, [batch, 32]));
            let x = s.floats([batch, 5, 64]).transpose(0, 1);
            let (y, last, cell) = x.lstm(w, u, Some(s.floats([128])), Some((h, c)));
            s.output(y);
            h.assign(last);
            c.assign(cell);
        });
        case.factors(dtype).full();
    }
}

/// `norm` stacks a gain and a bias.
fn half_block<'g>(x: Tensor<'g>, [norm, w, b]: [Tensor<'g>; 3]) -> Tensor<'g> {
    let normalized = x.group_norm(2, 1e-5) * norm.slice(0, ..1) + norm.slice(0, 1..);
    normalized.silu().conv(w, &Conv::new().padding([1])) + b
}

fn diffusion(suite: &mut Suite) {
    let mut golden = golden!(suite, "layers");
    golden.case("modulate", "", |[x, scale, shift]| vec![x * (scale + 1.0) + shift]).sums();
    let block = golden.case("resblock", "", |[x, shift, skip, n1, w1, b1, n2, w2, b2]| {
        let h = half_block(x, [n1, w1, b1]) + shift;
        vec![half_block(h, [n2, w2, b2]) + x.conv(skip, &Conv::new())]
    });
    block.sums();
    let ddim = golden.case("ddim_step", "", |[x, e, now, next, sigma]| {
        let clean = (x - (1.0 - now).sqrt() * e) * now.rsqrt();
        vec![next.sqrt() * clean + (1.0 - next - sigma * sigma).sqrt() * e]
    });
    ddim.sums();
    golden.case("euler_step", "", |[x, e, sigma, next]| vec![x + (next - sigma) * e]).sums();
    let [before, sigma, next] = [3.0_f32, 2.0, 1.5];
    let (c0, r) = (next / sigma, (before / sigma).ln() / (sigma / next).ln());
    let (c1, c2) = ((1.0 - c0) * (1.0 + 0.5 / r), (c0 - 1.0) * 0.5 / r);
    let second_order = golden.case("dpmpp_2m_step", "", move |[x, e, earlier]| {
        let clean = x - sigma * e;
        vec![c0 * x + c1 * clean + c2 * earlier, clean]
    });
    second_order.sums();
}
