//! Evaluates an expression a tile at a time, with one register of that size for each step.

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use half::{bf16, f16};
use rayon::slice::ParallelSliceMut;
use smallvec::{SmallVec, smallvec};

use super::call::Call;
use super::view::View;
use super::{fast, parallel};
use crate::dtype::{DType, blocks};
use crate::error::Result;
use crate::graph::expr::{Expr, Step, StepId};
use crate::graph::func::{Definition, Func};
use crate::graph::ir::Role;
use crate::options::Precision;

/// Whole blocks of every type.
const TILE: usize = 1024;

pub(super) fn map(
    call: &Call<'_>,
    expr: &Expr,
    precision: Precision,
    out: &mut [u8],
) -> Result<()> {
    let output = call.node.output();
    let args: SmallVec<[View<'_>; 3]> =
        (0..=u8::MAX).map_while(|arg| call.optional(Role::Arg(arg))).collect();
    let is_int = expr.integer_steps(
        |leaf| matches!(leaf, Step::Arg(arg) if args[usize::from(*arg)].dtype.is_integer()),
    );
    let (dtype, elements) = (output.dtype, output.shape.elements());
    let tiles = out.par_chunks_mut(dtype.bytes(TILE));
    let scratch_len = expr.steps.len() * TILE.min(elements);
    parallel::for_each(tiles, TILE / 2, scratch_len, |tile, out, registers: &mut [u32]| {
        let len = TILE.min(elements - tile * TILE);
        let is_stored_as_it_is = matches!(dtype, DType::F32 | DType::I32);
        // Arguments that need no conversion are not copied, and neither is such a result.
        let mut in_place: SmallVec<[Option<&[u32]>; 8]> = smallvec![None; expr.steps.len()];
        for (id, step) in expr.steps.iter().enumerate() {
            let is_result = is_stored_as_it_is && id == usize::from(expr.last());
            if let (Step::Arg(arg), false) = (step, is_result) {
                in_place[id] = args[usize::from(*arg)].words_in_place(tile * TILE, len);
            }
            let (earlier, rest) = registers.split_at_mut(id * len);
            let register = |id: StepId| {
                in_place[usize::from(id)].unwrap_or(&earlier[usize::from(id) * len..][..len])
            };
            let value = if is_result { cast_slice_mut(out) } else { &mut rest[..len] };
            match step {
                Step::Arg(_) if in_place[id].is_some() => {}
                Step::Arg(arg) => args[usize::from(*arg)].read_words(tile * TILE, value),
                Step::Float(number) => value.fill(number.get().to_bits()),
                Step::Int(number) => value.fill(number.cast_unsigned()),
                Step::Cast(to, x) => cast(register(*x), is_int[usize::from(*x)], *to, value),
                Step::Apply(func, of) => {
                    let operands = [0, 1, 2, 3].map(|i| register(*of.get(i).unwrap_or(&of[0])));
                    apply(*func, is_int[id], precision, operands, value);
                }
                Step::Result(_) | Step::Lookup { .. } | Step::Total { .. } | Step::Store { .. } => {
                    unreachable!("only fusion makes {step:?}")
                }
            }
        }
        let last = usize::from(expr.last());
        let value = in_place[last].unwrap_or(&registers[last * len..][..len]);
        match dtype {
            DType::F32 | DType::I32 => {}
            DType::Bool => {
                out.iter_mut().zip(value).for_each(|(flag, &x)| *flag = u8::from(x != 0))
            }
            DType::U8 => {
                let saturated = value.iter().map(|x| x.cast_signed().clamp(0, 255) as u8);
                out.iter_mut().zip(saturated).for_each(|(byte, x)| *byte = x);
            }
            _ => blocks::encode(dtype, cast_slice(value), out)?,
        }
        Ok(())
    })
}

fn cast(from: &[u32], is_int: bool, to: DType, out: &mut [u32]) {
    for (out, &bits) in out.iter_mut().zip(from) {
        let x = if is_int { bits.cast_signed() as f32 } else { f32::from_bits(bits) };
        *out = match to {
            DType::I32 if is_int => bits,
            DType::I32 => (x as i32).cast_unsigned(),
            DType::F16 => f16::from_f32(x).to_f32().to_bits(),
            DType::BF16 => bf16::from_f32(x).to_f32().to_bits(),
            _ => x.to_bits(),
        };
    }
}

fn apply(func: Func, is_int: bool, precision: Precision, operands: [&[u32]; 4], out: &mut [u32]) {
    #[inline(always)]
    fn each<T: Pod>(definition: Option<Definition<T>>, operands: [&[u32]; 4], out: &mut [u32]) {
        let Definition { value, .. } = definition.expect("the steps' types were checked");
        let [x, y, z, w] = operands.map(|words| &cast_slice::<u32, T>(words)[..out.len()]);
        for (i, out) in cast_slice_mut(out).iter_mut().enumerate() {
            *out = value([x[i], y[i], z[i], w[i]]);
        }
    }

    // Naming the commonest functions lets the compiler inline and vectorize them.
    macro_rules! naming {
        ($($name:ident)*) => {
            match func {
                $(Func::$name => each(Func::$name.on_floats(), operands, out),)*
                _ => each(func.on_floats(), operands, out),
            }
        };
    }

    if is_int {
        each(func.on_ints(), operands, out);
    } else if precision != Precision::Exact && fast::has_vector_form(func) {
        out.copy_from_slice(operands[0]);
        fast::apply(func, cast_slice_mut(out));
    } else {
        naming!(Add Sub Mul Div Min Max Select Neg Relu);
    }
}

/// Replaces each value by its exponential.
pub(super) fn exponentiate(values: &mut [f32], precision: Precision) {
    match precision {
        Precision::Exact => values.iter_mut().for_each(|x| *x = x.exp()),
        Precision::MatchWeights => fast::apply(Func::Exp, values),
    }
}
