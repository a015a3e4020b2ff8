//! The Walsh-Hadamard transform.

use super::ir::Op;
use super::{Tensor, require};

/// The longest row of the primitive, which the smallest workgroup can keep in registers.
pub(crate) const MAX_HADAMARD_LEN: usize = 4096;

impl Tensor<'_> {
    /// The orthonormal Walsh-Hadamard transform of each row, whose length is a power of two, in
    /// natural order. It is its own inverse.
    #[track_caller]
    pub fn fwht(self) -> Self {
        self.graph.composite("fwht", || {
            let (shape, len) = (self.checked_shape()?, self.extent(-1));
            require!(len.is_power_of_two(), "rows of {shape} are not a power of two long");
            if len <= MAX_HADAMARD_LEN {
                return Ok(self.row_op(Op::Hadamard));
            }
            // Folded into a matrix, the row is transformed along both of its axes.
            let width = 1 << len.ilog2().div_ceil(2);
            let matrices = self.reshape([shape.rows(), len / width, width]).fwht();
            Ok(matrices.transpose(1, 2).fwht().transpose(1, 2).reshape(shape))
        })
    }
}
