use std::fs;
use std::path::PathBuf;

use proptest::prelude::*;
use proptest::sample::Index;
use tempfile::tempdir;

use super::bytes::{Scalar, put_string};
use super::*;
use crate::dtype::DType;

/// Written by Python's gguf: see `sample_gguf.py` beside it.
const SAMPLE: &[u8] = include_bytes!("../../../graph-tests/golden/sample.gguf");

/// A file put together field by field, so that it can be wrong in any way.
struct Raw(Vec<u8>);

impl Raw {
    fn new(tensors: u64, keys: u64) -> Self {
        Self(b"GGUF".to_vec()).put(3_u32).put(tensors).put(keys)
    }

    fn put(mut self, value: impl Scalar) -> Self {
        value.put(&mut self.0);
        self
    }

    fn text(mut self, text: &str) -> Self {
        put_string(text, &mut self.0);
        self
    }

    fn key(self, key: &str, value: impl Into<Value>) -> Self {
        let mut raw = self.text(key);
        value.into().put(&mut raw.0);
        raw
    }

    fn array(self, key: &str, element_type: u32, len: u64) -> Self {
        self.text(key).put(9_u32).put(element_type).put(len)
    }

    fn tensor(self, name: &str, extents: &[u64], dtype: u32, offset: u64) -> Self {
        let raw = self.text(name).put(extents.len() as u32);
        extents.iter().fold(raw, |raw, &extent| raw.put(extent)).put(dtype).put(offset)
    }

    fn with_data(mut self) -> Vec<u8> {
        self.0.resize(self.0.len() + 256, 0);
        self.0
    }
}

fn open_bytes(bytes: &[u8]) -> Result<Gguf> {
    let folder = tempdir().unwrap();
    let path = folder.path().join("no usual ending");
    fs::write(&path, bytes).unwrap();
    Gguf::open(path)
}

#[track_caller]
fn assert_error<T: fmt::Debug>(result: Result<T>, expected: &str) {
    let message = result.expect_err(expected).to_string();
    assert!(message.contains(expected), "{message:?} lacks {expected:?}");
}

/// Writes a file in which every byte of the nth tensor is n + 1.
fn write(path: &Path, metadata: &Metadata, tensors: &[TensorInfo]) {
    let mut writer = Writer::create(path, metadata, tensors).unwrap();
    for (fill, tensor) in (1..).zip(tensors) {
        writer.write(&[fill]).unwrap();
        writer.write(&vec![fill; tensor.bytes() - 1]).unwrap();
    }
    writer.finish().unwrap();
}

#[test]
fn reads_what_python_wrote_in_both_versions() {
    for version in [2, 3] {
        let file = open_bytes(&[b"GGUF", &[version][..], &SAMPLE[5..]].concat()).unwrap();
        let metadata = file.metadata();
        assert_eq!(file.architecture().unwrap(), "sample");
        for key in ["u8", "i8", "u16", "i16", "u32", "i32", "u64", "i64"] {
            assert_eq!(metadata.required::<usize>(key).unwrap(), 100);
        }
        assert_eq!(metadata.required::<f32>("f64").unwrap(), 0.25);
        assert!(metadata.required::<bool>("flag").unwrap());
        assert_eq!(metadata.required::<Vec<&str>>("words").unwrap(), ["a", "größe", "\n"]);
        assert_eq!(metadata.required::<Vec<i64>>("integers").unwrap(), [1, -2, 3]);
        assert_eq!(metadata.required::<Vec<f32>>("floats").unwrap(), [0.5, -1.0]);
        assert_eq!(file.tensors()[0], TensorInfo::new("ramp", DType::F32, [2, 3]));
        let ramp = DType::F32.decode(file.data("ramp").unwrap()).unwrap();
        assert_eq!(ramp, [0.0, 1.0, 2.0, 3.0, 4.0, 5.0]);
        assert_eq!(DType::Q8_0.decode(file.data("flat").unwrap()).unwrap(), [127.0; 64]);
    }
}

#[test]
fn writes_the_same_bytes_as_python() {
    let (file, folder) = (open_bytes(SAMPLE).unwrap(), tempdir().unwrap());
    let path = folder.path().join("copy.gguf");
    let mut writer = Writer::create(&path, file.metadata(), file.tensors()).unwrap();
    for tensor in file.tensors() {
        writer.write(file.data(&tensor.name).unwrap()).unwrap();
    }
    writer.finish().unwrap();
    assert_eq!(fs::read(path).unwrap(), SAMPLE);
}

#[test]
fn every_type_round_trips_at_any_valid_alignment() {
    let folder = tempdir().unwrap();
    let tensor = |&dtype: &DType| TensorInfo::new(dtype.to_string(), dtype, [3, dtype.block_len()]);
    let tensors: Vec<_> =
        DType::ALL.iter().filter(|it| it.gguf_id().is_some()).map(tensor).collect();
    for alignment in [1_u32, 8, 24, 4096] {
        let path = folder.path().join(alignment.to_string());
        let mut metadata = Metadata::new();
        metadata.insert("general.alignment", alignment);
        write(&path, &metadata, &tensors);
        let file = Gguf::open(path).unwrap();
        assert_eq!(file.tensors(), tensors);
        for (fill, tensor) in (1..).zip(&tensors) {
            assert_eq!(file.data(&tensor.name).unwrap(), vec![fill; tensor.bytes()]);
        }
    }
}

#[test]
fn lookups_name_the_key_and_the_file() {
    let file = open_bytes(SAMPLE).unwrap();
    let metadata = file.metadata();
    assert_eq!(metadata.optional::<u32>("absent").unwrap(), None);
    assert_error(metadata.required::<u32>("absent"), r#"ending: key "absent" is missing"#);
    assert_error(metadata.optional::<u32>("f64"), r#""f64" is 0.25, but must be an integer"#);
    assert_error(metadata.required::<Vec<u32>>("integers"), "is [1, -2, 3], but must be an array");
    assert_error(file.data("absent"), r#"ending: there is no tensor named "absent""#);
}

#[test]
fn keys_keep_their_order_when_replaced_or_removed() {
    let mut metadata = Metadata::new();
    for (key, value) in [("c", 1), ("b", 2), ("a", 3), ("b", 4)] {
        metadata.insert(key, value);
    }
    assert_eq!(metadata.remove("c"), Some(Value::I32(1)));
    assert_eq!(metadata.iter().collect::<Vec<_>>(), [("b", &4.into()), ("a", &3.into())]);
    assert_eq!(metadata.get("a"), Some(&Value::I32(3)));
}

#[test]
fn a_hostile_header_is_refused_by_the_name_of_its_field() {
    let (key, tensor, tensors) = (|| Raw::new(0, 1), || Raw::new(1, 0), || Raw::new(2, 0));
    let cases = [
        (key().key("general.alignment", 0_u32), r#""general.alignment" is 0"#),
        (key().key("general.alignment", 3_u32), r#""general.alignment" is 3"#),
        (key().key("general.alignment", "32"), r#""general.alignment" is "32""#),
        (key().key("general.alignment", 1_u64 << 63), r#""general.alignment" is 92"#),
        (Raw::new(u64::MAX, 0), "the tensor count"),
        (Raw::new(0, 1 << 40), "the key count"),
        (Raw::new(100_000, 0), "but tensor"),
        (key().put(u64::MAX), "the name of key 1 of 1"),
        (key().put(1_u64).put(0xff_u8), "not UTF-8"),
        (key().text("k").put(8_u32).put(u64::MAX), r#"but key "k" goes on"#),
        (key().text("k").put(13_u32), r#"key "k": unknown value type 13"#),
        (key().array("k", 12, 1 << 61), r#"key "k": a length of"#),
        (key().array("k", 12, 1 << 24), r#"but key "k" goes on"#),
        (key().array("k", 8, 1 << 24), r#"but key "k" goes on"#),
        (key().array("k", 9, 1), r#"key "k": nested arrays"#),
        (Raw::new(0, 2).key("\x1b", 1).key("\x1b", 2), r#"key "\u{1b}": it appears twice"#),
        (tensor().tensor("t", &[1 << 32, 1 << 32], 0, 0), "too many elements"),
        (tensor().tensor("t", &[u64::MAX, 0], 0, 0), "too many elements"),
        (tensor().tensor("t", &[1; 9], 0, 0), r#"tensor "t": 9 axes"#),
        (tensor().tensor("t", &[33], 2, 0), "not whole blocks"),
        (tensor().tensor("t", &[32], 31, 0), "type 31 has been withdrawn"),
        (tensor().tensor("t", &[32], 999, 0), "type 999 is unknown"),
        (tensor().tensor("t", &[1], 0, 4), "offset 4 is off the alignment"),
        (tensor().tensor("t", &[64], 0, u64::MAX - 31), r#"but tensor "t" goes on"#),
        (tensors().tensor("t", &[1], 0, 0).tensor("t", &[1], 0, 32), r#"are named "t""#),
        (tensors().tensor("b", &[1], 0, 32).tensor("a", &[9], 0, 0), r#""a" and "b" overlap"#),
    ];
    for (raw, expected) in cases {
        assert_error(open_bytes(&raw.with_data()), expected);
    }
}

#[test]
fn broken_text_in_a_value_is_replaced() {
    // The two halves of one character.
    let raw = Raw::new(0, 1).array("k", 8, 2).put(1_u64).put(0xc3_u8).put(1_u64).put(0xb6_u8);
    let file = open_bytes(&raw.0).unwrap();
    assert_eq!(file.metadata().required::<Vec<&str>>("k").unwrap(), ["\u{fffd}"; 2]);
}

#[test]
fn other_files_are_named_for_what_they_are() {
    let cases: [(&[u8], &str); 9] = [
        (b"", "an empty file"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html>404</html>", "HTML"),
        (b"Entry not found", r#"starts with "Entry not found""#),
        (b"\x02\0\0\0\0\0\0\0{}", "but safetensors"),
        (b"tjgg\x03\0\0\0", "GGML"),
        (b"GGUF\0\0\0\x03", "big-endian"),
        (b"GGUF\x01\0\0\0", "version 1"),
        (b"GGUF\x04\0\0\0", "version 4"),
    ];
    for (bytes, expected) in cases {
        assert_error(open_bytes(bytes), expected);
    }
    assert_error(Gguf::open(tempdir().unwrap().path()), "a folder");
}

#[test]
fn a_download_cut_anywhere_says_so() {
    let padding = 28;
    for len in 4..SAMPLE.len() - padding {
        assert_error(open_bytes(&SAMPLE[..len]), "cut short");
    }
}

#[test]
fn adapters_and_projectors_are_not_models() {
    for (kind, architecture, expected) in [
        ("adapter", "llama", "LoRA"),
        ("mmproj", "clip", "projector"),
        ("model", "clip", "projector"),
    ] {
        let raw =
            Raw::new(0, 2).key("general.type", kind).key("general.architecture", architecture);
        assert_error(open_bytes(&raw.0).unwrap().architecture(), expected);
    }
}

fn write_part(folder: &Path, name: &str, number: u16, total: i32, tensor: &str) -> PathBuf {
    let mut metadata = Metadata::new();
    metadata.insert(split::NUMBER_KEY, number);
    metadata.insert(split::COUNT_KEY, 2_u16);
    metadata.insert(split::TENSORS_KEY, total);
    let path = folder.join(name);
    write(&path, &metadata, &[TensorInfo::new(tensor, DType::I8, [2 + usize::from(number)])]);
    path
}

#[test]
fn split_files_open_as_one_or_say_which_part_is_wrong() {
    let folder = tempdir().unwrap();
    let part = |name, number, total, tensor| write_part(folder.path(), name, number, total, tensor);
    let (first_name, second_name) = ("m-00001-of-00002.gguf", "m-00002-of-00002.gguf");

    let first = part(first_name, 0, 2, "a");
    assert_error(Gguf::open(&first), "part 2 of 2 is missing; put m-00002-of-00002.gguf");
    assert_error(Gguf::open(part("renamed", 0, 2, "a")), "name contains -00001-of-00002");
    assert_error(Gguf::open(part(second_name, 1, 2, "b")), "part 2 of 2; open the first");
    assert_eq!(Gguf::open(&first).unwrap().data("a").unwrap(), [1; 2]);
    assert_eq!(Gguf::open(&first).unwrap().data("b").unwrap(), [1; 3]);

    part(second_name, 0, 2, "b");
    assert_error(Gguf::open(&first), "this is not part 2 of 2");
    part(second_name, 1, 2, "a");
    assert_error(Gguf::open(&first), r#"two tensors are named "a""#);
    part(second_name, 1, 3, "b");
    assert_error(Gguf::open(part(first_name, 0, 3, "a")), "is 3, but the parts hold 2");
}

#[test]
fn a_writer_that_gets_the_wrong_data_leaves_no_file() {
    let folder = tempdir().unwrap();
    let create = |tensors: &[_]| Writer::create(folder.path().join("f"), &Metadata::new(), tensors);
    let tensor = TensorInfo::new("t", DType::F32, [2]);
    assert_error(create(&[tensor.clone(), tensor.clone()]), "two tensors");
    assert_error(create(&[TensorInfo::new("t", DType::Q4_0, [2])]), "not whole blocks");
    assert_error(create(&[TensorInfo::new("t".repeat(2000), DType::F32, [2])]), "over the limit");
    assert_error(create(&[]).unwrap().write(&[0]), "after the last tensor");

    let mut writer = create(&[tensor]).unwrap();
    assert_error(writer.write(&[0; 9]), "has 8 bytes, but got 9");
    writer.write(&[0; 4]).unwrap();
    assert_error(writer.finish(), "has 8 bytes, but got 4");
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
}

proptest! {
    #[test]
    fn a_damaged_file_is_an_error_or_whole(
        damage in prop::collection::vec(any::<(Index, u8)>(), 1..4),
    ) {
        let mut bytes = SAMPLE.to_vec();
        for (index, byte) in damage {
            *index.get_mut(&mut bytes) = byte;
        }
        match open_bytes(&bytes) {
            Ok(file) => for tensor in file.tensors() {
                prop_assert_eq!(file.data(&tensor.name).unwrap().len(), tensor.bytes());
            },
            Err(error) => prop_assert!(!error.to_string().contains(char::is_control)),
        }
    }
}
