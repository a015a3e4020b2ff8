//! Tensors that are made from a shape: constants, ranges and random numbers.

use super::{Op, Run, op, row};
use crate::onnx::array::{Array, Type};
use crate::onnx::call::{Call, Outputs, known, to_shape, typed};
use crate::onnx::ensure;
use crate::onnx::value::Value;
use crate::{Error, Shape};

/// A longer range is refused, since the host makes it.
const MAX_RANGE_LEN: usize = 1 << 26;

const NORMAL: &str = "shape:ints dtype:int seed:float mean=0.0 scale=1.0";
const UNIFORM: &str = "shape:ints dtype:int seed:float low=0.0 high=1.0";

pub(super) const OPS: &[Op] = &[
    // Opening the file makes a valid one a constant.
    op(
        "Constant",
        0,
        "value:tensor value_int:int value_ints:ints value_float:float value_floats:floats",
        |_| Err(Error::Invalid("it must have exactly one output".into())),
    ),
    op("ConstantOfShape", 1, "value:tensor", filled).on_host(&[0]),
    op("EyeLike", 1, "dtype:int k=0", |c| {
        let [rows, columns] = c.dims(0)?;
        let diagonal = c.int("k")?.clamp(i32::MIN.into(), i32::MAX.into()) as i32;
        let offsets = c.g.arange(columns) - c.g.arange(rows).unsqueeze(1);
        typed(offsets.equals(diagonal).select(1, 0), c.kind_named("dtype")?)
    })
    .unread(&[0]),
    op("Range", 3, "stash_type=1", range).on_host(&[0, 1, 2]),
    row("RandomNormal", 0, NORMAL, Run::Unfolded(random)),
    row("RandomNormalLike", 1, NORMAL, Run::Unfolded(random)),
    row("RandomUniform", 0, UNIFORM, Run::Unfolded(random)),
    row("RandomUniformLike", 1, UNIFORM, Run::Unfolded(random)),
    row(
        "Bernoulli",
        1,
        "dtype:int seed:float",
        Run::Unfolded(|c| {
            let shape = Shape::from(c.shape(0)?);
            let draws = c.builder.seed(shape.elements()).rand_uniform(shape);
            typed(draws.lt(c.floats(0)?).select(1, 0), c.kind_named("dtype")?)
        }),
    ),
];

fn filled<'g>(c: &Call<'_, 'g>) -> Outputs<'g> {
    let value =
        c.tensor("value").cloned().unwrap_or_else(|_| Array::from_ints(Type::F32, [], &[0]));
    ensure!(value.len() == 1, "its value is {}", value.shape);
    let scalar = c.builder.tensor(&Value::known(value.reshaped([])))?;
    typed(scalar.broadcast_to(to_shape(&c.array(0)?.ints())?), value.kind)
}

fn range<'g>(c: &Call<'_, 'g>) -> Outputs<'g> {
    let (kind, [start, limit, step]) = (c.kind(0)?, [c.scalar(0)?, c.scalar(1)?, c.scalar(2)?]);
    let reals = [c.array(0)?.floats()[0], c.array(1)?.floats()[0], c.array(2)?.floats()[0]];
    ensure!(reals[2] != 0.0, "its step is 0");
    let len = match kind.is_float() {
        true => ((reals[1] - reals[0]) / reals[2]).ceil() as i128,
        false => {
            let span = (i128::from(limit) - i128::from(start)) * i128::from(step.signum());
            (span - 1).div_euclid(step.unsigned_abs().max(1).into()) + 1
        }
    };
    ensure!(len <= MAX_RANGE_LEN as i128, "it has more than {MAX_RANGE_LEN} elements");
    let (places, shape) = (0..len.max(0) as i64, [len.max(0) as usize]);
    known(if kind.is_float() {
        Array::from_floats(
            kind,
            shape,
            &Vec::from_iter(places.map(|i| reals[0] + i as f64 * reals[2])),
        )
    } else {
        let values = places.map(|i| start.wrapping_add(i.wrapping_mul(step)));
        Array::from_ints(kind, shape, &Vec::from_iter(values))
    })
}

fn random<'g>(c: &Call<'_, 'g>) -> Outputs<'g> {
    let shape = if c.has(0) { c.shape(0)?.into() } else { to_shape(c.int_list("shape")?)? };
    let kind = if c.has(0) {
        c.kind_named("dtype")?
    } else {
        Type::numbered(c.int("dtype").unwrap_or(1))?
    };
    let seed = c.builder.seed(shape.elements());
    let draws = match (c.float("low"), c.float("high")) {
        (Ok(low), Ok(high)) => seed.rand_uniform(shape) * (high - low) + low,
        _ => seed.randn(shape) * c.float("scale")? + c.float("mean")?,
    };
    typed(draws, kind)
}
