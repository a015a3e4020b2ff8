//! Quantized tensors as the bytes of their blocks, and back.

use super::cut::{Cut, Cutter};
use super::operands::{Kind, Operands};
use super::primitive::{Fusion, Primitive, Results, gives};
use crate::dtype::DType;
use crate::graph::grad::Backward;
use crate::graph::{Checked, Tensor, require};

/// Between a quantized `X (..., len)` and the `U8 (..., bytes)` that hold its rows in a GGUF file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Blocks {
    To,
    From(DType),
}

impl Primitive for Blocks {
    fn name(&self) -> &'static str {
        match self {
            Self::To => "to_blocks",
            Self::From(_) => "from_blocks",
        }
    }

    fn results(&self, operands: &mut Operands<'_>) -> Checked<Results> {
        let x = operands.rows(Kind::Any)?;
        let (shape, len) = (x.shape(), x.shape().row_len());
        let Self::From(dtype) = *self else {
            require!(x.dtype.is_quantized(), "{} is not quantized", x.describe());
            return gives(DType::U8, shape.with_row_len(x.dtype.bytes(len)));
        };
        require!(dtype.is_quantized(), "{dtype} is not a quantized type");
        require!(x.dtype == DType::U8, "the blocks must be U8, not {}", x.describe());
        let size = dtype.block_bytes();
        require!(len.is_multiple_of(size), "rows of {shape} are not whole blocks of {size} bytes");
        gives(dtype, shape.with_row_len((len / size).saturating_mul(dtype.block_len())))
    }

    fn cuts(&self, node: Cutter<'_>) -> Vec<Cut> {
        node.between_rows()
    }

    fn fusion(&self) -> Fusion {
        Fusion::None
    }

    fn gradient(&self, step: &mut Backward<'_, '_>) -> Checked<()> {
        step.has_no_gradient()
    }
}

impl Tensor<'_> {
    /// The `U8` bytes of each row of a quantized tensor, as a GGUF file has them.
    #[track_caller]
    pub fn to_blocks(self) -> Self {
        self.apply(Blocks::To)
    }

    /// The quantized tensor whose rows these `U8` rows hold, as a GGUF file does.
    ///
    /// A device keeps quantized rows in a layout of its own, so they can only be viewed whole. Bytes
    /// can be viewed in any way, at the price of this copy.
    ///
    /// ```
    /// # use vkgraph::{DType, Graph};
    /// # let g = Graph::new();
    /// let rows = g.input("rows", DType::Q8_0, [5, 128]);
    /// let halves = rows.to_blocks().slice(1, ..68).from_blocks(DType::Q8_0);
    /// assert_eq!(halves.shape()[..], [5, 64]);
    /// ```
    #[track_caller]
    pub fn from_blocks(self, dtype: DType) -> Self {
        self.apply(Blocks::From(dtype))
    }
}
