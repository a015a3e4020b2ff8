//! Truth values.
//!
//! A comparison is computed as 0 or 1 in the type of its operands, so arithmetic on it needs no
//! conversion and keeps that type. The builder remembers which values are such flags, and users
//! see them as `Bool`. Only sources, state and outputs are stored as bytes.

use std::collections::HashSet;
use std::ops::{BitAnd, BitOr, BitXor, Not};

use super::expr::{Step, StepId};
use super::func::Func;
use super::ir::{Node, Op, Operand, Reduction, Role, Value};
use super::{Tensor, require};
use crate::dtype::DType;

fn is_bool(operand: &Operand, booleans: &HashSet<Value>) -> bool {
    operand.dtype == DType::Bool || booleans.contains(&operand.value)
}

/// Whether an unfused node compares, moves flags, or combines them into flags.
pub(super) fn gives_bool(node: &Node, booleans: &HashSet<Value>) -> bool {
    let holds_flags = |role| is_bool(&node[role], booleans);
    match node.op {
        Op::Map => !node.writes_state() && is_flag(node, node.expr.last(), &holds_flags),
        Op::Gather | Op::Reduce(Reduction::Max) => holds_flags(Role::X),
        Op::Concat { .. } => node.inputs.iter().all(|(_, part)| is_bool(part, booleans)),
        _ => false,
    }
}

fn is_flag(node: &Node, step: StepId, holds_flags: &impl Fn(Role) -> bool) -> bool {
    let flag = |step: &StepId| is_flag(node, *step, holds_flags);
    let is_number = |step: &StepId, number: i32| match *node.expr.step(*step) {
        Step::Int(value) => value == number,
        Step::Float(value) => value.get() == number as f32,
        _ => false,
    };
    let flag_or_bit = |step: &StepId| flag(step) || is_number(step, 0) || is_number(step, 1);
    match node.expr.step(step) {
        Step::Arg(arg) => holds_flags(Role::Arg(*arg)),
        Step::Cast(_, x) => flag(x),
        Step::Apply(Func::Less | Func::LessEqual | Func::Equal, _) => true,
        Step::Apply(Func::Mul | Func::Min | Func::Max | Func::Detach, args) => {
            args.iter().all(flag)
        }
        Step::Apply(Func::Sub, args) => is_number(&args[0], 1) && flag(&args[1]),
        Step::Apply(Func::Select, args) => {
            args[1..].iter().any(flag) && args[1..].iter().all(flag_or_bit)
        }
        _ => false,
    }
}

impl Tensor<'_> {
    pub(super) fn is_bool(self) -> bool {
        let booleans = &self.graph.builder.borrow().booleans;
        self.with_view(|operand| is_bool(operand, booleans)) == Some(true)
    }

    /// Bytes of `Bool` as flags that every op can read. Any other tensor stays as it is.
    #[track_caller]
    pub(super) fn unpacked(self) -> Self {
        if self.stored_dtype() == DType::Bool { self.contiguous() } else { self }
    }

    /// Applies a logical op to operands that must be `Bool`.
    #[track_caller]
    fn logical(self, op: &'static str, other: Self, rule: fn(Self, Self) -> Self) -> Self {
        self.graph.composite(op, || {
            for dtype in [self, other].map(Self::dtype) {
                require!(dtype == DType::Bool, "it takes Bool, not {dtype}; compare or cast first");
            }
            Ok(rule(self, other))
        })
    }
}

impl BitAnd for Tensor<'_> {
    type Output = Self;

    #[track_caller]
    fn bitand(self, other: Self) -> Self {
        self.logical("and", other, |a, b| a.minimum(b))
    }
}

impl BitOr for Tensor<'_> {
    type Output = Self;

    #[track_caller]
    fn bitor(self, other: Self) -> Self {
        self.logical("or", other, |a, b| a.maximum(b))
    }
}

impl BitXor for Tensor<'_> {
    type Output = Self;

    #[track_caller]
    fn bitxor(self, other: Self) -> Self {
        self.logical("xor", other, |a, b| a.equals(b).equals(0))
    }
}

impl Not for Tensor<'_> {
    type Output = Self;

    #[track_caller]
    fn not(self) -> Self {
        self.logical("not", self, |a, _| a.equals(0))
    }
}
