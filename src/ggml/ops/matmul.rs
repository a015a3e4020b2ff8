//! Matrix products.

use vkgraph::{DType, Result, Tensor};

use super::call::{Call, tiled};
use super::constants::{HINT_SRC0_IS_HADAMARD, PREC_BF16, PREC_F16, PREC_F32};
use super::{Operation, gives};
use crate::require;
use crate::split::Node;

pub const OPS: &[Operation] = &[
    gives("MUL_MAT", |c| {
        let [a, b, rows, len] = c.shape_of(0)?;
        if c.int(1) == HINT_SRC0_IS_HADAMARD && [a, b, rows] == [1, 1, len] && len.is_power_of_two()
        {
            return Ok(c.floats(1)?.fwht());
        }
        product(c.any_floats(1)?, c.shape_of(1)?, matrices(c)?, c.shape_of(0)?)
    }),
    gives("OUT_PROD", |c| {
        let transposed = |source| -> Result<_> {
            let [a, b, rows, len] = c.shape_of(source)?;
            Ok((c.floats(source)?.transpose(2, 3), [a, b, len, rows]))
        };
        let ((weight, weight_shape), (x, shape)) = (transposed(0)?, transposed(1)?);
        product(x, shape, weight, weight_shape)
    }),
    gives("MUL_MAT_ID", |c| {
        let ([_, tokens, slots, _], [_, experts, rows, len]) = (c.shape, c.shape_of(0)?);
        let x = tiled(c.any_floats(1)?, [1, tokens, slots, len]).squeeze(0);
        let ids = c.tensor(2)?.reshape([tokens, slots]);
        Ok(x.expert_linear(matrices(c)?.reshape([experts, rows, len]), ids))
    }),
    gives("SOLVE_TRI", |c| Ok(c.floats(0)?.solve_tri(c.floats(1)?))),
];

fn matrices<'g>(c: &Call<'_, 'g>) -> Result<Tensor<'g>> {
    let dtype = c.view(0)?.dtype;
    require!(dtype.is_float() || dtype.is_quantized(), "its matrix is {dtype}");
    c.tensor(0)
}

/// `x.linear(weight)`, where each matrix serves some consecutive batches along both outer axes.
fn product<'g>(
    x: Tensor<'g>,
    shape: [usize; 4],
    weight: Tensor<'g>,
    weight_shape: [usize; 4],
) -> Result<Tensor<'g>> {
    let ([outer, inner, tokens, len], [a, b, rows, _]) = (shape, weight_shape);
    require!(a * b > 0, "it has no matrix");
    if a * b == 1 {
        let x = if outer * inner == 1 { x.reshape([tokens, len]) } else { x };
        return Ok(x.linear(weight.reshape([rows, len])));
    }
    // The heads of one token become the tokens of their matrix, which is then read once.
    let (members, tokens) = if tokens == 1 { (1, inner / b) } else { (inner / b, tokens) };
    Ok(x.reshape([a, outer / a, b, members, tokens, len])
        .linear(weight.reshape([a, 1, b, 1, rows, len])))
}

/// Whether a product asks for more of its activations than `Precision::MatchWeights` keeps.
pub fn forbids_rounding(node: &Node) -> bool {
    let is_product = matches!(node.operation.name, "MUL_MAT" | "MUL_MAT_ID");
    node.source(0).filter(|_| is_product).is_some_and(|matrix| match node.parameters[3] {
        PREC_F32 | PREC_BF16 => matrix.dtype != DType::F32,
        PREC_F16 => matrix.dtype.is_quantized(),
        _ => false,
    })
}
