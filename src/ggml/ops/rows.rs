//! Sums, norms, softmax and sorting.

use vkgraph::{DType, Result, Tensor};

use super::call::{Call, scaled, tiled};
use super::constants::SORT_ORDER_DESC;
use super::{Operation, experts, gives};
use crate::require;

pub const OPS: &[Operation] = &[
    gives("SUM", |c| {
        // ggml's own sum ignores a stride within rows, so there is nothing to agree with.
        let x = c.view(0)?;
        require!(x.strides[3] <= x.dtype.block_bytes(), "its rows are not contiguous");
        Ok(c.floats(0)?.flatten(0, 3).sum(0))
    }),
    gives("SUM_ROWS", |c| Ok(c.floats(0)?.sum(3))),
    gives("MEAN", |c| Ok(c.floats(0)?.mean(3))),
    gives("CUMSUM", |c| Ok(c.floats(0)?.cumsum(3))),
    gives("COUNT_EQUAL", |c| {
        Ok(c.tensor(0)?.equals(c.tensor(1)?).cast(DType::I32).flatten(0, 3).sum(0))
    }),
    gives("NORM", |c| Ok(c.floats(0)?.layer_norm(c.float(0)))),
    gives("RMS_NORM", |c| Ok(c.floats(0)?.rms_norm(c.float(0)))),
    gives("L2_NORM", |c| Ok(c.floats(0)?.l2_norm(c.float(0)))),
    gives("GROUP_NORM", |c| Ok(c.floats(0)?.group_norm(c.sizes::<1>(0)?[0], c.float(1)))),
    gives("SOFT_MAX", softmax),
    gives("ARGMAX", |c| Ok(c.floats(0)?.argmax())),
    gives("ARGSORT", |c| {
        let x = experts::logits(c).unwrap_or_else(|| c.tensor(0))?;
        Ok(if c.int(0) == SORT_ORDER_DESC { x.argsort_descending() } else { x.argsort() })
    }),
    gives("TOP_K", |c| Ok(c.floats(0)?.top_k(c.shape[3]).1)),
    gives("DSV4_HC_COMB", stream_mixing),
    gives("DSV4_HC_PRE", |c| {
        let ([_, tokens, streams, _], x, weights) = (c.shape_of(0)?, c.floats(0)?, c.floats(1)?);
        let mixed = match c.int(1) {
            0 => x.mix_streams(weights.reshape([1, tokens, streams, 1])),
            _ => (x * weights.sigmoid()).sum(2),
        };
        Ok(scaled(mixed, c.float(0)))
    }),
    gives("DSV4_HC_POST", |c| {
        let [_, tokens, streams, len] = c.shape;
        let own = c.floats(0)?.reshape([1, tokens, 1, len])
            * c.floats(2)?.reshape([1, tokens, streams, 1]);
        Ok(own + if c.has(3) { c.floats(1)?.mix_streams(c.floats(3)?) } else { c.floats(1)? })
    }),
];

fn softmax<'g>(c: &Call<'_, 'g>) -> Result<Tensor<'g>> {
    let ([_, heads, rows, _], max_bias) = (c.shape, c.float(1));
    let mut scores = scaled(c.floats(0)?, c.float(0));
    if c.has(1) {
        let mask = tiled(c.floats(1)?.slice(2, ..rows), c.shape);
        let slopes = || c.graph.alibi_slopes(heads, max_bias).reshape([heads, 1, 1]);
        scores = scores + if max_bias > 0.0 { mask * slopes() } else { mask };
    }
    Ok(match c.has(2) {
        true => scores.softmax_with_sinks(c.floats(2)?.reshape([heads, 1, 1])),
        false => scores.softmax(),
    })
}

/// The matrix by which DeepSeek-V4 mixes its streams. Its logits follow those of two vectors.
fn stream_mixing<'g>(c: &Call<'_, 'g>) -> Result<Tensor<'g>> {
    let ([_, tokens, streams, _], [iterations]) = (c.shape, c.sizes(1)?);
    let [mixes, base] = [c.floats(0)?, c.floats(2)?].map(|x| x.slice(3, 2 * streams..));
    let logits = mixes * c.floats(1)?.slice(3, 2..3) + base;
    Ok(logits.reshape([tokens, streams, streams]).sinkhorn(iterations, c.float(0)))
}
