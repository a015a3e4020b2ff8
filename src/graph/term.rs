//! The operands of elementwise ops, and the type of their result.
//!
//! Operands of one type keep it. Mixed types give `F32`, and so do integers where the function
//! has no integer form. A plain number never widens a float tensor. `U8` counts as `I32`, so that
//! nothing wraps at 8 bits. `flags` has the rules of `Bool`, and `int64` those of `I64`.

use super::builder::Tensor;
use super::func::Func;
use crate::dtype::DType;

/// An operand of an elementwise op: a [`Tensor`], an `f32` or an `i32`.
pub trait IntoTensor<'g>: Into<Term<'g>> {}

impl<'g> IntoTensor<'g> for Tensor<'g> {}
impl<'g> IntoTensor<'g> for Term<'g> {}
impl IntoTensor<'_> for f32 {}
impl IntoTensor<'_> for i32 {}

/// Users cannot name it, which seals [`IntoTensor`].
#[derive(Clone, Copy)]
pub enum Term<'g> {
    Tensor(Tensor<'g>),
    Float(f32),
    Int(i32),
}

impl<'g> From<Tensor<'g>> for Term<'g> {
    fn from(tensor: Tensor<'g>) -> Self {
        Self::Tensor(tensor)
    }
}

impl From<f32> for Term<'_> {
    fn from(value: f32) -> Self {
        Self::Float(value)
    }
}

impl From<i32> for Term<'_> {
    fn from(value: i32) -> Self {
        Self::Int(value)
    }
}

impl Term<'_> {
    pub(super) fn is_i64(self) -> bool {
        matches!(self, Self::Tensor(tensor) if tensor.stored_dtype() == DType::I64)
    }
}

pub(super) fn result_type(func: Func, terms: &[Term<'_>]) -> DType {
    // A condition chooses between values; it has no say in their type.
    let values = &terms[usize::from(func == Func::Select)..];
    let has_fraction = values.iter().any(|term| matches!(term, Term::Float(_)));
    let mut tensors = values.iter().filter_map(|term| match term {
        Term::Tensor(tensor) => Some(tensor.stored_dtype()),
        _ => None,
    });
    let is_byte = |term: &Term<'_>| match *term {
        Term::Tensor(tensor) => tensor.stored_dtype() == DType::U8,
        Term::Int(number) => u8::try_from(number).is_ok(),
        Term::Float(_) => false,
    };
    if func == Func::Select && values.iter().all(is_byte) {
        return tensors.next().unwrap_or(DType::I32);
    }
    let computed = tensors.map(|dtype| if dtype.is_integer() { DType::I32 } else { dtype });
    match computed.reduce(|a, b| if a == b { a } else { DType::F32 }).unwrap_or(DType::I32) {
        DType::I32 if !has_fraction && func.on_ints().is_some() => DType::I32,
        dtype if dtype.is_float() => dtype,
        _ => DType::F32,
    }
}
