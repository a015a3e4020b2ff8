//! What is made of matrix products, and PyTorch's answers for the products themselves.

use vkgraph::DType::{BF16, F16, F32, IQ4_NL, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0};
use vkgraph::{Attention, Tensor};

use super::sweep::Sweep;
use super::{FLOAT_TYPES, INF};
use crate::case::{Case, Suite};
use crate::data::Fill;
use crate::golden::golden;

pub fn add(suite: &mut Suite) {
    products_against_pytorch(suite);
    experts_against_pytorch(suite);
    attention_against_pytorch(suite);
    streams(suite);

    let sums = Sweep { shapes: &[&[3, 64]], types: &[F32], finish: Case::sums };
    let shapes: &[&[usize]] =
        &[&[3, 256], &[2, 5, 64], &[130, 128], &[7, 512], &[9, 2], &[3, 4096], &[2, 1 << 15]];
    Sweep { shapes, types: FLOAT_TYPES, ..sums }.add(suite, "fwht", "", |_, x| x.fwht());
    let shapes: &[&[usize]] = &[&[2, 3, 5, 37], &[1, 2, 130, 64]];
    Sweep { shapes, ..sums }.add(suite, "out_prod", "shared batches", |s, b| {
        b.transpose(-1, -2).matmul(s.floats([b.extent(0), 1, b.extent(2), 19]))
    });
    for dtype in [F32, F16, BF16, Q8_0, Q5_1, Q5_0, Q4_1, Q4_0, IQ4_NL] {
        for (tokens, heads) in [(1, 4), (5, 16)] {
            suite
                .case("lightning_indexer", format!("{dtype} {tokens}x{heads}"), move |s| {
                    let keys = s.input(dtype, [2, 67, 64], Fill::Typical);
                    let scores = s
                        .floats([2, tokens, heads, 64])
                        .lightning_indexer(keys, s.floats([2, tokens, heads]));
                    let mask = Fill::Typical.with(-INF, |at| at % 5 == 0);
                    s.output(scores + s.input(F16, [tokens, 67], mask));
                })
                .factors(dtype)
                .stages(2)
                .quick_if(matches!((dtype, tokens), (Q8_0, 1) | (F16, 5)));
        }
    }
}

fn products_against_pytorch(suite: &mut Suite) {
    let mut golden = golden!(suite, "products");
    golden.case("mul_mat", "", |[x, w]| vec![x.linear(w)]).sums();
    golden.case("mul_mat", "f16", |[x, w]| vec![x.linear(w)]).factors(F16).full();
    golden
        .case("mul_mat", "batches of matrices", |[x, w]| vec![x.unsqueeze(1).linear(w)])
        .sums()
        .full();
    golden
        .case("mul_mat", "shared batches", |[x, w]| {
            vec![x.reshape([2, 6, 6]).linear(w).reshape([4, 3, 5])]
        })
        .sums()
        .full();
    golden.case("mul_mat", "int8", |[x, w, scale]| vec![x.linear(w) * scale]).factors(F16);
    golden.case("linear", "", |[x, w, bias]| vec![x.linear(w) + bias]).sums();
    golden.case("out_prod", "", |[a, b]| vec![b.transpose(-1, -2).matmul(a)]).sums();
    for len in [1, 16, 512] {
        golden.case("fwht", len, |[x]| vec![x.fwht()]).sums().quick_if(len == 16);
    }
}

fn experts_against_pytorch(suite: &mut Suite) {
    let mut golden = golden!(suite, "products");
    for name in ["", "shared input"] {
        golden
            .case("mul_mat_id", name, |[x, experts, ids]| vec![x.expert_linear(experts, ids)])
            .sums()
            .quick_if(name.is_empty());
    }
    golden.case("add_id", "", |[x, bias, ids]| vec![x + bias.get_rows(ids)]);
    golden.case("count_experts", "", |[ids]| {
        vec![ids.graph().full(ids.shape(), 1.0).index_add(ids, 6).cast(ids.dtype())]
    });
    type Score = for<'g> fn(Tensor<'g>) -> Tensor<'g>;
    let scores: [(&str, Score); 3] = [
        ("softmax", |x| x.softmax()),
        ("sigmoid", |x| x.sigmoid()),
        ("root of softplus", |x| x.softplus().sqrt()),
    ];
    for (name, score) in scores {
        golden
            .case("topk_moe", name, move |[x, bias]| {
                let ids = (score(x) + bias).top_k(3).1;
                let weights = score(x).take_along_rows(ids);
                vec![weights / weights.sum(-1).maximum(1e-4) * 2.5 + 0.25, ids]
            })
            .quick_if(name == "sigmoid");
    }
    golden.case("topk_moe", "late softmax", |[x]| vec![x.top_k(3).0.softmax()]).full();
}

fn attention_against_pytorch(suite: &mut Suite) {
    let (mut golden, op) = (golden!(suite, "products"), "flash_attn_ext");
    golden
        .case(op, "every key", |[q, k, v]| vec![q.attention(k, v, Attention::new())])
        .sums()
        .full();
    golden
        .case(op, "ranges and a scale", |[q, k, v, ranges]| {
            vec![q.attention(k, v, Attention::new().ranges(ranges).scale(0.2))]
        })
        .sums()
        .full();
    golden
        .case(op, "a mask for all heads", |[q, k, v, mask]| {
            vec![q.attention(k, v, Attention::new().mask(mask))]
        })
        .sums()
        .full();
    golden
        .case(op, "every option", |[q, k, v, ranges, mask, sinks]| {
            let options = Attention::new().ranges(ranges).mask(mask).soft_cap(2.0).sinks(sinks);
            vec![q.attention(k, v, options)]
        })
        .sums()
        .full();
    golden
        .case("lightning_indexer", "", |[q, k, weights, mask]| {
            vec![q.lightning_indexer(k, weights) + mask]
        })
        .sums();
}

fn streams(suite: &mut Suite) {
    let mut golden = golden!(suite, "products");
    golden.case("dsv4_hc_comb", "", |[mixes, scale, base]| {
        let logits = (mixes * scale.slice(0, 2..) + base).slice(1, 8..).reshape([2, 4, 4]);
        vec![logits.sinkhorn(3, 1e-3)]
    });
    golden.case("dsv4_hc_pre", "", |[x, w]| vec![x.mix_streams(w.unsqueeze(-1))]).sums();
    golden
        .case("dsv4_hc_pre", "gated", |[x, gate]| vec![(x * gate.sigmoid()).sum(1) * 0.25])
        .sums();
    golden
        .case("dsv4_hc_post", "", |[x, rest, post, mixing]| {
            let spread = post.unsqueeze(-1) * x.unsqueeze(1);
            vec![spread + rest.mix_streams(mixing), spread + rest]
        })
        .sums();

    let sweep = Sweep { shapes: &[&[5, 4, 4], &[257, 4, 4]], types: &[F32], finish: Case::sums };
    sweep.add(suite, "dsv4_hc_comb", "20 iterations", |_, x| x.sinkhorn(20, 1e-6));
    let sweep = Sweep { shapes: &[&[3, 4, 67], &[33, 4, 1024]], types: FLOAT_TYPES, ..sweep };
    sweep.add(suite, "dsv4_hc_pre", "", |s, x| x.mix_streams(s.floats([x.extent(0), 4, 1])));
    sweep.add(suite, "dsv4_hc_post", "", |s, rest| {
        let (tokens, len) = (rest.extent(0), rest.extent(2));
        let spread = s.floats([tokens, 4, 1]) * s.floats([tokens, 1, len]);
        spread + rest.mix_streams(s.floats([tokens, 4, 4]))
    });
}
