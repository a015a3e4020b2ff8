//! What each key of a tokenizer does, against the answers of `golden/tokenizer_keys.py`.

use std::sync::LazyLock;

use serde_json::Value as Json;
use vkgraph::gguf::{Metadata, Value};
use vkgraph::tokenizer::{EncodeOptions, Tokenizer};

use super::{GOLDEN, MARKERS_ONLY, assert_ids, byte_level, load, parse, sentencepiece, vocabulary};

static KEYS: LazyLock<Json> = LazyLock::new(|| {
    serde_json::from_str(include_str!("../../golden/tokenizer_keys.json")).unwrap()
});

fn checksum(tokenizer: &Tokenizer, options: EncodeOptions) -> u64 {
    let ids = tokenizer.encode(KEYS["text"].as_str().unwrap(), options);
    (1..).zip(ids).map(|(position, id)| position * u64::from(id)).sum()
}

fn with(mut metadata: Metadata, key: &str, value: impl Into<Value>) -> Metadata {
    metadata.insert(format!("tokenizer.ggml.{key}"), value);
    metadata
}

#[track_caller]
pub fn assert_ids_of_llama_cpp(name: &str, tokenizer: &Tokenizer) {
    assert_eq!(checksum(tokenizer, MARKERS_ONLY), KEYS["pre_tokenizers"][name], "{name}");
}

#[test]
fn every_name_of_a_pre_tokenizer_gives_the_ids_of_llama_cpp() {
    let names = KEYS["pre_tokenizers"].as_object().unwrap();
    assert!(names.len() > 70);
    names.keys().for_each(|name| assert_ids_of_llama_cpp(name, &load(&byte_level(name))));
}

#[test]
fn normalizers_give_the_ids_of_tokenizers() {
    let cased = || vocabulary("bert", &GOLDEN["wordpiece"][1]);
    for (name, metadata) in [
        ("nfc", with(byte_level("gpt-2"), "normalizer.nfc", true)),
        ("lowercase", with(byte_level("gpt-2"), "normalizer.lowercase", true)),
        ("space", with(byte_level("gpt-2"), "add_space_prefix", true)),
        ("youtu", byte_level("youtu")),
        ("bert without accents", with(cased(), "normalizer.strip_accents", true)),
        ("bert without capitals", {
            with(with(cased(), "normalizer.lowercase", true), "normalizer.strip_accents", false)
        }),
        ("uncased bert", with(cased(), "normalizer.lowercase", true)),
    ] {
        assert_ids(name, &load(&metadata), MARKERS_ONLY, &KEYS["normalizers"][name]);
    }
}

#[test]
fn gemma_4_merges_in_the_listed_order_and_always_starts_with_bos() {
    let tokens = ["<unk>", "<bos>", "a", "b", "c", "▁", "ab", "bc", "▁a"];
    let mut metadata = Metadata::default();
    metadata.insert("tokenizer.ggml.tokens", tokens.to_vec());
    metadata.insert("tokenizer.ggml.token_type", vec![2, 3, 1, 1, 1, 1, 1, 1, 1]);
    let metadata = with(with(metadata, "model", "gemma4"), "add_bos_token", false);
    for (merges, expected) in [(["a b", "b c"], [1, 6, 4, 5, 2]), (["b c", "a b"], [1, 2, 7, 5, 2])]
    {
        let tokenizer = load(&with(metadata.clone(), "merges", merges.to_vec()));
        assert_eq!(tokenizer.encode("abc a", EncodeOptions::default()), expected);
    }
}

#[test]
fn extra_spaces_are_removed_if_the_file_says_so() {
    let tidy = load(&sentencepiece(0)).encode("Hello world!", EncodeOptions::PLAIN);
    let tokenizer = load(&with(sentencepiece(0), "remove_extra_whitespaces", true));
    assert_eq!(tokenizer.encode("  Hello   world! ", EncodeOptions::PLAIN), tidy);
    assert!(tokenizer.encode("  ", EncodeOptions::PLAIN).is_empty());
}

#[test]
fn the_end_tokens_are_those_of_llama_cpp() {
    for case in KEYS["ends"].as_array().unwrap() {
        let mut metadata = byte_level("gpt-2");
        let tokens: Vec<String> = parse(&case["tokens"]);
        metadata.insert("tokenizer.ggml.token_type", vec![4; tokens.len()]);
        metadata.insert("tokenizer.ggml.tokens", tokens);
        for (role, id) in case["roles"].as_object().unwrap() {
            metadata.insert(format!("tokenizer.ggml.{role}_token_id"), parse::<u32>(id));
        }
        assert_eq!(load(&metadata).end_tokens(), parse::<Vec<u32>>(&case["ends"]), "{case}");
    }
}

#[test]
fn keys_that_are_stale_or_missing_do_no_harm() {
    let golden = &GOLDEN["sentencepiece"][0];
    let mut scores: Vec<f32> = parse(&golden["scores"]);
    let count = scores.len() as u32;
    scores.push(1.0);
    let mut stale = with(sentencepiece(0), "scores", scores);
    for role in ["bos", "eos", "eot", "unknown", "padding"] {
        stale = with(stale, &format!("{role}_token_id"), count);
    }
    stale = with(stale, "eos_token_ids", vec![-1, 9_000_000]);
    stale.remove("tokenizer.ggml.token_type");
    let tokenizer = load(&stale);
    assert_ids("stale", &tokenizer, EncodeOptions::PLAIN, &golden["ids"]);
    assert_eq!((tokenizer.added_bos(), tokenizer.end_tokens()), (Some(1), &[2][..]));

    stale.remove("tokenizer.ggml.scores");
    assert_eq!(checksum(&load(&stale), EncodeOptions::PLAIN), KEYS["without_scores"]);
}
