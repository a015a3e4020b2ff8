//! Norms of groups and the options of softmax, and PyTorch's answers for reductions and norms.

use vkgraph::DType::{F16, F32, I32};

use super::sweep::Sweep;
use super::{FLOAT_TYPES, INF};
use crate::case::{Case, Suite};
use crate::data::Fill;
use crate::golden::golden;

pub fn add(suite: &mut Suite) {
    against_pytorch(suite);
    let sweep = Sweep {
        shapes: &[&[2, 6, 5, 7], &[1, 64, 16, 16], &[3, 9, 1, 1031]],
        types: FLOAT_TYPES,
        finish: Case::sums,
    };
    sweep.add(suite, "l2_norm", "", |_, x| x.l2_norm(1e-12));
    sweep.add(suite, "group_norm", "in 4", |_, x| x.group_norm(4, 1e-6));
    sweep.add(suite, "group_norm", "with gain, bias and silu", |s, x| {
        let [gain, bias] = [(); 2].map(|()| s.weight(F32, [x.extent(1), 1, 1]));
        (x.group_norm(2, 1e-5) * gain + bias).silu()
    });
    for (name, mask_type) in [("f16 mask and slopes", F16), ("f32 mask, slopes and sinks", F32)] {
        sweep.add(suite, "soft_max", name, move |s, x| {
            let (heads, len) = (x.extent(1), x.extent(3));
            let fill = Fill::Typical.with(-INF, move |at| at % 3 == 1 || at / len == 1);
            let mask = s.input(mask_type, [x.extent(2), len], fill);
            let slopes = s.graph.alibi_slopes(heads, 8.0).reshape([heads, 1, 1]);
            let scores = x.cast(F32) * 0.3 + mask * slopes;
            match mask_type {
                F16 => scores.softmax(),
                _ => scores.softmax_with_sinks(s.floats([heads, 1, 1])),
            }
        });
    }
    suite.case("l2_norm", "zeros, tiny values and outliers", |s| {
        let sizes = [0.0, 1e-9, 1.0, 1e15];
        s.output(
            s.input(F32, [4, 70], Fill::each(move |at, rng| rng.bell() * sizes[at / 70]))
                .l2_norm(1e-6),
        );
    });
    for len in [301, 1_000_003] {
        suite
            .case("count_equal", len, move |s| {
                s.output(s.ints([len], Fill::ids(3)).equals(s.ints([len], Fill::ids(3))).sum(0));
            })
            .quick_if(len == 301);
    }
    suite.case("count_experts", "ids out of range", |s| {
        let ids = s.ints([70, 3], Fill::ids(9)) - 1;
        s.output(s.graph.full([70, 3], 1.0).index_add(ids, 7).cast(I32));
    });
}

fn against_pytorch(suite: &mut Suite) {
    let mut golden = golden!(suite, "rows");
    golden.case("sum", "", |[x]| vec![x.reshape([60]).sum(0)]).terms(8.0);
    golden.case("sum_rows", "", |[x]| vec![x.sum(-1)]).sums();
    golden.case("sum_cols", "middle axis", |[x]| vec![x.sum(1)]).sums();
    golden.case("mean", "", |[x]| vec![x.mean(-1), x.mean(0)]).sums();
    golden.case("argmax", "", |[x]| vec![x.argmax(), x.max(-1)]).exact();
    golden.case("top_k", "with values", |[x]| <[_; 2]>::from(x.top_k(4)).into()).exact();
    golden.case("count_equal", "", |[a, b]| vec![a.equals(b).reshape([6]).sum(0)]);
    golden.case("norm", "", |[x]| vec![x.layer_norm(0.1)]).sums();
    golden.case("rms_norm", "", |[x, gain]| vec![x.rms_norm(0.1) * gain]);
    golden.case("layer_norm", "", |[x, gain, bias]| vec![x.layer_norm(0.1) * gain + bias]).sums();
    golden.case("l2_norm", "", |[x]| vec![x.l2_norm(0.25)]);
    golden.case("l2_norm", "of channels", |[x]| {
        vec![x.transpose(1, -1).l2_norm(1e-12).transpose(1, -1)]
    });
    golden
        .case("group_norm", "", |[x, gain, bias]| {
            vec![x.group_norm(3, 0.1) * gain.reshape([6, 1, 1]) + bias.reshape([6, 1, 1])]
        })
        .sums();
    golden.case("group_norm", "a short last group", |[x]| vec![x.group_norm(3, 0.1)]).sums();
    golden.case("soft_max", "", |[x]| vec![x.softmax()]);
    golden.case("soft_max", "mask, slopes and sinks", |[x, mask, sinks]| {
        let slopes = x.graph().alibi_slopes(6, 8.0).reshape([6, 1, 1]);
        vec![(x * 0.3 + mask * slopes).softmax_with_sinks(sinks.reshape([6, 1, 1]))]
    });
}
