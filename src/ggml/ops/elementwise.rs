//! Arithmetic, activations and gated units.

use vkgraph::{Result, Tensor};

use super::call::{Call, scaled, tiled};
use super::{Operation, experts, gives};

pub const OPS: &[Operation] = &[
    gives("ADD", |c| experts::mixture(c).unwrap_or_else(|| Ok(c.floats(0)? + second(c)?))),
    gives("ADD1", |c| Ok(c.floats(0)? + second(c)?)),
    gives("SUB", |c| Ok(c.floats(0)? - second(c)?)),
    gives("MUL", |c| Ok(c.floats(0)? * second(c)?)),
    gives("DIV", |c| experts::weights(c).unwrap_or_else(|| Ok(c.floats(0)? / second(c)?))),
    gives("SCALE", |c| {
        let (x, bias) = (scaled(c.floats(0)?, c.float(0)), c.float(1));
        Ok(if bias == 0.0 { x } else { x + bias })
    }),
    gives("CLAMP", |c| Ok(c.floats(0)?.clamp(c.float(0), c.float(1).max(c.float(0))))),
    gives("FILL", |c| Ok(c.graph.full(c.shape, c.float(0)))).not_reading(0),
    gives("ARANGE", |c| {
        Ok(c.graph.arange(c.shape[3]).cast(vkgraph::DType::F32) * c.float(2) + c.float(0))
    }),
    gives("SQR", |c| Ok(c.floats(0)?.pow(2))),
    gives("SQRT", |c| Ok(c.floats(0)?.sqrt())),
    gives("LOG", |c| Ok(c.floats(0)?.log())),
    gives("SIN", |c| Ok(c.floats(0)?.sin())),
    gives("COS", |c| Ok(c.floats(0)?.cos())),
    gives("EXP", |c| Ok(c.floats(0)?.exp())),
    gives("EXPM1", |c| Ok(c.floats(0)?.expm1())),
    gives("ABS", |c| Ok(c.floats(0)?.abs())),
    gives("SGN", |c| Ok(c.floats(0)?.sign())),
    gives("NEG", |c| Ok(-c.floats(0)?)),
    gives("STEP", |c| Ok(c.floats(0)?.gt(0.0))),
    gives("FLOOR", |c| Ok(c.floats(0)?.floor())),
    gives("CEIL", |c| Ok(c.floats(0)?.ceil())),
    gives("ROUND", |c| Ok(c.floats(0)?.round())),
    gives("TRUNC", |c| Ok(c.floats(0)?.trunc())),
    gives("RELU", |c| Ok(c.floats(0)?.relu())),
    gives("LEAKY_RELU", |c| Ok(c.floats(0)?.leaky_relu(c.float(0)))),
    gives("ELU", |c| Ok(c.floats(0)?.elu(1.0))),
    gives("TANH", |c| Ok(c.floats(0)?.tanh())),
    gives("SIGMOID", |c| Ok(c.floats(0)?.sigmoid())),
    gives("HARDSIGMOID", |c| Ok(c.floats(0)?.hardsigmoid())),
    gives("HARDSWISH", |c| Ok(c.floats(0)?.hardswish())),
    gives("SILU", |c| Ok(c.floats(0)?.silu())),
    gives("GELU", |c| Ok(c.floats(0)?.gelu())),
    gives("GELU_ERF", |c| Ok(c.floats(0)?.gelu_erf())),
    gives("GELU_QUICK", |c| Ok(quick_gelu(c.floats(0)?))),
    gives("SOFTPLUS", |c| Ok(c.floats(0)?.softplus())),
    gives("XIELU", |c| {
        // Unlike those of `Tensor::xielu`, these slopes have been through their softplus.
        let (x, [below, above, beta, eps]) = (c.floats(0)?, [1, 2, 3, 4].map(|at| c.float(at)));
        Ok(x.gt(0.0).select(x * x * above, (x.minimum(eps).expm1() - x) * below) + x * beta)
    }),
    gives("REGLU", |c| gated(c, |gate, up| gate.relu() * up)),
    gives("GEGLU", |c| gated(c, |gate, up| gate.gelu() * up)),
    gives("GEGLU_ERF", |c| gated(c, |gate, up| gate.gelu_erf() * up)),
    gives("GEGLU_QUICK", |c| gated(c, |gate, up| quick_gelu(gate) * up)),
    gives("SWIGLU", |c| gated(c, |gate, up| gate.silu() * up)),
    gives("SWIGLU_OAI", |c| gated(c, |gate, up| gate.swiglu_oai(up, c.float(2), c.float(3)))),
    gives("SWIGLU_CLAMP", |c| {
        let limit = c.float(3);
        gated(c, |gate, up| gate.minimum(limit).silu() * up.clamp(-limit, limit))
    }),
    gives("TIMESTEP_EMBEDDING", |c| {
        Ok(c.floats(0)?.timestep_embedding(c.shape[3], c.int(1) as f32))
    }),
];

fn second<'g>(c: &Call<'_, 'g>) -> Result<Tensor<'g>> {
    Ok(tiled(c.floats(1)?, c.shape))
}

fn quick_gelu(x: Tensor<'_>) -> Tensor<'_> {
    x * (x * 1.702).sigmoid()
}

/// Of two sources, or of the halves of one, which may be swapped.
fn gated<'g>(
    c: &Call<'_, 'g>,
    unit: impl Fn(Tensor<'g>, Tensor<'g>) -> Tensor<'g>,
) -> Result<Tensor<'g>> {
    let x = c.floats(0)?;
    if c.has(1) {
        return Ok(unit(x, c.floats(1)?));
    }
    let [first, second] = [0, c.shape[3]].map(|start| x.slice(3, start..start + c.shape[3]));
    Ok(if c.int(1) == 0 { unit(first, second) } else { unit(second, first) })
}
