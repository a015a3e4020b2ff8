//! Keeps drivers from rewriting arithmetic by rules that hold only for real numbers.
//!
//! Left alone, they turn `(1 - p) + 1e-8` into `1 - p`, and assume that nothing is infinite.

use std::collections::{HashMap, HashSet};

use spirv::{Capability, Decoration, ExecutionMode, Op};

use super::words::{Id, Instruction, Spirv};

/// Forbids reordering and fusing in the functions that call `marker`, and in all that they call.
/// With `everywhere`, that is every function.
pub(super) fn forbid_contraction(spirv: &mut Spirv, marker: Option<Id>, everywhere: bool) {
    let mut callees: HashMap<Id, Vec<Id>> = HashMap::new();
    let mut results: HashMap<Id, Vec<Id>> = HashMap::new();
    let (mut function, mut pending) = (0, Vec::new());
    spirv.code.retain(|Instruction { op, operands }| {
        match op {
            Op::Function => {
                function = operands[1];
                pending.extend(everywhere.then_some(function));
            }
            Op::FunctionCall if Some(operands[2]) == marker => {
                pending.push(function);
                return false;
            }
            Op::FunctionCall => callees.entry(function).or_default().push(operands[2]),
            _ if is_arithmetic(*op) => results.entry(function).or_default().push(operands[1]),
            _ => {}
        }
        true
    });

    let (mut seen, mut decorations) = (HashSet::new(), Vec::new());
    while let Some(function) = pending.pop() {
        if seen.insert(function) {
            pending.extend(callees.remove(&function).unwrap_or_default());
            decorations.extend(results.remove(&function).unwrap_or_default());
        }
    }
    spirv.decorate_all(decorations.into_iter().map(|id| [id, Decoration::NoContraction as u32]));
}

fn is_arithmetic(op: Op) -> bool {
    use Op::{Dot, ExtInst, FAdd, FDiv, FMul, FNegate, FRem, FSub};
    matches!(op, FAdd | FSub | FMul | FDiv | FRem | FNegate | Dot | ExtInst)
        || matches!(op, Op::VectorTimesScalar | Op::MatrixTimesScalar)
}

/// Asks for IEEE's infinities, NaN and signed zeros in `f32`. It also turns MoltenVK's fast math off.
pub(super) fn preserve_special_values(spirv: &mut Spirv) {
    let Some(at) = spirv.code.iter().position(|each| each.op == Op::ExecutionMode) else { return };
    let entry_point = spirv.code[at].operands[0];
    let mode = [entry_point, ExecutionMode::SignedZeroInfNanPreserve as u32, 32];
    spirv.code.insert(at, Instruction::new(Op::ExecutionMode, &mode));
    spirv.require(Capability::SignedZeroInfNanPreserve);
}
