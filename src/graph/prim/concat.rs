//! Joining tensors.

use super::cut::{Cut, Cutter};
use super::operands::{Kind, Operands};
use super::primitive::{Fusion, Primitive, Results, gives};
use crate::dtype::DType;
use crate::graph::builder::Caller;
use crate::graph::grad::Backward;
use crate::graph::ir::{Operand, Role};
use crate::graph::tensor::axis_of;
use crate::graph::{Checked, Graph, Tensor, require};

/// Joins the `Part`s along an axis, in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Concat {
    pub axis: usize,
}

impl Primitive for Concat {
    fn name(&self) -> &'static str {
        "concat"
    }

    fn results(&self, operands: &mut Operands<'_>) -> Checked<Results> {
        let (axis, first) = (self.axis, operands.take(Role::Part(0), Kind::Any)?);
        require!(
            first.dtype.is_float() || matches!(first.dtype, DType::I32 | DType::U8),
            "cast {} to F32 first",
            first.describe()
        );
        let mut shape = first.shape().clone();
        require!(axis < shape.len(), "{shape} has no axis {axis}");
        for role in (1..).map(Role::Part) {
            let Some(part) = operands.peek(role) else { break };
            let (a, b) = (first.shape(), operands.take(role, Kind::Any)?.shape());
            let fits = a.len() == b.len() && (0..a.len()).all(|i| i == axis || a[i] == b[i]);
            require!(
                fits && part.dtype == first.dtype,
                "cannot join {} and {} along axis {axis}",
                first.describe(),
                part.describe()
            );
            shape.0[axis] = shape[axis].saturating_add(b[axis]);
        }
        gives(first.dtype, shape)
    }

    fn cuts(&self, _: Cutter<'_>) -> Vec<Cut> {
        // It is lowered to a copy of each part, and those are cut.
        Vec::new()
    }

    fn fusion(&self) -> Fusion {
        Fusion::Epilogue
    }

    fn gradient(&self, step: &mut Backward<'_, '_>) -> Checked<()> {
        let mut start = 0;
        for (_, part) in &step.node.inputs {
            let end = start + part.shape()[self.axis];
            if step.active.contains(&part.value) {
                step.add_share(part, step.dy().slice(self.axis as isize, start..end));
            }
            start = end;
        }
        Ok(())
    }
}

impl Graph {
    /// Joins tensors of one type along `axis`. All their other extents must agree.
    ///
    /// ```
    /// # use vkgraph::{DType, Graph};
    /// # let g = Graph::new();
    /// let x = g.input("x", DType::F32, [2, 3, 4]);
    /// assert_eq!(g.concat(&[x, x], 1).shape()[..], [2, 6, 4]);
    /// ```
    #[track_caller]
    pub fn concat(&self, parts: &[Tensor<'_>], axis: isize) -> Tensor<'_> {
        self.build("concat", |at| {
            // Flags that are held in differing types meet in one.
            let are_flags = parts.iter().all(|part| part.is_bool());
            let held = |x: &Tensor<'_>| match parts[0].stored_dtype() {
                DType::Bool if are_flags => self.operand(x.to(DType::I32)),
                dtype if are_flags => self.operand(x.to(dtype)),
                _ => self.operand(*x),
            };
            let parts: Vec<_> = parts.iter().map(held).collect::<Checked<_>>()?;
            let first = parts.first().ok_or("there is nothing to join")?;
            let concat = Concat { axis: axis_of(first.shape(), axis)? };
            if parts.iter().all(|part| part.dtype != DType::I64) {
                return self.joined(concat, parts, at);
            }
            if let Some(other) = parts.iter().find(|part| part.dtype != DType::I64) {
                return Err(format!("cannot join I64 and {}", other.describe()));
            }
            let words = parts.iter().map(|part| self.words_of(part).into());
            let (low, high) = words.unzip();
            self.join_words([self.joined(concat, low, at)?, self.joined(concat, high, at)?], at)
        })
    }

    fn joined(&self, concat: Concat, parts: Vec<Operand>, at: Caller) -> Checked<Operand> {
        let mut parts: Vec<_> = (0..).map(Role::Part).zip(parts).collect();
        // Empty parts must fit too, but are left out if there are others.
        let empty = parts.iter().filter(|(_, part)| part.layout.is_empty()).count();
        if empty > 0 || parts.len() == 1 {
            concat.results(&mut Operands::new(&parts, None))?;
        }
        if (1..parts.len()).contains(&empty) {
            let filled = parts.into_iter().map(|(_, part)| part).filter(|it| !it.layout.is_empty());
            parts = (0..).map(Role::Part).zip(filled).collect();
        }
        match &parts[..] {
            [(_, only)] if self.is_computed_whole(only) => Ok(only.clone()),
            _ => self.add(concat, parts, at),
        }
    }
}
