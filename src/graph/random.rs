//! Counter-based random numbers.

use super::ir::{Node, Op, Role, ValueType};
use super::{Tensor, require};
use crate::dtype::{DType, Shape};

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
            let seed = self.operand()?.integers("the seed")?;
            require!(seed.shape()[..] == [4], "the seed must be (4), not {}", seed.shape());
            let output = ValueType { dtype: DType::F32, shape };
            self.graph.push(Node::new(Op::Philox { word }, vec![(Role::X, seed)], output, at))
        })
    }
}
