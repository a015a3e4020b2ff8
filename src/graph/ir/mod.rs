//! A graph as data: what `Graph` builds, passes rewrite and executors read.
//!
//! The same structures hold both IRs. The nodes of the built one, `Ir<Op>`, are primitives. Those
//! of the fused one are in `compiler::fused`.

mod dag;
mod node;
mod operand;
mod role;
mod verify;

pub(crate) use dag::{IndexCheck, Ir};
pub(crate) use node::{Node, Operation, Origin};
pub(crate) use operand::{NodeId, Operand, Value, ValueType};
pub(crate) use role::Role;
pub(crate) use verify::{no_result, not_earlier};
