//! Rotation of pairs of elements.
//!
//! Pair `(u, v)` number `i` of each row of `X` becomes `(u c - v s, u s + v c)`, with `c` and `s`
//! from `Cosines` and `Sines (..., n)`. Elements from `2n` on are copied.

use super::cut::{Cut, Cutter};
use super::operands::{Kind, Operands};
use super::primitive::{Fusion, Primitive, Results, gives};
use crate::dtype::DType;
use crate::graph::grad::Backward;
use crate::graph::ir::Role;
use crate::graph::{Checked, Tensor, require};

/// Which elements `rope` rotates together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Pairing {
    /// Pair `i` is elements `2i` and `2i + 1`: ggml's normal mode.
    Adjacent,
    /// Pair `i` of `n` is elements `i` and `i + n`: ggml's NeoX mode.
    Halves,
}

impl Primitive for Pairing {
    fn name(&self) -> &'static str {
        "rope"
    }

    fn results(&self, operands: &mut Operands<'_>) -> Checked<Results> {
        let x = operands.rows(Kind::Floats)?.shape();
        let pairs = operands.peek(Role::Cosines).map_or(1, |it| it.shape().row_len());
        require!(2 * pairs <= x.row_len(), "rows of {x} do not hold {pairs} pairs");
        operands.shaped(Role::Cosines, Kind::Floats, &x.with_row_len(pairs))?;
        operands.shaped(Role::Sines, Kind::Floats, &x.with_row_len(pairs))?;
        gives(DType::F32, x)
    }

    fn cuts(&self, node: Cutter<'_>) -> Vec<Cut> {
        node.between_rows()
    }

    fn fusion(&self) -> Fusion {
        Fusion::Epilogue
    }

    fn gradient<'g>(&self, step: &mut Backward<'_, 'g>) -> Checked<()> {
        // The opposite rotation.
        let pairs = step.node[Role::Cosines].shape().row_len();
        step.give(Role::X, |step| {
            let sines = -step.distinct_input(Role::Sines);
            Ok(step.dy().rotate_pairs(step.input(Role::Cosines), sines, *self))
        })?;

        let halves = |rows: Tensor<'g>| match self {
            Self::Adjacent => {
                (rows.slice_by(-1, ..2 * pairs, 2), rows.slice_by(-1, 1..2 * pairs, 2))
            }
            Self::Halves => (rows.slice(-1, ..pairs), rows.slice(-1, pairs..2 * pairs)),
        };
        for role in [Role::Cosines, Role::Sines] {
            step.give(role, |step| {
                let ((u, v), (du, dv)) = (halves(step.input(Role::X)), halves(step.dy()));
                Ok(if role == Role::Cosines { du * u + dv * v } else { dv * u - du * v })
            })?;
        }
        Ok(())
    }
}

impl Tensor<'_> {
    /// Rotates the first `n` pairs of each row by given angles, and copies the rest.
    ///
    /// `cosines` and `sines` are `(..., n)`, and broadcast over the leading axes. Pair `(u, v)`
    /// becomes `(u cos - v sin, u sin + v cos)`. [`rope`](Self::rope) derives them from positions.
    #[track_caller]
    pub fn rotate_pairs(self, cosines: Self, sines: Self, pairing: Pairing) -> Self {
        self.graph.build("rope", |at| {
            let table = self.shape().with_row_len(cosines.shape().row_len());
            let mut inputs = vec![(Role::X, self.operand()?)];
            for (role, angles) in [(Role::Cosines, cosines), (Role::Sines, sines)] {
                inputs.push((role, self.graph.operand(angles)?.broadcast(&table)?));
            }
            self.graph.add(pairing, inputs, at)
        })
    }
}
