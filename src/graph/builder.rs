//! The graph under construction, and the handles to its tensors.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::panic::Location;

use foldhash::fast::RandomState;

use super::checked::{Checked, require};
use super::flags::gives_bool;
use super::ir::{Ir, Node, NodeId, Operand, Role, Value, ValueType};
use super::prim::{Leaf, Map, Op};
use crate::dtype::DType;
use crate::error::{Error, Result};

/// A static compute graph under construction. It names its weights and state, and holds no
/// device memory.
///
/// Ops do not return `Result`. The first error is kept, with the op, the shapes and the caller's
/// line, and `compile` returns it.
///
/// ```
/// use vkgraph::{DType, Graph};
///
/// let g = Graph::new();
/// let x = g.input("x", DType::F32, [4, 64]);
/// g.output("y", x.linear(g.input("w", DType::F32, [8, 32])));
/// assert!(g.check().unwrap_err().to_string().contains("differ in length"));
/// ```
#[derive(Debug, Default)]
pub struct Graph {
    pub(super) builder: RefCell<Builder>,
}

/// A tensor in a [`Graph`]: a handle that is free to copy, with the ops as methods and operators.
///
/// Shapes are outermost first and broadcast as in NumPy. A negative axis counts from the end.
/// Sums accumulate in `f32`, and every op but the elementwise ones gives `F32`.
#[derive(Clone, Copy)]
#[must_use = "a tensor is computed only if it reaches an output or a state write"]
pub struct Tensor<'g> {
    pub(super) graph: &'g Graph,
    /// `None` once the graph has an error.
    pub(super) view: Option<usize>,
}

/// The line of the user's code that builds a node.
pub(crate) type Caller = &'static Location<'static>;

#[derive(Clone, Debug, Default)]
pub(super) struct Builder {
    pub ir: Ir,
    /// What each `Tensor` handle stands for. A view of state points at the `State` node.
    views: Vec<Operand>,
    pub named_leaves: HashMap<Leaf, NodeId, RandomState>,
    pub output_names: HashSet<String, RandomState>,
    /// The last write to each `State` node that has one.
    pub latest_write: HashMap<NodeId, NodeId, RandomState>,
    /// Copies of overwritten state, which `to_ir` moves to where that version still exists.
    pub late_copies: Vec<NodeId>,
    /// The values that users see as `Bool`: see `flags`.
    pub booleans: HashSet<Value, RandomState>,
    /// Whether indices past the end are allowed just now.
    pub skips_checks: bool,
    /// The composite op that is being built, and its caller.
    pub composite: Option<(&'static str, Caller)>,
    pub failure: Option<Failure>,
}

#[derive(Clone, Debug)]
pub(super) struct Failure {
    op: &'static str,
    message: String,
    location: Caller,
}

impl Graph {
    /// An empty graph.
    pub fn new() -> Self {
        Self::default()
    }

    /// Makes `tensor` readable by the host after each run. `Bool` can be read as any number too.
    #[track_caller]
    pub fn output(&self, name: &str, tensor: Tensor<'_>) {
        let _ = self.build("output", |at| {
            let mut operand = self.operand(tensor)?;
            let is_new = self.builder.borrow_mut().output_names.insert(name.to_owned());
            require!(is_new, "there is already an output named {name:?}");
            require!(!operand.dtype.is_encoded(), "cast {} to a float type first", operand.dtype);
            if tensor.dtype() == DType::Bool {
                operand = self.converted(operand, DType::Bool, at)?;
            } else if !self.is_computed_whole(&operand) {
                operand = self.copy(operand, at)?;
            }
            let ir = &mut self.builder.borrow_mut().ir;
            ir.outputs.insert(ir.own_outputs().len(), (name.to_owned(), operand.value));
            Ok(operand)
        });
    }

    /// Returns the first building error, if there was one.
    ///
    /// # Errors
    ///
    /// [`Error::Graph`], with the op, its operands and the line that built it.
    pub fn check(&self) -> Result<()> {
        match &self.builder.borrow().failure {
            None => Ok(()),
            Some(Failure { op, message, location }) => Err(Error::Graph {
                op: (*op).to_owned(),
                message: message.clone(),
                location: location.to_string(),
                bad_index: None,
            }),
        }
    }

    /// A graph that is only to be compiled.
    pub(crate) fn from_ir(ir: Ir) -> Self {
        Self { builder: RefCell::new(Builder { ir, ..Builder::default() }) }
    }

    /// A graph that can be built on.
    pub(crate) fn resumed(ir: Ir) -> Self {
        let mut graph = Self::from_ir(ir);
        let builder = graph.builder.get_mut();
        let storage = builder.ir.storage();
        for (id, node) in builder.ir.nodes() {
            let named = node.leaf().filter(|leaf| leaf.tensor_name().is_some());
            builder.named_leaves.extend(named.map(|leaf| (leaf.clone(), id)));
            builder.latest_write.extend(node.writes_state().then_some((storage[id], id)));
        }
        builder.output_names.extend(builder.ir.outputs.iter().map(|(name, _)| name.clone()));
        graph
    }

    /// Looks at the built IR, in program order.
    pub(crate) fn with_ir<T>(&self, look: impl FnOnce(&Ir) -> T) -> Result<T> {
        self.check()?;
        let Builder { ir, late_copies, .. } = &*self.builder.borrow();
        Ok(if late_copies.is_empty() { look(ir) } else { look(&ir.clone().hoist(late_copies)) })
    }

    pub(crate) fn to_ir(&self) -> Result<Ir> {
        self.with_ir(Ir::clone)
    }

    /// Runs a shape rule and keeps its error. After an error, no rule runs any more.
    #[track_caller]
    pub(crate) fn build(
        &self,
        op: &'static str,
        rule: impl FnOnce(Caller) -> Checked<Operand>,
    ) -> Tensor<'_> {
        let composite = self.builder.borrow().composite;
        let (outer, location) = composite.unwrap_or((op, Location::caller()));
        if self.builder.borrow().failure.is_some() {
            return Tensor::failed(self);
        }
        match rule(location) {
            Ok(operand) => self.handle(operand),
            Err(message) => {
                let message = if outer == op { message } else { format!("in {op}, {message}") };
                let failure = Failure { op: outer, message, location };
                self.builder.borrow_mut().failure.get_or_insert(failure);
                Tensor::failed(self)
            }
        }
    }

    #[inline]
    pub(super) fn handle(&self, operand: Operand) -> Tensor<'_> {
        let views = &mut self.builder.borrow_mut().views;
        views.push(operand);
        Tensor { graph: self, view: Some(views.len() - 1) }
    }

    /// What a handle stands for.
    #[inline]
    pub(crate) fn operand(&self, tensor: Tensor<'_>) -> Checked<Operand> {
        require!(std::ptr::eq(self, tensor.graph), "an operand belongs to another graph");
        tensor.with_view(Operand::clone).ok_or_else(|| "an operand failed to build".to_owned())
    }

    /// The same for all of a node's.
    pub(super) fn operands(&self, tensors: &[(Role, Tensor<'_>)]) -> Checked<Vec<(Role, Operand)>> {
        let mut operands = Vec::with_capacity(tensors.len());
        for &(role, tensor) in tensors {
            operands.push((role, self.operand(tensor)?));
        }
        Ok(operands)
    }

    /// Appends a node whose results follow from its operands. Returns output 0.
    pub(super) fn add(
        &self,
        op: impl Into<Op>,
        inputs: Vec<(Role, Operand)>,
        at: Caller,
    ) -> Checked<Operand> {
        self.add_as(op, inputs, None, at)
    }

    /// The same for an op that leaves the type of output 0, or a part of it, to the caller.
    pub(super) fn add_as(
        &self,
        op: impl Into<Op>,
        mut inputs: Vec<(Role, Operand)>,
        declared: impl Into<Option<ValueType>>,
        at: Caller,
    ) -> Checked<Operand> {
        let op = op.into();
        let outputs = op.infer(&inputs, declared.into().as_ref())?;
        let builder = &mut *self.builder.borrow_mut();
        let mut written = None;
        for (role, operand) in &mut inputs {
            written = written.or((*role == Role::Destination).then_some(operand.value.node));
            // A view of state reads its current version.
            if let Some(&write) = builder.latest_write.get(&operand.value.node) {
                operand.value = Value::first(write);
            }
        }
        let node = Node { op, inputs, outputs, location: at.into() };
        let is_bool = gives_bool(&node, &builder.booleans);
        let value = Value::first(builder.ir.add(node));
        if let Some(state) = written {
            builder.latest_write.insert(state, value.node);
        }
        if is_bool {
            builder.booleans.insert(value);
        }
        Ok(Operand::whole(value, builder.ir.value_type(value)))
    }

    /// Output 1 of the node whose output 0 is `first`.
    pub(super) fn second_output(&self, first: Tensor<'_>) -> Tensor<'_> {
        self.build("output", |_| {
            let value = Value { output: 1, ..self.operand(first)?.value };
            Ok(Operand::whole(value, self.builder.borrow().ir.value_type(value)))
        })
    }

    /// A contiguous copy: as `F32` of quantized data and `I8`, and as `I32` of bytes of `Bool`.
    pub(super) fn copy(&self, operand: Operand, at: Caller) -> Checked<Operand> {
        let dtype = match operand.dtype {
            DType::I64 => return self.join_words(self.words_of(&operand), at),
            DType::Bool => DType::I32,
            dtype if dtype.is_encoded() => DType::F32,
            dtype => dtype,
        };
        self.converted(operand, dtype, at)
    }

    pub(super) fn converted(&self, x: Operand, dtype: DType, at: Caller) -> Checked<Operand> {
        let (map, output) = (Map::conversion(x.dtype, dtype), ValueType::new(dtype, x.shape()));
        self.add_as(map, vec![(Role::Arg(0), x)], output, at)
    }

    /// Makes it an error to run the graph before this state tensor has been given values.
    pub(crate) fn require_values(&self, state: &str) {
        self.builder.borrow_mut().ir.parameters.insert(state.into());
    }

    /// Whether this views state.
    pub(super) fn is_state(&self, operand: &Operand) -> bool {
        matches!(self.builder.borrow().ir[operand.value.node].leaf(), Some(Leaf::State(_)))
    }

    pub(super) fn is_computed_whole(&self, operand: &Operand) -> bool {
        let ir = &self.builder.borrow().ir;
        let of = ir.value_type(operand.value);
        ir[operand.value.node].leaf().is_none()
            && *operand.shape() == of.shape
            && *operand == Operand::whole(operand.value, of)
    }
}

impl<'g> Tensor<'g> {
    pub(super) fn failed(graph: &'g Graph) -> Self {
        Self { graph, view: None }
    }

    pub(super) fn with_view<T>(self, look: impl FnOnce(&Operand) -> T) -> Option<T> {
        self.view.map(|view| look(&self.graph.builder.borrow().views[view]))
    }
}
