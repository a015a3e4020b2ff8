//! How a file spells each primitive, and the way to and from the IR.
//!
//! Names here are frozen. Later versions of the crate may only add to them.

use serde::{Deserialize, Serialize};

use super::bounded::{List, Name};
use super::values::{self, Number, is_default};
use crate::dtype::DType;
use crate::graph::Checked;
use crate::graph::expr::{Expr, Real, Reduction, Step, StepId};
use crate::graph::func::Func;
use crate::graph::ir::{Node, ValueType};
use crate::graph::prim::{
    Argsort, Attention, AttentionGradient, Blocks, Concat, Conv, Differentiated, Leaf, Map, Norm,
    NormKind, Op, Pairing, Philox, Recurrence, Rnn, Scoring, Slopes, Sweep, TopK,
};

const MAX_STEPS: usize = 64;
const MAX_VALUES: usize = 1 << 22;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub(super) enum SavedOp {
    Input(Name),
    Weight(Name),
    State(Name),
    Constant(List<Number, MAX_VALUES>),
    Arange,
    Map(List<SavedStep, MAX_STEPS>),
    Concat {
        axis: usize,
    },
    Gather,
    JoinWords,
    ToBlocks,
    FromBlocks,
    SegmentSum,
    Sum,
    Max,
    Cumsum,
    Argsort {
        descending: bool,
    },
    Philox {
        word: u8,
    },
    Conv {
        stride: [usize; 3],
        dilation: [usize; 3],
        padding: [usize; 3],
    },
    RmsNorm {
        eps: Number,
    },
    LayerNorm {
        eps: Number,
    },
    Softmax,
    Fwht,
    TopK {
        k: usize,
    },
    Rope {
        pairing: SavedPairing,
    },
    Matmul,
    Attention {
        scale: Number,
        #[serde(skip_serializing_if = "Option::is_none")]
        soft_cap: Option<Number>,
        #[serde(skip_serializing_if = "Option::is_none")]
        alibi: Option<Alibi>,
        #[serde(default, skip_serializing_if = "is_default")]
        statistics: bool,
        #[serde(skip_serializing_if = "Option::is_none")]
        max_keys: Option<usize>,
        /// Only in version 1: see `upgrade`.
        #[serde(default, skip_serializing)]
        log_sums: bool,
    },
    AttentionGradient {
        of: Name,
        scale: Number,
        #[serde(skip_serializing_if = "Option::is_none")]
        soft_cap: Option<Number>,
        #[serde(skip_serializing_if = "Option::is_none")]
        alibi: Option<Alibi>,
    },
    Recurrence {
        reads_first: bool,
    },
    Rnn {
        cell: Rnn,
    },
    SolveTri,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Alibi {
    max_bias: Number,
    heads: usize,
}

impl Alibi {
    fn of(slopes: Slopes) -> Self {
        Self { max_bias: slopes.max_bias.into(), heads: slopes.heads }
    }
}

fn scoring(scale: Number, soft_cap: Option<Number>, alibi: Option<Alibi>) -> Scoring {
    let slopes = alibi.and_then(|it| Slopes::new(Real::from(it.max_bias).get(), it.heads));
    Scoring { scale: scale.into(), soft_cap: soft_cap.map(Into::into), slopes }
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum SavedPairing {
    Adjacent,
    Halves,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum SavedStep {
    Arg(u8),
    Float(Number),
    Int(i32),
    Cast(DType, StepId),
    Apply(Name, List<StepId, 4>),
}

impl SavedOp {
    pub fn of(node: &Node) -> Checked<Self> {
        let named = |name: &str| Name(name.to_owned());
        Ok(match node.op {
            Op::Leaf(Leaf::Input(ref name)) => Self::Input(named(name)),
            Op::Leaf(Leaf::Weight(ref name)) => Self::Weight(named(name)),
            Op::Leaf(Leaf::State(ref name)) => Self::State(named(name)),
            Op::Leaf(Leaf::Constant(ref bytes)) => {
                Self::Constant(List(values::numbers(node.output().dtype, bytes)))
            }
            Op::Leaf(Leaf::Iota) => Self::Arange,
            Op::Custom(_) => return Err("a file never holds a custom kernel".to_owned()),
            Op::Map(Map(ref expr)) => {
                Self::Map(List(expr.steps.iter().map(SavedStep::of).collect()))
            }
            Op::Concat(Concat { axis }) => Self::Concat { axis },
            Op::Gather => Self::Gather,
            Op::JoinWords => Self::JoinWords,
            Op::Blocks(Blocks::To) => Self::ToBlocks,
            Op::Blocks(Blocks::From(_)) => Self::FromBlocks,
            Op::SegmentSum => Self::SegmentSum,
            Op::Reduce(Reduction::Sum) => Self::Sum,
            Op::Reduce(Reduction::Max) => Self::Max,
            Op::Cumsum => Self::Cumsum,
            Op::Argsort(Argsort { descending }) => Self::Argsort { descending },
            Op::Philox(Philox { word }) => Self::Philox { word },
            Op::Conv(Conv(ref sweeps)) => Self::Conv {
                stride: sweeps.map(|sweep| sweep.stride),
                dilation: sweeps.map(|sweep| sweep.dilation),
                padding: sweeps.map(|sweep| sweep.padding),
            },
            Op::Norm(Norm { kind: NormKind::Rms, eps }) => Self::RmsNorm { eps: eps.into() },
            Op::Norm(Norm { kind: NormKind::Layer, eps }) => Self::LayerNorm { eps: eps.into() },
            Op::Softmax => Self::Softmax,
            Op::Hadamard => Self::Fwht,
            Op::TopK(TopK { k }) => Self::TopK { k },
            Op::Rope(pairing) => Self::Rope {
                pairing: match pairing {
                    Pairing::Adjacent => SavedPairing::Adjacent,
                    Pairing::Halves => SavedPairing::Halves,
                },
            },
            Op::Matmul => Self::Matmul,
            Op::Attention(Attention {
                scoring: Scoring { scale, soft_cap, slopes },
                statistics,
                max_keys,
            }) => Self::Attention {
                scale: scale.into(),
                soft_cap: soft_cap.map(Into::into),
                alibi: slopes.map(Alibi::of),
                statistics,
                max_keys,
                log_sums: false,
            },
            Op::AttentionGradient(AttentionGradient {
                scoring: Scoring { scale, soft_cap, slopes },
                of,
            }) => Self::AttentionGradient {
                scale: scale.into(),
                soft_cap: soft_cap.map(Into::into),
                alibi: slopes.map(Alibi::of),
                of: Name(of.role().to_string()),
            },
            Op::Recurrence(Recurrence { reads_first, snapshots: _ }) => {
                Self::Recurrence { reads_first }
            }
            Op::Rnn(cell) => Self::Rnn { cell },
            Op::SolveTri => Self::SolveTri,
        })
    }

    /// The op of a node with these results.
    pub fn load(self, outputs: &[ValueType]) -> Checked<Op> {
        Ok(match self {
            Self::Input(name) => Leaf::Input(name.0.into()).into(),
            Self::Weight(name) => Leaf::Weight(name.0.into()).into(),
            Self::State(name) => Leaf::State(name.0.into()).into(),
            Self::Constant(numbers) => {
                Leaf::Constant(values::bytes(outputs[0].dtype, &numbers.0)?.into()).into()
            }
            Self::Arange => Leaf::Iota.into(),
            Self::Map(steps) => {
                let steps = steps.0.into_iter().map(SavedStep::load).collect::<Checked<_>>()?;
                Map(Expr { steps }).into()
            }
            Self::Concat { axis } => Op::Concat(Concat { axis }),
            Self::Gather => Op::Gather,
            Self::JoinWords => Op::JoinWords,
            Self::ToBlocks => Blocks::To.into(),
            Self::FromBlocks => Blocks::From(outputs[0].dtype).into(),
            Self::SegmentSum => Op::SegmentSum,
            Self::Sum => Op::Reduce(Reduction::Sum),
            Self::Max => Op::Reduce(Reduction::Max),
            Self::Cumsum => Op::Cumsum,
            Self::Argsort { descending } => Op::Argsort(Argsort { descending }),
            Self::Philox { word } => Op::Philox(Philox { word }),
            Self::Conv { stride, dilation, padding } => {
                Op::Conv(Conv(Box::new([0, 1, 2].map(|axis| Sweep {
                    stride: stride[axis],
                    dilation: dilation[axis],
                    padding: padding[axis],
                }))))
            }
            Self::RmsNorm { eps } => Op::Norm(Norm { kind: NormKind::Rms, eps: eps.into() }),
            Self::LayerNorm { eps } => Op::Norm(Norm { kind: NormKind::Layer, eps: eps.into() }),
            Self::Softmax => Op::Softmax,
            Self::Fwht => Op::Hadamard,
            Self::TopK { k } => Op::TopK(TopK { k }),
            Self::Rope { pairing: SavedPairing::Adjacent } => Op::Rope(Pairing::Adjacent),
            Self::Rope { pairing: SavedPairing::Halves } => Op::Rope(Pairing::Halves),
            Self::Matmul => Op::Matmul,
            Self::Attention { scale, soft_cap, alibi, statistics, max_keys, log_sums } => {
                let statistics = statistics || log_sums;
                let scoring = scoring(scale, soft_cap, alibi);
                Op::Attention(Attention { scoring, statistics, max_keys })
            }
            Self::AttentionGradient { scale, soft_cap, alibi, of: Name(name) } => {
                let of = Differentiated::ALL.into_iter().find(|of| of.role().to_string() == name);
                let of = of.ok_or_else(|| format!("{name:?} is not query, keys or values"))?;
                Op::AttentionGradient(AttentionGradient {
                    scoring: scoring(scale, soft_cap, alibi),
                    of,
                })
            }
            Self::Recurrence { reads_first } => {
                let snapshots = outputs.get(1).and_then(|states| states.shape.first().copied());
                Op::Recurrence(Recurrence { reads_first, snapshots: snapshots.unwrap_or(1) })
            }
            Self::Rnn { cell } => Op::Rnn(cell),
            Self::SolveTri => Op::SolveTri,
        })
    }
}

impl SavedStep {
    fn of(step: &Step) -> Self {
        match *step {
            Step::Result(_) | Step::Lookup { .. } | Step::Total { .. } | Step::Store { .. } => {
                unreachable!("only fusion makes such a step")
            }
            Step::Arg(arg) => Self::Arg(arg),
            Step::Float(value) => Self::Float(value.into()),
            Step::Int(value) => Self::Int(value),
            Step::Cast(dtype, x) => Self::Cast(dtype, x),
            Step::Apply(func, ref of) => Self::Apply(Name(func.name()), List(of.to_vec())),
        }
    }

    fn load(self) -> Checked<Step> {
        Ok(match self {
            Self::Arg(arg) => Step::Arg(arg),
            Self::Float(value) => Step::Float(value.into()),
            Self::Int(value) => Step::Int(value),
            Self::Cast(dtype, x) => Step::Cast(dtype, x),
            Self::Apply(Name(name), List(of)) => {
                let func = Func::named(&name).ok_or_else(|| format!("{name:?} is no function"))?;
                Step::Apply(func, of.into_iter().collect())
            }
        })
    }
}
