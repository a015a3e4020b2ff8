//! Values, and the views through which nodes read them. Views are not nodes.

use std::fmt;

use crate::dtype::{DType, Shape, check_storable};
use crate::graph::layout::Layout;
use crate::graph::{Checked, require};

/// A node's index in its graph. It stays the same when other nodes are removed.
pub(crate) type NodeId = usize;

/// One output of a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct Value {
    pub node: NodeId,
    pub output: u8,
}

impl Value {
    /// In a fused graph: `I32` elements that are their own positions in memory.
    pub const POSITIONS: Self = Self { node: NodeId::MAX, output: 0 };
    /// In a fused graph: what the reader's own prologue computes.
    pub const PROLOGUE: Self = Self { node: NodeId::MAX, output: 1 };

    pub fn first(node: NodeId) -> Self {
        Self { node, output: 0 }
    }

    /// Whether a node gives it: it is neither of the two above.
    pub fn has_node(self) -> bool {
        self.node != NodeId::MAX
    }
}

/// The type of a value, which is stored contiguously.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ValueType {
    pub dtype: DType,
    pub shape: Shape,
}

impl ValueType {
    pub fn new(dtype: DType, shape: impl Into<Shape>) -> Self {
        Self { dtype, shape: shape.into() }
    }

    pub fn check(&self) -> Checked<()> {
        let dtype = self.dtype;
        require!(
            dtype.is_float() || dtype.is_encoded() || dtype.is_integer(),
            "graphs do not compute on {dtype}, only on F32, F16, BF16, I8, U8, I32, I64, Bool \
             and quantized types"
        );
        check_storable(dtype, &self.shape)
    }
}

impl fmt::Display for ValueType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.dtype, self.shape)
    }
}

/// A view of a value, in that value's type or as the [`words`](Self::words) of `I64`. A view of
/// quantized data always consists of whole rows.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Operand {
    pub value: Value,
    pub dtype: DType,
    pub layout: Layout,
}

impl Operand {
    #[inline]
    pub fn whole(value: Value, of: &ValueType) -> Self {
        Self { value, dtype: of.dtype, layout: Layout::contiguous(&of.shape) }
    }

    pub fn shape(&self) -> &Shape {
        &self.layout.shape
    }

    pub fn with_layout(&self, layout: Layout) -> Self {
        Self { value: self.value, dtype: self.dtype, layout }
    }

    /// `I32` views of the low and the high words of an `I64` view.
    pub fn words(&self) -> [Self; 2] {
        [0, 1].map(|word| {
            let axes = self.layout.axes().map(|(extent, stride)| (extent, 2 * stride));
            let layout = Layout::from_axes(axes, 2 * self.layout.offset + word);
            Self { value: self.value, dtype: DType::I32, layout }
        })
    }

    /// Its type and shape, for a message.
    pub fn describe(&self) -> String {
        format!("{} {}", self.dtype, self.shape())
    }

    pub fn floats(self, what: &str) -> Checked<Self> {
        require!(self.dtype.is_float(), "{what} must be a float type, not {}", self.describe());
        Ok(self)
    }

    pub fn integers(self, what: &str) -> Checked<Self> {
        require!(self.dtype == DType::I32, "{what} must be I32, not {}", self.describe());
        Ok(self)
    }

    pub fn extents<const RANK: usize>(&self, what: &str) -> Checked<[usize; RANK]> {
        <[usize; RANK]>::try_from(&self.shape()[..])
            .map_err(|_| format!("{what} must have {RANK} axes, not the shape {}", self.shape()))
    }

    pub fn broadcast(&self, shape: &Shape) -> Checked<Self> {
        if self.shape() == shape {
            return Ok(self.clone());
        }
        let layout = self.layout.broadcast_to(shape);
        self.viewed(layout.ok_or_else(|| format!("cannot broadcast {} to {shape}", self.shape()))?)
    }

    /// Another view of the same value.
    pub fn viewed(&self, layout: Layout) -> Checked<Self> {
        let keeps_rows = layout.shape.last() == self.shape().last()
            && (layout.is_empty() || layout.strides.last() == Some(&1));
        require!(
            keeps_rows || !self.dtype.is_quantized(),
            "a view of {} must keep its rows whole, but has the shape {}; cast it to F32 first",
            self.describe(),
            layout.shape
        );
        check_storable(self.dtype, &layout.shape)?;
        Ok(self.with_layout(layout))
    }

    /// Checks that this is a view of a value of that type, and stays inside it.
    pub fn check_view(&self, of: &ValueType) -> Checked<()> {
        let layout @ Layout { shape, strides, offset } = &self.layout;
        let is_words = (self.dtype, of.dtype) == (DType::I32, DType::I64);
        require!(self.dtype == of.dtype || is_words, "it reads {} as {}", of.dtype, self.dtype);
        check_storable(of.dtype, shape)?;
        require!(
            strides.len() == shape.len() && *layout == Layout::from_axes(layout.axes(), *offset),
            "the strides {strides:?} do not fit {shape}"
        );
        if layout.is_empty() {
            return Ok(());
        }
        let reaches = layout.axes().map(|(extent, stride)| (extent - 1).saturating_mul(stride));
        let last = reaches.fold(*offset, usize::saturating_add) >> u8::from(is_words);
        require!(last < of.shape.elements(), "its view reaches element {last} of {}", of.shape);
        if of.dtype.is_quantized() {
            let row_len = of.shape.row_len();
            let mut steps = strides.iter().rev().skip(1).chain([offset]);
            require!(
                layout.axes().last() == Some((row_len, 1))
                    && steps.all(|step| step.is_multiple_of(row_len)),
                "a view of {} must keep its rows whole",
                of.dtype
            );
        }
        Ok(())
    }
}
