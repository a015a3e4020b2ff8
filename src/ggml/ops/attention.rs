//! Attention, and the scores that choose the keys of sparse attention.

use vkgraph::{Attention, DType, Result, Tensor};

use super::call::{Call, tiled};
use super::{Operation, gives};

pub const OPS: &[Operation] = &[
    gives("FLASH_ATTN_EXT", attention),
    gives("LIGHTNING_INDEXER", |c| {
        // Quantized keys are decoded, because ggml does not round the queries to match them.
        let keys = c.any_floats(1)?.squeeze(2);
        let scores = c.floats(0)?.lightning_indexer(keys, c.floats(2)?.squeeze(1));
        Ok(scores.unsqueeze(1) + tiled(c.floats(3)?, c.shape))
    }),
];

/// ggml has the heads outside the tokens in each source, and inside them in the result.
fn attention<'g>(c: &Call<'_, 'g>) -> Result<Tensor<'g>> {
    let ([batches, heads, tokens, _], [_, _, cells, _]) = (c.shape_of(0)?, c.shape_of(1)?);
    let mut options = Attention::new().scale(c.float(0));
    if c.float(2) != 0.0 {
        options = options.soft_cap(c.float(2));
    }
    if c.has(3) {
        let mask = tiled(c.tensor(3)?.slice(2, ..tokens), [batches, heads, tokens, cells]);
        options = options.mask(mask.transpose(1, 2)).max_bias(c.float(1));
        if let Some(variable) = c.node.variable {
            options = options.ranges(seen_keys(mask, c.translator.integers(variable, 1)));
        }
    }
    if c.has(4) {
        options = options.sinks(c.floats(4)?.reshape([heads]));
    }
    let [queries, keys, values] =
        [c.floats(0)?, c.tensor(1)?, c.tensor(2)?].map(|x| x.transpose(1, 2));
    Ok(queries.attention(keys, values, options))
}

/// For each token, from the first to the last of the `count` keys that its mask lets through. No
/// other key costs time, and all layers share the result.
fn seen_keys<'g>(mask: Tensor<'g>, count: Tensor<'g>) -> Tensor<'g> {
    let (graph, cells) = (mask.graph(), mask.extent(3));
    // Both ends come from one search for a maximum, the first by its negative. Floats are quicker.
    let (key, is_end) = (graph.arange(cells), graph.arange(2).unsqueeze(1));
    let mask = if mask.extent(1) == 1 { mask } else { mask.max(1) }.transpose(1, 2);
    let is_seen = key.lt(count) & !mask.cast(DType::F32).equals(f32::NEG_INFINITY);
    let bounds = is_end.select(key + 1, -key).cast(DType::F32);
    let ends = is_seen.select(bounds, -(cells as f32)).max(3);
    (ends * (is_end * 2 - 1)).cast(DType::I32).squeeze(3)
}
