//! The state of lowering. Each family of kernels adds its methods in a file of its own.

use std::collections::HashMap;

use super::launch::{Lowered, Scratch};
use super::recipe::Recipe;
use super::reuse::{Choices, Originals, Preparations};
use crate::compiler::fused::{Fused, Ir, Node};
use crate::dtype::{DType, Shape};
use crate::graph::ir::{Operand, Role, Value, ValueType};
use crate::graph::prim::Leaf;
use crate::limits::Limits;
use crate::options::Options;

pub(super) struct Lowerer<'a> {
    pub ir: &'a Ir,
    /// As [`Ir::storage`].
    pub storage: Vec<usize>,
    /// What the current node's decoders leave of the device's.
    pub limits: &'a Limits,
    pub options: &'a Options,
    /// The node after the current one, if that is a product or attention, and is lowered in one piece.
    pub next: Option<&'a Node>,
    pub lowered: Lowered,
    pub modules: HashMap<Recipe, usize>,
    pub pipelines: HashMap<(usize, Vec<u32>), usize>,
    pub choices: Choices,
    pub preparations: Preparations,
    pub originals: Originals,
}

impl<'a> Lowerer<'a> {
    pub fn new(ir: &'a Ir, limits: &'a Limits, options: &'a Options) -> Self {
        Self {
            ir,
            storage: ir.storage(),
            limits,
            options,
            next: None,
            lowered: Lowered::default(),
            modules: HashMap::new(),
            pipelines: HashMap::new(),
            choices: Choices::default(),
            preparations: Preparations::default(),
            originals: Originals::default(),
        }
    }

    pub fn scratch(&mut self, dtype: DType, shape: impl Into<Shape>) -> Operand {
        self.add_scratch(ValueType { dtype, shape: shape.into() }, false)
    }

    /// Words that are zero when the run starts.
    pub fn counters(&mut self, count: usize) -> Operand {
        self.add_scratch(ValueType { dtype: DType::I32, shape: [count].into() }, true)
    }

    fn add_scratch(&mut self, of: ValueType, is_counter: bool) -> Operand {
        let value = Value::first(self.ir.id_bound() + self.lowered.scratch.len());
        let operand = Operand::whole(value, &of);
        self.lowered.scratch.push(Scratch { of, is_counter });
        operand
    }

    pub fn is_weight(&self, operand: &Operand) -> bool {
        matches!(self.ir.get(operand.value.node).and_then(Node::leaf), Some(Leaf::Weight(_)))
    }

    /// Whether it takes no memory, since each element is its own position.
    pub fn is_iota(&self, operand: &Operand) -> bool {
        let leaf = self.ir.get(operand.value.node).and_then(Node::leaf);
        leaf == Some(&Leaf::Iota) || !operand.value.has_node()
    }
}

/// A node that does `op` into `destination`, on behalf of `origin`.
pub(super) fn helper(
    op: impl Into<Fused>,
    mut inputs: Vec<(Role, Operand)>,
    destination: &Operand,
    origin: &Node,
) -> Node {
    let output = ValueType { dtype: destination.dtype, shape: destination.shape().clone() };
    inputs.push((Role::Destination, destination.clone()));
    Node::new(op, inputs, output, origin.location)
}

/// Like [`helper`], on the `X` of `origin` and with its prologue.
pub(super) fn helper_on_x(op: impl Into<Fused>, destination: &Operand, origin: &Node) -> Node {
    let inputs = origin.inputs.iter().filter(|(role, _)| role.gives_x()).cloned().collect();
    helper(Fused { prologue: origin.op.prologue.clone(), ..op.into() }, inputs, destination, origin)
}
