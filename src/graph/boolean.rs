//! Logical ops.

use std::ops::{BitAnd, BitOr, BitXor, Not};

use super::builder::Tensor;
use super::checked::require;
use super::flags::is_bool;
use crate::dtype::DType;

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
