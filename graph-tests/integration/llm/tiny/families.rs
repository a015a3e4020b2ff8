//! Tiny models whose layers differ, or which have routers or attention of their own.

use vkgraph::{DType, TensorInfo};

use super::{EXPERTS, HEADS, INNER, Tiny, VOCABULARY, WIDTH};

const STREAMS: usize = 4;

pub const FAMILIES: [&str; 27] = [
    "gemma4",
    "gemma4-moe",
    "qwen3next",
    "deepseek2",
    "lfm2moe",
    "qwen35moe",
    "qwen3next-stacked",
    "qwen3vl",
    "qwen3vlmoe",
    "qwen2vl",
    "qwen2moe",
    "mistral3",
    "mistral4",
    "deepseek2-lite",
    "glm4",
    "glm4moe",
    "minimax-m2",
    "nemotron-h",
    "nemotron-h-moe",
    "granitehybrid",
    "lfm2",
    "muse-glimmer",
    "smollm3",
    "llama4",
    "olmo2",
    "qwen4exp",
    "deepseek4",
];

impl Tiny {
    pub(super) fn of_family(name: &str) -> Self {
        let plain = |architecture, layers| Self::new(architecture, layers, 2, 16).decoder();
        match name {
            "gemma4" => Self::gemma4(4, 2).layer_embeddings(),
            "gemma4-moe" => (Self::gemma4(4, 4).without("1.attn_v 3.attn_v").experts().fused())
                .gains("pre_ffw_norm_2 post_ffw_norm_1 post_ffw_norm_2", WIDTH)
                .in_layers("ffn_gate_inp.scale", &[WIDTH], 8.0, 2.0)
                .in_layers("ffn_down_exps.scale", &[EXPERTS], 1.0, 0.3),
            "qwen35moe" => (Self::qwen35().renamed("qwen35moe").without("ffn_"))
                .experts()
                .gated_shared_expert(),
            "qwen3next" => (Self::of_family("qwen35moe").renamed("qwen3next").fused())
                .unset("rope.dimension_sections")
                .without("ssm_alpha ssm_beta")
                .at(&[0], |tiny| tiny.matrices("ssm_ba", &[12, WIDTH])),
            "qwen3next-stacked" => (Self::of_family("qwen3next").without("attn_qkv attn_gate"))
                .at(&[0], |tiny| tiny.matrices("ssm_in", &[2 * (32 + 96), WIDTH])),
            "qwen3vl" => plain("qwen3vl", 2).head_norms().dense().deepstack(),
            "qwen3vlmoe" => plain("qwen3vlmoe", 2).head_norms().experts().deepstack(),
            "qwen2vl" => (plain("qwen2vl", 2).dense().biases("attn_q attn_k attn_v"))
                .set("rope.dimension_sections", vec![2, 3, 3, 0])
                // llama.cpp does not read this key for this architecture.
                .set("attention.layer_norm_rms_epsilon", 0.0_f32),
            "qwen2moe" => plain("qwen2moe", 2).experts().gated_shared_expert().head(),
            "mistral3" => (plain("mistral3", 2).dense().scaled("yarn"))
                .set("rope.scaling.original_context_length", 8_u32)
                .set("rope.scaling.yarn_log_multiplier", 1.0_f32)
                .set("attention.temperature_scale", 0.5_f32),
            "deepseek2" => (Self::latent("deepseek2", true).sigmoid_router(&[1]))
                .set("expert_group_count", 3_u32)
                .set("expert_group_used_count", 2_u32)
                .set("expert_used_count", 3_u32),
            "mistral4" => (Self::latent("mistral4", true).set("expert_weights_norm", true))
                .set("attention.temperature_scale", 0.5_f32)
                .set("attention.temperature_length", 8_u32),
            "deepseek2-lite" => (Self::latent("deepseek2", false))
                .set("rope.scaling.yarn_log_multiplier", 0.0707_f32),
            "glm4" => (plain("glm4", 2).biases("attn_q attn_k attn_v").post_norms())
                .matrices("ffn_up", &[2 * INNER, WIDTH])
                .matrices("ffn_down", &[WIDTH, INNER])
                .set("rope.dimension_count", 8_u32),
            "glm4moe" => (plain("glm4moe", 2).head_norms().without("ffn_norm"))
                .gains("post_attention_norm", WIDTH)
                .dense_then_experts()
                .at(&[1], |tiny| tiny.shared_experts(1))
                .sigmoid_router(&[1])
                .set("rope.dimension_count", 8_u32),
            "minimax-m2" => (plain("minimax-m2", 2).experts().head().sigmoid_router(&[0, 1]))
                .unset("expert_weights_scale expert_weights_norm")
                .gains("attn_q_norm", HEADS * 16)
                .gains("attn_k_norm", 2 * 16)
                .set("rope.dimension_count", 8_u32),
            "nemotron-h" => Self::nemotron("nemotron_h").at(&[2], |tiny| {
                tiny.matrices("ffn_up", &[INNER, WIDTH]).matrices("ffn_down", &[WIDTH, INNER])
            }),
            "nemotron-h-moe" => (Self::nemotron("nemotron_h_moe").sigmoid_router(&[2]))
                .at(&[2], |tiny| {
                    (tiny.experts().shared_expert().without("_exps ffn_gate_shexp"))
                        .matrices("ffn_latent_down", &[32, WIDTH])
                        .matrices("ffn_up_exps", &[EXPERTS, INNER, 32])
                        .matrices("ffn_down_exps", &[EXPERTS, 32, INNER])
                        .matrices("ffn_latent_up", &[WIDTH, 32])
                })
                .set("moe_latent_size", 32_u32),
            "granitehybrid" => (Self::granite("granitehybrid").experts().shared_expert())
                .state_space_first(vec![0, 2])
                .set("rope.scaling.finetuned", false),
            "lfm2" => Self::lfm2("lfm2").dense(),
            "lfm2moe" => (Self::lfm2("lfm2moe").dense_then_experts().sigmoid_router(&[1]))
                .unset("expert_weights_scale expert_weights_norm"),
            "muse-glimmer" => (plain("muse-glimmer", 4).head_norms().dense().post_norms().head())
                .matrices("attn_gate", &[HEADS * 16, WIDTH])
                .set("attention.sliding_window", 5_u32)
                .set("logit_scale", 0.8_f32)
                .set("final_logit_softcapping", 4.0_f32),
            "smollm3" => plain("smollm3", 4).dense(),
            "llama4" => (plain("llama4", 4).set("interleave_moe_layer_step", 2_u32))
                .at(&[0, 2], Self::dense)
                .at(&[1, 3], |tiny| tiny.experts().shared_experts(1))
                .unset("expert_shared_count"),
            "olmo2" => (plain("olmo2", 4).dense().without("attn_norm ffn_norm").post_norms())
                .head()
                .scaled("yarn")
                .gains("attn_q_norm", HEADS * 16)
                .gains("attn_k_norm", 2 * 16)
                .set("attention.sliding_window", 5_u32),
            "qwen4exp" => Self::qwen4exp(),
            "deepseek4" => Self::deepseek4(),
            _ => panic!("there is no tiny model {name}"),
        }
    }

    /// Even layers slide. Odd ones have one key head of twice the length, which turns only in part.
    fn gemma4(layers: usize, owners: usize) -> Self {
        let by_kind = |values: [u32; 2]| values.repeat(layers / 2);
        let tiny = (Self::new("gemma4", layers, 2, 32).decoder().post_norms())
            .without("attn_q. attn_k. attn_v. attn_output")
            .in_layers("layer_output_scale.weight", &[1], 0.8, 0.1)
            .tensor("rope_freqs.weight", &[16], 4.0, 1.5)
            .set("attention.head_count_kv", by_kind([2, 1]))
            .set("attention.sliding_window_pattern", [true, false].repeat(layers / 2))
            .set("attention.sliding_window", 5_u32)
            .set("attention.shared_kv_layers", (layers - owners) as u32)
            .set("attention.key_length_swa", 16_u32)
            .set("attention.value_length_swa", 16_u32)
            .set("rope.dimension_count_swa", 16_u32)
            .set("rope.freq_base_swa", 100.0_f32)
            .set("embedding_length_per_layer_input", 0_u32)
            .set("final_logit_softcapping", 4.0_f32);
        let inner = |layer| if layer < owners { INNER } else { 2 * INNER };
        let tiny = (0..layers).fold(tiny, |tiny, layer| {
            let len = 16 << (layer % 2);
            let tiny = tiny.at(&[layer], |tiny| {
                (tiny.matrices("attn_q", &[HEADS * len, WIDTH]))
                    .weights("attn_q_norm", &[len], 0.3, 0.05)
                    .matrices("attn_output", &[WIDTH, HEADS * len])
                    .matrices("ffn_gate ffn_up", &[inner(layer), WIDTH])
                    .matrices("ffn_down", &[WIDTH, inner(layer)])
            });
            tiny.at(&[layer][..usize::from(layer < owners)], |tiny| {
                tiny.matrices("attn_k attn_v", &[32, WIDTH]).gains("attn_k_norm", len)
            })
        });
        tiny.set("feed_forward_length", Vec::from_iter((0..layers).map(|it| inner(it) as u32)))
    }

    fn layer_embeddings(self) -> Self {
        let all = 16 * self.layers;
        (self.set("embedding_length_per_layer_input", 16_u32))
            .tensor("per_layer_token_embd.weight", &[VOCABULARY, all], 0.0, 0.2)
            .tensor("per_layer_model_proj.weight", &[all, WIDTH], 0.0, 0.2)
            .tensor("per_layer_proj_norm.weight", &[16], 1.0, 0.2)
            .matrices("inp_gate", &[16, WIDTH])
            .matrices("proj", &[WIDTH, 16])
            .gains("post_norm", WIDTH)
    }

    /// Keys of 16 + 8 and values of 16, from a latent vector of 32. Older files are not `split`.
    fn latent(architecture: &'static str, split: bool) -> Self {
        let tiny = (Self::new(architecture, 2, 1, 16).decoder().scaled("yarn").head())
            .without("attn_q. attn_k. attn_v.")
            .matrices("attn_q_a attn_kv_a_mqa", &[40, WIDTH])
            .gains("attn_q_a_norm", 40)
            .matrices("attn_q_b", &[HEADS * 24, 40])
            .gains("attn_kv_a_norm", 32)
            .dense_then_experts()
            .at(&[1], |tiny| tiny.shared_experts(2))
            .set("attention.q_lora_rank", 40_u32)
            .set("attention.kv_lora_rank", 32_u32)
            .set("rope.dimension_count", 8_u32)
            .set("rope.scaling.yarn_log_multiplier", 0.1_f32);
        if !split {
            return (tiny.matrices("attn_kv_b", &[HEADS * 32, 32]))
                .set("attention.head_count_kv", HEADS as u32)
                .set("attention.key_length", 24_u32);
        }
        (tiny.matrices("attn_k_b", &[HEADS, 32, 16]).matrices("attn_v_b", &[HEADS, 16, 32]))
            .set("attention.key_length", 40_u32)
            .set("attention.value_length", 32_u32)
            .set("attention.key_length_mla", 24_u32)
            .set("attention.value_length_mla", 16_u32)
    }

    /// A token sees two blocks of four, and its own unfinished one.
    fn qwen4exp() -> Self {
        let all = STREAMS * WIDTH;
        let multipliers = vec![23_703_573_157_769_u64, 20_109_073_645_365, 8_052_911_324_071];
        (Self::of_family("qwen35moe").renamed("qwen4exp").head())
            .without(".attn_norm post_attention_norm output_norm")
            .weights("hc_attn_norm hc_ffn_norm", &[all], 1.0, 0.2)
            .matrices("hc_attn_down hc_ffn_down", &[8, all])
            .weights("hc_attn_up hc_ffn_up", &[all, 8], 0.0, 2.0)
            .weights("hc_attn_inject hc_ffn_inject", &[STREAMS, all], 0.0, 0.2)
            .tensor("output_hc_norm.weight", &[all], 1.5, 0.3)
            .tensor("output_hc_down.weight", &[8, all], 0.0, 0.1)
            .tensor("output_hc_up.weight", &[all, 8], 0.0, 1.0)
            .tensor("per_layer_token_embd.weight", &[128, 16], 0.0, 0.3)
            .at(&[0], |tiny| {
                (tiny.matrices("ple_key", &[all, WIDTH]).matrices("ple_value", &[WIDTH, WIDTH]))
                    .gains("ple_norm_key ple_norm_query ple_norm_conv", all)
                    .matrices("ple_conv1d", &[all, 4])
            })
            .at(&[1], |tiny| {
                (tiny.indexer().matrices("indexer.q_proj", &[8 * 128, WIDTH]))
                    .matrices("indexer.k_proj", &[128, WIDTH])
                    .gains("indexer.q_norm indexer.k_norm", 128)
            })
            .set("attention.indexer.top_k", 8_u32)
            .set("attention.compress_ratios", vec![0, 4])
            .set("hyper_connection.low_rank", 8_u32)
            .set("embedding_length_per_layer_input", 16_u32)
            .set("ple.layers", vec![0])
            .set("ple.ngram_size", 3_u32)
            .set("ple.heads_per_ngram", 2_u32)
            .set("ple.conv_kernel", 4_u32)
            .set("ple.eos_token_id", 11_u32)
            .set("ple.layer_multipliers", multipliers)
            .set("ple.head_offsets", vec![0_u64, 23, 52, 83])
            .set("ple.head_vocab_sizes", vec![23_u64, 29, 31, 37])
    }

    /// A layer with a window alone and fixed experts, one that picks two short blocks, and one
    /// with long blocks.
    fn deepseek4() -> Self {
        let (all, mixes) = (STREAMS * WIDTH, (2 + STREAMS) * STREAMS);
        let compressor = |tiny: Self, name: &str, ratio, width, len| {
            (tiny.matrices(&format!("{name}_kv {name}_gate"), &[width, WIDTH]))
                .weights(&format!("{name}_ape"), &[ratio, width], 0.0, 1.0)
                .gains(&format!("{name}_norm"), len)
        };
        let mut tiny = (Self::new("deepseek4", 3, 1, 64).decoder().scaled("yarn").head())
            .without("attn_q. attn_k. attn_v. attn_output")
            .matrices("attn_q_a", &[32, WIDTH])
            .gains("attn_q_a_norm", 32)
            .matrices("attn_q_b", &[HEADS * 64, 32])
            .matrices("attn_kv", &[64, WIDTH])
            .weights("attn_kv_a_norm", &[64], 0.7, 0.2)
            .weights("attn_sinks", &[HEADS], 1.0, 1.0)
            .matrices("attn_output_a", &[2 * 16, HEADS * 32])
            .matrices("attn_output_b", &[WIDTH, 2 * 16])
            .matrices("hc_attn_fn hc_ffn_fn", &[mixes, all])
            .weights("hc_attn_base hc_ffn_base", &[mixes], 0.0, 0.5)
            .gains("hc_attn_scale hc_ffn_scale", 3)
            .tensor("output_hc_fn.weight", &[STREAMS, all], 0.0, 0.1)
            .tensor("output_hc_base.weight", &[STREAMS], 0.0, 0.5)
            .tensor("output_hc_scale.weight", &[1], 1.0, 0.2)
            .experts()
            .shared_experts(1)
            .sigmoid_router(&[1, 2])
            .at(&[1], |tiny| {
                let tiny = compressor(tiny.indexer(), "attn_compressor", 4, 128, 64);
                (compressor(tiny, "indexer_compressor", 4, 256, 128))
                    .matrices("indexer.attn_q_b", &[8 * 128, 32])
                    .matrices("indexer.proj", &[8, WIDTH])
            })
            .at(&[2], |tiny| compressor(tiny, "attn_compressor", 128, 64, 64))
            .set("expert_gating_func", 4_u32)
            .set("hash_layer_count", 1_u32)
            .set("swiglu_clamp_exp", vec![1.0_f32; 3])
            .set("swiglu_clamp_shexp", vec![1.5_f32; 3])
            .set("rope.dimension_count", 16_u32)
            .set("attention.q_lora_rank", 32_u32)
            .set("attention.sliding_window", 5_u32)
            .set("attention.indexer.top_k", 2_u32)
            .set("attention.compress_ratios", vec![0, 4, 128])
            .set("attention.compress_rope_freq_base", 2000.0_f32)
            .set("attention.output_group_count", 2_u32)
            .set("attention.output_lora_rank", 16_u32)
            .set("hyper_connection.sinkhorn_iterations", 3_u32)
            .set("hyper_connection.epsilon", 1e-6_f32);
        let fixed = TensorInfo::new("blk.0.ffn_gate_tid2eid.weight", DType::I32, [VOCABULARY, 2]);
        tiny.tensors.push((fixed, 3.0, 1.7));
        tiny
    }

    /// What both models with several residual streams have.
    fn indexer(self) -> Self {
        (self.set("hyper_connection.count", STREAMS as u32))
            .set("attention.indexer.head_count", 8_u32)
            .set("attention.indexer.key_length", 128_u32)
    }

    /// Mamba-2, attention, and room for a feed-forward network.
    fn nemotron(architecture: &'static str) -> Self {
        (Self::new(architecture, 3, 2, 16).decoder().state_space_first(vec![0, 2, 0]))
            .without("ffn_norm 2.attn_q 2.attn_k 2.attn_v 2.attn_output")
            .set("feed_forward_length", vec![0, 0, INNER as u32])
            .set("attention.layer_norm_epsilon", 1e-3_f32)
    }

    /// Nemotron's MTP layer has both attention and experts. llama.cpp takes its last norm for a
    /// layer norm, which is an RMS norm only of vectors with a mean of 0.
    pub fn nemotron_with_mtp() -> Self {
        let outputs = ["nextn.eh_proj", "attn_output", "ffn_latent_up", "ffn_down_shexp"];
        let centred = outputs.map(|name| format!("blk.3.{name}.weight")).into();
        let tiny = Self { layers: 4, centred, ..Self::named("nemotron-h-moe").head().with_mtp() };
        (tiny.at(&[3], |tiny| {
            (tiny.matrices("attn_q attn_output", &[WIDTH, WIDTH]))
                .matrices("attn_k attn_v", &[32, WIDTH])
                .gains("post_attention_norm", WIDTH)
        }))
        .set("attention.head_count_kv", vec![0_u32, 2, 0, 2])
        .set("feed_forward_length", [0, 0, INNER as u32, INNER as u32].to_vec())
    }

    /// Its indexer keeps every block, as llama.cpp's MTP layer starts one token earlier.
    pub fn qwen4exp_with_mtp() -> Self {
        let all = STREAMS * WIDTH;
        (Self::named("qwen4exp").with_mtp().without("hnorm shared_head_norm"))
            .tensor("blk.2.nextn.hnorm.weight", &[STREAMS, WIDTH], 1.0, 0.5)
            .tensor("blk.2.nextn.hc_head_norm.weight", &[all], 1.5, 0.3)
            .tensor("blk.2.nextn.hc_head_down.weight", &[8, all], 0.0, 0.1)
            .tensor("blk.2.nextn.hc_head_up.weight", &[all, 8], 0.0, 1.0)
            .set("attention.compress_ratios", vec![0, 4, 4])
            .set("attention.indexer.top_k", 128_u32)
    }

    /// Its MTP layer has a window alone.
    pub fn deepseek4_with_mtp() -> Self {
        (Self::named("deepseek4").with_mtp().without("3.attn_compressor"))
            .set("attention.compress_ratios", vec![0, 4, 128, 0])
            .set("swiglu_clamp_exp", vec![1.0_f32; 4])
            .set("swiglu_clamp_shexp", vec![1.5_f32; 4])
            .set("embedding_length_out", (STREAMS * WIDTH) as u32)
    }

    fn state_space_first(self, key_heads: Vec<u32>) -> Self {
        let (inner, heads) = (2 * WIDTH, 8);
        (self.first_without_attention(key_heads)).at(&[0], |tiny| {
            (tiny.recurrent(inner, heads, 2).biases("ssm_conv1d"))
                .matrices("ssm_in", &[2 * inner + 64 + heads, WIDTH])
                .in_layers("ssm_a", &[heads, 1], -0.4, 0.2)
                .in_layers("ssm_d", &[heads, 1], 1.0, 0.2)
                .weights("ssm_norm", &[2, inner / 2], 1.0, 0.2)
        })
    }

    fn lfm2(architecture: &'static str) -> Self {
        (Self::new(architecture, 2, 2, 16).decoder().head_norms().without("output_norm"))
            .first_without_attention(vec![0, 2])
            .tensor("token_embd_norm.weight", &[WIDTH], 1.0, 0.2)
            .set("shortconv.l_cache", 3_u32)
            .at(&[0], |tiny| {
                (tiny.matrices("shortconv.in_proj", &[3 * WIDTH, WIDTH]))
                    .matrices("shortconv.conv", &[WIDTH, 3])
                    .matrices("shortconv.out_proj", &[WIDTH, WIDTH])
            })
    }

    fn first_without_attention(self, key_heads: Vec<u32>) -> Self {
        (self.without("0.attn_q 0.attn_k 0.attn_v 0.attn_output"))
            .set("attention.head_count_kv", key_heads)
    }

    fn post_norms(self) -> Self {
        self.gains("post_attention_norm post_ffw_norm", WIDTH)
    }

    fn deepstack(self) -> Self {
        self.set("rope.dimension_sections", vec![3, 3, 2, 0]).set("n_deepstack_layers", 2_u32)
    }

    fn dense_then_experts(self) -> Self {
        self.at(&[0], Self::dense).at(&[1], Self::experts).set("leading_dense_block_count", 1_u32)
    }

    /// The experts' gate and up matrices as one.
    fn fused(self) -> Self {
        (self.without("ffn_gate_exps ffn_up_exps"))
            .matrices("ffn_gate_up_exps", &[EXPERTS, 2 * INNER, WIDTH])
    }

    fn sigmoid_router(self, layers: &[usize]) -> Self {
        (self.at(layers, |tiny| tiny.in_layers("exp_probs_b.bias", &[EXPERTS], 0.0, 0.2)))
            .set("expert_gating_func", 2_u32)
            .set("expert_weights_norm", true)
            .set("expert_weights_scale", 1.5_f32)
    }

    fn shared_experts(self, count: usize) -> Self {
        (self.set("expert_shared_count", count as u32))
            .matrices("ffn_gate_shexp ffn_up_shexp", &[count * INNER, WIDTH])
            .matrices("ffn_down_shexp", &[WIDTH, count * INNER])
    }

    fn gated_shared_expert(self) -> Self {
        self.shared_expert().matrices("ffn_gate_inp_shexp", &[WIDTH])
    }

    /// Keeps what `add` adds only in these layers.
    fn at(self, layers: &[usize], add: impl FnOnce(Self) -> Self) -> Self {
        let before = self.tensors.len();
        let mut tiny = add(self);
        let is_there = |name: &str| layers.iter().any(|it| name.starts_with(&format!("blk.{it}.")));
        let added = tiny.tensors.split_off(before);
        tiny.tensors.extend(added.into_iter().filter(|(info, ..)| is_there(&info.name)));
        tiny
    }

    fn renamed(mut self, architecture: &'static str) -> Self {
        let prefix = format!("{}.", self.architecture);
        let old = std::mem::take(&mut self.metadata);
        for (key, value) in old.iter() {
            let own = key.strip_prefix(&prefix).map(|key| format!("{architecture}.{key}"));
            self.metadata.insert(own.unwrap_or(key.to_owned()), value.clone());
        }
        self.metadata.insert("general.architecture", architecture);
        Self { architecture, ..self }
    }
}
