//! Tensors that are there before a run starts.

use std::sync::Arc;

use super::cut::{Cut, Cutter};
use super::operands::Operands;
use super::primitive::{Fusion, Primitive, Results, gives};
use crate::dtype::{DType, Element, Shape, TensorInfo};
use crate::graph::grad::Backward;
use crate::graph::ir::{Operand, Value, ValueType};
use crate::graph::{Checked, Graph, Tensor, require};

/// A node without operands. Its type is declared.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Leaf {
    Input(Arc<str>),
    Weight(Arc<str>),
    /// A state tensor as the run finds it.
    State(Arc<str>),
    Constant(Arc<[u8]>),
    /// `I32` values 0, 1, 2 and so on. They take no device memory.
    Iota,
}

impl Leaf {
    /// Such a leaf stays in a graph even if nothing reads it, because the host may name it.
    pub fn is_set_by_host(&self) -> bool {
        matches!(self, Self::Input(_) | Self::State(_))
    }

    /// The name by which the host knows the tensor.
    pub fn tensor_name(&self) -> Option<&Arc<str>> {
        match self {
            Self::Input(name) | Self::Weight(name) | Self::State(name) => Some(name),
            Self::Constant(_) | Self::Iota => None,
        }
    }
}

impl Primitive for Leaf {
    fn name(&self) -> &'static str {
        match self {
            Self::Input(_) => "input",
            Self::Weight(_) => "weight",
            Self::State(_) => "state",
            Self::Constant(_) => "constant",
            Self::Iota => "iota",
        }
    }

    fn results(&self, operands: &mut Operands<'_>) -> Checked<Results> {
        let ValueType { dtype, shape } = operands.declared()?;
        match self {
            Self::Input(_) | Self::Weight(_) | Self::State(_) => gives(*dtype, shape),
            Self::Constant(bytes) => {
                require!(!dtype.is_quantized(), "a constant cannot be {dtype}");
                let count = bytes.len() / dtype.block_bytes();
                require!(count == shape.elements(), "{count} values for {shape}");
                gives(*dtype, shape)
            }
            Self::Iota => {
                let len = shape.elements();
                require!(i32::try_from(len).is_ok(), "{len} does not fit in I32");
                gives(DType::I32, [len])
            }
        }
    }

    fn cuts(&self, _: Cutter<'_>) -> Vec<Cut> {
        Vec::new()
    }

    fn fusion(&self) -> Fusion {
        Fusion::None
    }

    fn gradient(&self, _: &mut Backward<'_, '_>) -> Checked<()> {
        Ok(())
    }
}

impl Graph {
    /// A tensor that the host sets before each run.
    #[track_caller]
    pub fn input(&self, name: &str, dtype: DType, shape: impl Into<Shape>) -> Tensor<'_> {
        self.named_leaf(Leaf::Input, name, ValueType::new(dtype, shape)).unpacked()
    }

    /// An immutable tensor, found by name in the `Weights` that the graph is compiled with.
    ///
    /// Pass `weights.info(name)?` or a [`TensorInfo`] of your own.
    #[track_caller]
    pub fn weight(&self, info: &TensorInfo) -> Tensor<'_> {
        self.named_leaf(Leaf::Weight, &info.name, ValueType::new(info.dtype, &info.shape))
            .unpacked()
    }

    /// A tensor that keeps its contents between runs, found by name in the program's `State`.
    ///
    /// [`Tensor::assign`] and [`Tensor::set_rows`] write it. An op that reads it, through any
    /// view, sees exactly the writes that were built before that op.
    #[track_caller]
    pub fn state(&self, name: &str, dtype: DType, shape: impl Into<Shape>) -> Tensor<'_> {
        self.named_leaf(Leaf::State, name, ValueType::new(dtype, shape))
    }

    /// A tensor whose values are part of the graph. Large ones belong in `Weights`.
    #[track_caller]
    pub fn constant<T: Element>(&self, values: &[T], shape: impl Into<Shape>) -> Tensor<'_> {
        let leaf = Leaf::Constant(bytemuck::cast_slice(values).into());
        let of = ValueType::new(T::DTYPE, shape);
        self.build("constant", |at| self.add_as(leaf, Vec::new(), of, at)).unpacked()
    }

    /// The `I32` vector `0, 1, ..., len - 1`.
    #[track_caller]
    pub fn arange(&self, len: usize) -> Tensor<'_> {
        let of = ValueType::new(DType::I32, [len]);
        self.build("arange", |at| self.add_as(Leaf::Iota, Vec::new(), of, at))
    }

    #[track_caller]
    fn named_leaf(&self, kind: fn(Arc<str>) -> Leaf, name: &str, of: ValueType) -> Tensor<'_> {
        let leaf = kind(name.into());
        self.build(leaf.name(), |at| {
            let known = self.builder.borrow().named_leaves.get(&leaf).copied();
            if let Some(id) = known {
                let first = self.builder.borrow().ir[id].info(name);
                let info = TensorInfo::new(name, of.dtype, &of.shape);
                require!(first == info, "{info} was declared before as {first}");
                return Ok(Operand::whole(Value::first(id), &of));
            }
            let added = self.add_as(leaf.clone(), Vec::new(), of, at);
            let operand = added.map_err(|message| format!("{name:?}: {message}"))?;
            self.builder.borrow_mut().named_leaves.insert(leaf, operand.value.node);
            Ok(operand)
        })
    }
}
