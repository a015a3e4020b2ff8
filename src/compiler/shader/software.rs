//! Edits for software drivers, on which a subgroup is the lanes of one SIMD register.

use spirv::{LoopControl, Op, Scope};

use super::words::{Instruction, Spirv};

/// An unrolled kernel takes ten times as long to build: up to 20 seconds.
pub(super) fn keep_loops_rolled(spirv: &mut Spirv) {
    for merge in spirv.code.iter_mut().filter(|each| each.op == Op::LoopMerge) {
        if merge.operands[2] == LoopControl::UNROLL.bits() {
            merge.operands[2] = LoopControl::DONT_UNROLL.bits();
        }
    }
}

/// Lavapipe takes a subgroup's barrier for the workgroup's. If only some subgroups reach one, they
/// then fall out of step at all later barriers. Lanes need not wait for each other, so it is enough
/// to order their accesses.
pub(super) fn spare_subgroups_from_waiting(spirv: &mut Spirv) {
    for at in 0..spirv.code.len() {
        let Instruction { op: Op::ControlBarrier, operands } = &spirv.code[at] else { continue };
        if spirv.constant_value(operands[0]) == Some(Scope::Subgroup as u32) {
            spirv.code[at] = Instruction::new(Op::MemoryBarrier, &operands[1..]);
        }
    }
}
