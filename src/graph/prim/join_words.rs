//! `I64` as pairs of 32-bit words, since not every device has 64-bit integers.
//!
//! No node computes on `I64`. Nodes read and write its low and high words through `I32` views, and
//! this primitive makes an `I64` value of two others. `int64` builds the arithmetic from that.

use super::cut::{Cut, Cutter};
use super::operands::{Kind, Operands};
use super::primitive::{Fusion, Primitive, Results, gives};
use crate::dtype::DType;
use crate::graph::builder::Caller;
use crate::graph::grad::Backward;
use crate::graph::ir::{Operand, Role};
use crate::graph::{Checked, Graph};

/// `I32` `Part(0)` and `Part(1)` of one shape give the `I64` whose low and high words they are.
pub(crate) struct JoinWords;

impl Primitive for JoinWords {
    fn name(&self) -> &'static str {
        "join_words"
    }

    fn results(&self, operands: &mut Operands<'_>) -> Checked<Results> {
        let shape = operands.take(Role::Part(0), Kind::Ints)?.shape();
        operands.shaped(Role::Part(1), Kind::Ints, shape)?;
        gives(DType::I64, shape)
    }

    fn cuts(&self, _: Cutter<'_>) -> Vec<Cut> {
        // It is lowered to a copy of each part, and those are cut.
        Vec::new()
    }

    fn fusion(&self) -> Fusion {
        Fusion::None
    }

    fn gradient(&self, step: &mut Backward<'_, '_>) -> Checked<()> {
        step.has_no_gradient()
    }
}

impl Graph {
    /// The low and the high words of an `I64` operand. Those of a computed value are read from
    /// before they were joined, so only outputs are ever joined in a run.
    pub(in crate::graph) fn words_of(&self, x: &Operand) -> [Operand; 2] {
        let node = &self.builder.borrow().ir[x.value.node];
        if node.leaf().is_some() {
            return x.words();
        }
        [0, 1].map(|word| node[Role::Part(word)].with_layout(x.layout.clone()))
    }

    /// Each part becomes a whole value, so that any view of the result is one of the parts too.
    pub(in crate::graph) fn join_words(&self, words: [Operand; 2], at: Caller) -> Checked<Operand> {
        let whole =
            |word| if self.is_computed_whole(&word) { Ok(word) } else { self.copy(word, at) };
        let [low, high] = words.map(whole);
        self.add(JoinWords, vec![(Role::Part(0), low?), (Role::Part(1), high?)], at)
    }
}
