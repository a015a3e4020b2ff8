//! The readers of GGUF and safetensors.

use std::fs;

use serde_json::{Value as Json, json};
use vkgraph::gguf::Gguf;

use super::draft::{Draft, Field, join};
use super::{Random, fuzz};
use crate::devices::cpu;

#[test]
fn gguf() {
    let sample = concat!(env!("CARGO_MANIFEST_DIR"), "/graph-tests/golden/sample.gguf");
    let mut sample = Draft::of(&Gguf::open(sample).unwrap());
    sample.metadata.insert("general.alignment", 32_u32);
    fuzz(3000, |random, path| {
        let mut draft = sample.clone();
        if random.one_in(3) {
            let keys = "general.type split.no split.count split.tensors.count";
            draft.mutate_key(random, "", keys);
        }
        let mut fields = draft.fields();
        for _ in 0..random.below(4) {
            mutate_field(random, &mut fields);
        }
        let mut bytes = join(&fields);
        bytes.resize(bytes.len() + 256, 1);
        if random.one_in(4) {
            random.damage(&mut bytes);
        }
        fs::write(path, bytes).unwrap();

        let file = Gguf::open(path)?;
        for (_, value) in file.metadata().iter() {
            assert!(!value.to_string().contains(char::is_control));
        }
        for tensor in file.tensors() {
            assert_eq!(
                tensor.dtype.decode(file.data(&tensor.name)?)?.len(),
                tensor.shape.elements()
            );
        }
        file.architecture().map(drop)
    });
}

fn mutate_field(random: &mut Random, fields: &mut Vec<Field>) {
    let (at, other) = (random.below(fields.len()), random.pick(fields));
    match (random.below(10), &mut fields[at]) {
        (0, _) => drop(fields.remove(at)),
        (1, _) => fields.insert(at, other),
        (_, Field::Number(number, _)) => *number = random.near(*number),
        (_, Field::Bytes(bytes)) => {
            match other {
                Field::Bytes(other) => *bytes = other,
                Field::Number(..) => random.damage(bytes),
            }
            // With its length to match, so that reading goes on.
            fields[at.saturating_sub(1)] = Field::Number(bytes.len() as u64, 8);
        }
    }
}

#[test]
fn safetensors() {
    let device = cpu();
    let tensor = |dtype, shape, span| json!({"dtype": dtype, "shape": shape, "data_offsets": span});
    let sample = json!({
        "__metadata__": {"format": "pt"},
        "a": tensor("F32", vec![2, 3], [0, 24]),
        "b": tensor("BOOL", vec![4], [24, 28]),
        "c": tensor("BF16", vec![], [28, 30]),
        "d": tensor("I64", vec![0, 7], [30, 30]),
    });
    fuzz(3000, |random, folder| {
        let mut header = sample.clone();
        let mut index = json!({"weight_map": {"a": "shard", "b": "shard", "c": "shard"}});
        for _ in 0..random.below(4) {
            let json = if random.one_in(5) { &mut index } else { &mut header };
            mutate_json(random, json);
        }
        let header = header.to_string().into_bytes();
        let len =
            if random.one_in(10) { random.near(header.len() as u64) } else { header.len() as u64 };
        let mut bytes = [&len.to_le_bytes()[..], &header, &[1; 30]].concat();
        if random.one_in(4) {
            random.damage(&mut bytes);
        }
        fs::create_dir_all(folder).unwrap();
        fs::write(folder.join("shard"), &bytes).unwrap();
        fs::write(folder.join("model.safetensors.index.json"), index.to_string()).unwrap();

        let weights = device.load_safetensors(folder)?;
        assert!(weights.tensors().iter().map(|tensor| tensor.bytes()).sum::<usize>() < bytes.len());
        Ok(())
    });
}

/// Changes one place in a document.
pub fn mutate_json(random: &mut Random, json: &mut Json) {
    let goes_deeper = !random.one_in(6);
    match json {
        Json::Object(map) if !map.is_empty() => {
            let key = map.keys().nth(random.below(map.len())).unwrap().clone();
            if goes_deeper {
                mutate_json(random, &mut map[&key]);
            } else if let Some(value) = map.remove(&key).filter(|_| random.one_in(2)) {
                map.insert(random.text(), value);
            }
        }
        Json::Array(items) if !goes_deeper || items.is_empty() => {
            items.resize(random.below(12), random.near(1).into());
        }
        Json::Array(items) => {
            let at = random.below(items.len());
            mutate_json(random, &mut items[at]);
        }
        Json::Number(old) if goes_deeper => *json = random.near(old.as_u64().unwrap_or(0)).into(),
        Json::String(_) if random.one_in(2) => {
            *json = random.pick(&["F16", "F4", "I8", "U64"]).into()
        }
        Json::String(_) if goes_deeper => *json = random.text().into(),
        _ => *json = random.pick(&[json!(null), json!(-1), json!(0.5), json!([[]]), json!({})]),
    }
}
