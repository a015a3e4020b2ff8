//! The primitives, one in each file. All other ops are built of these.
//!
//! A file states what its primitive computes, implements [`Primitive`], and has the methods that
//! build it. In the shapes there, rows lie along the last axis, and `...` is any number of axes.

mod argsort;
mod attention;
mod attention_gradient;
mod blocks;
mod concat;
mod conv;
mod cumsum;
mod custom;
mod cut;
mod gather;
mod hadamard;
mod join_words;
mod leaf;
mod map;
mod matmul;
mod norm;
mod operands;
mod philox;
mod primitive;
mod recurrence;
mod reduce;
mod rnn;
mod rope;
mod scoring;
mod segment_sum;
mod softmax;
mod solve_tri;
mod top_k;

use std::ops::Deref;
use std::sync::Arc;

pub(crate) use argsort::Argsort;
pub(crate) use attention::Attention;
pub(crate) use attention_gradient::{AttentionGradient, Differentiated};
pub(crate) use blocks::Blocks;
pub(crate) use concat::Concat;
pub(crate) use conv::{Conv, Sweep};
pub(crate) use custom::{Custom, Grid};
pub use custom::{CustomOp, Scalar};
pub(crate) use cut::{Cut, Cutter, Join};
pub(crate) use leaf::Leaf;
pub(crate) use map::Map;
pub(crate) use norm::{Norm, NormKind};
pub(crate) use philox::Philox;
pub(crate) use primitive::{Fusion, Primitive};
pub(crate) use recurrence::Recurrence;
pub(crate) use rnn::Rnn;
pub use rope::Pairing;
pub(crate) use scoring::{PAGE_UNIT, Scoring, Slopes, misfit, paged_cells};
pub(crate) use top_k::TopK;

use super::expr::Reduction;

macro_rules! primitives {
    ($($module:ident::$plain:ident,)* ; $($name:ident($parameters:ty),)*) => {
        /// A primitive with its parameters. It dereferences to its [`Primitive`].
        #[derive(Clone, Debug, PartialEq, Eq, Hash)]
        pub(crate) enum Op {
            $($plain,)*
            $($name($parameters),)*
        }

        impl Deref for Op {
            type Target = dyn Primitive;

            fn deref(&self) -> &Self::Target {
                match self {
                    $(Self::$plain => &$module::$plain,)*
                    $(Self::$name(primitive) => primitive,)*
                }
            }
        }

        $(impl From<$module::$plain> for Op {
            fn from(_: $module::$plain) -> Self {
                Self::$plain
            }
        })*

        $(impl From<$parameters> for Op {
            fn from(primitive: $parameters) -> Self {
                Self::$name(primitive)
            }
        })*
    };
}

primitives! {
    cumsum::Cumsum,
    gather::Gather,
    hadamard::Hadamard,
    join_words::JoinWords,
    matmul::Matmul,
    segment_sum::SegmentSum,
    softmax::Softmax,
    solve_tri::SolveTri,
    ;
    Argsort(Argsort),
    Attention(Attention),
    AttentionGradient(AttentionGradient),
    Blocks(Blocks),
    Concat(Concat),
    Conv(Conv),
    Custom(Arc<Custom>),
    Leaf(Leaf),
    Map(Map),
    Norm(Norm),
    Philox(Philox),
    Recurrence(Recurrence),
    Reduce(Reduction),
    Rnn(Rnn),
    Rope(Pairing),
    TopK(TopK),
}
