//! Which values are truth values.
//!
//! A comparison is computed as 0 or 1 in the type of its operands, so arithmetic on it needs no
//! conversion and keeps that type. The builder remembers which values are such flags, and users
//! see them as `Bool`. Only sources, state and outputs are stored as bytes.

use std::collections::HashSet;

use foldhash::fast::RandomState;

use super::expr::{Expr, Reduction, Step, StepId};
use super::func::Func;
use super::ir::{Node, Operand, Role, Value};
use super::prim::{Map, Op};
use crate::dtype::DType;

pub(super) fn is_bool(operand: &Operand, booleans: &HashSet<Value, RandomState>) -> bool {
    operand.dtype == DType::Bool || booleans.contains(&operand.value)
}

/// Whether a node compares, moves flags, or combines them into flags.
pub(super) fn gives_bool(node: &Node, booleans: &HashSet<Value, RandomState>) -> bool {
    let holds_flags = |role| is_bool(&node[role], booleans);
    match &node.op {
        Op::Map(Map(expr)) => !node.writes_state() && is_flag(expr, expr.last(), &holds_flags),
        Op::Gather | Op::Reduce(Reduction::Max) => holds_flags(Role::X),
        Op::Concat(_) => node.inputs.iter().all(|(_, part)| is_bool(part, booleans)),
        _ => false,
    }
}

fn is_flag(expr: &Expr, step: StepId, holds_flags: &impl Fn(Role) -> bool) -> bool {
    let flag = |step: &StepId| is_flag(expr, *step, holds_flags);
    let is_number = |step: &StepId, number: i32| match *expr.step(*step) {
        Step::Int(value) => value == number,
        Step::Float(value) => value.get() == number as f32,
        _ => false,
    };
    let flag_or_bit = |step: &StepId| flag(step) || is_number(step, 0) || is_number(step, 1);
    match expr.step(step) {
        Step::Arg(arg) => holds_flags(Role::Arg(*arg)),
        Step::Cast(_, x) => flag(x),
        Step::Apply(Func::Less | Func::LessEqual | Func::Equal | Func::WideLess, _) => true,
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
