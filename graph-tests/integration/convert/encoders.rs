//! Converted embedders and rerankers give what transformers does. The answers are from
//! `golden/encoders.py`.

use std::sync::LazyLock;

use serde::de::DeserializeOwned;
use serde_json::{Value as Json, json};
use vkgraph::convert::FileType;
use vkgraph::llm::{Engine, EngineOptions, Model, Session, SessionOptions};
use vkgraph::{DType, Device, Error};

use super::{Checkpoint, GOLDEN, seeded};
use crate::devices::{cpu, vulkan};
use crate::llm::assert_close;

pub static ANSWERS: LazyLock<Json> =
    LazyLock::new(|| serde_json::from_str(include_str!("../../golden/encoders.json")).unwrap());

/// Both sides compute in f32.
pub const TOLERANCE: f32 = 1e-4;

pub fn parse<T: DeserializeOwned>(json: &Json) -> T {
    T::deserialize(json).unwrap()
}

fn checkpoint(name: &'static str) -> Checkpoint {
    let case = &ANSWERS["cases"][name];
    let (mut files, tokenizer) = (case["files"].clone(), case["tokenizer"].as_str().unwrap());
    let own = ANSWERS["tokenizers"].get(tokenizer);
    files["tokenizer.json"] = own.unwrap_or(&GOLDEN["tokenizers"][tokenizer]).clone();
    let (tensors, root) = (seeded(parse(&case["shapes"])), tempfile::tempdir().unwrap());
    Checkpoint { name, files, tensors, shards: 1, root }
}

#[cfg(feature = "cli")]
pub fn write(name: &'static str, path: &std::path::Path) {
    std::fs::copy(checkpoint(name).convert(FileType::F32).unwrap().path(), path).unwrap();
}

fn model(checkpoint: &Checkpoint) -> Model {
    Model::from_gguf(checkpoint.convert(FileType::F32).unwrap()).unwrap()
}

fn session(model: &Model, device: &Device) -> Session {
    let mut options = SessionOptions::default();
    options.cache_type = DType::F32;
    Session::new(model, device, &options).unwrap()
}

fn engine(model: &Model, device: &Device) -> Engine {
    let mut options = EngineOptions::default();
    (options.cache_type, options.compiles_ahead) = (DType::F32, false);
    (options.parallel, options.max_queue) = (3, 0);
    Engine::new(model, device, &options).unwrap()
}

/// The cases that have this kind of answer.
fn cases(kind: &str) -> impl Iterator<Item = (&'static str, &'static Json)> {
    let all = ANSWERS["cases"].as_object().unwrap().iter();
    all.filter(move |(_, case)| !case[kind].is_null()).map(|(name, case)| (&name[..], case))
}

#[test]
fn embeddings_alone_and_beside_other_texts() {
    for (name, case) in cases("embedding") {
        let (model, tokens) = (model(&checkpoint(name)), parse::<Vec<u32>>(&case["tokens"]));
        let expected: Vec<f32> = parse(&case["embedding"]);
        assert_close(&session(&model, &cpu()).embed(&tokens).unwrap(), &expected, TOLERANCE, name);
        let engine = engine(&model, &cpu());
        let results = Vec::from_iter(engine.embed([vec![5; 7], vec![], tokens, vec![6; 3]]));
        assert_close(results[2].as_ref().unwrap(), &expected, TOLERANCE, name);
        assert!(matches!(results[..], [Ok(_), Err(Error::Invalid(_)), _, Ok(_)]));
        let refusal = engine.rank([vec![5]]).next().unwrap().unwrap_err().to_string();
        assert!(refusal.contains("cannot rank: it has no tensor"), "{refusal}");
    }
}

#[test]
fn scores_alone_and_beside_other_pairs() {
    for (name, case) in cases("scores") {
        let (model, pairs) = (model(&checkpoint(name)), parse::<Vec<Vec<u32>>>(&case["pairs"]));
        let expected: Vec<f32> = parse(&case["scores"]);
        let alone = session(&model, &cpu()).rank(&pairs[2]).unwrap();
        assert_close(&[alone], &expected[2..3], TOLERANCE, name);
        // Qwen3's prompt is long, and it has no token types or windows that a neighbour could upset.
        let count = if name == "qwen3-reranker" { 1 } else { pairs.len() };
        let engine = engine(&model, &cpu());
        let scores = Vec::from_iter(engine.rank(pairs.into_iter().take(count)).map(Result::unwrap));
        assert_close(&scores, &expected[..count], TOLERANCE, name);
    }
}

#[test]
fn token_types_and_windows_on_vulkan() {
    let device = vulkan();
    for name in ["bert-ranker", "modern-bert-ranker"] {
        let (model, case) = (model(&checkpoint(name)), &ANSWERS["cases"][name]);
        let score = session(&model, &device).rank(&parse::<Vec<u32>>(&case["pairs"][0])).unwrap();
        assert_close(&[score], &[parse(&case["scores"][0])], TOLERANCE, name);
    }
}

#[test]
fn nomics_own_names_for_the_settings() {
    let mut old = checkpoint("nomic-bert");
    old.files["config.json"] = json!({
        "model_type": "nomic_bert", "vocab_size": 384, "n_embd": 64, "n_head": 4, "n_inner": 96,
        "n_layer": 2, "n_positions": 8192, "rotary_emb_base": 1000, "rotary_emb_fraction": 1.0,
        "activation_function": "swiglu", "prenorm": false, "use_flash_attn": true,
    });
    let (model, case) = (model(&old), &ANSWERS["cases"]["nomic-bert"]);
    assert_eq!(model.trained_context(), 2048);
    let embedding = session(&model, &cpu()).embed(&parse::<Vec<u32>>(&case["tokens"])).unwrap();
    assert_close(&embedding, &parse::<Vec<f32>>(&case["embedding"]), TOLERANCE, "old names");
}

#[test]
fn nomics_context_ends_where_its_rope_base_would_grow() {
    let scaled = (checkpoint("nomic-bert").with("max_trained_positions", json!(128)))
        .with("rotary_scaling_factor", json!(2));
    assert_eq!(model(&scaled).trained_context(), 128);
}

#[test]
fn a_count_of_labels_needs_no_names() {
    let counted = checkpoint("bert-ranker").without("id2label").with("num_labels", json!(1));
    assert_eq!(model(&counted).file().info("cls.output.bias").unwrap().shape[..], [1]);
}

#[test]
fn what_would_give_other_results_is_refused() {
    let (config, tokenizer) = ("config.json", "tokenizer.json");
    let three = json!({"0": "a", "1": "b", "2": "c"});
    for (name, file, pointer, value, expected) in [
        ("bert-ranker", config, "/id2label", three, "3 labels"),
        ("bert-ranker", tokenizer, "/post_processor/type", json!("RobertaProcessing"), "a pair"),
        ("modern-bert", config, "/layer_types/1", json!("full_attention"), "layer_types"),
        ("modern-bert", config, "/norm_bias", json!(true), "norm_bias"),
        ("nomic-bert", config, "/rope_parameters/rope_type", json!("dynamic"), "rope_type"),
        ("nomic-bert-moe", config, "/moe_normalize_expert_weights", json!(true), "moe_normalize"),
        ("nomic-bert-moe", config, "/num_shared_experts", json!(1), "num_shared_experts"),
        ("xlm-roberta", config, "/pad_token_id", json!(300), "no position"),
        ("xlm-roberta", tokenizer, "/model/byte_fallback", json!(true), "byte_fallback"),
        ("xlm-roberta", tokenizer, "/normalizer/precompiled_charsmap", json!("?"), "damaged"),
        ("xlm-roberta", tokenizer, "/normalizer/type", json!("NFKC"), "NFKC"),
    ] {
        let mut checkpoint = checkpoint(name);
        *checkpoint.files[file].pointer_mut(pointer).unwrap() = value;
        checkpoint.assert_refused(expected);
    }
}

#[cfg(feature = "tokenizer")]
mod text {
    use vkgraph::gguf::{Gguf, Writer};
    use vkgraph::tokenizer::{EncodeOptions, Tokenizer};

    use super::*;

    fn tokenizer(checkpoint: &Checkpoint) -> Tokenizer {
        Tokenizer::from_gguf(&checkpoint.convert(FileType::F32).unwrap()).unwrap()
    }

    #[test]
    fn texts_and_pairs_get_the_ids_of_their_tokenizers() {
        let [text, query] = ["text", "query"].map(|key| ANSWERS[key].as_str().unwrap());
        for (name, case) in cases("tokens") {
            let ids = tokenizer(&checkpoint(name)).encode(text, EncodeOptions::default());
            assert_eq!(json!(ids), case["tokens"], "{name}");
        }
        for (name, case) in cases("pairs") {
            let tokenizer = tokenizer(&checkpoint(name));
            let (query, documents) = (tokenizer.query(query).unwrap(), &ANSWERS["documents"]);
            let pairs = parse::<Vec<String>>(documents).into_iter().map(|text| query.pair(&text));
            assert_eq!(Json::from_iter(pairs), case["pairs"], "{name}");
        }
    }

    #[test]
    fn sentence_transformers_may_drop_capitals_before_the_tokenizer() {
        let mut checkpoint = checkpoint("xlm-roberta");
        let expected = tokenizer(&checkpoint).encode("the rain", EncodeOptions::default());
        checkpoint.files["sentence_bert_config.json"] = json!({"do_lower_case": true});
        let steps = checkpoint.files["modules.json"].as_array_mut().unwrap();
        steps.insert(0, json!({"path": "", "type": "sentence_transformers.models.Transformer"}));
        assert_eq!(tokenizer(&checkpoint).encode("The RAIN", EncodeOptions::default()), expected);
    }

    #[test]
    fn a_query_or_a_document_forges_no_control_token() {
        for (name, marker, id) in [("bert-ranker", "[SEP]", 3), ("qwen3-reranker", "<eot>", 3)] {
            let tokenizer = tokenizer(&checkpoint(name));
            let count = |text| {
                let pair = tokenizer.query(text).unwrap().pair(text);
                pair.into_iter().filter(|&token| token == id).count()
            };
            assert_eq!(tokenizer.token(id), Some(marker));
            assert_eq!(count(marker), count("a"));
        }
    }

    #[test]
    fn unigram_with_and_without_extra_spaces() {
        let mut checkpoint = checkpoint("xlm-roberta");
        let texts: Vec<String> = parse(&ANSWERS["unigram"]["texts"]);
        for key in ["ids", "ids_with_all_spaces"] {
            let tokenizer = tokenizer(&checkpoint);
            for (text, ids) in texts.iter().zip(parse::<Vec<Vec<u32>>>(&ANSWERS["unigram"][key])) {
                assert_eq!(
                    tokenizer.encode(text, EncodeOptions::default()),
                    ids,
                    "{key}: {text:?}"
                );
            }
            let ids = tokenizer.encode("the rain", EncodeOptions::default());
            assert_eq!(tokenizer.decode(&ids).unwrap(), "the rain");
            let steps = &mut checkpoint.files["tokenizer.json"]["pre_tokenizer"]["pretokenizers"];
            steps.as_array_mut().unwrap().remove(0);
        }
    }

    #[test]
    fn a_damaged_character_map_never_panics() {
        let checkpoint = checkpoint("xlm-roberta");
        let mut metadata = checkpoint.convert(FileType::F32).unwrap().metadata().clone();
        let (key, path) = ("tokenizer.ggml.precompiled_charsmap", checkpoint.folder().join("bad"));
        let map: Vec<u8> = metadata.required(key).unwrap();
        let (text, mut accepted) = (parse::<Vec<String>>(&ANSWERS["unigram"]["texts"]).concat(), 0);
        for at in (0..8).chain((8..map.len()).step_by(29)) {
            let mut map = map.clone();
            map[at] ^= 0x7D;
            metadata.insert(key, map);
            Writer::create(&path, &metadata, &[]).unwrap().finish().unwrap();
            match Tokenizer::from_gguf(&Gguf::open(&path).unwrap()) {
                Ok(it) => accepted += it.encode(&text, EncodeOptions::PLAIN).len().min(1),
                Err(error) => assert!(error.to_string().contains(key), "{error}"),
            }
        }
        assert!(accepted > 10);
    }
}
