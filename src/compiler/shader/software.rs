//! Edits for software drivers, on which a subgroup is the lanes of one SIMD register.

use std::collections::HashMap;

use spirv::{GlslStd450Op, LoopControl, Op, Scope};

use super::words::{Id, Instruction, Spirv};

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

/// SwiftShader's exponential of NaN is infinite, which Vulkan allows. A GPU's gives NaN.
pub(super) fn keep_nan_in_exponentials(spirv: &mut Spirv) {
    let is_exponential = |each: &Instruction| {
        let functions = [GlslStd450Op::Exp as u32, GlslStd450Op::Exp2 as u32];
        each.op == Op::ExtInst && functions.contains(&each.operands[3])
    };
    let mut flag_types: HashMap<Id, Id> = HashMap::new();
    let exponentials = spirv.code.iter().filter(|each| is_exponential(each));
    for kind in Vec::from_iter(exponentials.map(|each| each.operands[0])) {
        let flag = spirv.scalar_type(Op::TypeBool, &[]);
        let len = spirv.all(Op::TypeVector).find(|vector| vector[0] == kind).map(|it| it[2]);
        flag_types.insert(kind, len.map_or(flag, |len| spirv.vector_type(flag, len)));
    }
    for mut each in std::mem::take(&mut spirv.code) {
        if !is_exponential(&each) {
            spirv.code.push(each);
            continue;
        }
        let [kind, result, argument] = [0, 1, 4].map(|at| each.operands[at]);
        let (power, is_nan) = (spirv.new_id(), spirv.new_id());
        each.operands[1] = power;
        spirv.code.extend([
            each,
            Instruction::new(Op::IsNan, &[flag_types[&kind], is_nan, argument]),
            Instruction::new(Op::Select, &[kind, result, is_nan, argument, power]),
        ]);
    }
}
