//! naga gives every array and struct an explicit layout. Vulkan allows one only in buffers and
//! push constants (VUID-StandaloneSpirv-None-10684).

use std::collections::{HashMap, HashSet};

use spirv::{Decoration, Op, StorageClass};

use super::words::{Id, Instruction, Spirv};

pub(super) fn remove_forbidden(spirv: &mut Spirv) -> Result<(), String> {
    let mut parts: HashMap<Id, &[Id]> = HashMap::new();
    let mut pointees = HashMap::new();
    let (mut in_buffers, mut elsewhere) = (HashSet::new(), HashSet::new());
    for Instruction { op, operands } in &spirv.code {
        match op {
            Op::TypeArray | Op::TypeRuntimeArray => _ = parts.insert(operands[0], &operands[1..2]),
            Op::TypeStruct => _ = parts.insert(operands[0], &operands[1..]),
            Op::TypePointer => _ = pointees.insert(operands[0], operands[2]),
            Op::Variable => {
                use StorageClass::{PushConstant, StorageBuffer, Uniform};
                let found = match StorageClass::from_u32(operands[2]) {
                    Some(StorageBuffer | Uniform | PushConstant) => &mut in_buffers,
                    _ => &mut elsewhere,
                };
                collect_aggregates(pointees[&operands[0]], &parts, found);
            }
            _ => {}
        }
    }
    if !in_buffers.is_disjoint(&elsewhere) {
        return Err(
            "an array or struct type is used both in a buffer and for a variable".to_owned()
        );
    }
    spirv.code.retain(|Instruction { op, operands }| {
        let is_layout = match op {
            Op::Decorate => operands[1] == Decoration::ArrayStride as u32,
            Op::MemberDecorate => true,
            _ => false,
        };
        !is_layout || in_buffers.contains(&operands[0])
    });
    Ok(())
}

fn collect_aggregates(kind: Id, parts: &HashMap<Id, &[Id]>, found: &mut HashSet<Id>) {
    if let Some(members) = parts.get(&kind) {
        found.insert(kind);
        members.iter().for_each(|&member| collect_aggregates(member, parts, found));
    }
}
