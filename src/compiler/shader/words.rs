//! A SPIR-V module as a list of instructions, with the few edits that the finishing pass makes.

use smallvec::SmallVec;
use spirv::{Capability, Op};

pub(super) type Id = u32;

const HEADER_WORDS: usize = 5;
/// The header's word that is above every id.
const BOUND: usize = 3;

#[derive(Clone, Debug)]
pub(super) struct Instruction {
    pub op: Op,
    /// All words after the opcode, the result's type and id among them.
    pub operands: SmallVec<[u32; 6]>,
}

impl Instruction {
    pub fn new(op: Op, operands: &[u32]) -> Self {
        Self { op, operands: operands.into() }
    }

    pub fn calls(&self, function: Id) -> bool {
        self.op == Op::FunctionCall && self.operands[2] == function
    }
}

pub(super) struct Spirv {
    header: [u32; HEADER_WORDS],
    pub code: Vec<Instruction>,
}

impl Spirv {
    pub fn parse(words: &[u32]) -> Result<Self, String> {
        let malformed = || "naga's SPIR-V is malformed".to_owned();
        let (&header, mut rest) = words.split_first_chunk().ok_or_else(malformed)?;
        let mut code = Vec::new();
        while let Some(first) = rest.first() {
            let op = Op::from_u32(first & 0xffff).ok_or_else(malformed)?;
            let len = (first >> 16) as usize;
            code.push(Instruction::new(op, rest.get(1..len).ok_or_else(malformed)?));
            rest = &rest[len..];
        }
        Ok(Self { header, code })
    }

    pub fn to_words(&self) -> Vec<u32> {
        let mut words = self.header.to_vec();
        for Instruction { op, operands } in &self.code {
            words.push((operands.len() as u32 + 1) << 16 | *op as u32);
            words.extend_from_slice(operands);
        }
        words
    }

    /// The operands of each instruction of one kind.
    pub fn all(&self, op: Op) -> impl Iterator<Item = &[u32]> {
        self.code.iter().filter(move |each| each.op == op).map(|each| &each.operands[..])
    }

    pub fn capabilities(&self) -> Vec<Capability> {
        self.all(Op::Capability).filter_map(|operands| Capability::from_u32(operands[0])).collect()
    }

    /// The ids that have this name in the source.
    pub fn named(&self, name: &str) -> Vec<Id> {
        let matches = |text: &[u32]| {
            text.iter()
                .flat_map(|word| word.to_le_bytes())
                .take_while(|&byte| byte != 0)
                .eq(name.bytes())
        };
        self.all(Op::Name).filter(|operands| matches(&operands[1..])).map(|name| name[0]).collect()
    }

    /// Removes a function's definition, and returns its id.
    pub fn remove_function(&mut self, name: &str) -> Result<Id, String> {
        let missing = || format!("`{name}` cannot be resolved: naga's output has no such function");
        let ids = self.named(name);
        let is_start =
            |each: &Instruction| each.op == Op::Function && ids.contains(&each.operands[1]);
        let start = self.code.iter().position(is_start).ok_or_else(missing)?;
        let len = self.code[start..].iter().position(|each| each.op == Op::FunctionEnd);
        let id = self.code[start].operands[1];
        self.code.drain(start..=start + len.ok_or_else(missing)?);
        Ok(id)
    }

    pub fn constant_value(&self, id: Id) -> Option<u32> {
        self.all(Op::Constant).find(|operands| operands[1] == id).map(|operands| operands[2])
    }

    pub fn new_id(&mut self) -> Id {
        self.header[BOUND] += 1;
        self.header[BOUND] - 1
    }

    pub fn require(&mut self, capability: Capability) {
        if !self.capabilities().contains(&capability) {
            self.code.insert(0, Instruction::new(Op::Capability, &[capability as u32]));
        }
    }

    pub fn decorate(&mut self, operands: &[u32]) {
        self.decorate_all([operands]);
    }

    pub fn decorate_all(&mut self, decorations: impl IntoIterator<Item = impl AsRef<[u32]>>) {
        let at = self.first_type();
        let decorate = |operands: &[u32]| Instruction::new(Op::Decorate, operands);
        self.code.splice(at..at, decorations.into_iter().map(|each| decorate(each.as_ref())));
    }

    /// The position of a type's declaration.
    pub fn definition(&self, op: Op, kind: Id) -> Result<usize, String> {
        let position = self.code.iter().position(|each| each.op == op && each.operands[0] == kind);
        position.ok_or_else(|| format!("%{kind} is no Op{op:?}"))
    }

    /// Moves a scalar type before all other types, so that any of them can refer to it.
    pub fn declare_first(&mut self, kind: Id) {
        let scalars = [Op::TypeInt, Op::TypeFloat, Op::TypeBool];
        if let Some(at) = scalars.into_iter().find_map(|op| self.definition(op, kind).ok()) {
            let declaration = self.code.remove(at);
            self.code.insert(self.first_type(), declaration);
        }
    }

    /// A scalar type, declared before all other types.
    pub fn scalar_type(&mut self, op: Op, parameters: &[u32]) -> Id {
        let known = self.all(op).find(|kind| kind[1..] == *parameters).map(|kind| kind[0]);
        let id = known.unwrap_or_else(|| {
            let id = self.new_id();
            self.code.push(Instruction::new(op, &[&[id], parameters].concat()));
            id
        });
        self.declare_first(id);
        id
    }

    /// A vector type for use in functions.
    pub fn vector_type(&mut self, component: Id, len: u32) -> Id {
        let known = self.all(Op::TypeVector).find(|it| it[1..] == [component, len]).map(|it| it[0]);
        known.unwrap_or_else(|| {
            let id = self.new_id();
            self.declare_last(Instruction::new(Op::TypeVector, &[id, component, len]));
            id
        })
    }

    /// A `u32` constant for use in functions.
    pub fn constant(&mut self, value: u32) -> Id {
        let (kind, id) = (self.scalar_type(Op::TypeInt, &[32, 0]), self.new_id());
        self.declare_last(Instruction::new(Op::Constant, &[kind, id, value]));
        id
    }

    fn declare_last(&mut self, declaration: Instruction) {
        let end = self.code.iter().position(|each| each.op == Op::Function);
        self.code.insert(end.unwrap_or(self.code.len()), declaration);
    }

    /// Where the annotations end. naga starts its types with `void`; `scalar_type` goes before it.
    fn first_type(&self) -> usize {
        let is_type = |each: &Instruction| {
            matches!(each.op, Op::TypeVoid | Op::TypeInt | Op::TypeFloat | Op::TypeBool)
        };
        self.code.iter().position(is_type).unwrap_or(self.code.len())
    }
}
