//! Tokenizers against the ids of `tokenizers` and `sentencepiece`, from `golden/tokenizer.py`.

mod chat;
mod keys;

use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use proptest::prelude::*;
use serde::de::DeserializeOwned;
use serde_json::Value as Json;
use vkgraph::gguf::{Gguf, Metadata, Value, Writer};
use vkgraph::tokenizer::{EncodeOptions, Tokenizer};

pub static GOLDEN: LazyLock<Json> =
    LazyLock::new(|| serde_json::from_str(include_str!("../../golden/tokenizer.json")).unwrap());

const MARKERS_ONLY: EncodeOptions = EncodeOptions::PLAIN.parse_special(true);

fn parse<T: DeserializeOwned>(json: &Json) -> T {
    T::deserialize(json).unwrap()
}

pub fn vocabulary(model: &str, golden: &Json) -> Metadata {
    let mut metadata = Metadata::new();
    metadata.insert("tokenizer.ggml.model", model);
    metadata.insert("tokenizer.ggml.tokens", parse::<Vec<String>>(&golden["tokens"]));
    metadata.insert("tokenizer.ggml.token_type", parse::<Vec<i32>>(&golden["types"]));
    metadata
}

pub fn byte_level(family: &str) -> Metadata {
    let mut metadata = vocabulary("gpt2", &GOLDEN["byte_level"]);
    metadata.insert("tokenizer.ggml.merges", parse::<Vec<String>>(&GOLDEN["byte_level"]["merges"]));
    metadata.insert("tokenizer.ggml.pre", family);
    metadata.insert("tokenizer.ggml.eos_token_id", id("<|im_end|>"));
    metadata
}

/// The id of a token of [`byte_level`].
fn id(token: &str) -> u32 {
    let tokens = GOLDEN["byte_level"]["tokens"].as_array().unwrap();
    tokens.iter().position(|other| other == token).unwrap() as u32
}

/// Model 0 has byte fallback and a space prefix, and model 1 has neither.
pub fn sentencepiece(model: usize) -> Metadata {
    let golden = &GOLDEN["sentencepiece"][model];
    let mut metadata = vocabulary("llama", golden);
    metadata.insert("tokenizer.ggml.scores", parse::<Vec<f32>>(&golden["scores"]));
    metadata.insert("tokenizer.ggml.add_space_prefix", parse::<bool>(&golden["space_prefix"]));
    metadata
}

fn try_load(metadata: &Metadata) -> vkgraph::Result<Tokenizer> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("vocabulary.gguf");
    Writer::create(&path, metadata, &[]).unwrap().finish().unwrap();
    Tokenizer::from_gguf(&Gguf::open(path).unwrap())
}

pub fn load(metadata: &Metadata) -> Tokenizer {
    try_load(metadata).unwrap()
}

fn assert_ids(name: &str, tokenizer: &Tokenizer, options: EncodeOptions, golden: &Json) {
    let texts: Vec<String> = parse(&GOLDEN["texts"]);
    for (index, text) in texts.iter().enumerate() {
        assert_eq!(
            tokenizer.encode(text, options),
            parse::<Vec<u32>>(&golden[index]),
            "{name}: {text:?}"
        );
    }
}

#[test]
fn each_byte_level_family_gives_its_own_ids() {
    for (family, ids) in GOLDEN["byte_level"]["ids"].as_object().unwrap() {
        assert_ids(family, &load(&byte_level(family)), MARKERS_ONLY, ids);
    }
}

#[test]
fn markers_can_be_read_as_plain_text() {
    let ids = &GOLDEN["byte_level"]["plain_ids"];
    assert_ids("gpt-2", &load(&byte_level("gpt-2")), EncodeOptions::PLAIN, ids);
}

#[test]
fn sentencepiece_gives_its_own_ids() {
    for model in 0..2 {
        let ids = &GOLDEN["sentencepiece"][model]["ids"];
        assert_ids("sentencepiece", &load(&sentencepiece(model)), EncodeOptions::PLAIN, ids);
    }
}

#[test]
fn wordpiece_gives_its_own_ids_between_cls_and_sep() {
    for golden in GOLDEN["wordpiece"].as_array().unwrap() {
        let tokenizer = load(&vocabulary("bert", golden));
        assert_ids("wordpiece", &tokenizer, EncodeOptions::PLAIN, &golden["ids"]);
        let ids = tokenizer.encode("world ok", EncodeOptions::default());
        assert_eq!(tokenizer.token(ids[0]), Some("[CLS]"));
        assert_eq!(tokenizer.token(*ids.last().unwrap()), Some("[SEP]"));
        assert_eq!(tokenizer.decode(&ids).unwrap(), "world ok");
    }
}

#[test]
fn a_missing_pre_tokenizer_is_a_warning() {
    static WARNINGS: AtomicUsize = AtomicUsize::new(0);
    struct Counter;
    impl tracing::Subscriber for Counter {
        fn enabled(&self, metadata: &tracing::Metadata) -> bool {
            *metadata.level() == tracing::Level::WARN
        }
        fn event(&self, _: &tracing::Event) {
            WARNINGS.fetch_add(1, Ordering::SeqCst);
        }
        fn new_span(&self, _: &tracing::span::Attributes) -> tracing::Id {
            tracing::Id::from_u64(1)
        }
        fn record(&self, _: &tracing::Id, _: &tracing::span::Record) {}
        fn record_follows_from(&self, _: &tracing::Id, _: &tracing::Id) {}
        fn enter(&self, _: &tracing::Id) {}
        fn exit(&self, _: &tracing::Id) {}
    }

    let mut metadata = byte_level("qwen2");
    tracing::subscriber::with_default(Counter, || load(&metadata));
    assert_eq!(WARNINGS.load(Ordering::SeqCst), 0);
    metadata.remove("tokenizer.ggml.pre");
    let tokenizer = tracing::subscriber::with_default(Counter, || load(&metadata));
    assert_eq!(WARNINGS.load(Ordering::SeqCst), 1);
    keys::assert_ids_of_llama_cpp("default", &tokenizer);
}

#[test]
fn long_runs_give_the_right_ids_quickly() {
    let families = GOLDEN["byte_level"]["runs"].as_object().unwrap().iter();
    let all = families.map(|(family, runs)| (byte_level(family), runs));
    for (metadata, runs) in all.chain([(sentencepiece(0), &GOLDEN["sentencepiece"][0]["runs"])]) {
        let tokenizer = load(&metadata);
        for (text, count, checksum) in parse::<Vec<(String, usize, u64)>>(runs) {
            let start = Instant::now();
            let ids = tokenizer.encode(&(text.repeat(count) + "x"), EncodeOptions::PLAIN);
            // Quadratic work would take minutes.
            assert!(start.elapsed() < Duration::from_secs(5), "{count} of {text:?}");
            let weighted = (1..).zip(ids).map(|(position, id)| position * u64::from(id));
            assert_eq!(weighted.sum::<u64>(), checksum, "{count} of {text:?}");
        }
    }
}

#[test]
fn a_character_that_spans_tokens_is_streamed_whole() {
    for metadata in [byte_level("gpt-2"), sentencepiece(0)] {
        let tokenizer = load(&metadata);
        let ids = tokenizer.encode("龘🫠", EncodeOptions::PLAIN);
        assert!(ids.len() > 4);
        let mut decoder = tokenizer.decoder();
        let mut pieces: Vec<_> =
            ids.iter().map(|&id| decoder.push(id).unwrap().to_owned()).collect();
        pieces.retain(|piece| !piece.is_empty());
        assert_eq!(pieces, ["龘", "🫠"]);
        assert_eq!(decoder.finish(), "");
        assert_eq!(tokenizer.decode(&ids[..ids.len() - 1]).unwrap(), "龘\u{FFFD}");
    }
}

#[test]
fn any_text_survives_a_round_trip() {
    let tokenizers = [byte_level("gpt-4o"), byte_level("deepseek-coder"), sentencepiece(0)];
    let tokenizers = tokenizers.map(|metadata| load(&metadata));
    // SentencePiece cannot tell `▁` from a space.
    proptest!(|(text in "([^▁]|[ a-e\n]|<s>|<think>){0,30}")| {
        for tokenizer in &tokenizers {
            let ids = tokenizer.encode(&text, EncodeOptions::PLAIN);
            prop_assert_eq!(&tokenizer.decode(&ids).unwrap(), &text);
        }
    });
}

#[test]
fn any_bytes_decode_as_lossy_utf8() {
    let tokenizer = load(&sentencepiece(0));
    let first_byte = (0..).find(|&id| tokenizer.token(id) == Some("<0x00>")).unwrap();
    proptest!(|(bytes in prop::collection::vec(0x70..=0xFF_u8, 0..12))| {
        let ids: Vec<_> = bytes.iter().map(|&byte| first_byte + u32::from(byte)).collect();
        prop_assert_eq!(tokenizer.decode(&ids).unwrap(), String::from_utf8_lossy(&bytes));
    });
}

#[test]
fn a_decoder_can_keep_the_first_space_and_show_control_tokens() {
    let tokenizer = load(&sentencepiece(0));
    let ids = tokenizer.encode("Hello", EncodeOptions::default());
    let mut decoder = tokenizer.decoder().continuing();
    let text: String = ids.iter().map(|&id| decoder.push(id).unwrap().to_owned()).collect();
    assert_eq!(text, " Hello");
    assert_eq!(tokenizer.decoder().showing_control().push(ids[0]).unwrap(), "<s>");
    let error = decoder.push(tokenizer.vocab_size() as u32).unwrap_err();
    assert!(matches!(error, vkgraph::Error::UnknownToken { .. }), "{error}");
}

#[test]
fn bos_and_eos_are_added_as_the_file_says() {
    let (bos, eos, x) = (id("<s>"), id("<|im_end|>"), id("x"));
    let encode = |metadata: &Metadata, text| load(metadata).encode(text, EncodeOptions::default());
    assert_eq!(encode(&byte_level("qwen2"), "x"), [x]);
    let mut metadata = byte_level("llama-bpe");
    assert_eq!(encode(&metadata, "x"), [bos, x]);
    assert_eq!(encode(&metadata, "<s>x"), [bos, x]);
    metadata.insert("tokenizer.ggml.add_bos_token", false);
    metadata.insert("tokenizer.ggml.add_eos_token", true);
    assert_eq!(encode(&metadata, "x"), [x, eos]);
}

#[test]
fn phi3_markers_swallow_the_white_space_after_them() {
    let mut metadata = sentencepiece(0);
    let tight = load(&metadata).encode("</s>Hello", MARKERS_ONLY);
    assert_ne!(load(&metadata).encode("</s>\n Hello", MARKERS_ONLY), tight);
    metadata.insert("general.architecture", "phi3");
    assert_eq!(load(&metadata).encode("</s>\n Hello", MARKERS_ONLY), tight);
}

#[test]
fn every_end_of_turn_token_ends_an_answer() {
    let ends = |tokens: Vec<&str>, types: Vec<i32>| {
        let mut metadata = byte_level("gpt-2");
        metadata.insert("tokenizer.ggml.tokens", tokens);
        metadata.insert("tokenizer.ggml.token_type", types);
        metadata.insert("tokenizer.ggml.eos_token_id", 0_u32);
        load(&metadata).end_tokens().to_vec()
    };
    // A turn's end counts even if its type is wrong, but `</s>` as an HTML tag does not.
    let tokens = vec!["<stop>", "<|eot_id|>", "<end_of_turn>", "</s>", "<|end|>", "<|user|>"];
    assert_eq!(ends(tokens, vec![3, 3, 1, 4, 4, 3]), [0, 1, 2, 4]);
    assert_eq!(ends(vec!["<|return|>", "<|end|>", "<|call|>"], vec![3; 3]), [0, 2]);

    let mut metadata = byte_level("gpt-2");
    metadata.insert("tokenizer.ggml.tokens", vec!["a", "<one>", "b", "<two>"]);
    metadata.insert("tokenizer.ggml.token_type", vec![1; 4]);
    metadata.insert("tokenizer.ggml.eos_token_id", 1_u32);
    metadata.insert("tokenizer.ggml.eos_token_ids", vec![3, 1]);
    assert_eq!(load(&metadata).end_tokens(), [1, 3]);
}

#[test]
fn a_damaged_or_unknown_tokenizer_is_an_error_that_names_the_key() {
    let cases: [(Metadata, &str, Value, &str); 7] = [
        (byte_level("gpt-2"), "pre", "novel".into(), "novel"),
        (byte_level("gpt-2"), "model", "rwkv".into(), "rwkv"),
        (byte_level("gpt-2"), "tokens", Vec::<String>::new().into(), "0 tokens"),
        (byte_level("gpt-2"), "tokens", vec!["x".repeat(5000)].into(), "4096 bytes"),
        (byte_level("gpt-2"), "token_type", vec![1_i32].into(), "1 elements"),
        (sentencepiece(0), "precompiled_charsmap", vec![1_u8; 8].into(), "normalizer"),
        (sentencepiece(0), "scores", vec![0.0_f32].into(), "1 elements"),
    ];
    for (mut metadata, key, value, words) in cases {
        let key = format!("tokenizer.ggml.{key}");
        metadata.insert(&key, value);
        let error = try_load(&metadata).unwrap_err().to_string();
        assert!(error.contains(&key) && error.contains(words), "{error}");
    }
}
