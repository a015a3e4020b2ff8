//! Each architecture gives llama.cpp's logits, in one batch and token by token.

use vkgraph::llm::{Logits, Model, Session, SessionOptions};
use vkgraph::{Device, Options, Precision};

use super::tiny::{FAMILIES, Tiny, VOCABULARY};
use super::{PEER_TOLERANCE, assert_close, devices, golden, tokens};
use crate::devices::{SMALL_LIMITS, cpu, vulkan};

fn check(name: &str, precision: Precision, tolerance: f32) {
    check_on(devices(), name, precision, tolerance);
}

fn check_on(devices: Vec<Device>, name: &str, precision: Precision, tolerance: f32) {
    let model = Model::open(Tiny::named(name).keep_as(name)).unwrap();
    let (tokens, expected) = (tokens(), golden(name));
    for device in devices {
        let mut options = Options::default();
        options.precision = precision;
        let device = device.with_options(options);
        let mut session = Session::new(&model, &device, &SessionOptions::default()).unwrap();
        let what = |path| format!("{name} on {}, {path}", device.info().id);
        let at_once = session.feed(&tokens, Logits::All).unwrap();
        assert_close(at_once, &expected, tolerance, &what("in one batch"));

        session.truncate(0, 0).unwrap();
        for (&token, row) in tokens.iter().zip(expected.chunks(VOCABULARY)) {
            let logits = session.feed(&[token], Logits::Last).unwrap();
            assert_close(logits, row, tolerance, &what("token by token"));
        }
    }
}

macro_rules! architectures {
    ($($name:ident)*) => {$(
        #[test]
        fn $name() {
            check(&stringify!($name).replace('_', "-"), Precision::default(), PEER_TOLERANCE);
        }
    )*};
}

architectures! {
    llama llama_linear llama_factors llama_yarn mixtral qwen2 qwen3 qwen3moe granite granitemoe
    granitemoe_shared gemma2 gemma3 phi3 gpt2 gpt_oss mamba2 qwen35
    gemma2_27b gemma3_27b gemma3_pattern qwen2_tied_bias llama_scales mixtral_scales
    mixtral_hadamard qwen35_hadamard qwen35_layers mamba2_one_group granite_unrotated
    gemma4 gemma4_moe qwen3next deepseek2 lfm2moe qwen4exp deepseek4
}

/// Those that are not named above have no op or fusion of their own.
#[test]
fn all_families_on_the_cpu() {
    // All are written first, for `golden/logits.py`.
    FAMILIES.iter().for_each(|name| drop(Tiny::named(name).keep_as(name)));
    for name in FAMILIES {
        check_on(vec![cpu()], name, Precision::default(), PEER_TOLERANCE);
    }
}

/// The golden logits are for unrounded activations. By default both programs round them to 8 bits
/// for quantized weights, which puts llama.cpp itself off by 0.089.
#[test]
fn gpt_oss_mxfp4() {
    check("gpt-oss-mxfp4", Precision::Exact, PEER_TOLERANCE);
    check("gpt-oss-mxfp4", Precision::default(), 0.089);
}

#[test]
fn a_model_with_experts_runs_on_a_small_device() {
    let device = vulkan().with_limits(SMALL_LIMITS).unwrap();
    let mut session = super::session("qwen3moe", &device, |options| {
        (options.context, options.batch) = (Some(64), 32);
    });
    let (tokens, expected) = (tokens(), golden("qwen3moe"));
    let (prompt, last) = expected.split_at(20 * VOCABULARY);
    assert_close(
        session.feed(&tokens[..20], Logits::All).unwrap(),
        prompt,
        PEER_TOLERANCE,
        "prompt",
    );
    assert_close(session.feed(&tokens[20..], Logits::Last).unwrap(), last, PEER_TOLERANCE, "step");
}

/// The text of `golden/logits.py`, in word pieces.
const PIECES: [u32; 11] = [1, 24, 12, 9, 34, 21, 25, 13, 7, 15, 2];

#[test]
fn nomic_bert_moe() {
    let name = "nomic-bert-moe";
    let model = Model::open(Tiny::named(name).keep_as(name)).unwrap();
    let mut session = Session::new(&model, &cpu(), &SessionOptions::default()).unwrap();
    assert_close(&session.embed(&PIECES).unwrap(), &golden(name), 5e-4, "the embedding");
}

#[test]
fn bert() {
    let model = Model::open(Tiny::named("bert").keep_as("bert")).unwrap();
    for device in devices() {
        let mut session = Session::new(&model, &device, &SessionOptions::default()).unwrap();
        // The longer text before it must leave no trace.
        session.embed(&[5; 14]).unwrap();
        assert_close(&session.embed(&PIECES).unwrap(), &golden("bert"), 5e-4, "the embedding");
        let refusal = session.feed(&PIECES, Logits::Last).unwrap_err();
        assert!(refusal.to_string().contains("embedding model"), "{refusal}");
    }
}

#[test]
fn a_decoder_whose_tokens_see_their_whole_text() {
    let name = "llama-bidirectional";
    let model = Model::open(Tiny::named(name).keep_as(name)).unwrap();
    // The text of `golden/logits.py`, in the vocabulary of single letters.
    let text = [1, 3, 23, 3, 11, 3, 8, 3, 33, 3, 20, 3, 24, 3, 12, 3, 6, 3, 14];
    for device in devices() {
        let options = super::options(|options| options.batch = 4);
        let mut session = Session::new(&model, &device, &options).unwrap();
        assert_close(&session.embed(&text).unwrap(), &golden(name), 5e-4, "the embedding");
    }
    assert!(model.is_encoder());
}
