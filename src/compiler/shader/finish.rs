//! The finishing pass: gives the dialect its meaning, and mends what Vulkan forbids.

use std::collections::{HashMap, HashSet};

use spirv::{
    Capability, CooperativeMatrixUse, Decoration, LoopControl, MemoryAccess, MemorySemantics, Op,
    Scope, StorageClass,
};

use super::dialect::{Override, UNROLL_MARKER};
use super::layouts;
use super::words::{Id, Instruction, Spirv};

/// Returns the `overrides` that are used, in the order of their `SpecId`s.
pub(super) fn finish(spirv: &mut Spirv, overrides: &[Override]) -> Result<Vec<Override>, String> {
    let constants = make_specialization_constants(spirv, overrides)?;
    unroll_marked_loops(spirv);
    make_device_fences(spirv);
    multiply_in_times(spirv);
    insert_matrix_elements(spirv)?;
    halve_matrix_factors(spirv);
    order_shared_memory_in_subgroup_barriers(spirv);
    share_workgroup_accesses(spirv);
    mark_aliases(spirv);
    mark_constant_tables(spirv);
    layouts::remove_forbidden(spirv)?;
    spirv.code.retain(|each| !matches!(each.op, Op::Name | Op::MemberName));
    Ok(constants)
}

/// Each private variable becomes a constant with the same id, and each load of it a copy.
fn make_specialization_constants(
    spirv: &mut Spirv,
    overrides: &[Override],
) -> Result<Vec<Override>, String> {
    let pointees: HashMap<Id, Id> = spirv.all(Op::TypePointer).map(|p| (p[0], p[2])).collect();
    let bool_type = spirv.all(Op::TypeBool).next().map(|operands| operands[0]);
    let (mut used, mut ids) = (Vec::new(), HashSet::new());
    for declared @ Override { name, .. } in overrides {
        let named = spirv.named(name);
        let Some(variable) = spirv.code.iter_mut().find(|each| {
            each.op == Op::Variable
                && each.operands[2] == StorageClass::Private as u32
                && named.contains(&each.operands[1])
        }) else {
            continue;
        };
        let (kind, id) = (pointees[&variable.operands[0]], variable.operands[1]);
        *variable = if Some(kind) == bool_type {
            Instruction::new(Op::SpecConstantFalse, &[kind, id])
        } else {
            Instruction::new(Op::SpecConstant, &[kind, id, 0])
        };
        if spirv.all(Op::Store).any(|store| store[0] == id) {
            return Err(format!("`override {name}` is assigned to"));
        }
        spirv.decorate(&[id, Decoration::SpecId as u32, used.len() as u32]);
        used.push(declared.clone());
        ids.insert(id);
    }
    for Instruction { op, operands } in &mut spirv.code {
        match op {
            Op::Load if ids.contains(&operands[2]) => *op = Op::CopyObject,
            Op::EntryPoint => {
                // The model, the function, and "main" in two words come before the variables.
                let variables: Vec<_> = operands.drain(4..).collect();
                operands.extend(variables.into_iter().filter(|id| !ids.contains(id)));
            }
            _ => {}
        }
    }
    Ok(used)
}

fn is_call(instruction: &Instruction, function: Id) -> bool {
    instruction.op == Op::FunctionCall && instruction.operands[2] == function
}

fn unroll_marked_loops(spirv: &mut Spirv) {
    let Some((marker, definition)) = spirv.function(UNROLL_MARKER) else { return };
    spirv.code.drain(definition);
    let mut is_marked = false;
    spirv.code.retain_mut(|each| {
        if each.op == Op::LoopMerge && std::mem::take(&mut is_marked) {
            each.operands[2] = LoopControl::UNROLL.bits();
        }
        is_marked |= is_call(each, marker);
        !is_call(each, marker)
    });
}

fn make_device_fences(spirv: &mut Spirv) {
    let Some((fence, definition)) = spirv.function("device_fence") else { return };
    spirv.code.drain(definition);
    let semantics = MemorySemantics::ACQUIRE_RELEASE | MemorySemantics::UNIFORM_MEMORY;
    let operands = [spirv.constant(Scope::Device as u32), spirv.constant(semantics.bits())];
    for call in spirv.code.iter_mut().filter(|each| is_call(each, fence)) {
        *call = Instruction::new(Op::MemoryBarrier, &operands);
    }
}

fn multiply_in_times(spirv: &mut Spirv) {
    let Some((_, definition)) = spirv.function("times") else { return };
    for difference in spirv.code[definition].iter_mut().filter(|each| each.op == Op::FSub) {
        difference.op = Op::FMul;
    }
}

fn insert_matrix_elements(spirv: &mut Spirv) -> Result<(), String> {
    let Some((marker, definition)) = spirv.function("with_element") else { return Ok(()) };
    spirv.code.drain(definition);
    for at in 0..spirv.code.len() {
        if is_call(&spirv.code[at], marker)
            && let [kind, id, _, matrix, index, value] = spirv.code[at].operands[..]
        {
            let index =
                spirv.constant_value(index).ok_or("`with_element` needs a literal index")?;
            spirv.code[at] =
                Instruction::new(Op::CompositeInsert, &[kind, id, value, matrix, index]);
        }
    }
    Ok(())
}

/// naga takes a matrix's type from the pointer that it is loaded through. Loading f16 factors
/// through `vec4<f32>` moves 16 bytes at a time.
fn halve_matrix_factors(spirv: &mut Spirv) {
    let sum = Some(CooperativeMatrixUse::MatrixAccumulatorKHR as u32);
    let matrices = spirv.all(Op::TypeCooperativeMatrixKHR);
    let factors: Vec<Id> =
        matrices.filter(|matrix| spirv.constant_value(matrix[5]) != sum).map(|m| m[0]).collect();
    if factors.is_empty() {
        return;
    }
    spirv.require(Capability::Float16);
    let half = spirv.scalar_type(Op::TypeFloat, &[16]);
    for Instruction { op, operands } in &mut spirv.code {
        if *op == Op::TypeCooperativeMatrixKHR && factors.contains(&operands[0]) {
            operands[1] = half;
        }
    }
}

/// naga's `subgroupBarrier` orders only "subgroup memory", of which Vulkan has none.
fn order_shared_memory_in_subgroup_barriers(spirv: &mut Spirv) {
    let barrier = |memory: MemorySemantics| (MemorySemantics::ACQUIRE_RELEASE | memory).bits();
    let vacuous = Some(barrier(MemorySemantics::SUBGROUP_MEMORY));
    let semantics = spirv.all(Op::ControlBarrier).map(|operands| operands[2]);
    let Some(old) = { semantics }.find(|&id| spirv.constant_value(id) == vacuous) else { return };
    let new = spirv.constant(barrier(MemorySemantics::WORKGROUP_MEMORY));
    for Instruction { op, operands } in &mut spirv.code {
        if *op == Op::ControlBarrier && operands[2] == old {
            operands[2] = new;
        }
    }
}

/// Cooperative matrices bring the Vulkan memory model, under which a barrier orders only those
/// accesses that say that other invocations take part. naga's do not say so.
fn share_workgroup_accesses(spirv: &mut Spirv) {
    if !spirv.capabilities().contains(&Capability::VulkanMemoryModel) {
        return;
    }
    spirv.require(Capability::VulkanMemoryModelDeviceScope);
    let scope = spirv.constant(Scope::Workgroup as u32);
    let shared_types =
        spirv.all(Op::TypePointer).filter(|p| p[1] == StorageClass::Workgroup as u32);
    let shared_types: HashSet<Id> = shared_types.map(|pointer| pointer[0]).collect();
    let mut pointers = HashSet::new();
    for Instruction { op, operands } in &mut spirv.code {
        let access = match op {
            Op::Variable | Op::AccessChain if shared_types.contains(&operands[0]) => {
                pointers.insert(operands[1]);
                continue;
            }
            Op::Load | Op::CooperativeMatrixLoadKHR if pointers.contains(&operands[2]) => {
                MemoryAccess::MAKE_POINTER_VISIBLE
            }
            Op::Store | Op::CooperativeMatrixStoreKHR if pointers.contains(&operands[0]) => {
                MemoryAccess::MAKE_POINTER_AVAILABLE
            }
            _ => continue,
        };
        operands.extend([(access | MemoryAccess::NON_PRIVATE_POINTER).bits(), scope]);
    }
}

/// A driver may reorder accesses to two variables unless both are `Aliased`.
fn mark_aliases(spirv: &mut Spirv) {
    let decorated =
        |kind: Decoration| spirv.all(Op::Decorate).filter(move |each| each[1] == kind as u32);
    let read_only: HashSet<Id> = decorated(Decoration::NonWritable).map(|each| each[0]).collect();
    let views: Vec<(Id, u32)> = decorated(Decoration::Binding).map(|v| (v[0], v[2])).collect();
    for &(view, binding) in &views {
        let mut others = views.iter().filter(|other| other.1 == binding && other.0 != view);
        if others.any(|(other, _)| !read_only.contains(other) || !read_only.contains(&view)) {
            spirv.decorate(&[view, Decoration::Aliased as u32]);
        }
    }
}

/// A variable with an initializer and no writes is the form in which drivers recognize a lookup
/// table. In any other, each invocation may get a copy of its own.
fn mark_constant_tables(spirv: &mut Spirv) {
    for table in spirv.named("constant_table") {
        spirv.decorate(&[table, Decoration::NonWritable as u32]);
    }
}
