//! Turns specialization constants into push constants, so that one pipeline serves all their values.

use std::collections::HashMap;

use spirv::{Decoration, Op, StorageClass};

use super::words::{Id, Instruction, Spirv};

/// `groups.start` and `groups.end`, which come first in every kernel.
pub(crate) const GROUP_WORDS: usize = 2;

/// What is left of the 128 bytes of push constants that every device has.
pub(crate) const MAX_PUSHED: usize = 32 - GROUP_WORDS;

/// Appends the constants with these `SpecId`s to the block of push constants, a word for each.
pub(super) fn push(spirv: &mut Spirv, spec_ids: &[u32]) -> Result<(), String> {
    if spec_ids.is_empty() {
        return Ok(());
    }
    let class = StorageClass::PushConstant as u32;
    let variable = spirv.all(Op::Variable).find(|variable| variable[2] == class);
    let &[block_pointer, variable, ..] = variable.ok_or("it has no push constants")? else {
        return Err("a variable has no id".to_owned());
    };
    let block = spirv.definition(Op::TypePointer, block_pointer)?;
    let block = spirv.code[block].operands[2];

    let mut places = HashMap::<Id, (Id, Id)>::new();
    for (word, &spec_id) in (GROUP_WORDS as u32..).zip(spec_ids) {
        let is_marker = |each: &Instruction| {
            each.op == Op::Decorate && each.operands[1..] == [Decoration::SpecId as u32, spec_id]
        };
        let marker = spirv.code.iter().position(is_marker).ok_or("a constant has no `SpecId`")?;
        let id = spirv.code[marker].operands[0];
        let declared = |each: &Instruction| each.op == Op::SpecConstant && each.operands[1] == id;
        let declaration = spirv.code.iter().position(declared).ok_or("a `bool` cannot vary")?;
        let (kind, pointer) = (spirv.code[declaration].operands[0], spirv.new_id());
        spirv.code[declaration] = Instruction::new(Op::TypePointer, &[pointer, class, kind]);

        let at = spirv.definition(Op::TypeStruct, block)?;
        let member = spirv.code[at].operands.len() as u32 - 1;
        spirv.code[at].operands.push(kind);
        let offset = [block, member, Decoration::Offset as u32, 4 * word];
        spirv.code[marker] = Instruction::new(Op::MemberDecorate, &offset);
        spirv.declare_first(kind);
        places.insert(id, (pointer, spirv.constant(member)));
    }

    // The finishing pass left a copy wherever the source reads a constant.
    for each in std::mem::take(&mut spirv.code) {
        if each.op == Op::CopyObject
            && let Some(&(pointer, member)) = places.get(&each.operands[2])
        {
            let place = spirv.new_id();
            spirv.code.extend([
                Instruction::new(Op::AccessChain, &[pointer, place, variable, member]),
                Instruction::new(Op::Load, &[each.operands[0], each.operands[1], place]),
            ]);
        } else {
            spirv.code.push(each);
        }
    }
    Ok(())
}
