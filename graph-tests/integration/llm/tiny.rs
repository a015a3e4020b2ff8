//! Tiny models with seeded weights, one for each architecture and rope setting.

mod families;

use std::fs;
use std::path::{Path, PathBuf};

use vkgraph::gguf::{Metadata, Value, Writer};
use vkgraph::llm::Model;
use vkgraph::{DType, TensorInfo};

pub use families::FAMILIES;

pub const VOCABULARY: usize = 40;
pub const WIDTH: usize = 64;
const HEADS: usize = 4;
const INNER: usize = 96;
const EXPERTS: usize = 6;
const CONTEXT: usize = 256;

#[derive(Clone)]
pub struct Tiny {
    architecture: &'static str,
    layers: usize,
    kv_heads: usize,
    head_len: usize,
    pub metadata: Metadata,
    /// Each tensor, with the mean and the deviation of its values.
    tensors: Vec<(TensorInfo, f32, f32)>,
    /// The matrices whose columns, and so whose products, have a mean of 0.
    centred: Vec<String>,
}

impl Tiny {
    pub fn named(name: &str) -> Self {
        let llama = || Self::new("llama", 2, 2, 16).decoder();
        let tiny = match name {
            "llama" => llama().dense().head(),
            "llama-linear" => llama().dense().scaled("linear").set("rope.dimension_count", 16_u32),
            "llama-factors" => llama().dense().tensor("rope_freqs.weight", &[8], 4.0, 1.5),
            "llama-yarn" => llama().dense().scaled("yarn"),
            "mixtral" => llama().experts().head(),
            "qwen2" => {
                Self::new("qwen2", 2, 2, 16).decoder().dense().biases("attn_q attn_k attn_v")
            }
            "qwen3" => Self::new("qwen3", 2, 2, 32).decoder().head_norms().dense(),
            "qwen3moe" => Self::new("qwen3moe", 2, 1, 32).decoder().head_norms().experts().head(),
            "granite" => Self::granite("granite").dense(),
            "granitemoe" => {
                Self::granite("granitemoe").experts().set("rope.scaling.finetuned", false)
            }
            "granite-unrotated" => Self::named("granite").set("rope.scaling.finetuned", false),
            "granitemoe-shared" => Self::granite("granitemoe").experts().shared_expert(),
            "gemma2" => Self::gemma("gemma2", 2).set("attn_logit_softcapping", 1.5_f32),

            "gemma3" => Self::gemma("gemma3", 7).head_norms().scaled("linear"),
            "gemma2-27b" => Self::gemma("gemma2", 46).weakened("post_"),
            "gemma3-27b" => Self::gemma("gemma3", 62).head_norms().weakened("post_"),
            "gemma3-pattern" => (Self::gemma("gemma3", 3).head_norms())
                .set("attention.sliding_window_pattern", vec![false, true, false]),
            "qwen2-tied-bias" => {
                Self::named("qwen2").tensor("output.bias", &[VOCABULARY], 0.0, 1.0)
            }
            "llama-scales" => (llama().dense().head())
                .scales("attn_q attn_k attn_v attn_output ffn_gate ffn_up ffn_down", 1),
            "mixtral-scales" => {
                llama().experts().scales("ffn_gate_exps ffn_up_exps ffn_down_exps", EXPERTS)
            }
            "mixtral-hadamard" => llama().experts().hadamard(true),
            "qwen35-hadamard" => Self::qwen35().head().hadamard(false),
            "qwen35-layers" => (Self::qwen35().unset("full_attention_interval"))
                .set("attention.recurrent_layers", vec![true, false]),
            "mamba2-one-group" => Self::mamba2(1),
            "llama-bidirectional" => {
                (llama().dense().head()).set("attention.causal", false).set("pooling_type", 1_u32)
            }
            "phi3" => Self::phi3(CONTEXT),
            "phi3-long" => Self::phi3(32),
            "gpt2" => Self::gpt2(),
            "gpt-oss" => Self::gpt_oss(),
            "gpt-oss-mxfp4" => Self::gpt_oss().with_mxfp4_experts(),
            "mamba2" => Self::mamba2(2),
            "qwen35" => Self::qwen35(),
            "bert" => Self::bert("bert"),
            "nomic-bert-moe" => Self::nomic_bert_moe(),
            _ => Self::of_family(name),
        };
        if name.contains("bert") { tiny.word_pieces() } else { tiny.letters() }
    }

    fn new(architecture: &'static str, layers: usize, kv_heads: usize, head_len: usize) -> Self {
        let (metadata, tensors, centred) = Default::default();
        let mut tiny =
            Self { architecture, layers, kv_heads, head_len, metadata, tensors, centred };
        tiny.metadata.insert("general.architecture", architecture);
        let counts = [
            ("block_count", layers),
            ("context_length", CONTEXT),
            ("embedding_length", WIDTH),
            ("feed_forward_length", INNER),
            ("attention.head_count", HEADS),
            ("attention.head_count_kv", kv_heads),
            ("attention.key_length", head_len),
            ("attention.value_length", head_len),
        ];
        let tiny = counts.into_iter().fold(tiny, |tiny, (key, count)| tiny.set(key, count as u32));
        tiny.tensor("token_embd.weight", &[VOCABULARY, WIDTH], 0.0, 0.2)
    }

    fn granite(architecture: &'static str) -> Self {
        (Self::new(architecture, 2, 2, 16).decoder())
            .set("embedding_scale", 3.0_f32)
            .set("residual_scale", 0.6_f32)
            .set("attention.scale", 0.4_f32)
            .set("logit_scale", 1.5_f32)
    }

    fn gemma(architecture: &'static str, layers: usize) -> Self {
        (Self::new(architecture, layers, 2, 32).decoder().dense())
            .gains("post_attention_norm post_ffw_norm", WIDTH)
            .set("attention.sliding_window", 5_u32)
            .set("final_logit_softcapping", 4.0_f32)
    }

    fn phi3(original_context: usize) -> Self {
        (Self::new("phi3", 2, 2, 16).decoder().head())
            .without("attn_q. attn_k. attn_v.")
            .matrices("attn_qkv", &[(HEADS + 4) * 16, WIDTH])
            .matrices("ffn_up", &[2 * INNER, WIDTH])
            .matrices("ffn_down", &[WIDTH, INNER])
            .tensor("rope_factors_long.weight", &[6], 6.0, 2.0)
            .tensor("rope_factors_short.weight", &[6], 1.5, 0.2)
            .set("rope.dimension_count", 12_u32)
            .set("rope.scaling.attn_factor", 1.2_f32)
            .set("rope.scaling.original_context_length", original_context as u32)
    }

    fn gpt_oss() -> Self {
        let mut tiny = (Self::new("gpt-oss", 2, 2, 32).decoder().experts().head().scaled("yarn"))
            .without("ffn_norm")
            .gains("post_attention_norm", WIDTH)
            .in_layers("attn_sinks.weight", &[HEADS], 1.0, 1.0)
            .biases("attn_q attn_k attn_v attn_output ffn_gate_inp")
            .biases("ffn_gate_exps ffn_up_exps ffn_down_exps")
            .set("attention.sliding_window", 5_u32);
        // So that the clamps at ±7 come into play.
        for (info, _, deviation) in &mut tiny.tensors {
            match info.name.split('.').nth(2) {
                Some("ffn_gate_exps" | "ffn_up_exps") => *deviation *= 4.0,
                Some("ffn_down_exps") => *deviation /= 16.0,
                _ => {}
            }
        }
        tiny
    }

    fn with_mxfp4_experts(mut self) -> Self {
        let infos = self.tensors.iter_mut().map(|(info, ..)| info);
        infos.filter(|info| info.shape.len() == 3).for_each(|info| info.dtype = DType::MXFP4);
        self
    }

    /// The gains of one group are a vector, as llama-quantize leaves them.
    fn mamba2(groups: usize) -> Self {
        let (inner, heads, keys) = (2 * WIDTH, 8, groups * 16);
        let gains = [groups, inner / groups];
        (Self::new("mamba2", 2, 2, 16).recurrent(inner, heads, groups))
            .set("attention.layer_norm_rms_epsilon", 1e-3_f32)
            .tensor("output_norm.weight", &[WIDTH], 1.0, 0.2)
            .gains("attn_norm", WIDTH)
            .matrices("ssm_in", &[2 * inner + 2 * keys + heads, WIDTH])
            .biases("ssm_conv1d")
            .in_layers("ssm_a", &[heads, 1], -0.4, 0.2)
            .in_layers("ssm_d", &[heads, 1], 1.0, 0.2)
            .weights("ssm_norm", &gains[usize::from(groups == 1)..], 1.0, 0.2)
            .unset("attention.head_count_kv attention.key_length attention.value_length")
            // Published files have 0 here, but llama.cpp b9222 sizes `ssm_in` by it.
            .set("attention.head_count", heads as u32)
            .set("feed_forward_length", 0_u32)
    }

    /// A gated delta net, and then attention.
    fn qwen35() -> Self {
        let (inner, heads, keys) = (96, 6, 2 * 16);
        (Self::new("qwen35", 2, 2, 32).decoder().head_norms().dense().recurrent(inner, heads, 2))
            .without("attn_q. ffn_norm")
            .matrices("attn_q", &[2 * HEADS * 32, WIDTH])
            .gains("post_attention_norm", WIDTH)
            .matrices("attn_qkv", &[2 * keys + inner, WIDTH])
            .matrices("attn_gate", &[inner, WIDTH])
            .matrices("ssm_alpha ssm_beta", &[heads, WIDTH])
            .in_layers("ssm_a", &[heads], -0.4, 0.2)
            .gains("ssm_norm", 16)
            .without("0.attn_q. 0.attn_q_ 0.attn_k 0.attn_v 0.attn_output")
            .without("1.ssm 1.attn_qkv 1.attn_gate")
            .set("full_attention_interval", 2_u32)
            .set("rope.dimension_count", 16_u32)
            .set("rope.dimension_sections", vec![3, 3, 2, 0])
    }

    /// What both recurrent layers have, with groups of keys of length 16.
    fn recurrent(self, inner: usize, heads: usize, groups: usize) -> Self {
        (self.set("ssm.inner_size", inner as u32).set("ssm.time_step_rank", heads as u32))
            .set("ssm.conv_kernel", 4_u32)
            .set("ssm.group_count", groups as u32)
            .set("ssm.state_size", 16_u32)
            .matrices("ssm_conv1d", &[inner + 2 * groups * 16, 4])
            .in_layers("ssm_dt.bias", &[heads], 0.0, 0.5)
            .matrices("ssm_out", &[WIDTH, inner])
    }

    fn gpt2() -> Self {
        (Self::with_learned_positions("gpt2", "output_norm"))
            .matrices("attn_qkv", &[3 * WIDTH, WIDTH])
            .gains("attn_norm ffn_norm", WIDTH)
            .biases("attn_qkv attn_norm ffn_norm")
    }

    fn bert(architecture: &'static str) -> Self {
        (Self::with_learned_positions(architecture, "token_embd_norm"))
            .tensor("token_types.weight", &[2, WIDTH], 0.0, 0.2)
            .matrices("attn_q attn_k attn_v", &[WIDTH, WIDTH])
            .gains("attn_output_norm layer_output_norm", WIDTH)
            .biases("attn_q attn_k attn_v attn_output_norm layer_output_norm")
            .set("attention.causal", false)
            .set("pooling_type", 1_u32)
    }

    fn nomic_bert_moe() -> Self {
        (Self::bert("nomic-bert-moe").experts().unset("expert_feed_forward_length"))
            .without("position_embd ffn_gate_exps blk.0.ffn_gate_inp blk.0.ffn_up_exps")
            .without("blk.0.ffn_down_exps blk.1.ffn_up. blk.1.ffn_down.")
            .set("moe_every_n_layers", 2_u32)
    }

    fn with_learned_positions(architecture: &'static str, outer_norm: &str) -> Self {
        (Self::new(architecture, 2, HEADS, WIDTH / HEADS))
            .set("attention.layer_norm_epsilon", 1e-3_f32)
            .tensor("position_embd.weight", &[CONTEXT, WIDTH], 0.0, 0.2)
            .tensor(&format!("{outer_norm}.weight"), &[WIDTH], 1.0, 0.2)
            .tensor(&format!("{outer_norm}.bias"), &[WIDTH], 0.0, 0.2)
            .matrices("attn_output", &[WIDTH, WIDTH])
            .matrices("ffn_up", &[INNER, WIDTH])
            .matrices("ffn_down", &[WIDTH, INNER])
            .biases("attn_output ffn_up ffn_down")
    }

    /// A Llama without its feed-forward networks.
    fn decoder(self) -> Self {
        let (queries, keys) = (HEADS * self.head_len, self.kv_heads * self.head_len);
        (self.set("attention.layer_norm_rms_epsilon", 1e-3_f32).set("rope.freq_base", 500.0_f32))
            .tensor("output_norm.weight", &[WIDTH], 1.0, 0.2)
            .gains("attn_norm ffn_norm", WIDTH)
            .matrices("attn_q", &[queries, WIDTH])
            .matrices("attn_k attn_v", &[keys, WIDTH])
            .matrices("attn_output", &[WIDTH, queries])
    }

    /// Adds an MTP layer of the last layer's kind, and leaves the other weights as they were.
    pub fn with_mtp(mut self) -> Self {
        let (last, new) = (format!("blk.{}.", self.layers - 1), format!("blk.{}.", self.layers));
        for (info, mean, deviation) in self.tensors.clone() {
            if info.name.starts_with(&last) {
                self = self.tensor(&info.name.replace(&last, &new), &info.shape, mean, deviation);
            }
        }
        for norm in ["enorm", "hnorm", "shared_head_norm"] {
            self = self.tensor(&format!("{new}nextn.{norm}.weight"), &[WIDTH], 1.0, 0.2);
        }
        let blocks = self.layers as u32 + 1;
        (self.tensor(&format!("{new}nextn.eh_proj.weight"), &[WIDTH, 2 * WIDTH], 0.0, 0.1))
            .set("block_count", blocks)
            .set("nextn_predict_layers", 1_u32)
    }

    fn head(self) -> Self {
        self.tensor("output.weight", &[VOCABULARY, WIDTH], 0.0, 0.2)
    }

    fn head_norms(self) -> Self {
        let len = self.head_len;
        self.gains("attn_q_norm attn_k_norm", len)
    }

    fn dense(self) -> Self {
        self.matrices("ffn_gate ffn_up", &[INNER, WIDTH]).matrices("ffn_down", &[WIDTH, INNER])
    }

    fn experts(self) -> Self {
        (self.set("expert_count", EXPERTS as u32).set("expert_used_count", 2_u32))
            .set("expert_feed_forward_length", INNER as u32)
            .matrices("ffn_gate_inp", &[EXPERTS, WIDTH])
            .matrices("ffn_gate_exps ffn_up_exps", &[EXPERTS, INNER, WIDTH])
            .matrices("ffn_down_exps", &[EXPERTS, WIDTH, INNER])
    }

    fn shared_expert(self) -> Self {
        (self.set("expert_shared_feed_forward_length", 32_u32))
            .matrices("ffn_gate_shexp ffn_up_shexp", &[32, WIDTH])
            .matrices("ffn_down_shexp", &[WIDTH, 32])
    }

    /// The factors that an NVFP4 conversion keeps beside these matrices.
    fn scales(self, names: &str, count: usize) -> Self {
        names.split(' ').fold(self, |tiny, name| {
            (tiny.in_layers(&format!("{name}.scale"), &[count], 0.8, 0.3)).in_layers(
                &format!("{name}.input_scale"),
                &[count],
                3.0,
                0.3,
            )
        })
    }

    /// Declares the embedding table and the larger matrices to be rotated.
    fn hadamard(mut self, is_tied: bool) -> Self {
        let is_rotated = |info: &&TensorInfo| {
            let others = ["token_embd", "gate_inp", "ssm_alpha", "ssm_beta", "ssm_conv1d"];
            info.shape.len() > 1 && !others.iter().any(|other| info.name.contains(other))
        };
        let matrices = self.tensors.iter().map(|(info, ..)| info).filter(is_rotated);
        let signs = (0..64 + 96 + 128).map(|i| if i * i % 7 < 2 { -1 } else { 1 });
        let keys: [(_, Value); 11] = [
            ("version", (1 + u32::from(is_tied)).into()),
            ("tied_output", is_tied.into()),
            ("block_size", 32_u32.into()),
            ("transform", "normalized-sylvester-walsh-hadamard".into()),
            ("axis", "input-last-dimension".into()),
            ("sign_mode", "explicit".into()),
            ("sign_widths", vec![64, 96, 128].into()),
            ("sign_values", Vec::<i32>::from_iter(signs).into()),
            ("weight_names", Vec::from_iter(matrices.map(|info| info.name.clone())).into()),
            ("inverse_weight_names", vec!["token_embd.weight"].into()),
            ("gdn_v_grouped", (self.architecture == "qwen35").into()),
        ];
        for (key, value) in keys {
            self.metadata.insert(format!("prism.hadamard.{key}"), value);
        }
        self
    }

    /// Keeps a deep model from amplifying the rounding errors of its layers.
    fn weakened(self, part: &str) -> Self {
        self.multiplied(part, 0.05)
    }

    /// Multiplies the tensors whose names contain `part`.
    pub fn multiplied(mut self, part: &str, factor: f32) -> Self {
        for (_, mean, deviation) in self.tensors.iter_mut().filter(|t| t.0.name.contains(part)) {
            (*mean, *deviation) = (*mean * factor, *deviation * factor);
        }
        self
    }

    fn scaled(self, kind: &str) -> Self {
        (self.set("rope.scaling.type", kind).set("rope.scaling.factor", 4.0_f32))
            .set("rope.scaling.original_context_length", 64_u32)
    }

    /// A SentencePiece vocabulary of single characters, and a chat template.
    fn letters(mut self) -> Self {
        let characters = "▁abcdefghijklmnopqrstuvwxyz012345678\u{1b}".chars().map(String::from);
        let tokens = ["<unk>", "<s>", "</s>"].map(String::from).into_iter().chain(characters);
        let template = "{% for m in messages %}{{ m.role[0] + m.content }}</s>{% endfor %}a";
        self.metadata.insert("tokenizer.chat_template", template);
        self.metadata.insert("tokenizer.ggml.scores", vec![0.0_f32; VOCABULARY]);
        self.vocabulary("llama", tokens.collect(), &[("unknown", 0), ("bos", 1), ("eos", 2)])
    }

    fn word_pieces(mut self) -> Self {
        let words = ('a'..='z').chain('0'..='8').map(|word| format!("▁{word}"));
        let tokens = ["[UNK]", "[CLS]", "[SEP]", "[PAD]", "[MASK]"].map(String::from);
        let special = [("unknown", 0), ("bos", 1), ("seperator", 2), ("padding", 3), ("mask", 4)];
        self.metadata.insert("tokenizer.ggml.token_type_count", 2_u32);
        self.vocabulary("bert", tokens.into_iter().chain(words).collect(), &special)
    }

    fn vocabulary(mut self, model: &str, tokens: Vec<String>, special: &[(&str, u32)]) -> Self {
        let kind = |id: usize| {
            if id == 0 {
                2
            } else if id < special.len() {
                3
            } else {
                1
            }
        };
        let kinds: Vec<i32> = (0..tokens.len()).map(kind).collect();
        self.metadata.insert("tokenizer.ggml.model", model);
        self.metadata.insert("tokenizer.ggml.tokens", tokens);
        self.metadata.insert("tokenizer.ggml.token_type", kinds);
        for (role, id) in special {
            self.metadata.insert(format!("tokenizer.ggml.{role}_token_id"), *id);
        }
        self
    }

    /// Sets a key under the architecture's name.
    pub fn set(mut self, key: &str, value: impl Into<Value>) -> Self {
        self.metadata.insert(format!("{}.{key}", self.architecture), value);
        self
    }

    pub fn tensor(mut self, name: &str, shape: &[usize], mean: f32, deviation: f32) -> Self {
        self.tensors.push((TensorInfo::new(name, DType::F32, shape), mean, deviation));
        self
    }

    fn unset(mut self, keys: &str) -> Self {
        for key in keys.split(' ') {
            self.metadata.remove(&format!("{}.{key}", self.architecture));
        }
        self
    }

    /// Drops the tensors whose names contain any of these parts.
    pub fn without(mut self, parts: &str) -> Self {
        self.tensors.retain(|(info, ..)| !parts.split(' ').any(|part| info.name.contains(part)));
        self
    }

    /// Stores all matrices but the routers as `dtype`.
    pub fn quantized(mut self, dtype: DType) -> Self {
        let infos = self.tensors.iter_mut().map(|(info, ..)| info);
        let is_matrix = |info: &TensorInfo| info.shape.len() > 1 && !info.name.contains("gate_inp");
        infos.filter(|info| is_matrix(info)).for_each(|info| info.dtype = dtype);
        self
    }

    fn in_layers(self, name: &str, shape: &[usize], mean: f32, deviation: f32) -> Self {
        (0..self.layers)
            .fold(self, |tiny, i| tiny.tensor(&format!("blk.{i}.{name}"), shape, mean, deviation))
    }

    fn weights(self, names: &str, shape: &[usize], mean: f32, deviation: f32) -> Self {
        let names = names.split(' ').map(|name| format!("{name}.weight"));
        names.fold(self, |tiny, name| tiny.in_layers(&name, shape, mean, deviation))
    }

    fn matrices(self, names: &str, shape: &[usize]) -> Self {
        self.weights(names, shape, 0.0, (shape[shape.len() - 1] as f32).sqrt().recip())
    }

    fn gains(self, names: &str, len: usize) -> Self {
        self.weights(names, &[len], 1.0, 0.2)
    }

    fn biases(self, names: &str) -> Self {
        names.split(' ').fold(self, |tiny, name| {
            let weight = format!("blk.0.{name}.weight");
            let (info, ..) = tiny.tensors.iter().find(|(info, ..)| info.name == weight).unwrap();
            let shape = info.shape[..(info.shape.len() - 1).max(1)].to_vec();
            tiny.in_layers(&format!("{name}.bias"), &shape, 0.0, 0.2)
        })
    }

    pub fn write(&self, path: &Path) {
        let infos: Vec<_> = self.tensors.iter().map(|(info, ..)| info.clone()).collect();
        let mut writer = Writer::create(path, &self.metadata, &infos).unwrap();
        let mut state = 1_u64;
        let mut unit_deviation = || {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            ((state >> 40) as f32 / (1 << 23) as f32 - 1.0) * 3_f32.sqrt()
        };
        for (info, mean, deviation) in &self.tensors {
            let values = (0..info.shape.elements()).map(|_| mean + deviation * unit_deviation());
            let mut values: Vec<_> = values.collect();
            if self.centred.contains(&info.name) {
                let half = values.len() / 2;
                (0..half).for_each(|index| values[half + index] = -values[index]);
            }
            let bytes = match info.dtype {
                DType::MXFP4 => values.chunks(32).flat_map(|one| mxfp4(one, *deviation)).collect(),
                DType::I32 => values.iter().flat_map(|&it| (it as i32).to_le_bytes()).collect(),
                dtype => dtype.encode(&values).unwrap(),
            };
            writer.write(&bytes).unwrap();
        }
        writer.finish().unwrap();
    }

    /// Writes it to where `golden/logits.py` looks.
    pub fn keep_as(&self, name: &str) -> PathBuf {
        let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("tiny-models");
        fs::create_dir_all(&folder).unwrap();
        let path = folder.join(format!("{name}.gguf"));
        self.write(&path);
        path
    }

    pub fn open(&self) -> vkgraph::Result<Model> {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("tiny.gguf");
        self.write(&path);
        Model::open(path)
    }
}

/// A block of about this deviation, with codes and one of two scales from the bits of `noise`.
fn mxfp4(noise: &[f32], deviation: f32) -> Vec<u8> {
    let byte = |index: usize| (noise[index].to_bits() >> 8) as u8;
    // The 16 codes have a deviation of 2.9.
    let exponent = ((deviation / 2.9).to_bits() >> 23) as u8 + byte(16) % 2;
    [exponent].into_iter().chain((0..16).map(byte)).collect()
}
