//! ONNX models, which are opened and run. `VKGRAPH_FUZZ_ONNX` names a folder of other cases.

use std::path::PathBuf;
use std::{env, fs};

use vkgraph::TensorInfo;
use vkgraph::files::Safetensors;
use vkgraph::onnx::{Model, operators};

use super::{Random, fuzz};
use crate::devices::cpu;
use crate::onnx::golden;

/// A field of a protobuf message, with its key.
#[derive(Clone)]
struct Field(u64, Content);

#[derive(Clone)]
enum Content {
    Number(u64),
    Fixed(Vec<u8>),
    Bytes(Vec<u8>),
    Message(Vec<Field>),
}

fn read_number(bytes: &mut &[u8]) -> Option<u64> {
    let len = bytes.iter().take(10).position(|byte| byte & 128 == 0)? + 1;
    let digits = bytes.split_off(..len)?;
    Some(digits.iter().rfold(0, |number, digit| number << 7 | u64::from(digit & 127)))
}

fn write_number(mut number: u64, out: &mut Vec<u8>) {
    while number > 127 {
        out.push(number as u8 | 128);
        number >>= 7;
    }
    out.push(number as u8);
}

/// Bytes that are not text count as a message wherever they can.
fn parse(mut bytes: &[u8]) -> Option<Vec<Field>> {
    let mut fields = Vec::new();
    while !bytes.is_empty() {
        let key = read_number(&mut bytes).filter(|key| (8..256).contains(key))?;
        let content = match key % 8 {
            0 => Content::Number(read_number(&mut bytes)?),
            5 => Content::Fixed(bytes.split_off(..4)?.to_vec()),
            2 => {
                let len = read_number(&mut bytes)? as usize;
                let inner = bytes.split_off(..len)?;
                let message = parse(inner).filter(|_| !inner.iter().all(u8::is_ascii_graphic));
                message.map_or(Content::Bytes(inner.to_vec()), Content::Message)
            }
            _ => return None,
        };
        fields.push(Field(key, content));
    }
    Some(fields)
}

fn written(fields: &[Field]) -> Vec<u8> {
    let mut out = Vec::new();
    for Field(key, content) in fields {
        write_number(*key, &mut out);
        let inner = match content {
            Content::Number(number) => {
                write_number(*number, &mut out);
                continue;
            }
            Content::Fixed(bytes) | Content::Bytes(bytes) => bytes.clone(),
            Content::Message(fields) => written(fields),
        };
        if key % 8 == 2 {
            write_number(inner.len() as u64, &mut out);
        }
        out.extend(inner);
    }
    out
}

fn count(fields: &[Field]) -> usize {
    let inner = |field: &Field| if let Content::Message(all) = &field.1 { count(all) } else { 0 };
    fields.iter().map(|field| 1 + inner(field)).sum()
}

fn integer(random: &mut Random, old: u64) -> u64 {
    let number = random.near(old);
    if random.one_in(4) { number.wrapping_neg() } else { number }
}

/// Changes field number `at`, counted depth first.
fn mutate(fields: &mut Vec<Field>, mut at: usize, random: &mut Random, ops: &[&str]) {
    let mut own = 0;
    while at >= count(&fields[own..=own]) {
        (at, own) = (at - count(&fields[own..=own]), own + 1);
    }
    let sibling = random.pick(fields);
    match &mut fields[own] {
        Field(_, Content::Message(inner)) if at > 0 => mutate(inner, at - 1, random, ops),
        _ if random.one_in(5) => drop(fields.remove(own)),
        field if field.0 == sibling.0 && random.one_in(3) => *field = sibling,
        Field(_, Content::Number(number)) => *number = integer(random, *number),
        Field(_, Content::Bytes(bytes)) if ops.iter().any(|op| op.as_bytes() == bytes) => {
            *bytes = random.pick(ops).into();
        }
        Field(_, Content::Bytes(bytes) | Content::Fixed(bytes)) if !bytes.is_empty() => {
            scramble(bytes, random);
        }
        _ => fields.insert(own, sibling),
    }
}

/// Replaces an `I64`, or else a byte.
fn scramble(bytes: &mut [u8], random: &mut Random) {
    let size = if bytes.len().is_multiple_of(8) { 8 } else { 1 };
    let at = random.below(bytes.len() / size) * size;
    let new = integer(random, bytes[at].into()).to_le_bytes();
    bytes[at..at + size].copy_from_slice(&new[..size]);
}

#[test]
fn models() {
    let folder = env::var_os("VKGRAPH_FUZZ_ONNX").map_or(golden(""), PathBuf::from);
    let mut paths =
        Vec::from_iter(fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()));
    paths.retain(|path| path.extension().is_some_and(|ending| ending == "onnx"));
    paths.sort();
    let table = operators();
    let rows =
        table.lines().take_while(|line| !line.is_empty()).filter_map(|it| it.split('|').nth(2));
    let ops = Vec::from_iter(rows.flat_map(|names| names.trim().split(", ")));

    fuzz(1500, |random, path| {
        let source = random.pick(&paths);
        let mut fields = parse(&fs::read(&source).unwrap()).unwrap();
        for _ in 0..random.below(3) {
            let at = random.below(count(&fields));
            mutate(&mut fields, at, random, &ops);
        }
        fs::write(path, written(&fields)).unwrap();

        let (model, file) =
            (Model::open(path)?, Safetensors::open(source.with_extension("safetensors"))?);
        // A valid input can ask for gigabytes of results, whose time would be taken for a hang.
        let mut session = model.load(&cpu().with_limits("memory_bytes=67108864")?)?;
        for port in model.inputs() {
            let key = format!("0/in/{}", port.name);
            let (info, mut bytes) = (file.info(&key)?, file.data(&key)?.to_vec());
            if !bytes.is_empty() && random.one_in(5) {
                scramble(&mut bytes, random);
            }
            session.set_bytes(&TensorInfo::new(&port.name, info.dtype, &info.shape), &bytes)?;
        }
        session.compute()
    });
}
