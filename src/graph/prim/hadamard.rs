//! The Walsh-Hadamard transform.

use super::cut::{Cut, Cutter};
use super::operands::{Kind, Operands};
use super::primitive::{Fusion, Primitive, Results, gives};
use crate::dtype::DType;
use crate::graph::grad::Backward;
use crate::graph::ir::Role;
use crate::graph::{Checked, Tensor, require};

/// The longest row, which the smallest workgroup can keep in registers.
const MAX_LEN: usize = 4096;

/// The orthonormal transform of each row of `X`.
pub(crate) struct Hadamard;

impl Primitive for Hadamard {
    fn name(&self) -> &'static str {
        "fwht"
    }

    fn results(&self, operands: &mut Operands<'_>) -> Checked<Results> {
        let x = operands.rows(Kind::Floats)?.shape();
        require!(x.row_len().is_power_of_two(), "rows of {x} are not a power of two long");
        require!(x.row_len() <= MAX_LEN, "rows of {x} are longer than {MAX_LEN}");
        gives(DType::F32, x)
    }

    fn cuts(&self, node: Cutter<'_>) -> Vec<Cut> {
        node.between_rows()
    }

    fn fusion(&self) -> Fusion {
        Fusion::PrologueAndEpilogue
    }

    fn gradient(&self, step: &mut Backward<'_, '_>) -> Checked<()> {
        step.give(Role::X, |step| Ok(step.dy().fwht()))
    }
}

impl Tensor<'_> {
    /// The orthonormal Walsh-Hadamard transform of each row, whose length is a power of two, in
    /// natural order. It is its own inverse.
    #[track_caller]
    pub fn fwht(self) -> Self {
        self.graph.composite("fwht", || {
            let (shape, len) = (self.checked_shape()?, self.extent(-1));
            if len <= MAX_LEN || !len.is_power_of_two() {
                return Ok(self.apply(Hadamard));
            }
            // Folded into a matrix, the row is transformed along both of its axes.
            let width = 1 << len.ilog2().div_ceil(2);
            let matrices = self.reshape([shape.rows(), len / width, width]).fwht();
            Ok(matrices.transpose(1, 2).fwht().transpose(1, 2).reshape(shape))
        })
    }
}
