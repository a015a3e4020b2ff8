//! How a primitive may be halved. Lowering does so when an operand is too large for one binding.

use crate::graph::ir::{Operand, Role};

/// One way to halve a node: an axis of some of its operands.
pub(crate) struct Cut {
    /// The first has the extent that is halved. The others' may be multiples of it.
    pub axes: Vec<(Role, usize)>,
    /// The operand that holds positions along the axis, which the second half counts anew.
    pub positions: Option<Role>,
    pub join: Join,
}

/// How the results of the halves make the whole.
#[derive(Clone, Copy)]
pub(crate) enum Join {
    /// Each writes elements of its own.
    Apart,
    Sum,
    /// Each is attention over a part of the keys.
    Softmax,
    /// The second goes on from the state that the first leaves.
    Chain,
}

impl Cut {
    /// Roles that the node lacks are ignored.
    pub fn along(axes: impl IntoIterator<Item = (Role, usize)>) -> Self {
        Self { axes: axes.into_iter().collect(), positions: None, join: Join::Apart }
    }

    pub fn joined_by(self, join: Join) -> Self {
        Self { join, ..self }
    }

    pub fn indexed_by(self, positions: Role) -> Self {
        Self { positions: Some(positions), ..self }
    }
}

/// A node that is to be cut. Its outputs are operands too: `Destination` and `SecondDestination`.
#[derive(Clone, Copy)]
pub(crate) struct Cutter<'a> {
    pub operands: &'a [(Role, Operand)],
    /// Of output 0.
    pub rank: usize,
}

impl<'a> Cutter<'a> {
    /// An operand's extents. One that is absent has none.
    pub fn shape(self, role: Role) -> &'a [usize] {
        self.operands.iter().find(|(has, _)| *has == role).map_or(&[], |(_, it)| it.shape())
    }

    pub fn has(self, role: Role) -> bool {
        self.operands.iter().any(|(has, _)| *has == role)
    }

    /// The same axis of all operands but those that each half needs whole.
    pub fn all_but(self, whole: &[Role], axis: usize) -> Cut {
        let roles = self.operands.iter().map(|(role, _)| *role);
        Cut::along(roles.filter(|role| !whole.contains(role)).map(|role| (role, axis)))
    }

    /// Any axis but the last, of all operands.
    pub fn between_rows(self) -> Vec<Cut> {
        (0..self.rank - 1).map(|axis| self.all_but(&[], axis)).collect()
    }
}
