//! Counter-based random numbers.

use super::cut::{Cut, Cutter};
use super::operands::{Kind, Operands};
use super::primitive::{Fusion, Primitive, Results, gives};
use crate::dtype::{DType, Shape};
use crate::graph::grad::Backward;
use crate::graph::ir::{Role, ValueType};
use crate::graph::{Checked, Tensor, require};

/// The `I32` seed `X (4)` gives uniform numbers, in any shape, from this word of each element's block.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Philox {
    pub word: u8,
}

impl Primitive for Philox {
    fn name(&self) -> &'static str {
        "rand_uniform"
    }

    fn results(&self, operands: &mut Operands<'_>) -> Checked<Results> {
        require!(self.word < 4, "a block has no word {}", self.word);
        let seed = operands.take(Role::X, Kind::Any)?;
        let fits = seed.dtype == DType::I32 && seed.shape()[..] == [4];
        require!(fits, "the seed must be I32 (4), not {}", seed.describe());
        gives(DType::F32, &operands.declared()?.shape)
    }

    fn cuts(&self, _: Cutter<'_>) -> Vec<Cut> {
        // An element's number depends on its place in the whole.
        Vec::new()
    }

    fn fusion(&self) -> Fusion {
        Fusion::Epilogue
    }

    fn gradient(&self, step: &mut Backward<'_, '_>) -> Checked<()> {
        step.has_no_gradient()
    }
}

impl Tensor<'_> {
    /// Uniform `F32` numbers in `[0, 1)`, the same on every device.
    ///
    /// This tensor is the seed, `I32 (4)`: the low and high words of a key, then of a counter.
    /// Element `i` is the top 24 bits of the first word of Philox4x32-10 at `counter + i`.
    #[track_caller]
    pub fn rand_uniform(self, shape: impl Into<Shape>) -> Self {
        self.philox(shape.into(), 0)
    }

    /// The same from another of each block's four words.
    #[track_caller]
    pub(crate) fn philox(self, shape: Shape, word: u8) -> Self {
        self.graph.build("rand_uniform", |at| {
            let (inputs, of) =
                (vec![(Role::X, self.operand()?)], ValueType::new(DType::F32, shape));
            self.graph.add_as(Philox { word }, inputs, of, at)
        })
    }
}
