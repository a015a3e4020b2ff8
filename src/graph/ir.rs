//! The graph as data: what `Graph` builds, passes rewrite and executors read.
//!
//! Views are not nodes. Each edge is an [`Operand`], which carries its own strided layout.

use std::collections::BTreeSet;
use std::fmt;
use std::panic::Location;
use std::sync::Arc;

use smallvec::{SmallVec, smallvec};

use super::custom::Custom;
use super::expr::{Expr, Real};
use super::layout::Layout;
use crate::dtype::{DType, Shape, TensorInfo};

/// A node's position in [`Ir::nodes`].
pub(crate) type NodeId = usize;

/// One output of a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct Value {
    pub node: NodeId,
    pub output: u8,
}

impl Value {
    pub fn first(node: NodeId) -> Self {
        Self { node, output: 0 }
    }
}

/// A view of a value. A view of quantized data always consists of whole rows.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Operand {
    pub value: Value,
    pub dtype: DType,
    pub layout: Layout,
}

impl Operand {
    pub fn whole(value: Value, of: &ValueType) -> Self {
        Self { value, dtype: of.dtype, layout: Layout::contiguous(&of.shape) }
    }

    pub fn shape(&self) -> &Shape {
        &self.layout.shape
    }

    pub fn with_layout(&self, layout: Layout) -> Self {
        Self { value: self.value, dtype: self.dtype, layout }
    }
}

/// The type of a value, which is stored contiguously.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ValueType {
    pub dtype: DType,
    pub shape: Shape,
}

/// What an operand is to its node. Kernels know operands by the same names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) enum Role {
    X,
    Weight,
    Ids,
    Query,
    Keys,
    Values,
    Ranges,
    Mask,
    Sinks,
    /// The gradient of attention's output.
    Upstream,
    /// For each row of attention's output: its two statistics, and its dot product with `Upstream`.
    Statistics,
    Decay,
    FeedbackQuery,
    FeedbackKey,
    /// The state before the first token.
    Start,
    Cosines,
    Sines,
    /// Positions in `X`, in the order of `Ids`.
    Order,
    /// An input of `Concat` or `Custom`.
    Part(u32),
    /// An input of the node's expression, with as many elements as output 0.
    Arg(u8),
    /// The view of a state tensor that receives output 0. The node's value is then the next
    /// version of that whole tensor.
    Destination,
    /// `(n)`: entry `i` of output 0's `n` equal parts goes to `Destination[Rows[i]]`, or nowhere
    /// if that is out of range. Without it, `Destination` has as many elements as output 0.
    Rows,
    /// Fused: multiplies the normalized `X`, whose shape it has.
    Gain,
    /// Fused: the same for the rows that are normalized and then rotated.
    HeadGain,
    /// Fused: a second matrix like `Weight`, whose product is the expression's `Result(1)`.
    SecondWeight,
    /// Fused: `(T, k)` factors by which a token's expert products are summed, giving `(T, M)`.
    Mix,
    /// Fused: added to the scores that `TopK` ranks, but not to those that it returns.
    Bias,
    /// Fused: the `X` of a `Gather` that has become a step of the node's expression.
    Table(u8),
    /// Fused: an `Arg` of the node's prologue, with as many elements as `X`.
    PrologueArg(u8),
    /// Fused: a `Table` of the node's prologue.
    PrologueTable(u8),
    /// In lowering, where every node has a `Destination`: the same for output 1.
    SecondDestination,
    /// In lowering: the `Destination` of an earlier state write that shares this one's dispatch.
    EarlierDestination(u8),
}

impl Role {
    /// Whether it is `X`, or what `X` is computed from.
    pub fn gives_x(self) -> bool {
        matches!(self, Self::X | Self::PrologueArg(_) | Self::PrologueTable(_))
    }
}

impl fmt::Display for Role {
    /// Saved graphs hold this, so a role that is not fused keeps its name for good.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&super::snake_case(self))
    }
}

/// Which elements `rope` rotates together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Pairing {
    /// Pair `i` is elements `2i` and `2i + 1`: ggml's normal mode.
    Adjacent,
    /// Pair `i` of `n` is elements `i` and `i + n`: ggml's NeoX mode.
    Halves,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum NormKind {
    /// `x / sqrt(mean(x²) + eps)`
    Rms,
    /// The same, of `x - mean(x)`.
    Layer,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Reduction {
    Sum,
    /// NaN wins.
    Max,
}

/// Fused: what `TopK` does before and after it selects.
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

/// Fused: a `Rope` on the consecutive heads of each row of a product.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct HeadRope {
    pub head_len: usize,
    pub pairing: Pairing,
    pub norm: Option<Real>,
}

/// How a filter moves along one axis: output `o` meets, at tap `k`, the input's element
/// `o × stride + k × dilation - padding`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Sweep {
    pub stride: usize,
    pub dilation: usize,
    pub padding: usize,
}

/// Attention's score is `scale × q·k`, soft-capped, plus the mask times its head's slope.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Scoring {
    pub scale: Real,
    pub soft_cap: Option<Real>,
    pub slopes: Option<Slopes>,
}

/// ALiBi's slopes for `heads` heads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Slopes {
    pub max_bias: Real,
    pub heads: usize,
    /// Which of them is the node's head 0. Only splitting a node moves it.
    pub first_head: usize,
}

/// The operand of attention whose gradient is wanted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Differentiated {
    Query,
    Keys,
    Values,
}

/// A primitive. Rows are along the last axis; `...` is any number of axes.
///
/// Fields and roles marked "fused" are set by fusion rules only, as is an expression on any op
/// but `Map`. The CPU executor never sees them.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Op {
    Input(Arc<str>),
    Weight(Arc<str>),
    /// A state tensor as the run finds it.
    State(Arc<str>),
    Constant(Arc<[u8]>),
    /// `I32` values 0, 1, 2 and so on. They take no device memory.
    Iota,
    /// A user's kernel on the `Part`s.
    Custom(Arc<Custom>),
    /// No work but the node's expression, which reads quantized arguments as floats. Without
    /// fusion, only this op has a `Destination`.
    Map,
    /// Joins the `Part`s, in order.
    Concat {
        axis: usize,
    },
    /// `X (B, R, inner...)` and `Ids (B, n)` give `(B, n, inner...)`. An id out of range gives 0.
    Gather,
    /// The adjoint of `Gather`. `X (B, n, inner...)`, ascending `Ids (B, n)` and `Order (B, n)` give
    /// `(B, R, inner...)`: entry `r` is the sum of the entries `Order[i]` for which `Ids[i]` is `r`.
    SegmentSum,
    /// `X (..., n)` gives `(..., 1)`. A sum of `I32` is `I32`, and wraps.
    Reduce(Reduction),
    /// The inclusive running sum of each row of `X`, in `F32` or wrapping `I32`.
    Cumsum,
    /// `X (..., n)`, floats or `I32`, gives the `I32` positions that sort each row. NaN is above
    /// all, and the lower position is first on ties.
    Argsort {
        descending: bool,
    },
    /// The `I32` seed `X (4)` gives uniform numbers from this word of each element's block.
    Philox {
        word: u8,
    },
    /// `X (N, G, C, D, H, W)` and `Weight (G, M, C, KD, KH, KW)` give `(N, G, M, OD, OH, OW)`, of
    /// any extents. Outside itself, `X` is zero.
    Conv(Box<[Sweep; 3]>),
    Norm {
        kind: NormKind,
        eps: Real,
    },
    /// A row that is all `-inf` gives zeros.
    Softmax,
    /// The orthonormal Walsh-Hadamard transform of each row of `X`, whose length is a power of two
    /// up to `MAX_HADAMARD_LEN`.
    Hadamard,
    /// `X (..., n)` gives values and `I32` positions, both `(..., k)`: the largest first, NaN above
    /// all, the lower position on ties.
    TopK {
        k: usize,
        routing: Routing,
    },
    /// Pair `(u, v)` number `i` of each row of `X` becomes `(u c - v s, u s + v c)`, with `c` and
    /// `s` from `Cosines` and `Sines (..., n)`. Elements from `2n` on are copied.
    /// Fused: `X` is first RMS-normalized with `norm` as eps, and multiplied by `HeadGain`.
    Rope {
        pairing: Pairing,
        norm: Option<Real>,
    },
    /// `X (..., K)` and `Weight (M, K)` give `(..., M)`; `X (B..., N, K)` and `Weight (B..., M, K)`
    /// give `(B..., N, M)`. With `Ids (T, k)`, `X (T, 1 or k, K)` and `Weight (E, M, K)` give
    /// `(T, k, M)`, and zeros for an id out of range. Fused: `X` is first RMS-normalized with
    /// `norm` as eps and multiplied by `Gain`; the product goes through `rope`.
    Matmul {
        norm: Option<Real>,
        rope: Option<HeadRope>,
    },
    /// `Query (..., T, H, D)`, `Keys (..., S, G, D)` and `Values (..., S, G, Dv)` give
    /// `(..., T, H, Dv)`; head `h` reads group `h / (H / G)`. Query `t` sees the keys
    /// `Ranges[..., t, 0]..Ranges[..., t, 1]` whose `Mask (..., T, H, S)` is not `-inf`, and never
    /// touches others; with none it gives zeros. `Sinks (H)` are scores that have no value. With
    /// `statistics`, output 1 is `(..., T, H, 2)`: a finite shift near each row's largest score, and
    /// the sum of `exp(score - shift)`. One logarithm would lose the sum beside a shift of -1e9.
    Attention {
        scoring: Scoring,
        statistics: bool,
    },
    /// The gradient of one operand of `Attention`, in its shape. It has the same operands but for
    /// `Sinks`, and also `Upstream (..., T, H, Dv)` and `Statistics (..., T, H, 3)`.
    AttentionGradient {
        scoring: Scoring,
        of: Differentiated,
    },
    /// For each token, `S = S diag(Decay) + (S FeedbackQuery) FeedbackKeyᵀ + Values Keysᵀ`, and
    /// output 0 is `S Query`: with `reads_first`, of the `S` before that. `Values` and output 0 are
    /// `(B, T, heads..., Dv)`, and the others `(B, T, heads..., Dk)`. The feedback is optional, and
    /// its key is `Keys` by default. `S` begins as `Start (N, heads..., Dv, Dk)`, and entry `j` of
    /// output 1 `(K, N, heads..., Dv, Dk)` is `S` before the last `j` tokens. `N` is `B`; or `B` is
    /// 1, and `Ids (T)` name each token's `S`. An id out of range gives zeros.
    Recurrence {
        reads_first: bool,
    },
    /// The lower triangle of `Weight (..., n, n)`, times the result, is `X (..., n, k)`. `n` is at
    /// most `MAX_EQUATIONS`.
    SolveTri,
    /// Fused: the softmax of the rows of `X (..., r, c)`, plus `eps`. Then columns and rows take
    /// turns at being divided by `eps` plus their sums.
    Sinkhorn {
        divisions: usize,
        eps: Real,
    },
}

impl Op {
    /// Whether the value is there before the run starts.
    pub fn is_source(&self) -> bool {
        use Op::{Constant, Input, Iota, State, Weight};
        matches!(self, Input(_) | Weight(_) | State(_) | Constant(_) | Iota)
    }

    /// Whether its kernels can compute `X` as they read it.
    pub fn takes_prologue(&self) -> bool {
        use Op::{Argsort, Cumsum, Hadamard, Norm, Reduce, Sinkhorn, Softmax, TopK};
        matches!(
            self,
            Reduce(_)
                | Cumsum
                | Argsort { .. }
                | Norm { .. }
                | Softmax
                | Hadamard
                | TopK { .. }
                | Sinkhorn { .. }
        )
    }

    pub fn name(&self) -> &'static str {
        match self {
            Self::Input(_) => "input",
            Self::Weight(_) => "weight",
            Self::State(_) => "state",
            Self::Constant(_) => "constant",
            Self::Iota => "iota",
            Self::Custom(custom) => custom.name,
            Self::Map => "map",
            Self::Concat { .. } => "concat",
            Self::Gather => "gather",
            Self::SegmentSum => "index_add",
            Self::Cumsum => "cumsum",
            Self::Argsort { .. } => "argsort",
            Self::Philox { .. } => "rand_uniform",
            Self::Conv(_) => "conv",
            Self::Reduce(Reduction::Sum) => "sum",
            Self::Reduce(Reduction::Max) => "max",
            Self::Norm { kind: NormKind::Rms, .. } => "rms_norm",
            Self::Norm { kind: NormKind::Layer, .. } => "layer_norm",
            Self::Softmax => "softmax",
            Self::Hadamard => "fwht",
            Self::TopK { .. } => "top_k",
            Self::Rope { .. } => "rope",
            Self::Matmul { .. } => "matmul",
            Self::Attention { .. } => "attention",
            Self::AttentionGradient { .. } => "attention_gradient",
            Self::Recurrence { .. } => "recurrence",
            Self::SolveTri => "solve_tri",
            Self::Sinkhorn { .. } => "sinkhorn",
        }
    }
}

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

#[derive(Clone, Debug)]
pub(crate) struct Node {
    pub op: Op,
    pub inputs: Vec<(Role, Operand)>,
    /// Fused: computes the elements of `X`, which is then never stored. That operand views an
    /// `Iota`, and says only which type and layout the value would have had.
    pub prologue: Option<Box<Expr>>,
    /// Turns the op's result into output 0, element by element.
    pub expr: Expr,
    /// With a `Destination`, output 0 describes what is written, in the state's type.
    pub outputs: SmallVec<[ValueType; 1]>,
    pub location: Origin,
    /// The rules that made it of several nodes.
    pub fusions: Vec<&'static str>,
}

impl Node {
    pub fn new(
        op: Op,
        inputs: Vec<(Role, Operand)>,
        output: ValueType,
        location: impl Into<Origin>,
    ) -> Self {
        let expr = if op == Op::Map { Expr::copy() } else { Expr::result() };
        let (outputs, location) = (smallvec![output], location.into());
        Self { op, inputs, prologue: None, expr, outputs, location, fusions: Vec::new() }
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

    /// The same node on another `X`, which is stored.
    pub fn with_x(&self, x: Operand) -> Self {
        let others = self.inputs.iter().filter(|(role, _)| !role.gives_x()).cloned();
        let inputs = [(Role::X, x)].into_iter().chain(others).collect();
        Self { inputs, prologue: None, ..self.clone() }
    }

    pub fn output(&self) -> &ValueType {
        &self.outputs[0]
    }

    pub fn writes_state(&self) -> bool {
        self.has(Role::Destination)
    }

    /// In an unfused graph only a `Map` reads `Bool`, and only a plain copy to `I32` reads `I64`.
    pub fn check_storage_types(&self) -> Result<(), &'static str> {
        let reads = |dtype| self.inputs.iter().any(|(_, operand)| operand.dtype == dtype);
        let is_narrowing = self.op == Op::Map
            && self.expr == Expr::copy()
            && self.inputs.len() == 1
            && self.output().dtype == DType::I32;
        if reads(DType::I64) && !is_narrowing {
            return Err("cast I64 to I32 first");
        }
        if reads(DType::Bool) && self.op != Op::Map {
            Err("cast Bool to a number first")
        } else {
            Ok(())
        }
    }

    /// Describes output 0 under a name.
    pub fn info(&self, name: &str) -> TensorInfo {
        TensorInfo::new(name, self.output().dtype, &self.output().shape)
    }
}

impl std::ops::Index<Role> for Node {
    type Output = Operand;

    /// An operand that the op always has.
    fn index(&self, role: Role) -> &Operand {
        self.input(role).unwrap_or_else(|| unreachable!("{} has no {role:?}", self.op.name()))
    }
}

/// Nodes in program order: each follows its inputs, and a state write follows every reader of
/// the version that it replaces.
#[derive(Clone, Debug, Default)]
pub(crate) struct Ir {
    pub nodes: Vec<Node>,
    /// Each is a computed value: never a source, nor a version of a state tensor. The user's come
    /// first, and then those that `checks` read.
    pub outputs: Vec<(String, Value)>,
    pub checks: Vec<IndexCheck>,
    /// The state tensors that must be given values before they are read.
    pub parameters: BTreeSet<Arc<str>>,
}

/// Indices that the host looks at in each run. One that reaches `len` fails the run.
#[derive(Clone, Debug)]
pub(crate) struct IndexCheck {
    pub op: Arc<str>,
    pub location: Origin,
    pub len: usize,
    /// The name of the `I32` input that holds them. Otherwise they, or their largest, are in the
    /// next of the outputs that are not the user's, and this tells that value from others.
    pub port: Arc<str>,
    pub is_input: bool,
    /// Where they are in that. It shows no element twice.
    pub layout: Layout,
}

impl Ir {
    /// The outputs that the user declared.
    pub fn own_outputs(&self) -> &[(String, Value)] {
        let hidden = self.checks.iter().filter(|check| !check.is_input).count();
        &self.outputs[..self.outputs.len() - hidden]
    }

    pub fn value_type(&self, value: Value) -> &ValueType {
        &self.nodes[value.node].outputs[usize::from(value.output)]
    }

    /// For each node, the node whose memory holds its output 0: itself, or for a state write the
    /// `State` node.
    pub fn storage(&self) -> Vec<NodeId> {
        let mut storage: Vec<NodeId> = Vec::with_capacity(self.nodes.len());
        for (id, node) in self.nodes.iter().enumerate() {
            storage.push(node.input(Role::Destination).map_or(id, |old| storage[old.value.node]));
        }
        storage
    }
}
