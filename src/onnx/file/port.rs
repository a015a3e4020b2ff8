//! What a model declares of its inputs and outputs.

use std::fmt;

use super::proto;
use crate::onnx::array::Type;
use crate::onnx::refuse;
use crate::{DType, Result};

/// An input or an output of a model.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Port {
    /// The name by which it is set or read.
    pub name: String,
    /// Its element type.
    pub dtype: DType,
    /// Its axes, if the file gives them.
    pub shape: Option<Vec<Dimension>>,
    pub(in crate::onnx) kind: Type,
}

/// The extent of one axis of a [`Port`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Dimension {
    /// It is always this.
    Fixed(usize),
    /// It may differ from run to run. The name, such as `batch_size`, may be empty.
    Symbolic(String),
}

impl Port {
    pub(super) fn new(info: &proto::ValueInfo) -> Result<Self> {
        let name = &info.name;
        let Some(tensor) = info.kind.as_ref().and_then(|kind| kind.tensor.as_ref()) else {
            refuse!("the input or output {name:?} is not declared as a tensor, which");
        };
        let kind = Type::numbered(tensor.kind.into())?;
        if matches!(kind, Type::F64 | Type::U4 | Type::I4 | Type::U16 | Type::I16) {
            refuse!("the type {kind:?} of the input or output {name:?}");
        }
        // Some exporters write -1 for any extent.
        let dimension = |it: &proto::Dimension| match it.extent.map(usize::try_from) {
            Some(Ok(extent)) => Dimension::Fixed(extent),
            _ => Dimension::Symbolic(it.name.clone()),
        };
        let shape = tensor.shape.as_ref().map(|it| it.dimensions.iter().map(dimension).collect());
        Ok(Self { name: name.clone(), dtype: kind.dtype(), shape, kind })
    }

    /// Whether a tensor of this shape fits.
    pub(in crate::onnx) fn accepts(&self, extents: &[usize]) -> bool {
        let fits = |(axis, &extent)| !matches!(axis, &Dimension::Fixed(fixed) if fixed != extent);
        (self.shape.as_ref())
            .is_none_or(|axes| axes.len() == extents.len() && axes.iter().zip(extents).all(fits))
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let extent = |axis: &Dimension| match axis {
            Dimension::Fixed(extent) => extent.to_string(),
            Dimension::Symbolic(name) if name.is_empty() => "?".to_owned(),
            Dimension::Symbolic(name) => name.escape_debug().to_string(),
        };
        let axes =
            self.shape.as_ref().map(|axes| Vec::from_iter(axes.iter().map(extent)).join(", "));
        write!(f, "{:?} {} ({})", self.name, self.dtype, axes.as_deref().unwrap_or("..."))
    }
}
