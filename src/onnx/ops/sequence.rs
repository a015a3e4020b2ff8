//! Lists of tensors. They exist only while a stage is built.

use super::shape::{even_sizes, split};
use super::{ANY, Op, Run, Translate, row};
use crate::onnx::array::Array;
use crate::onnx::call::{Call, Outputs, axis, concat, known, typed};
use crate::onnx::ensure;
use crate::onnx::value::{Place, Value};
use crate::{Error, Result};

/// The most tensors that one is split into.
const MAX_PARTS: usize = 1 << 16;

const fn op(name: &'static str, inputs: usize, attributes: &'static str, run: Translate) -> Op {
    row(name, inputs, attributes, Run::Unfolded(run))
}

pub(super) const OPS: &[Op] = &[
    op("SequenceEmpty", 0, "dtype=1", |_| list(Vec::new())),
    op("SequenceConstruct", ANY, "", |c| list(c.values.iter().flatten().cloned().collect())),
    op("SequenceLength", 1, "", |c| known(Array::list([items(c)?.len()]).reshaped([]))),
    op("SequenceAt", 2, "", |c| Ok(vec![items(c)?.remove(position(c, 1, 0)?)])).on_host(&[1]),
    op("SequenceInsert", 3, "", |c| {
        let mut items = items(c)?;
        items.insert(position(c, 2, 1)?, c.value(1)?.clone());
        list(items)
    })
    .on_host(&[2]),
    op("SequenceErase", 2, "", |c| {
        let mut items = items(c)?;
        items.remove(position(c, 1, 0)?);
        list(items)
    })
    .on_host(&[1]),
    op("SplitToSequence", 2, "axis=0 keepdims=1", split_to_sequence).on_host(&[1]),
    op("ConcatFromSequence", 1, "axis:int new_axis=0", |c| {
        let (items, adds_axis) = (items(c)?, c.flag("new_axis")?);
        ensure!(!items.is_empty(), "its sequence is empty");
        let at = axis(c.int("axis")?, items[0].shape.len() + usize::from(adds_axis))?;
        let part = |item| {
            c.builder.tensor(item).map(|it| if adds_axis { it.unsqueeze(at as isize) } else { it })
        };
        typed(concat(c.g, &items.iter().map(part).collect::<Result<Vec<_>>>()?, at), items[0].kind)
    }),
];

fn list(items: Vec<Value<'_>>) -> Outputs<'_> {
    let is_flat = items.iter().all(|item| !matches!(item.place, Place::Sequence(_)));
    ensure!(is_flat, "a sequence holds only tensors");
    Ok(vec![Value::sequence(items)])
}

fn items<'g>(c: &Call<'_, 'g>) -> Result<Vec<Value<'g>>> {
    match &c.value(0)?.place {
        Place::Sequence(items) => Ok(items.to_vec()),
        _ => Err(Error::Invalid("a tensor is given for a sequence".into())),
    }
}

/// A place in the sequence, or up to `beyond` past its last item. The last is the default.
fn position(c: &Call<'_, '_>, input: usize, beyond: i64) -> Result<usize> {
    let len = items(c)?.len() as i64;
    let given = if c.has(input) { c.scalar(input)? } else { len + beyond - 1 };
    ensure!((-len..len + beyond).contains(&given), "{given} is outside a sequence of {len}");
    Ok(if given < 0 { given + len } else { given } as usize)
}

fn split_to_sequence<'g>(c: &Call<'_, 'g>) -> Outputs<'g> {
    let at = c.axis()?;
    let len = c.shape(0)?[at];
    if c.has(1) && !c.shape(1)?.is_empty() {
        return list(split(c, at, &c.array(1)?.ints())?);
    }
    let size = if c.has(1) { c.scalar(1)? } else { 1 };
    ensure!(
        size > 0 && len.div_ceil(size as usize) <= MAX_PARTS,
        "it cannot cut {len} into parts of {size}"
    );
    let parts = split(c, at, &even_sizes(len, size as usize, len.div_ceil(size as usize)))?;
    if c.has(1) || c.flag("keepdims")? {
        return list(parts);
    }
    list(
        parts
            .iter()
            .map(|it| c.like(c.builder.tensor(it)?.squeeze(at as isize)))
            .collect::<Result<_>>()?,
    )
}
