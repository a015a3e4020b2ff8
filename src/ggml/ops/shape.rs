//! Ops that move elements.

use vkgraph::{DType, Padding, Result, Tensor};

use super::call::Call;
use super::constants::{TRI_TYPE_LOWER, TRI_TYPE_LOWER_DIAG, TRI_TYPE_UPPER, TRI_TYPE_UPPER_DIAG};
use super::{Operation, gives, writes};
use crate::require;

pub const OPS: &[Operation] = &[
    gives("DUP", copy),
    gives("CONT", copy),
    writes("CPY", copy_to).not_reading(1),
    gives("CONCAT", |c| Ok(c.graph.concat(&[c.storage(0)?, c.storage(1)?], 3 - c.int(0) as isize))),
    gives("REPEAT", |c| {
        let from = c.shape_of(0)?;
        Ok(c.storage(0)?.repeat([0, 1, 2, 3].map(|axis| c.shape[axis] / from[axis].max(1))))
    }),
    gives("PAD", |c| {
        let sizes = c.sizes::<8>(0)?;
        let amounts = [6, 4, 2, 0].map(|at| [sizes[at], sizes[at + 1]]);
        Ok(c.floats(0)?
            .pad(amounts, if c.int(8) == 0 { Padding::Constant(0.0) } else { Padding::Circular }))
    }),
    gives("PAD_REFLECT_1D", |c| Ok(c.floats(0)?.pad([c.sizes(0)?], Padding::Reflect))),
    gives("ROLL", |c| Ok(c.floats(0)?.roll([3, 2, 1, 0].map(|at| c.int(at) as isize)))),
    gives("DIAG", |c| Ok(c.floats(0)?.diag_embed())),
    gives("TRI", |c| {
        let (x, kind) = (c.floats(0)?, c.int(0));
        match kind {
            TRI_TYPE_UPPER_DIAG => Ok(x.triu(0)),
            TRI_TYPE_UPPER => Ok(x.triu(1)),
            TRI_TYPE_LOWER_DIAG => Ok(x.tril(0)),
            _ => {
                require!(kind == TRI_TYPE_LOWER, "there is no triangle {kind}");
                Ok(x.tril(-1))
            }
        }
    }),
    gives("DIAG_MASK_ZERO", |c| Ok(c.floats(0)?.tril(c.int(0)))),
    gives("DIAG_MASK_INF", |c| {
        let is_seen = c.graph.full(&c.shape[2..], 1.0).tril(c.int(0));
        Ok(is_seen.select(c.floats(0)?, f32::NEG_INFINITY))
    }),
    gives("WIN_PART", |c| {
        let ([across, down, side], [_, height, width, len]) = (c.sizes(0)?, c.shape_of(0)?);
        let amounts = [
            [0, (down * side).saturating_sub(height)],
            [0, (across * side).saturating_sub(width)],
            [0, 0],
        ];
        let padded = c.floats(0)?.pad(amounts, Padding::Constant(0.0));
        Ok(padded.reshape([down, side, across, side, len]).transpose(1, 2))
    }),
    gives("WIN_UNPART", |c| {
        let ([_, height, width, len], side) = (c.shape, c.shape_of(0)?[2].max(1));
        let [down, across] = [height, width].map(|extent| extent.div_ceil(side));
        let image = c.floats(0)?.reshape([down, across, side, side, len]).transpose(1, 2);
        Ok(image.reshape([down * side, across * side, len]).slice(0, ..height).slice(1, ..width))
    }),
];

/// The source in the result's storage type, or else as numbers.
fn copy<'g>(c: &Call<'_, 'g>) -> Result<Tensor<'g>> {
    let source = c.view(0)?;
    // Many 16-bit floats lie halfway between two steps, which ggml rounds by processor.
    let has_ties =
        matches!(source.dtype, DType::F16 | DType::BF16) && c.node.result.dtype == DType::Q8_0;
    require!(!has_ties, "it rounds {} to Q8_0", source.dtype);
    let x = match source.dtype {
        dtype if dtype == c.node.result.dtype => c.storage(0)?,
        DType::I32 => c.tensor(0)?,
        _ => c.floats(0)?,
    };
    // Products and attention read a packed operand faster, which is why the graph asks for one.
    Ok(if source.is_contiguous() { x } else { x.contiguous() })
}

fn copy_to(c: &Call<'_, '_>) -> Result<()> {
    let values = copy(c)?;
    let Some(variable) = c.node.variable else { return c.give(&[values]) };
    let (result, len) = (c.node.result, c.shape_of(0)?[3]);
    let (cache, count) = (c.translator.whole(result.root)?, result.elements() / len);
    let rows = cache.reshape([cache.shape().elements() / len, len]);
    rows.set_rows(c.translator.integers(variable, count), values.reshape([count, len]));
    Ok(())
}
