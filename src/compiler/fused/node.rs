//! What a fused node is made of.

use crate::graph::expr::{Expr, Real};
use crate::graph::ir::{self, NodeId, Operand, Role};
use crate::graph::prim::{Fusion, Map, Op, Pairing};

pub(crate) type Ir = ir::Ir<Fused>;
pub(crate) type Node = ir::Node<Fused>;

/// The stages of a node, in the order in which they apply.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Fused {
    /// Computes the elements of `X`, which is then a view of `Value::PROLOGUE`.
    pub prologue: Option<Box<Expr>>,
    /// For a product or a rotation: `X` is RMS-normalized with this eps, and multiplied by `Gain`
    /// or `HeadGain`.
    pub norm: Option<Real>,
    /// An elementwise node has none: all its work is the epilogue.
    pub core: Option<Op>,
    pub tail: Option<Tail>,
    /// Turns the core's result into output 0, element by element.
    pub epilogue: Expr,
    /// The rules that made it of several nodes.
    pub rules: Vec<&'static str>,
}

/// Work beyond the elementwise that the kernel of one primitive can add to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Tail {
    /// Of `Matmul`.
    Rope(HeadRope),
    /// Of `TopK`.
    Routing(Routing),
    /// Of `Softmax`, on matrices `(..., r, c)`: `eps` is added, and then columns and rows take turns
    /// at being divided by `eps` plus their sums.
    Sinkhorn { divisions: usize, eps: Real },
}

/// What `TopK` does before and after it selects.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Routing {
    pub score: Score,
    pub weighting: Weighting,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) enum Score {
    #[default]
    Plain,
    Softmax,
    Sigmoid,
    SqrtSoftplus,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) enum Weighting {
    #[default]
    Plain,
    Softmax,
    /// Divides by the sum, clamped to these bounds.
    Normalize(Real, Real),
}

/// A `Rope` on the consecutive heads of each row of a product.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct HeadRope {
    pub head_len: usize,
    pub pairing: Pairing,
    pub norm: Option<Real>,
}

impl From<Op> for Fused {
    fn from(op: Op) -> Self {
        let (core, epilogue) = match op {
            Op::Map(Map(expr)) => (None, expr),
            core => (Some(core), Expr::result()),
        };
        Self { prologue: None, norm: None, core, tail: None, epilogue, rules: Vec::new() }
    }
}

impl From<Expr> for Fused {
    fn from(expr: Expr) -> Self {
        Op::Map(Map(expr)).into()
    }
}

impl Fused {
    pub fn name(&self) -> &'static str {
        match (&self.core, self.tail) {
            (_, Some(Tail::Sinkhorn { .. })) => "sinkhorn",
            (Some(core), _) => core.name(),
            (None, _) => "map",
        }
    }

    pub fn is_elementwise(&self) -> bool {
        self.core.is_none()
    }

    /// Whether the core is this op, with no norm and no tail.
    pub fn is(&self, op: &Op) -> bool {
        self.core.as_ref() == Some(op) && self.norm.is_none() && self.tail.is_none()
    }

    pub fn fusion(&self) -> Fusion {
        self.core.as_ref().map_or(Fusion::Epilogue, |core| core.fusion())
    }

    pub fn rope(&self) -> Option<HeadRope> {
        if let Some(Tail::Rope(rope)) = self.tail { Some(rope) } else { None }
    }

    pub fn routing(&self) -> Routing {
        if let Some(Tail::Routing(routing)) = self.tail { routing } else { Routing::default() }
    }

    /// The same without elementwise work on its results.
    pub fn without_epilogue(&self) -> Self {
        Self { epilogue: Expr::result(), ..self.clone() }
    }
}

impl Node {
    /// The same node on another `X`, which is stored.
    pub fn with_x(&self, x: Operand) -> Self {
        let mut node = self.clone();
        node.op.prologue = None;
        node.inputs.retain(|(role, _)| !role.gives_x());
        node.inputs.insert(0, (Role::X, x));
        node
    }
}

impl Ir {
    /// Empties a node that is no longer read, until it is removed as dead. Each link of a chain
    /// would otherwise keep a copy of the expression so far.
    pub fn discard(&mut self, id: NodeId) {
        self.edit(id, |node| (node.op, node.inputs) = (Expr::default().into(), Vec::new()));
    }
}

/// A built graph as a fused one in which nothing is fused yet, under the same ids. A node with
/// empty operands becomes one that only writes zeros.
pub(crate) fn unfused(built: &ir::Ir) -> Ir {
    debug_assert_eq!(built.verify(), Ok(()), "as built");
    let mut void = Vec::new();
    let mut ir = built.map(|id, node| {
        void.extend((node.is_void() && node.leaf().is_none()).then_some(id));
        let ir::Node { op, inputs, outputs, location } = node.clone();
        Node { op: op.into(), inputs, outputs, location }
    });
    for id in void {
        let zeros = Expr::fill(ir[id].output().dtype, 0.0);
        ir.edit(id, |node| (node.op, node.inputs) = (zeros.into(), Vec::new()));
    }
    ir
}
