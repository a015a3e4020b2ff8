//! What lowering keeps of earlier nodes, for later ones to use again.

use std::collections::HashMap;
use std::ops::Range;

use foldhash::fast::RandomState;
use smallvec::SmallVec;

use super::launch::Tunable;
use crate::compiler::fused::Fused;
use crate::graph::expr::Real;
use crate::graph::ir::{Operand, Origin, Role, Value, ValueType};

/// Each problem's choice, made once.
#[derive(Default)]
pub(super) struct Choices(pub HashMap<String, (Vec<u32>, Tunable), RandomState>);

/// A node whose values are numbered as they appear, and whose views start near 0.
#[derive(PartialEq, Eq, Hash)]
pub(super) struct Form {
    pub part: &'static str,
    pub op: Fused,
    pub outputs: SmallVec<[ValueType; 1]>,
    pub location: Origin,
    /// Each with whether it is an `Iota`, and whether it is a quantized weight, whose scales are known.
    pub operands: Vec<(Option<Role>, Operand, [bool; 2])>,
}

/// What a form leaves out: each value, and the byte from which the form's views of it count.
pub(super) type Anchors = SmallVec<[(Value, u64); 8]>;

/// What a form was first lowered to.
pub(super) struct Original {
    pub anchors: Anchors,
    pub launches: Range<usize>,
    pub scratch: Range<usize>,
}

#[derive(Default)]
pub(super) struct Originals(pub HashMap<Form, Original, RandomState>);

/// The order of a staged row, which is the one in which the weights come out of their decoder.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Order {
    Plain,
    Chunks,
    Fragments,
}

impl Order {
    /// Tells apart the `Form`s that differ only in this.
    pub fn name(self) -> &'static str {
        match self {
            Self::Plain => "plain",
            Self::Chunks => "chunks",
            Self::Fragments => "fragments",
        }
    }
}

/// The activations of a product, before its norm.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Activations {
    pub x: Operand,
    pub gain: Option<Operand>,
    pub norm: Option<Real>,
    pub depth: usize,
}

/// What tiled products have had made for them: see `matmul/prepare.rs`.
#[derive(Default)]
pub(super) struct Preparations {
    pub normalized: HashMap<Activations, Operand, RandomState>,
    pub halves: HashMap<(Activations, Order), (Operand, Operand), RandomState>,
    pub bytes: HashMap<Activations, Operand, RandomState>,
    pub groupings: HashMap<(Operand, usize, usize), Operand, RandomState>,
}

impl Preparations {
    pub fn count(&self) -> usize {
        let Self { normalized, halves, bytes, groupings } = self;
        normalized.len() + halves.len() + bytes.len() + groupings.len()
    }
}
