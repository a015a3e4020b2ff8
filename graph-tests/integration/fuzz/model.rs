//! The model loader, as far as a planned step, and for some files a step on the CPU.

use vkgraph::gguf::Value;
use vkgraph::llm::{Logits, Model, Placement, SessionOptions};
use vkgraph::{DType, Limits, Options, Plan, Shape};

use super::draft::{Draft, TYPES};
use super::{Random, fuzz};
use crate::devices::cpu;
use crate::llm::plans::large_gpu;
use crate::llm::tiny::Tiny;

const MODELS: &str = "llama llama-factors llama-yarn mixtral qwen2 qwen3moe granitemoe-shared \
                      gemma2 gemma3 phi3-long gpt2 gpt-oss-mxfp4 mamba2 qwen35 bert \
                      gemma3-pattern mixtral-scales mixtral-hadamard qwen35-hadamard \
                      gemma4 gemma4-moe qwen3next-stacked deepseek2 deepseek2-lite llama4 lfm2moe \
                      nemotron-h-moe qwen4exp deepseek4";

/// What the tiny models leave out.
const OTHER_KEYS: &str = "nextn_predict_layers vocab_size pooling_type expert_count \
    attention.causal attention.sliding_window attention.sliding_window_pattern \
    rope.dimension_count rope.freq_base_swa rope.scale_linear rope.scaling.type \
    rope.scaling.factor rope.scaling.attn_factor rope.scaling.yarn_beta_fast \
    rope.scaling.yarn_ext_factor rope.scaling.yarn_attn_factor rope.dimension_count_swa \
    attention.recurrent_layers attention.scale expert_group_count embedding_length_out";

#[test]
fn loader() {
    let draft = |name| Draft::of(Tiny::named(name).open().unwrap().file());
    let drafts = std::cell::LazyCell::new(|| Vec::from_iter(MODELS.split(' ').map(draft)));
    let device = cpu();
    fuzz(100, |random, path| {
        let mut draft = random.pick(&drafts);
        for _ in 0..=random.below(3) {
            mutate(random, &mut draft);
        }
        draft.write(path);
        let model = Model::open(path)?;

        let mut options = SessionOptions::default();
        options.context = random.one_in(3).then(|| random.near(256) as usize);
        options.sequences = random.pick(&[1, 1, 3]);
        options.cache_type = random.pick(&[DType::F16, DType::F16, DType::F32, DType::Q8_0]);
        let placement = Placement::new(&model, &device, &options)?;
        let graph = model.graph(&options, random.pick(&[1, 1, 3, 7, 32]))?;
        let limits = random.pick(&[Limits::default(), large_gpu()]);
        Plan::new(&graph, &limits, &Options::default())?;

        if placement.memory().needed() < 4 << 20 && random.one_in(4) {
            let mut session = placement.load()?;
            if !model.is_encoder() {
                assert_eq!(session.feed(&[0], Logits::Last)?.len(), model.vocabulary());
            }
            session.embed(&[0, 0])?;
        }
        Ok(())
    });
}

fn mutate(random: &mut Random, draft: &mut Draft) {
    let prefix = format!("{}.", draft.metadata.required("general.architecture").unwrap_or(""));
    let (at, other) = (random.below(draft.tensors.len()), random.pick(&draft.tensors));
    match random.below(12) {
        0 => drop(draft.tensors.remove(at)),
        1 => draft.tensors[at].name = other.name.replace("blk.", random.pick(&["blk.1", "blk.+"])),
        2 => draft.tensors[at].dtype = random.pick(&TYPES).0,
        3 => {
            let extents = other.shape.iter().chain(&[1]).take(random.below(5));
            draft.tensors[at].shape = extents.map(|&n| random.near(n as u64) as usize).collect();
        }
        4 => {
            let dtype = random.pick(&TYPES).0;
            let fits = |shape: &Shape| shape.last().is_some_and(|n| n % dtype.block_len() == 0);
            draft.tensors.iter_mut().filter(|t| fits(&t.shape)).for_each(|t| t.dtype = dtype);
        }
        // The keys and the tensors change together, so that the file passes the first checks.
        5..=7 => {
            let old = random.pick(&[40, 64, 96, 6, 256, 4, 16]);
            let new = random.near(old as u64) as usize % (1 << 21);
            draft.metadata.remove("tokenizer.ggml.tokens");
            resize(draft, |extent| if extent == old { new } else { extent });
        }
        8 => {
            let (times, over) = random.pick(&[(1, 16), (1, 8), (3, 16), (4, 1), (33, 16), (32, 1)]);
            resize(draft, |n| if n % 16 == 0 { (n / over).saturating_mul(times) } else { n });
        }
        _ => draft.mutate_key(random, &prefix, OTHER_KEYS),
    }
}

fn resize(draft: &mut Draft, new: impl Fn(usize) -> usize) {
    for tensor in &mut draft.tensors {
        tensor.shape = tensor.shape.iter().copied().map(&new).collect();
    }
    for (key, value) in draft.metadata.clone().iter() {
        if let Value::U32(old) = *value {
            draft.metadata.insert(key, new(old as usize) as u32);
        }
    }
}
