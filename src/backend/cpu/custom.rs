//! Runs the CPU version that a custom op brought.

use super::call::Call;
use super::memory::{with_capacity, zeroed};
use super::view::View;
use crate::dtype::{DType, blocks};
use crate::error::{Error, Result};
use crate::graph::ir::Ir;
use crate::graph::prim::{Custom, Op};

/// Refuses a graph before it has run in part.
pub(super) fn check_all_have_cpu_versions(ir: &Ir) -> Result<()> {
    ir.nodes().try_for_each(|(_, node)| match &node.op {
        Op::Custom(custom) if custom.cpu.is_none() => Err(Error::Unsupported(format!(
            "{} at {} has no CPU version; give it one with `CustomOp::cpu`, or use a Vulkan device",
            custom.name, node.location
        ))),
        _ => Ok(()),
    })
}

fn widened(view: &View<'_>) -> Result<Vec<f64>> {
    let mut words: Vec<u32> = zeroed(view.shape.elements())?;
    view.read_words(0, &mut words);
    let mut values = with_capacity(words.len())?;
    values.extend(words.into_iter().map(|word| match view.dtype {
        DType::I32 => f64::from(word.cast_signed()),
        _ => f64::from(f32::from_bits(word)),
    }));
    Ok(values)
}

pub(super) fn custom(call: &Call<'_>, custom: &Custom, out: &mut [u8]) -> Result<()> {
    let compute = custom.cpu.as_ref().expect("checked when the program was made");
    let inputs = call.node.inputs.iter().map(|(role, _)| widened(&call.view(*role)));
    let inputs = inputs.collect::<Result<Vec<_>>>()?;
    let mut values: Vec<f64> = zeroed(call.node.output().shape.elements())?;
    compute(&inputs.iter().map(Vec::as_slice).collect::<Vec<_>>(), &mut values);

    if custom.dtype == DType::I32 {
        bytemuck::cast_slice_mut(out).iter_mut().zip(values).for_each(|(out, x)| *out = x as i32);
        return Ok(());
    }
    let mut floats = with_capacity(values.len())?;
    floats.extend(values.into_iter().map(|x| x as f32));
    blocks::encode(custom.dtype, &floats, out)
}
