//! GGUF files that no writer would allow.

use std::fs::File;
use std::io::Write;
use std::path::Path;

use vkgraph::gguf::{Gguf, Metadata, Value};
use vkgraph::{DType, TensorInfo};

use super::Random;

/// One field of a header.
#[derive(Clone)]
pub enum Field {
    /// With its size in bytes.
    Number(u64, usize),
    Bytes(Vec<u8>),
}

/// What a file is to hold.
#[derive(Clone, Default)]
pub struct Draft {
    pub metadata: Metadata,
    pub tensors: Vec<TensorInfo>,
}

impl Draft {
    pub fn of(file: &Gguf) -> Self {
        Self { metadata: file.metadata().clone(), tensors: file.tensors().to_vec() }
    }

    pub fn fields(&self) -> Vec<Field> {
        let long = |number: usize| Field::Number(number as u64, 8);
        let mut fields = vec![Field::Bytes(b"GGUF".into()), Field::Number(3, 4)];
        fields.extend([self.tensors.len(), self.metadata.iter().len()].map(long));
        for (key, value) in self.metadata.iter() {
            fields.extend(text(key));
            let (id, content) = encode(value);
            fields.extend([Field::Number(id, 4)].into_iter().chain(content));
        }
        let mut offset = 0_usize;
        for tensor in &self.tensors {
            fields.extend(text(&tensor.name));
            fields.push(Field::Number(tensor.shape.len() as u64, 4));
            fields.extend(tensor.shape.iter().rev().copied().map(long));
            fields.extend([Field::Number(type_id(tensor.dtype), 4), long(offset)]);
            offset = offset.saturating_add(padded_size(tensor));
        }
        fields
    }

    /// Writes it with weights near 0.01. After the first MiB they are a hole in the file.
    pub fn write(&self, path: &Path) {
        let mut bytes = join(&self.fields());
        let start = bytes.len().next_multiple_of(32);
        let size = self.tensors.iter().map(padded_size).fold(0, usize::saturating_add);
        bytes.extend(vec![0x3c; start - bytes.len() + size.min(1 << 20)]);
        let mut file = File::create(path).unwrap();
        file.write_all(&bytes).unwrap();
        file.set_len((start + size.min(1 << 30)) as u64).unwrap();
    }

    /// Removes one of the keys that there are or of `others`, or gives it another value.
    pub fn mutate_key(&mut self, random: &mut Random, prefix: &str, others: &str) {
        let present = self.metadata.iter().map(|(key, _)| key.to_owned());
        let others = others.split_whitespace().map(|key| format!("{prefix}{key}"));
        let keys: Vec<_> = present.filter(|key| key.starts_with(prefix)).chain(others).collect();
        let key = random.pick(&keys);
        let old = self.metadata.remove(&key).filter(|_| !random.one_in(8));
        if !random.one_in(6) {
            let old = old.unwrap_or_else(|| any_value(random));
            self.metadata.insert(key, mutated(random, old));
        }
    }
}

pub fn join(fields: &[Field]) -> Vec<u8> {
    let mut bytes = Vec::new();
    for field in fields {
        match field {
            Field::Number(number, size) => bytes.extend_from_slice(&number.to_le_bytes()[..*size]),
            Field::Bytes(more) => bytes.extend_from_slice(more),
        }
    }
    bytes
}

fn padded_size(tensor: &TensorInfo) -> usize {
    tensor.bytes().checked_next_multiple_of(32).unwrap_or(usize::MAX)
}

fn type_id(dtype: DType) -> u64 {
    TYPES.iter().find(|known| known.0 == dtype).map_or(0, |known| known.1)
}

/// One of each family, with its number in a file.
pub const TYPES: [(DType, u64); 11] = [
    (DType::F32, 0),
    (DType::F16, 1),
    (DType::Q4_0, 2),
    (DType::Q8_0, 8),
    (DType::Q4_K, 12),
    (DType::IQ2_XS, 17),
    (DType::IQ4_NL, 20),
    (DType::I32, 26),
    (DType::F64, 28),
    (DType::BF16, 30),
    (DType::MXFP4, 39),
];

fn text(text: &str) -> Vec<Field> {
    vec![Field::Number(text.len() as u64, 8), Field::Bytes(text.into())]
}

/// A value's type, and its fields.
fn encode(value: &Value) -> (u64, Vec<Field>) {
    let number = |id, bits: u64, size| (id, vec![Field::Number(bits, size)]);
    match *value {
        Value::U8(n) => number(0, n.into(), 1),
        Value::I8(n) => number(1, n as u64, 1),
        Value::U16(n) => number(2, n.into(), 2),
        Value::I16(n) => number(3, n as u64, 2),
        Value::U32(n) => number(4, n.into(), 4),
        Value::I32(n) => number(5, n as u64, 4),
        Value::F32(n) => number(6, n.to_bits().into(), 4),
        Value::Bool(n) => number(7, n.into(), 1),
        Value::U64(n) => number(10, n, 8),
        Value::I64(n) => number(11, n as u64, 8),
        Value::F64(n) => number(12, n.to_bits(), 8),
        Value::String(ref string) => (8, text(string)),
        Value::Array(ref array) => {
            let id = array.get(0).map_or(8, |first| encode(&first).0);
            let head = [Field::Number(id, 4), Field::Number(array.len() as u64, 8)];
            (9, head.into_iter().chain(array.iter().flat_map(|one| encode(&one).1)).collect())
        }
        _ => panic!("{value} is of a new type"),
    }
}

fn any_value(random: &mut Random) -> Value {
    let values = [2_u32.into(), 2_u32.into(), 2_u64.into(), 1_f32.into(), true.into(), "".into()];
    if random.one_in(6) { vec![2; random.below(4)].into() } else { random.pick(&values) }
}

/// Another value of the same type.
fn mutated(random: &mut Random, old: Value) -> Value {
    use vkgraph::gguf::Array;
    let floats = [0.0, -1.0, 1.0, 0.5, 4.0, 1e-44, 1e-30, 1e30, f32::MAX, f32::INFINITY, f32::NAN];
    let words = "llama gpt2 bert phi3 yarn linear none longrope default qwen2 tekken deepseek-v3";
    match old {
        Value::U32(n) => (random.near(n.into()) as u32).into(),
        Value::I32(n) => (random.near(n as u64) as i32).into(),
        Value::F32(_) => random.pick(&floats).into(),
        Value::Bool(_) => random.one_in(2).into(),
        Value::String(_) if random.one_in(3) => random.text().into(),
        Value::String(_) => random.pick(&Vec::from_iter(words.split(' '))).into(),
        Value::Array(Array::I32(all)) => edited(random, all, |r| r.below(8) as i32).into(),
        Value::Array(Array::F32(all)) => edited(random, all, |r| r.pick(&floats)).into(),
        Value::Array(Array::String(all)) => {
            let others: Vec<_> = all.iter().map(str::to_owned).collect();
            let new = |r: &mut Random| match others.get(r.below(2 * others.len())) {
                Some(other) => other.clone() + r.pick(&["", "", " ", "a"]),
                None => r.text(),
            };
            edited(random, others.clone(), new).into()
        }
        _ => random.near(2).into(),
    }
}

fn edited<T>(random: &mut Random, mut all: Vec<T>, new: impl Fn(&mut Random) -> T) -> Vec<T> {
    if all.is_empty() || random.one_in(10) {
        all.resize_with(random.near(all.len() as u64) as usize % 2000, || new(random));
        return all;
    }
    for _ in 0..1 << random.below(7) {
        let at = random.below(all.len());
        all[at] = new(random);
    }
    all
}
