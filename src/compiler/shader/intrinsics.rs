//! Functions that WGSL cannot express. A kernel declares one as `@intrinsic fn name(...) -> T;`, and
//! the finishing pass replaces each call with an instruction.

use spirv::{MemorySemantics, Op, Scope};

use super::words::{Id, Instruction, Spirv};

pub(super) struct Intrinsic {
    pub name: &'static str,
    replace: fn(&mut Spirv, &Call) -> Result<Instruction, &'static str>,
}

struct Call {
    kind: Id,
    id: Id,
    arguments: Vec<Id>,
}

static ALL: [Intrinsic; 8] = [
    Intrinsic { name: "device_fence", replace: device_fence },
    Intrinsic { name: "multiply_elements", replace: multiply_elements },
    Intrinsic { name: "with_left", replace: with_element },
    Intrinsic { name: "with_right", replace: with_element },
    Intrinsic { name: "with_sum", replace: with_element },
    Intrinsic { name: "sum_at", replace: element_at },
    Intrinsic { name: "left_from_bits", replace: matrix_from_bits },
    Intrinsic { name: "right_from_bits", replace: matrix_from_bits },
];

pub(super) fn find(name: &str) -> Option<&'static Intrinsic> {
    ALL.iter().find(|intrinsic| intrinsic.name == name)
}

impl Intrinsic {
    /// Replaces all calls, and removes the stand-in function.
    pub fn resolve(&self, spirv: &mut Spirv) -> Result<(), String> {
        let function = spirv.remove_function(self.name)?;
        let position = |spirv: &Spirv| spirv.code.iter().position(|each| each.calls(function));
        while let Some(at) = position(spirv) {
            let operands = &spirv.code[at].operands;
            let call = Call { kind: operands[0], id: operands[1], arguments: operands[3..].into() };
            let replacement = (self.replace)(spirv, &call)
                .map_err(|reason| format!("the intrinsic `{}` {reason}", self.name))?;
            // The replacement may have added or removed instructions before the call.
            let at = position(spirv).unwrap_or(at);
            spirv.code[at] = replacement;
        }
        Ok(())
    }
}

/// `fn device_fence()`: a memory barrier for buffers, with device scope.
fn device_fence(spirv: &mut Spirv, _: &Call) -> Result<Instruction, &'static str> {
    let semantics = MemorySemantics::ACQUIRE_RELEASE | MemorySemantics::UNIFORM_MEMORY;
    let operands = [spirv.constant(Scope::Device as u32), spirv.constant(semantics.bits())];
    Ok(Instruction::new(Op::MemoryBarrier, &operands))
}

/// `fn multiply_elements(a: M, b: M) -> M`, of cooperative matrices.
fn multiply_elements(_: &mut Spirv, call: &Call) -> Result<Instruction, &'static str> {
    let [a, b] = call.arguments[..] else { return Err("takes two matrices") };
    Ok(Instruction::new(Op::FMul, &[call.kind, call.id, a, b]))
}

/// `fn with_left(matrix: M, index: u32, value: T) -> M`: sets one of the lane's own elements. WGSL has
/// no overloads, so each type of matrix has a name for it.
fn with_element(spirv: &mut Spirv, call: &Call) -> Result<Instruction, &'static str> {
    let [matrix, index, value] = call.arguments[..] else { return Err("takes three arguments") };
    let index = spirv.constant_value(index).ok_or("needs a literal index")?;
    Ok(Instruction::new(Op::CompositeInsert, &[call.kind, call.id, value, matrix, index]))
}

/// `fn sum_at(matrix: M, index: u32) -> f32`: one of the lane's own elements.
fn element_at(spirv: &mut Spirv, call: &Call) -> Result<Instruction, &'static str> {
    let [matrix, index] = call.arguments[..] else { return Err("takes two arguments") };
    let index = spirv.constant_value(index).ok_or("needs a literal index")?;
    Ok(Instruction::new(Op::CompositeExtract, &[call.kind, call.id, matrix, index]))
}

/// `fn left_from_bits(load: Bits) -> M`: the f16 matrix whose elements lie where `load` reads.
///
/// Loading f16 through a pointer to `vec4<f32>` moves 16 bytes at a time. SPIR-V allows that, but
/// naga gives such a load the type of an f32 matrix.
fn matrix_from_bits(spirv: &mut Spirv, call: &Call) -> Result<Instruction, &'static str> {
    let loads = |each: &Instruction| {
        each.op == Op::CooperativeMatrixLoadKHR && call.arguments == [each.operands[1]]
    };
    let at = spirv.code.iter().position(loads).ok_or("takes a `coopLoad` itself")?;
    let mut load = spirv.code.remove(at);
    if spirv.code[at].op != Op::FunctionCall || spirv.code[at].operands[1] != call.id {
        return Err("takes a `coopLoad` itself");
    }
    load.operands[..2].copy_from_slice(&[call.kind, call.id]);
    Ok(load)
}
