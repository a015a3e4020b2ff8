//! Recurrences. ggml's result is that of each token, and then the states.

use vkgraph::{Recurrence, Result, Tensor};

use super::call::Call;
use super::{Operation, gives, writes};
use crate::require;

pub const OPS: &[Operation] = &[
    gives("SSM_CONV", |c| Ok(c.floats(0)?.ssm_conv(c.floats(1)?.flatten(0, 2)))),
    writes("SSM_SCAN", |c| {
        let start = Recurrence::new(c.floats(0)?.get_rows(c.tensor(6)?.flatten(0, 3)))
            .snapshots(c.sizes::<1>(0)?[0]);
        let (dt, a) = (c.floats(2)?.squeeze(0), c.floats(3)?.flatten(0, 2));
        both(c, c.floats(1)?.ssm_scan(dt, a, c.floats(4)?, c.floats(5)?, start))
    }),
    writes("GATED_DELTA_NET", |c| {
        let [batches, tokens, heads, len] = c.shape_of(2)?;
        let for_each_batch = |source| -> Result<_> {
            let [own, _, groups, len] = c.shape_of(source)?;
            let shared = c.floats(source)?.unsqueeze(1).broadcast_to([
                own,
                batches / own.max(1),
                tokens,
                groups,
                len,
            ]);
            Ok(shared.flatten(0, 1))
        };
        let (queries, keys, beta) = (
            for_each_batch(0)?,
            for_each_batch(1)?,
            c.floats(4)?.reshape([batches, tokens, heads]),
        );
        let (start, scale) = (
            Recurrence::new(c.floats(5)?).snapshots(c.sizes::<1>(0)?[0]),
            (len as f32).sqrt().recip(),
        );
        both(c, queries.gated_delta_net(keys, c.floats(2)?, c.floats(3)?, beta, scale, start))
    }),
    writes("RWKV_WKV6", |c| {
        let (([k, v, r, decay], start), [_, _, heads, len]) =
            (sequences(c, [0, 1, 2, 4], 5)?, c.shape_of(0)?);
        both(c, r.rwkv_wkv6(k, v, decay, c.floats(3)?.reshape([heads, len]), start))
    }),
    writes("RWKV_WKV7", |c| {
        let ([r, decay, k, v, a, b], start) = sequences(c, [0, 1, 2, 3, 4, 5], 6)?;
        both(c, r.rwkv_wkv7(k, v, decay, a, b, start))
    }),
    writes("GATED_LINEAR_ATTN", |c| {
        let ([k, v, q, gate], start) = sequences(c, [0, 1, 2, 3], 4)?;
        both(c, q.gated_linear_attn(k, v, gate, c.float(0), start))
    }),
];

fn both<'g>(c: &Call<'_, 'g>, (results, states): (Tensor<'g>, Tensor<'g>)) -> Result<()> {
    c.give(&[results, states])
}

/// Sources whose tokens are those of equally long sequences in turn, and the start of those.
fn sequences<'g, const COUNT: usize>(
    c: &Call<'_, 'g>,
    sources: [usize; COUNT],
    state: usize,
) -> Result<([Tensor<'g>; COUNT], Recurrence<'g>)> {
    let ([_, tokens, heads, len], count, start) =
        (c.shape_of(0)?, c.shape_of(state)?[2], c.floats(state)?);
    require!(count > 0, "it has no sequence");
    let mut tensors = [start; COUNT];
    for (tensor, source) in tensors.iter_mut().zip(sources) {
        *tensor = c.floats(source)?.reshape([count, tokens / count, heads, len]);
    }
    Ok((tensors, Recurrence::new(start.reshape([count, heads, len, len]))))
}
