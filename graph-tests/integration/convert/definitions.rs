//! Converted checkpoints give what transformers and sentence-transformers do, also where llama.cpp
//! does not. The answers are from `golden/definitions.py`.

use std::sync::LazyLock;

use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde::de::DeserializeOwned;
use serde_json::{Value as Json, json};
use vkgraph::DType;
use vkgraph::convert::FileType;
use vkgraph::gguf::{Gguf, Value, Writer};
use vkgraph::llm::{Logits, Model, Session, SessionOptions};

use super::{Checkpoint, seeded};
use crate::devices::{cpu, vulkan};
use crate::llm::assert_close;

static ANSWERS: LazyLock<Json> =
    LazyLock::new(|| serde_json::from_str(include_str!("../../golden/definitions.json")).unwrap());

/// Both sides compute in f32.
const TOLERANCE: f32 = 1e-4;

fn parse<T: DeserializeOwned>(json: &Json) -> T {
    T::deserialize(json).unwrap()
}

fn sessions(file: Gguf) -> [Session; 2] {
    let (model, mut options) = (Model::from_gguf(file).unwrap(), SessionOptions::default());
    options.cache_type = DType::F32;
    static DEVICES: LazyLock<[vkgraph::Device; 2]> = LazyLock::new(|| [cpu(), vulkan()]);
    DEVICES.each_ref().map(|device| Session::new(&model, device, &options).unwrap())
}

/// The last token is a step of its own, as in generation.
fn assert_logits(file: Gguf, case: &Json) {
    let tokens =
        Vec::from_iter((0..parse(&case["tokens"])).map(|i: u32| (7 * i * i + 3 * i + 1) % 300));
    let (expected, (prompt, last)) =
        (parse::<Vec<f32>>(&case["logits"]), tokens.split_at(tokens.len() - 1));
    for mut session in sessions(file) {
        session.feed(prompt, Logits::None).unwrap();
        let logits = &session.feed(last, Logits::Last).unwrap()[..expected.len()];
        assert_close(logits, &expected, TOLERANCE, &case["changes"].to_string());
    }
}

#[test]
fn windows_and_long_rope() {
    for case in ANSWERS["logits"].as_object().unwrap().values() {
        let mut checkpoint = Checkpoint::new(case["checkpoint"].as_str().unwrap());
        for (key, value) in case["changes"].as_object().unwrap() {
            checkpoint = checkpoint.with(key, value.clone());
        }
        assert_logits(checkpoint.convert(FileType::F32).unwrap(), case);
    }
}

#[test]
fn the_keys_of_yarn() {
    let checkpoint = Checkpoint::new("llama-yarn");
    let plain = checkpoint.convert(FileType::F32).unwrap();
    for case in ANSWERS["yarn"].as_array().unwrap() {
        let mut metadata = plain.metadata().clone();
        for (key, value) in case["keys"].as_object().unwrap() {
            let value = value.as_bool().map_or_else(|| parse::<f32>(value).into(), Value::from);
            metadata.insert(format!("llama.rope.scaling.{key}"), value);
        }
        let path = checkpoint.root.path().join("changed.gguf");
        let mut writer = Writer::create(&path, &metadata, plain.tensors()).unwrap();
        plain
            .tensors()
            .iter()
            .for_each(|info| writer.write(plain.data(&info.name).unwrap()).unwrap());
        writer.finish().unwrap();
        assert_logits(Gguf::open(path).unwrap(), case);
    }
}

fn with_pipeline(case: &'static Json) -> Checkpoint {
    let mut checkpoint = Checkpoint::new(case["checkpoint"].as_str().unwrap());
    for (path, value) in case["files"].as_object().unwrap() {
        checkpoint.files[path] = value.clone();
    }
    for (folder, shapes) in case["dense"].as_object().unwrap() {
        let tensors = seeded(parse(shapes));
        let views = tensors.iter().map(|(name, (shape, values))| {
            (
                name,
                TensorView::new(Dtype::F32, shape.clone(), bytemuck::cast_slice(values)).unwrap(),
            )
        });
        let bytes = safetensors::serialize(views, None).unwrap();
        checkpoint.write(&format!("{folder}/model.safetensors"), bytes);
    }
    checkpoint
}

#[test]
fn pooling_and_dense_layers() {
    for (name, case) in ANSWERS["embeddings"].as_object().unwrap() {
        // Embedding models are saved without the output matrix.
        let mut checkpoint = with_pipeline(case);
        checkpoint.tensors.remove("lm_head.weight");
        for mut session in sessions(checkpoint.convert(FileType::F32).unwrap()) {
            let embedding = session.embed(&parse::<Vec<u32>>(&case["tokens"])).unwrap();
            assert_close(&embedding, &parse::<Vec<f32>>(&case["embedding"]), TOLERANCE, name);
            let refusal = session.feed(&[1], Logits::Last).unwrap_err();
            assert!(refusal.to_string().contains("embedding model"), "{refusal}");
        }
    }
}

#[test]
fn a_step_that_gguf_cannot_express_is_refused() {
    for (file, pointer, value, expected) in [
        ("modules.json", "/2/type", json!("LayerNorm"), "\"LayerNorm\" in \"2_Dense\""),
        ("modules.json", "/2/type", json!("Normalize"), "Dense\" in \"3_Dense\""),
        ("modules.json", "/2/path", json!("../2_Dense"), "in \"../2_Dense\""),
        ("2_Dense/config.json", "/activation_function", json!("ReLU"), "is \"ReLU\""),
        ("2_Dense/config.json", "/out_features", json!(8), "config.json implies (8, 64)"),
        ("3_Dense/config.json", "/in_features", json!(64), "\"in_features\" is 64"),
    ] {
        let mut checkpoint = with_pipeline(&ANSWERS["embeddings"]["first token and two layers"]);
        *checkpoint.files[file].pointer_mut(pointer).unwrap() = value;
        checkpoint.assert_refused(expected);
    }
}
