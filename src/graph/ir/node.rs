//! One step of a graph.

use std::fmt;
use std::hash::Hash;
use std::panic::Location;

use smallvec::{SmallVec, smallvec};

use super::operand::{NodeId, Operand, Value, ValueType};
use super::role::Role;
use crate::dtype::TensorInfo;
use crate::graph::Checked;
use crate::graph::prim::{Leaf, Op};

/// Where a node comes from, for errors and labels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Origin {
    /// The line of the user's code that built it.
    Line(&'static Location<'static>),
    /// Its `id` in a saved graph.
    Saved(NodeId),
}

impl From<&'static Location<'static>> for Origin {
    fn from(line: &'static Location<'static>) -> Self {
        Self::Line(line)
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Line(line) => write!(f, "{}:{}", line.file(), line.line()),
            Self::Saved(id) => write!(f, "node {id}"),
        }
    }
}

/// An op with its operands and the types of its results.
#[derive(Clone, Debug)]
pub(crate) struct Node<O = Op> {
    pub op: O,
    pub inputs: Vec<(Role, Operand)>,
    /// With a `Destination`, output 0 describes what is written, in the state's type.
    pub outputs: SmallVec<[ValueType; 1]>,
    pub location: Origin,
}

impl<O> Node<O> {
    pub fn new(
        op: impl Into<O>,
        inputs: Vec<(Role, Operand)>,
        output: ValueType,
        location: impl Into<Origin>,
    ) -> Self {
        Self { op: op.into(), inputs, outputs: smallvec![output], location: location.into() }
    }

    /// A copy that can take `more` operands without growing.
    pub fn clone_with_room(&self, more: usize) -> Self
    where
        O: Clone,
    {
        let mut inputs = Vec::with_capacity(self.inputs.len() + more);
        inputs.extend_from_slice(&self.inputs);
        Self { op: self.op.clone(), inputs, outputs: self.outputs.clone(), location: self.location }
    }

    pub fn input(&self, role: Role) -> Option<&Operand> {
        self.inputs.iter().find(|(has, _)| *has == role).map(|(_, operand)| operand)
    }

    pub fn has(&self, role: Role) -> bool {
        self.input(role).is_some()
    }

    /// Adds the operand, or replaces the one that has this role.
    pub fn set_input(&mut self, role: Role, operand: Operand) {
        match self.inputs.iter_mut().find(|(has, _)| *has == role) {
            Some(slot) => slot.1 = operand,
            None => self.inputs.push((role, operand)),
        }
    }

    pub fn output(&self) -> &ValueType {
        &self.outputs[0]
    }

    pub fn writes_state(&self) -> bool {
        self.has(Role::Destination)
    }

    /// The values that it reads, each as often as an operand views it.
    pub fn values_read(&self) -> impl Iterator<Item = Value> {
        self.inputs.iter().map(|(_, operand)| operand.value)
    }

    /// Whether an operand or the result has no elements. The result is then zeros, if anything,
    /// and no kernel sees the node.
    pub fn is_void(&self) -> bool {
        self.output().shape.is_void() || self.inputs.iter().any(|(_, it)| it.layout.is_empty())
    }

    /// Describes output 0 under a name.
    pub fn info(&self, name: &str) -> TensorInfo {
        TensorInfo::new(name, self.output().dtype, &self.output().shape)
    }
}

/// The kind of op in one of the two IRs.
pub(crate) trait Operation: Hash + Eq + Sized {
    fn name(&self) -> &'static str;

    fn leaf(&self) -> Option<&Leaf>;

    /// The verifier's rule for one node, whose views are known to be sound.
    fn check(node: &Node<Self>) -> Checked<()>;
}

impl<O: Operation> Node<O> {
    pub fn leaf(&self) -> Option<&Leaf> {
        self.op.leaf()
    }
}

impl<O> std::ops::Index<Role> for Node<O> {
    type Output = Operand;

    /// An operand that the op always has.
    fn index(&self, role: Role) -> &Operand {
        self.input(role)
            .unwrap_or_else(|| unreachable!("the op at {} has no {role}", self.location))
    }
}
