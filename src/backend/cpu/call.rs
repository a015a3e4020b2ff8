//! A node's operands with their data.

use super::memory::{Memory, Sources};
use super::view::View;
use crate::graph::ir::{Ir, Node, Operand, Role};

/// A node about to run, with everything that it may read.
pub(super) struct Call<'a> {
    pub node: &'a Node,
    pub ir: &'a Ir,
    pub memory: &'a Memory,
    pub sources: &'a Sources<'a, 'a>,
}

impl<'a> Call<'a> {
    pub fn optional(&self, role: Role) -> Option<View<'a>> {
        self.node.has(role).then(|| self.view(role))
    }

    pub fn view(&self, role: Role) -> View<'a> {
        let operand = &self.node[role];
        View::new(operand, self.bytes(operand))
    }

    pub fn bytes(&self, operand: &Operand) -> &'a [u8] {
        self.memory.bytes(operand.value, self.ir, self.sources)
    }
}
