//! The part of a graph that ggml gives the back end at once, as plain data. Equal splits run the
//! same program.

use smallvec::SmallVec;
use vkgraph::{DType, Result, TensorInfo};

use crate::abi::Tensor;
use crate::memory::Address;
use crate::ops::Operation;
use crate::require;

#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Split {
    /// In the order of their first use.
    pub roots: Vec<Root>,
    /// Those that compute. A view is part of each node that reads it.
    pub nodes: Vec<Node>,
}

/// A tensor that is no view of another.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Root {
    pub whole: View,
    pub bytes: usize,
    pub address: Address,
    pub form: Form,
    /// The first and the last node that use it.
    pub first: usize,
    pub last: usize,
    pub last_write: Option<usize>,
    /// Whether ggml calls its buffer one of weights.
    pub is_weight: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Form {
    /// It is read and written where it lies, in ggml's layout.
    InMemory,
    /// It is only read, in the device's layout. The number tells its uploads apart.
    Packed(u64),
    /// It is only read, and its rows are shorter in ggml's memory than the program takes them.
    /// Their length is the split's integer of this number.
    Padded(usize),
    /// Its first node gives all of it, so it is a value in the graph, which fusion may remove.
    Computed,
    /// The same, but ggml may look at it afterwards.
    Stored,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct View {
    pub root: usize,
    pub dtype: DType,
    /// Outermost first.
    pub shape: [usize; 4],
    /// In bytes, and 0 for an axis of one element or block.
    pub strides: [usize; 4],
    pub offset: usize,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Node {
    pub operation: &'static Operation,
    pub parameters: [i32; 16],
    pub sources: SmallVec<[Option<View>; 3]>,
    /// The shape of a source whose elements are not read.
    pub unread: [usize; 4],
    pub result: View,
    /// Where the split's integers hold attention's number of keys, or the rows that a copy writes.
    pub variable: Option<usize>,
}

impl Root {
    pub fn is_computed(&self) -> bool {
        matches!(self.form, Form::Computed | Form::Stored)
    }

    pub fn is_padded(&self) -> bool {
        matches!(self.form, Form::Padded(_))
    }

    /// Whether the program reaches it at its address, in ggml's layout.
    pub fn is_bound(&self) -> bool {
        matches!(self.form, Form::InMemory | Form::Stored) && self.bytes > 0
    }

    pub fn is_written(&self) -> bool {
        self.last_write.is_some()
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        self.overlaps_range(other.address, other.bytes)
    }

    pub fn overlaps_range(&self, start: Address, bytes: usize) -> bool {
        self.address.max(start) < self.address.plus(self.bytes).min(start.plus(bytes))
    }
}

impl View {
    pub fn of(tensor: &Tensor<'_>, root: usize) -> Result<Self> {
        let (dtype, shape, offset) = (tensor.dtype()?, tensor.shape(), tensor.root().1);
        require!(shape[3].is_multiple_of(dtype.block_len()), "its rows are not whole blocks");
        Ok(Self { root, dtype, shape, strides: tensor.strides(), offset }.normalized())
    }

    pub fn normalized(mut self) -> Self {
        let blocks = self.blocks();
        (0..4).filter(|&axis| blocks[axis] <= 1).for_each(|axis| self.strides[axis] = 0);
        self
    }

    /// The shape, with rows counted in blocks.
    pub fn blocks(&self) -> [usize; 4] {
        let [a, b, c, len] = self.shape;
        [a, b, c, len / self.dtype.block_len()]
    }

    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn row_bytes(&self) -> usize {
        self.blocks()[3] * self.dtype.block_bytes()
    }

    /// The size of its elements, without the gaps between them.
    pub fn bytes(&self) -> usize {
        self.shape[..3].iter().product::<usize>() * self.row_bytes()
    }

    /// Just past its last byte in the root. It is not empty.
    pub fn end(&self) -> usize {
        let reaches = self
            .blocks()
            .into_iter()
            .zip(self.strides)
            .map(|(extent, stride)| (extent - 1) * stride);
        self.offset + reaches.sum::<usize>() + self.dtype.block_bytes()
    }

    /// The same elements side by side.
    pub fn packed(&self) -> Self {
        let [_, b, c, _] = self.shape;
        let row = self.row_bytes();
        Self { strides: [b * c * row, c * row, row, self.dtype.block_bytes()], ..*self }
            .normalized()
    }

    pub fn is_contiguous(&self) -> bool {
        self.strides == self.packed().strides
    }

    /// Whether it shows each element of the root, in any order.
    pub fn covers(&self, root: &Root) -> bool {
        self.offset == 0 && self.bytes() == root.bytes && self.end() == root.bytes
    }

    /// Whether it consists of whole rows of a contiguous root.
    pub fn keeps_rows_of(&self, root: &Root) -> bool {
        let mut steps = self.strides[..3].iter().chain([&self.offset]);
        (self.shape[3], self.strides[3]) == (root.whole.shape[3], root.whole.strides[3])
            && steps.all(|step| step.is_multiple_of(self.row_bytes()))
    }

    /// Its rows as a matrix, if it is quantized and contiguous.
    pub fn matrix(&self) -> Option<TensorInfo> {
        let shape = [self.shape[..3].iter().product(), self.shape[3]];
        (self.dtype.is_quantized() && self.elements() > 0 && self.is_contiguous())
            .then(|| TensorInfo::new("", self.dtype, shape))
    }
}

impl Node {
    pub fn source(&self, index: usize) -> Option<View> {
        self.sources.get(index).copied().flatten()
    }

    pub fn float(&self, parameter: usize) -> f32 {
        f32::from_bits(self.parameters[parameter] as u32)
    }

    pub fn views(&self) -> impl Iterator<Item = &View> {
        self.sources.iter().flatten().chain([&self.result])
    }
}
