//! A value of the model while a stage is being built.

use std::rc::Rc;

use super::array::{Array, Type};
use crate::{DType, Shape, Tensor};

/// Numbers a value of a run. In the main graph it is the value's slot, and each pass through a
/// subgraph gets new ones.
pub(super) type Id = usize;

#[derive(Clone)]
pub(super) struct Value<'g> {
    pub kind: Type,
    pub shape: Shape,
    pub place: Place<'g>,
}

#[derive(Clone)]
pub(super) enum Place<'g> {
    /// It is the same whenever this stage runs.
    Known(Array),
    /// The host has it before the stage runs, under this id, but it differs from run to run.
    Fed(Id, Array),
    /// The device computes it.
    Traced(Tensor<'g>),
    /// Only its type and shape may be used.
    Opaque,
    /// A list of tensors. Its own type and shape mean nothing.
    Sequence(Rc<[Value<'g>]>),
}

impl<'g> Value<'g> {
    pub fn known(array: Array) -> Self {
        Self { kind: array.kind, shape: array.shape.clone(), place: Place::Known(array) }
    }

    pub fn fed(id: Id, array: &Array) -> Self {
        Self { kind: array.kind, shape: array.shape.clone(), place: Place::Fed(id, array.clone()) }
    }

    /// Floats stay as precise as they were computed. Integers are held as `I32`, and only `I64` may
    /// also be held as that.
    pub fn traced(tensor: Tensor<'g>, kind: Type) -> Self {
        let dtype = match (kind, tensor.dtype()) {
            (Type::Bool, _) => DType::Bool,
            (_, held) if kind.is_float() && (held.is_float() || held.is_quantized()) => held,
            _ if kind.is_float() => DType::F32,
            (Type::I64, held) if held.is_float() || held == DType::I64 => DType::I64,
            _ => DType::I32,
        };
        Self { kind, shape: tensor.shape(), place: Place::Traced(held_as(tensor, dtype)) }
    }

    pub fn sequence(items: impl IntoIterator<Item = Self>) -> Self {
        let place = Place::Sequence(items.into_iter().collect());
        Self { kind: Type::F32, shape: Shape::default(), place }
    }

    pub fn array(&self) -> Option<&Array> {
        if let Place::Known(array) = &self.place { Some(array) } else { None }
    }

    /// Its one element, if it is known.
    pub fn scalar(&self) -> Option<f64> {
        self.array().filter(|array| array.len() == 1).map(|array| array.floats()[0])
    }
}

/// Adds no op if the tensor has that type.
pub(super) fn held_as(tensor: Tensor<'_>, dtype: DType) -> Tensor<'_> {
    if tensor.dtype() == dtype { tensor } else { tensor.cast(dtype) }
}
