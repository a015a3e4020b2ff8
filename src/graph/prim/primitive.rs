//! What each primitive must say about itself. No method has a default.

use smallvec::SmallVec;

use super::cut::{Cut, Cutter};
use super::operands::Operands;
use crate::dtype::{DType, Shape};
use crate::graph::Checked;
use crate::graph::grad::Backward;
use crate::graph::ir::{Operand, Role, ValueType};

/// The type of each output.
pub(crate) type Results = SmallVec<[ValueType; 1]>;

/// The elementwise work that a primitive's kernels can do beside their own.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Fusion {
    None,
    /// On each result, before it is stored.
    Epilogue,
    /// Also to compute `X` as it is read.
    PrologueAndEpilogue,
}

pub(crate) trait Primitive {
    /// For errors and labels.
    fn name(&self) -> &'static str;

    /// The shape rule. It takes each operand that the primitive accepts, and checks the parameters.
    fn results(&self, operands: &mut Operands<'_>) -> Checked<Results>;

    /// The ways in which a node may be halved if an operand is too large for one binding.
    fn cuts(&self, node: Cutter<'_>) -> Vec<Cut>;

    fn fusion(&self) -> Fusion;

    /// Gives each operand its gradient.
    fn gradient(&self, step: &mut Backward<'_, '_>) -> Checked<()>;
}

impl dyn Primitive {
    /// Applies the shape rule, for the builder and the verifiers alike. `declared` is output 0, from
    /// which a rule takes what the operands leave open.
    pub fn infer(
        &self,
        inputs: &[(Role, Operand)],
        declared: Option<&ValueType>,
    ) -> Checked<Results> {
        let mut operands = Operands::new(inputs, declared);
        let results = self.results(&mut operands)?;
        results.iter().try_for_each(ValueType::check)?;
        operands.finish(&results)?;
        Ok(results)
    }
}

/// The results of a primitive with one output.
pub(super) fn gives(dtype: DType, shape: impl Into<Shape>) -> Checked<Results> {
    Ok(Results::from_buf([ValueType::new(dtype, shape)]))
}
