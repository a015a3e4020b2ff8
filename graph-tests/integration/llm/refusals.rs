//! What cannot be run correctly is an error that names the cause.

use std::fmt::Debug;

use vkgraph::gguf::Value;
use vkgraph::llm::{Feed, Logits, Session, SessionOptions};
use vkgraph::{DType, Result};

use super::tiny::Tiny;
use super::{PEER_TOLERANCE, assert_close, cpu, golden, options, session, tokens};

#[track_caller]
pub fn assert_refused(result: Result<impl Debug>, cause: &str) {
    let message = result.unwrap_err().to_string();
    assert!(message.contains(cause), "{message:?} does not say {cause:?}");
}

#[test]
fn files_that_contradict_themselves() {
    let llama = || Tiny::named("llama");
    for (key, value, cause) in [
        ("block_count", 3, "\"blk.2.attn_norm.weight\" is missing"),
        ("block_count", 1, "\"blk.1.attn_norm.weight\" has no place"),
        ("block_count", u32::MAX, "block_count\" is 4294967295: too large"),
        (
            "embedding_length",
            32,
            "has the shape (40, 64), but the hyperparameters call for (40, 32)",
        ),
        ("feed_forward_length", 64, "blk.0.ffn_gate.weight"),
        ("attention.head_count", 0, "head_count\" is missing or 0"),
        ("attention.head_count_kv", 3, "does not divide"),
        ("attention.head_count_kv", 4, "blk.0.attn_k.weight"),
        ("rope.dimension_count", 18, "dimension_count\" is 18"),
        ("rope.dimension_count_swa", 8, "dimension_count_swa\" is 8"),
        ("embedding_length_out", 8, "embedding_length_out\" is 8"),
    ] {
        assert_refused(llama().set(key, value).open(), cause);
    }
    assert_refused(llama().tensor("nothing", &[0, 64], 0.0, 1.0).open(), "(0, 64) is empty");
    assert_refused(llama().set("rope.freq_base", f32::NAN).open(), "freq_base\" is NaN");
    assert_refused(llama().set("rope.scaling.factor", 1e-44_f32).open(), "no finite rotation");
    assert_refused(llama().without("output_norm").open(), "\"output_norm.weight\" is missing");
    assert_refused(Tiny::named("mixtral").set("expert_used_count", 7_u32).open(), "only 6 experts");
}

#[test]
fn a_count_may_be_given_for_each_layer() {
    let with_heads =
        |counts: Vec<i32>| Tiny::named("granite").set("attention.head_count_kv", counts);
    with_heads(vec![2, 2]).open().unwrap();
    assert_refused(with_heads(vec![2, 4]).open(), "blk.1.attn_k.weight");
    assert_refused(with_heads(vec![2, 4]).set("block_count", vec![2, 3]).open(), "differs between");
}

#[test]
fn what_would_be_ignored() {
    let llama = || Tiny::named("llama");
    let mut unknown = llama();
    unknown.metadata.insert("general.architecture", "llama9");
    assert_refused(unknown.open(), "\"llama9\" is not supported; these are: bert");
    assert_refused(llama().tensor("blk.0.extra", &[4], 0.0, 1.0).open(), "\"blk.0.extra\"");
    assert_refused(llama().set("rope.scaling.type", "ntk").open(), "is \"ntk\"");
    let keys: [(_, _, Value); 16] = [
        ("llama", "rope.scaling.novel", 2.0_f32.into()),
        ("llama", "rope.scaling.alpha", 1000.0_f32.into()),
        ("llama", "attention.max_alibi_bias", 8.0_f32.into()),
        ("llama", "embedding_scale", 12.0_f32.into()),
        ("llama", "attention.rope_pattern", vec![true, false].into()),
        ("llama", "hidden_activation", "relu".into()),
        ("mixtral", "expert_gating_func", 2_u32.into()),
        ("mixtral", "expert_group_count", 3_u32.into()),
        ("deepseek2", "expert_gating_func", 9_u32.into()),
        ("deepseek2", "expert_group_count", 4_u32.into()),
        ("gemma4", "attention.shared_kv_layers", 3_u32.into()),
        ("qwen35moe", "expert_weights_scale", 2.5_f32.into()),
        ("qwen2", "attention.sliding_window", 8_u32.into()),
        ("gemma2", "attention.sliding_window_pattern", vec![true].into()),
        ("gemma2", "attention.causal", false.into()),
        ("mamba2", "attention.causal", false.into()),
    ];
    for (name, key, value) in keys {
        assert_refused(Tiny::named(name).set(key, value).open(), key);
    }
    let keys: [(_, Value); 4] = [
        ("version", 3_u32.into()),
        ("block_size", 64_u32.into()),
        ("sign_widths", vec![64].into()),
        ("weight_names", vec!["output_norm.weight"].into()),
    ];
    for (key, value) in keys {
        let mut tiny = Tiny::named("mixtral-hadamard");
        tiny.metadata.insert(format!("prism.hadamard.{key}"), value);
        assert_refused(tiny.open(), key);
    }
}

#[test]
fn harmless_keys_and_tensors_change_nothing() {
    // Among them are the defaults that llama.cpp writes when it saves a model.
    let keys: [(_, Value); 11] = [
        ("vocab_size", 41_u32.into()),
        ("note", "fine-tuned".into()),
        ("pooling_type", u32::MAX.into()),
        ("final_logit_softcapping", 30.0_f32.into()),
        ("swiglu_clamp_exp", vec![0.0_f32; 2].into()),
        ("attention.sliding_window", 0_u32.into()),
        ("rope.freq_base_swa", 1e4_f32.into()),
        ("rope.dimension_sections", vec![4, 4].into()),
        ("rope.scaling.yarn_ext_factor", (-1.0_f32).into()),
        ("rope.scaling.yarn_attn_factor", 1.0_f32.into()),
        ("rope.scaling.yarn_log_multiplier", 0.0_f32.into()),
    ];
    for name in ["llama", "llama-yarn", "gpt2"] {
        let tiny = keys.iter().fold(Tiny::named(name), |tiny, key| tiny.set(key.0, key.1.clone()));
        let model = tiny.tensor("cls.output.weight", &[2, 64], 0.0, 1.0).open().unwrap();
        let mut session = Session::new(&model, &cpu(), &SessionOptions::default()).unwrap();
        let logits = session.feed(&tokens(), Logits::All).unwrap();
        assert_close(logits, &golden(name), PEER_TOLERANCE, name);
        session.embed(&tokens()).unwrap();
    }
    Tiny::named("llama").set("hidden_activation", "silu").open().unwrap();
}

#[test]
fn a_scale_is_left_out_only_beside_an_f32_matrix() {
    let logits = |tiny: Tiny| {
        let mut session = Session::new(&tiny.open().unwrap(), &cpu(), &options(|_| ())).unwrap();
        session.feed(&tokens(), Logits::Last).unwrap().to_vec()
    };
    for (dtype, is_left_out) in [(DType::F32, true), (DType::F16, false)] {
        let tiny = Tiny::named("qwen2").quantized(dtype);
        let scaled = tiny.clone().tensor("blk.0.ffn_up.scale", &[1], 2.0, 0.0);
        assert_eq!(logits(scaled) == logits(tiny), is_left_out);
    }
}

#[test]
fn a_reranker_gives_no_embedding() {
    let model = Tiny::named("bert").set("pooling_type", 4_u32).open().unwrap();
    let mut session = Session::new(&model, &cpu(), &SessionOptions::default()).unwrap();
    assert_refused(session.embed(&[1, 2]), "pooling_type\" is 4: the model ranks");
}

#[test]
fn layers_for_drafting_are_not_loaded() {
    let with_draft = Tiny::named("qwen35").tensor("blk.2.nextn.enorm.weight", &[64], 1.0, 0.0);
    assert_refused(with_draft.open(), "blk.2.nextn.enorm.weight");
    with_draft.set("block_count", 3_u32).set("nextn_predict_layers", 1_u32).open().unwrap();
}

#[test]
fn options_that_cannot_work() {
    let model = Tiny::named("gpt2").open().unwrap();
    let open = |change: fn(&mut SessionOptions)| Session::new(&model, &cpu(), &options(change));
    assert_refused(open(|options| options.context = Some(257)), "the 256 positions");
    assert_refused(open(|options| options.batch = 0), "at least 1");
    assert_refused(open(|options| options.sequences = usize::MAX), "more than a cache can hold");
    assert_refused(open(|options| options.cache_type = DType::Q6_K), "not Q6_K");
    assert_refused(open(|options| options.cache_type = DType::Q8_0), "multiple of 32");
}

#[test]
fn a_refused_feed_changes_nothing() {
    let mut session = session("llama", &cpu(), |options| {
        (options.context, options.sequences) = (Some(4), 2);
    });
    session.feed(&[1, 2], Logits::None).unwrap();
    let good = Feed::new(0, &[3], Logits::Last);
    for (bad, cause) in [
        (Feed::new(1, &[40], Logits::Last), "token id 40 is out of range"),
        (Feed::new(1, &[1; 5], Logits::Last), "5 tokens are more than the context of 4"),
        (Feed::new(1, &[], Logits::Last), "the prompt is empty"),
        (Feed::new(2, &[1], Logits::Last), "there is no sequence 2"),
        (good, "fed twice"),
    ] {
        assert_refused(session.feed_batch(&[good, bad]), cause);
        assert_eq!(session.tokens(0).unwrap(), [1, 2]);
    }
    let full = session.feed(&[1; 3], Logits::Last);
    assert!(matches!(full, Err(vkgraph::Error::ContextFull { tokens: 5, context: 4, .. })));
    let unknown = session.feed(&[40], Logits::Last);
    assert!(matches!(unknown, Err(vkgraph::Error::UnknownToken { id: 40, .. })));
}
