//! How a shape rule takes its operands.

use smallvec::SmallVec;

use crate::dtype::{DType, Shape};
use crate::graph::ir::{Operand, Role, ValueType};
use crate::graph::{Checked, require};

/// What an operand's elements may be.
#[derive(Clone, Copy)]
pub(super) enum Kind {
    Floats,
    /// Floats, or a type that is read as floats.
    Encoded,
    Ints,
    /// Floats or `I32`.
    Numbers,
    /// All of the above.
    NumbersOrEncoded,
    /// Also `Bool` and `U8`. Only `I64` is left out: nodes read its words.
    Any,
}

pub(crate) struct Operands<'a> {
    all: &'a [(Role, Operand)],
    declared: Option<&'a ValueType>,
    taken: SmallVec<[Role; 8]>,
    allows_empty: bool,
}

impl<'a> Operands<'a> {
    pub(super) fn new(all: &'a [(Role, Operand)], declared: Option<&'a ValueType>) -> Self {
        Self { all, declared, taken: SmallVec::new(), allows_empty: false }
    }

    /// Output 0 as the caller or the file gave it.
    pub(super) fn declared(&self) -> Checked<&'a ValueType> {
        self.declared.ok_or_else(|| "the type of its result is not declared".to_owned())
    }

    /// Says that the result is a sum over the operands, and so is zeros if one is empty.
    /// Otherwise an operand may be empty only if all results are.
    pub(super) fn allow_empty(&mut self) {
        self.allows_empty = true;
    }

    /// An operand that the rule has yet to take, if it is there.
    pub(super) fn peek(&self, role: Role) -> Option<&'a Operand> {
        // Rules mostly take operands in their order, which keeps thousands of parts cheap.
        let has_role = |input: &&(Role, Operand)| input.0 == role;
        let next = self.all.get(self.taken.len()).filter(has_role);
        next.or_else(|| self.all.iter().find(has_role)).map(|(_, operand)| operand)
    }

    pub(super) fn take(&mut self, role: Role, kind: Kind) -> Checked<&'a Operand> {
        let operand = self.peek(role).ok_or_else(|| format!("it has no input {role}"))?;
        self.taken.push(role);
        let dtype = operand.dtype;
        let (is_float, is_int, is_encoded) =
            (dtype.is_float(), dtype == DType::I32, dtype.is_encoded());
        let (suits, wanted) = match kind {
            Kind::Floats => (is_float, "a float type"),
            Kind::Encoded => (is_float || is_encoded, "a float or quantized type"),
            Kind::Ints => (is_int, "I32"),
            Kind::Numbers => (is_float || is_int, "a float type or I32"),
            Kind::NumbersOrEncoded => (is_float || is_int || is_encoded, "I32 or read as floats"),
            Kind::Any => (dtype != DType::I64, "of at most 32 bits"),
        };
        require!(suits, "{} must be {wanted}, not {}", noun(role), operand.describe());
        Ok(operand)
    }

    pub(super) fn shaped(
        &mut self,
        role: Role,
        kind: Kind,
        shape: &[usize],
    ) -> Checked<&'a Operand> {
        let operand = self.take(role, kind)?;
        let has = operand.shape();
        require!(has.iter().eq(shape), "{} must be {}, not {has}", noun(role), Shape::from(shape));
        Ok(operand)
    }

    /// Returns whether it is there.
    pub(super) fn optional(&mut self, role: Role, kind: Kind, shape: &[usize]) -> Checked<bool> {
        self.peek(role).map_or(Ok(false), |_| self.shaped(role, kind, shape).map(|_| true))
    }

    pub(super) fn extents<const RANK: usize>(
        &mut self,
        role: Role,
        kind: Kind,
    ) -> Checked<[usize; RANK]> {
        let shape = self.take(role, kind)?.shape();
        let misfit = |_| format!("{} must have {RANK} axes, not the shape {shape}", noun(role));
        shape[..].try_into().map_err(misfit)
    }

    /// `X`, which must have an axis.
    pub(super) fn rows(&mut self, kind: Kind) -> Checked<&'a Operand> {
        let x = self.take(Role::X, kind)?;
        require!(!x.shape().is_empty(), "a scalar has no rows");
        Ok(x)
    }

    /// Checks that the rule has taken all operands, and that it can do without the empty ones.
    pub(super) fn finish(&self, results: &[ValueType]) -> Checked<()> {
        if self.taken.len() < self.all.len() {
            return Err(match self.all.iter().find(|(role, _)| !self.taken.contains(role)) {
                Some((role, _)) => format!("it takes no input {role}"),
                None => "two inputs have one name".to_owned(),
            });
        }
        if let Some((role, empty)) = self.all.iter().find(|(_, it)| it.layout.is_empty()) {
            let is_defined = self.allows_empty || results.iter().all(|of| of.shape.is_void());
            require!(is_defined, "{} cannot be empty, as {} is", noun(*role), empty.shape());
        }
        Ok(())
    }
}

/// What errors call an operand.
fn noun(role: Role) -> String {
    match role {
        Role::X => "the input".to_owned(),
        Role::Query => "the queries".to_owned(),
        Role::Rows => "the ids".to_owned(),
        Role::Arg(_) | Role::Part(_) => role.to_string(),
        _ => format!("the {role}"),
    }
}
