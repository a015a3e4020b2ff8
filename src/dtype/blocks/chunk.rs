//! The one form in which all block formats are read.

use bytemuck::{Pod, Zeroable};

/// 32 consecutive elements of any quantized type: element `i` is
/// `scale[i / 16] * quants[i] + bias[i / 16]`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Chunk {
    pub(crate) quants: [i8; 32],
    pub(crate) scale: [f32; 2],
    /// -0.0 in formats that have no bias: adding it changes nothing, not even the sign of a zero.
    pub(crate) bias: [f32; 2],
}

impl Chunk {
    /// The number of elements.
    pub(crate) const LEN: usize = 32;

    /// The numbers that the chunk stands for.
    #[inline]
    pub(crate) fn values(&self) -> [f32; Self::LEN] {
        std::array::from_fn(|i| self.scale[i / 16] * f32::from(self.quants[i]) + self.bias[i / 16])
    }
}
