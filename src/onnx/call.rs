//! A node with its inputs, as an operator's translation sees it.

use std::ops::Deref;

use super::array::{Array, Type, check_shape};
use super::builder::Builder;
use super::ensure;
use super::node::Node;
use super::value::{Value, held_as};
use crate::{DType, Error, Graph, Result, Shape, Tensor};

/// A node's outputs, from the first on. Those after the last wanted one may be left out.
pub(super) type Outputs<'g> = Result<Vec<Value<'g>>>;

/// No count that an attribute states is larger, so products of three do not overflow.
const MAX_COUNT: usize = 1 << 20;

/// It dereferences to its node, which has the attributes.
pub(super) struct Call<'a, 'g> {
    pub g: &'g Graph,
    pub builder: &'a Builder<'g>,
    pub node: &'a Node,
    pub values: &'a [Option<Value<'g>>],
}

impl Deref for Call<'_, '_> {
    type Target = Node;

    fn deref(&self) -> &Node {
        self.node
    }
}

impl<'a, 'g> Call<'a, 'g> {
    pub fn has(&self, input: usize) -> bool {
        self.values.get(input).is_some_and(Option::is_some)
    }

    pub fn value(&self, input: usize) -> Result<&'a Value<'g>> {
        let value = self.values.get(input).and_then(Option::as_ref);
        value.ok_or_else(|| Error::Invalid(format!("input {} is missing", input + 1)))
    }

    pub fn kind(&self, input: usize) -> Result<Type> {
        Ok(self.value(input)?.kind)
    }

    pub fn shape(&self, input: usize) -> Result<&'a [usize]> {
        Ok(&self.value(input)?.shape)
    }

    /// The shape of an input that must have this many axes.
    pub fn dims<const RANK: usize>(&self, input: usize) -> Result<[usize; RANK]> {
        let shape = &self.value(input)?.shape;
        let wrong =
            |_| Error::Invalid(format!("input {} is {shape}, not of {RANK} axes", input + 1));
        shape[..].try_into().map_err(wrong)
    }

    pub fn input(&self, input: usize) -> Result<Tensor<'g>> {
        self.builder.tensor(self.value(input)?)
    }

    pub fn optional(&self, input: usize) -> Result<Option<Tensor<'g>>> {
        self.has(input).then(|| self.input(input)).transpose()
    }

    /// An input in the type that arithmetic on it needs.
    pub fn wide(&self, input: usize) -> Result<Tensor<'g>> {
        let tensor = self.input(input)?;
        Ok(if self.kind(input)? == Type::I64 { held_as(tensor, DType::I64) } else { tensor })
    }

    /// An input that must be floats, as `F32`.
    pub fn floats(&self, input: usize) -> Result<Tensor<'g>> {
        self.require_floats(input)?;
        Ok(held_as(self.input(input)?, DType::F32))
    }

    pub fn require_floats(&self, input: usize) -> Result<()> {
        match self.kind(input)? {
            kind if kind.is_float() => Ok(()),
            kind => super::refuse!("the type {kind:?} for input {}", input + 1),
        }
    }

    /// An input that the table of operators says the host needs.
    pub fn array(&self, input: usize) -> Result<&'a Array> {
        let unknown = || Error::Internal(format!("input {input} of {} is not known", self.op));
        self.value(input)?.array().ok_or_else(unknown)
    }

    /// The one element of such an input.
    pub fn scalar(&self, input: usize) -> Result<i64> {
        let array = self.array(input)?;
        ensure!(array.len() == 1, "input {} is {}, and not a scalar", input + 1, array.shape);
        Ok(array.ints()[0])
    }

    /// A list that older opsets have as an attribute, and newer ones as an input.
    pub fn list(&self, name: &str, input: usize) -> Result<Option<Vec<i64>>> {
        match self.has(input) {
            true => Ok(Some(self.array(input)?.ints())),
            false => Ok(self.int_list(name).ok().map(<[i64]>::to_vec)),
        }
    }

    /// An attribute that is at least 1.
    pub fn count(&self, name: &str) -> Result<usize> {
        let count = self.int(name)?;
        ensure!((1..=MAX_COUNT as i64).contains(&count), "{name} is {count}");
        Ok(count as usize)
    }

    /// An attribute with `len` numbers of at least `least`, which is also their default.
    pub fn counts(&self, name: &str, len: usize, least: usize) -> Result<Vec<usize>> {
        let Ok(counts) = self.int_list(name) else { return Ok(vec![least; len]) };
        let is_valid = |count| (least as i64..=MAX_COUNT as i64).contains(count);
        ensure!(counts.len() == len && counts.iter().all(is_valid), "{name} is {counts:?}");
        Ok(counts.iter().map(|&count| count as usize).collect())
    }

    /// The attribute `axis`, of the first input.
    pub fn axis(&self) -> Result<usize> {
        axis(self.int("axis")?, self.shape(0)?.len())
    }

    /// A type that an attribute names, or else that of the first input.
    pub fn kind_named(&self, name: &str) -> Result<Type> {
        self.int(name).map_or_else(|_| self.kind(0), Type::numbered)
    }

    /// A result of the first input's type.
    pub fn like(&self, tensor: Tensor<'g>) -> Result<Value<'g>> {
        Ok(Value::traced(tensor, self.kind(0)?))
    }

    /// The only output, of the first input's type.
    pub fn one(&self, tensor: Tensor<'g>) -> Outputs<'g> {
        Ok(vec![self.like(tensor)?])
    }

    /// Likewise for the result of arithmetic, which wraps in a small integer type.
    pub fn number(&self, tensor: Tensor<'g>) -> Outputs<'g> {
        self.one(wrapped(tensor, self.kind(0)?))
    }

    /// The first input under another shape. Known values are not copied.
    pub fn reshaped(&self, shape: Shape) -> Outputs<'g> {
        let value = self.value(0)?;
        check_shape(&shape)?;
        ensure!(shape.elements() == value.shape.elements(), "{} cannot be {shape}", value.shape);
        match value.array() {
            Some(array) => known(array.reshaped(shape)),
            None => self.one(self.input(0)?.reshape(shape)),
        }
    }
}

/// The only output.
pub(super) fn typed(tensor: Tensor<'_>, kind: Type) -> Outputs<'_> {
    Ok(vec![Value::traced(tensor, kind)])
}

pub(super) fn known<'g>(array: Array) -> Outputs<'g> {
    Ok(vec![Value::known(array)])
}

/// Counts an axis from the front.
pub(super) fn axis(axis: i64, rank: usize) -> Result<usize> {
    let rank = rank as i64;
    ensure!((-rank..rank).contains(&axis), "there is no axis {axis} among {rank}");
    Ok(axis.rem_euclid(rank) as usize)
}

/// Likewise for several, of which none may repeat.
pub(super) fn axes(list: &[i64], rank: usize) -> Result<Vec<usize>> {
    let axes = list.iter().map(|&at| axis(at, rank)).collect::<Result<Vec<_>>>()?;
    let repeats = (0..rank).any(|axis| axes.iter().filter(|&&at| at == axis).count() > 1);
    ensure!(!repeats, "the axes {list:?} name one twice");
    Ok(axes)
}

/// The shape that a list of integers states.
pub(super) fn to_shape(extents: &[i64]) -> Result<Shape> {
    let shape = extents.iter().map(|&extent| usize::try_from(extent).ok()).collect::<Option<_>>();
    let shape =
        shape.ok_or_else(|| Error::Invalid(format!("an extent of {extents:?} is negative")))?;
    check_shape(&shape)?;
    Ok(shape)
}

/// Brings integers into the range of a small type.
pub(super) fn wrapped(tensor: Tensor<'_>, kind: Type) -> Tensor<'_> {
    let Some((low, high)) = kind.small_range().map(|it| it.into_inner()) else { return tensor };
    (tensor - low).remainder(high - low + 1) + low
}

/// Tensors of one ONNX type in one `DType`, as copying ops need them.
pub(super) fn held_alike<'g>(tensors: &[Tensor<'g>]) -> Vec<Tensor<'g>> {
    let wider = |a: DType, b: DType| match a {
        _ if a == b => a,
        DType::I32 | DType::I64 => DType::I64,
        _ => DType::F32,
    };
    let dtype = tensors.iter().map(|tensor| tensor.dtype()).reduce(wider).unwrap_or(DType::F32);
    tensors.iter().map(|&tensor| held_as(tensor, dtype)).collect()
}

/// Joins tensors of one ONNX type.
pub(super) fn concat<'g>(g: &'g Graph, parts: &[Tensor<'g>], axis: usize) -> Tensor<'g> {
    g.concat(&held_alike(parts), axis as isize)
}
