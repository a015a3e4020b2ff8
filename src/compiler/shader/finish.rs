//! The finishing pass: gives the dialect its meaning, and mends what Vulkan forbids.

use std::collections::{HashMap, HashSet};

use spirv::{
    Capability, CooperativeMatrixUse, Decoration, LoopControl, MemoryAccess, MemorySemantics, Op,
    Scope, StorageClass,
};

use super::dialect::{Override, PRECISE_MARKER, Plain, READ_ONLY_MARKER, UNROLL_MARKER};
use super::words::{Id, Instruction, Spirv};
use super::{layouts, precise};

/// `ir` is what `spirv` was written from, and has only what the entry point uses. Each construct of
/// the dialect in it must be resolved. Returns its overrides, in the order of their `SpecId`s.
pub(super) fn finish(
    spirv: &mut Spirv,
    source: &Plain<'_>,
    ir: &naga::Module,
    is_all_precise: bool,
) -> Result<Vec<Override>, String> {
    let is = |own: &Option<String>, name: &str| own.as_deref() == Some(name);
    let calls = |name: &str| ir.functions.iter().any(|(_, function)| is(&function.name, name));
    let mut marker = |name| calls(name).then(|| spirv.remove_function(name)).transpose();
    let (unroll, precise) = (marker(UNROLL_MARKER)?, marker(PRECISE_MARKER)?);
    precise::forbid_contraction(spirv, precise, is_all_precise);
    if let Some(marker) = unroll {
        unroll_marked_loops(spirv, marker);
    }
    for intrinsic in source.intrinsics.iter().filter(|intrinsic| calls(intrinsic.name)) {
        intrinsic.resolve(spirv)?;
    }
    remove_f32_factors(spirv)?;

    let reads = |name: &str| ir.global_variables.iter().any(|(_, it)| is(&it.name, name));
    let constants: Vec<_> = source.overrides.iter().filter(|it| reads(&it.name)).cloned().collect();
    make_specialization_constants(spirv, &constants)?;
    let functions = ir.functions.iter().map(|(_, function)| function);
    let functions = functions.chain(ir.entry_points.iter().map(|entry| &entry.function));
    let locals = functions.flat_map(|function| function.local_variables.iter());
    mark_read_only_tables(spirv, locals.filter(|(_, it)| is(&it.name, READ_ONLY_MARKER)).count())?;
    order_shared_memory_in_subgroup_barriers(spirv);
    mark_shared_accesses(spirv);
    mark_aliases(spirv);
    layouts::remove_forbidden(spirv)?;
    spirv.code.retain(|each| !matches!(each.op, Op::Name | Op::MemberName));
    Ok(constants)
}

/// Each private variable becomes a constant with the same id, and each load of it a copy.
fn make_specialization_constants(spirv: &mut Spirv, overrides: &[Override]) -> Result<(), String> {
    let pointees: HashMap<Id, Id> = spirv.all(Op::TypePointer).map(|p| (p[0], p[2])).collect();
    let bool_type = spirv.all(Op::TypeBool).next().map(|operands| operands[0]);
    let mut ids = HashSet::new();
    for (spec_id, Override { name, .. }) in (0..).zip(overrides) {
        let named = spirv.named(name);
        let Some(variable) = spirv.code.iter_mut().find(|each| {
            each.op == Op::Variable
                && each.operands[2] == StorageClass::Private as u32
                && named.contains(&each.operands[1])
        }) else {
            return Err(format!("`override {name}` cannot be resolved"));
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
        spirv.decorate(&[id, Decoration::SpecId as u32, spec_id]);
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
    Ok(())
}

fn unroll_marked_loops(spirv: &mut Spirv, marker: Id) {
    let mut is_marked = false;
    spirv.code.retain_mut(|each| {
        if each.op == Op::LoopMerge && std::mem::take(&mut is_marked) {
            each.operands[2] = LoopControl::UNROLL.bits();
        }
        is_marked |= each.calls(marker);
        !each.calls(marker)
    });
}

/// No device multiplies f32 factors. Their types serve only as arguments of `left_from_bits` and
/// `right_from_bits`, which are resolved by now.
fn remove_f32_factors(spirv: &mut Spirv) -> Result<(), String> {
    let f32 = spirv.all(Op::TypeFloat).find(|float| float[1] == 32).map(|float| float[0]);
    let sums = Some(CooperativeMatrixUse::MatrixAccumulatorKHR as u32);
    let matrices = spirv.all(Op::TypeCooperativeMatrixKHR);
    let factors = matrices.filter(|it| Some(it[1]) == f32 && spirv.constant_value(it[5]) != sums);
    let factors: Vec<Id> = factors.map(|matrix| matrix[0]).collect();
    let mentions = |operands: &[Id]| operands.iter().any(|id| factors.contains(id));
    if spirv.all(Op::CooperativeMatrixLoadKHR).any(|load| mentions(&load[..1]))
        || spirv.all(Op::TypePointer).any(|pointer| mentions(&pointer[2..]))
        || spirv.all(Op::FunctionParameter).any(|parameter| mentions(&parameter[..1]))
    {
        return Err(
            "a matrix factor is f32; load it with `left_from_bits` or `right_from_bits`".into()
        );
    }
    spirv.code.retain(|Instruction { op, operands }| match op {
        Op::TypeCooperativeMatrixKHR => !mentions(&operands[..1]),
        Op::TypeFunction => !mentions(operands),
        _ => true,
    });
    Ok(())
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
/// accesses that say that other invocations take part. naga's do not say so, neither in shared
/// memory nor in `@coherent` buffers, whose decoration that model forbids.
fn mark_shared_accesses(spirv: &mut Spirv) {
    if !spirv.capabilities().contains(&Capability::VulkanMemoryModel) {
        return;
    }
    spirv.require(Capability::VulkanMemoryModelDeviceScope);
    let [workgroup, device] = [Scope::Workgroup, Scope::Device].map(|it| spirv.constant(it as u32));
    let shared = spirv.all(Op::Variable).filter(|it| it[2] == StorageClass::Workgroup as u32);
    // For each pointer, the scope of those who share its target.
    let mut scopes: HashMap<Id, Id> = shared.map(|variable| (variable[1], workgroup)).collect();
    spirv.code.retain(|Instruction { op, operands }| {
        let is_coherent = *op == Op::Decorate && operands[1] == Decoration::Coherent as u32;
        scopes.extend(is_coherent.then(|| (operands[0], device)));
        !is_coherent
    });
    for Instruction { op, operands } in &mut spirv.code {
        let (pointer, access) = match op {
            Op::AccessChain => {
                scopes.extend(scopes.get(&operands[2]).map(|&scope| (operands[1], scope)));
                continue;
            }
            Op::Load | Op::CooperativeMatrixLoadKHR => {
                (operands[2], MemoryAccess::MAKE_POINTER_VISIBLE)
            }
            Op::Store | Op::CooperativeMatrixStoreKHR => {
                (operands[0], MemoryAccess::MAKE_POINTER_AVAILABLE)
            }
            _ => continue,
        };
        if let Some(&scope) = scopes.get(&pointer) {
            operands.extend([(access | MemoryAccess::NON_PRIVATE_POINTER).bits(), scope]);
        }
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
fn mark_read_only_tables(spirv: &mut Spirv, count: usize) -> Result<(), String> {
    let tables = spirv.named(READ_ONLY_MARKER);
    let initialized = spirv.all(Op::Variable).filter(|it| tables.contains(&it[1]) && it.len() == 4);
    if initialized.count() != count {
        return Err("a `@read_only` variable cannot be resolved to a constant".to_owned());
    }
    let mut places = tables.clone();
    for Instruction { op, operands } in &spirv.code {
        match op {
            Op::AccessChain if places.contains(&operands[2]) => places.push(operands[1]),
            Op::Store if places.contains(&operands[0]) => {
                return Err("a `@read_only` variable is assigned to".to_owned());
            }
            _ => {}
        }
    }
    spirv.decorate_all(tables.into_iter().map(|table| [table, Decoration::NonWritable as u32]));
    Ok(())
}
