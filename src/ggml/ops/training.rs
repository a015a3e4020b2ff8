//! Losses, the ops of ggml's backward pass, and its optimizers.

use vkgraph::{Result, Tensor};

use super::call::Call;
use super::{Operation, gives};

pub const OPS: &[Operation] = &[
    gives("CROSS_ENTROPY_LOSS", |c| Ok(c.floats(0)?.cross_entropy(c.floats(1)?))),
    gives("CROSS_ENTROPY_LOSS_BACK", |c| {
        let rows: usize = c.shape[..3].iter().product();
        Ok((c.floats(1)?.softmax() - c.floats(2)?) * (c.floats(0)? / rows as f32))
    }),
    gives("SILU_BACK", |c| {
        let (dy, x) = (c.floats(0)?, c.floats(1)?);
        Ok(dy * x.sigmoid() * (1.0 + x * (1.0 - x.sigmoid())))
    }),
    gives("RMS_NORM_BACK", |c| {
        let (dy, x) = (c.floats(0)?, c.floats(1)?);
        let square = (x * x).mean(3) + c.float(0);
        Ok((dy - x * ((x * dy).mean(3) / square)) * square.rsqrt())
    }),
    gives("SOFT_MAX_BACK", |c| {
        let (dy, y) = (c.floats(0)?, c.floats(1)?);
        Ok((dy - (y * dy).sum(3)) * y * c.float(0))
    }),
    gives("REPEAT_BACK", |c| {
        let from = c.shape_of(0)?;
        let tiles = (0..4).flat_map(|axis| [from[axis] / c.shape[axis], c.shape[axis]]);
        let tiles =
            c.floats(0)?.reshape(&Vec::from_iter(tiles)[..]).permute([0, 2, 4, 6, 1, 3, 5, 7]);
        Ok(tiles.flatten(0, 3).sum(0))
    }),
    gives("GET_ROWS_BACK", |c| {
        Ok(c.floats(0)?.flatten(0, 2).index_add(c.tensor(1)?.flatten(0, 3), c.shape[2]))
    }),
    gives("OPT_STEP_SGD", |c| {
        let [rate, decay] = settings(c, 2)?;
        Ok(c.floats(0)? * (1.0 - rate * decay) - rate * c.floats(1)?)
    }),
    gives("OPT_STEP_ADAMW", |c| {
        let [rate, beta1, beta2, eps, decay, correction1, correction2] = settings(c, 4)?;
        let gradient = c.floats(1)?;
        let mean = c.floats(2)? * beta1 + gradient * (1.0 - beta1);
        let square = c.floats(3)? * beta2 + gradient * gradient * (1.0 - beta2);
        c.translator.write(&c.view(2)?, &[mean])?;
        c.translator.write(&c.view(3)?, &[square])?;
        let step = mean * correction1 / ((square * correction2).sqrt() + eps);
        Ok(c.floats(0)? * (1.0 - rate * decay) - rate * step)
    })
    .also_writing(&[2, 3]),
];

/// Each element of a source.
fn settings<'g, const COUNT: usize>(
    c: &Call<'_, 'g>,
    source: usize,
) -> Result<[Tensor<'g>; COUNT]> {
    Ok(c.floats(source)?.flatten(0, 3).chunk(0))
}
