//! Building a graph: [`Graph`], [`Tensor`] and the primitive ops with their shape rules.

mod attention;
mod boolean;
mod checks;
mod composite;
mod conv;
pub(crate) mod custom;
mod elementwise;
pub(crate) mod expr;
pub(crate) mod func;
mod grad;
mod hadamard;
mod index;
pub(crate) mod ir;
pub(crate) mod layout;
mod matmul;
mod random;
mod recall;
mod recurrent;
mod rows;
pub(crate) mod solve;
mod tensor;
pub(crate) mod verify;
mod view;

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::panic::Location;

pub use attention::Attention;
pub use custom::{CustomOp, Scalar};
pub use elementwise::IntoTensor;
pub(crate) use elementwise::sealed::Term;
pub use ir::Pairing;
use ir::{Ir, Node, NodeId, Op, Operand, Role, Value, ValueType};
pub use recurrent::Recurrence;
pub(crate) use recurrent::Update;
pub use tensor::Tensor;

use crate::dtype::{DType, Element, Shape, TensorInfo, check_storable};
use crate::error::{Error, Result};

/// A static compute graph under construction. It names its weights and state, and holds no
/// device memory.
///
/// Ops do not return `Result`. The first error is kept, with the op, the shapes and the caller's
/// line, and `compile` returns it.
#[derive(Debug, Default)]
pub struct Graph {
    builder: RefCell<Builder>,
}

#[derive(Clone, Debug, Default)]
struct Builder {
    ir: Ir,
    /// What each `Tensor` handle stands for. A view of state points at the `State` node.
    views: Vec<Operand>,
    named_sources: HashMap<Op, NodeId>,
    output_names: HashSet<String>,
    /// The last write to each `State` node that has one.
    latest_write: HashMap<NodeId, NodeId>,
    /// Copies of overwritten state, which `to_ir` moves to where that version still exists.
    late_copies: Vec<NodeId>,
    /// The values that users see as `Bool`: see `boolean`.
    booleans: HashSet<Value>,
    /// Whether indices past the end are allowed just now.
    skips_checks: bool,
    /// The composite op that is being built, and its caller.
    composite: Option<(&'static str, &'static Location<'static>)>,
    failure: Option<Failure>,
}

#[derive(Clone, Debug)]
struct Failure {
    op: &'static str,
    message: String,
    location: &'static Location<'static>,
}

/// The outcome of a shape rule: the error says what is wrong with the operands.
pub(crate) type Checked<T> = Result<T, String>;

/// Leaves a shape rule with a message unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err(format!($($message)+));
        }
    };
}
pub(crate) use require;

/// A variant's name as saved graphs and messages spell it: `LessEqual` is `less_equal`, and
/// `Arg(0)` is `arg0`.
fn snake_case(variant: &impl std::fmt::Debug) -> String {
    let mut name = String::new();
    for c in format!("{variant:?}").chars().filter(char::is_ascii_alphanumeric) {
        name.extend((c.is_ascii_uppercase() && !name.is_empty()).then_some('_'));
        name.push(c.to_ascii_lowercase());
    }
    name
}

impl Graph {
    /// An empty graph.
    pub fn new() -> Self {
        Self::default()
    }

    /// A tensor that the host sets before each run.
    #[track_caller]
    pub fn input(&self, name: &str, dtype: DType, shape: impl Into<Shape>) -> Tensor<'_> {
        self.named_source(Op::Input(name.into()), &TensorInfo::new(name, dtype, shape)).unpacked()
    }

    /// An immutable tensor, found by name in the `Weights` that the graph is compiled with.
    ///
    /// Pass `weights.info(name)?` or a [`TensorInfo`] of your own.
    #[track_caller]
    pub fn weight(&self, info: &TensorInfo) -> Tensor<'_> {
        self.named_source(Op::Weight(info.name.as_str().into()), info).unpacked()
    }

    /// A tensor that keeps its contents between runs, found by name in the program's `State`.
    ///
    /// [`Tensor::assign`] and [`Tensor::set_rows`] write it. An op that reads it, through any
    /// view, sees exactly the writes that were built before that op.
    #[track_caller]
    pub fn state(&self, name: &str, dtype: DType, shape: impl Into<Shape>) -> Tensor<'_> {
        self.named_source(Op::State(name.into()), &TensorInfo::new(name, dtype, shape))
    }

    /// A tensor whose values are part of the graph. Large ones belong in `Weights`.
    #[track_caller]
    pub fn constant<T: Element>(&self, values: &[T], shape: impl Into<Shape>) -> Tensor<'_> {
        let shape = shape.into();
        self.build("constant", |at| {
            require!(values.len() == shape.elements(), "{} values for {shape}", values.len());
            let op = Op::Constant(bytemuck::cast_slice(values).into());
            self.push(Node::new(op, Vec::new(), ValueType { dtype: T::DTYPE, shape }, at))
        })
        .unpacked()
    }

    /// The `I32` vector `0, 1, ..., len - 1`.
    #[track_caller]
    pub fn arange(&self, len: usize) -> Tensor<'_> {
        self.build("arange", |at| {
            require!(i32::try_from(len).is_ok(), "{len} does not fit in I32");
            let output = ValueType { dtype: DType::I32, shape: [len].into() };
            self.push(Node::new(Op::Iota, Vec::new(), output, at))
        })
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
        for (id, storage) in builder.ir.storage().into_iter().enumerate() {
            let op = &builder.ir.nodes[id].op;
            if matches!(op, Op::Input(_) | Op::Weight(_) | Op::State(_)) {
                builder.named_sources.insert(op.clone(), id);
            } else if storage != id {
                builder.latest_write.insert(storage, id);
            }
        }
        builder.output_names.extend(builder.ir.outputs.iter().map(|(name, _)| name.clone()));
        graph
    }

    pub(crate) fn to_ir(&self) -> Result<Ir> {
        self.check()?;
        Ok(recall::hoist(self.built(), &self.builder.borrow().late_copies))
    }

    #[track_caller]
    fn named_source(&self, op: Op, info: &TensorInfo) -> Tensor<'_> {
        self.build(op.name(), |at| {
            let TensorInfo { dtype, shape, .. } = info;
            require!(
                dtype.is_float() || dtype.is_encoded() || dtype.is_integer(),
                "{info}: graphs compute on F32, F16, BF16, I8, I32, I64, Bool and quantized types only"
            );
            let output = ValueType { dtype: *dtype, shape: shape.clone() };
            let known = self.builder.borrow().named_sources.get(&op).copied();
            if let Some(id) = known {
                let first = self.builder.borrow().ir.nodes[id].info(&info.name);
                require!(first == *info, "{info} was declared before as {first}");
                return Ok(Operand::whole(Value::first(id), &output));
            }
            let operand = self.push(Node::new(op.clone(), Vec::new(), output, at))?;
            self.builder.borrow_mut().named_sources.insert(op, operand.value.node);
            Ok(operand)
        })
    }

    /// Runs a shape rule and keeps its error. After an error, no rule runs any more.
    #[track_caller]
    pub(crate) fn build(
        &self,
        op: &'static str,
        rule: impl FnOnce(&'static Location<'static>) -> Checked<Operand>,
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

    fn handle(&self, operand: Operand) -> Tensor<'_> {
        let views = &mut self.builder.borrow_mut().views;
        views.push(operand);
        Tensor { graph: self, view: Some(views.len() - 1) }
    }

    /// What a handle stands for.
    pub(crate) fn operand(&self, tensor: Tensor<'_>) -> Checked<Operand> {
        require!(std::ptr::eq(self, tensor.graph), "an operand belongs to another graph");
        tensor.with_view(Operand::clone).ok_or_else(|| "an operand failed to build".to_owned())
    }

    /// Appends a node, pointing its views of state at the current version. Returns output 0.
    fn push(&self, mut node: Node) -> Checked<Operand> {
        for output in &node.outputs {
            check_storable(output.dtype, &output.shape)?;
        }
        node.check_storage_types()?;
        let builder = &mut *self.builder.borrow_mut();
        let id = builder.ir.nodes.len();
        let written = node.input(Role::Destination).map(|state| state.value.node);
        for (_, operand) in &mut node.inputs {
            if let Some(&write) = builder.latest_write.get(&operand.value.node) {
                operand.value = Value::first(write);
            }
        }
        builder.latest_write.extend(written.map(|state| (state, id)));
        let output = Operand::whole(Value::first(id), node.output());
        if boolean::gives_bool(&node, &builder.booleans) {
            builder.booleans.insert(output.value);
        }
        builder.ir.nodes.push(node);
        Ok(output)
    }

    /// A contiguous copy, as `F32` if the operand is quantized or `I8`, and as `I32` if it is bytes of `Bool`.
    fn copy(&self, operand: Operand, at: &'static Location<'static>) -> Checked<Operand> {
        let dtype = match operand.dtype {
            DType::Bool => DType::I32,
            dtype if dtype.is_encoded() => DType::F32,
            dtype => dtype,
        };
        let output = ValueType { dtype, shape: operand.shape().clone() };
        self.push(Node::new(Op::Map, vec![(Role::Arg(0), operand)], output, at))
    }

    /// Makes it an error to run the graph before this state tensor has been given values.
    pub(crate) fn require_values(&self, state: &str) {
        self.builder.borrow_mut().ir.parameters.insert(state.into());
    }

    fn producer<T>(&self, operand: &Operand, look: impl FnOnce(&Node) -> T) -> T {
        look(&self.builder.borrow().ir.nodes[operand.value.node])
    }

    fn is_computed_whole(&self, operand: &Operand) -> bool {
        self.producer(operand, |node| {
            let stored = &node.outputs[usize::from(operand.value.output)];
            !node.op.is_source() && *operand == Operand::whole(operand.value, stored)
        })
    }
}
