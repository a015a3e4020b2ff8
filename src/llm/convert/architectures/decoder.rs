//! The decoder that Llama and its relatives share, with the ways in which they differ.

use crate::Result;
use crate::llm::convert::config::Config;
use crate::llm::convert::model::Model;
use crate::llm::convert::recipe::Change;
use crate::llm::convert::rope::{self, Rope};

/// The feed-forward half of a block.
pub(super) enum FeedForward {
    /// Gate, up and down matrices.
    Gated { bias: bool },
    /// Gate and up as one matrix, which GGUF keeps so.
    Fused,
    /// A mixture of experts.
    Experts {
        /// The setting that holds an expert's width.
        width: &'static str,
        /// The module that holds the router and the experts.
        module: &'static str,
        router: &'static str,
        /// The gate, up and down matrices of each expert, if they are stored apart.
        separate: [&'static str; 3],
        /// Otherwise all experts' gate and up matrices as one tensor, and their down matrices.
        merged: [&'static str; 2],
    },
}

pub(super) struct Decoder {
    /// The setting that names the activation, and the one that readers assume.
    pub(super) activation: (&'static str, &'static str),
    pub(super) rope: Rope,
    /// Whether the GGUF architecture rotates neighbouring elements, rather than halves.
    pub(super) rotates_neighbours: bool,
    pub(super) fused_qkv: bool,
    pub(super) qkv_bias: bool,
    pub(super) output_bias: bool,
    /// Whether each head of the queries and keys has a norm.
    pub(super) head_norms: bool,
    /// Whether each query head is followed by a gate of the same length.
    pub(super) gated_queries: bool,
    /// A block's norms, as GGUF and the checkpoint call them.
    pub(super) norms: &'static [(&'static str, &'static str)],
    pub(super) norm_change: Change,
    pub(super) feed_forward: FeedForward,
    // What transformers takes for settings that are absent.
    pub(super) default_epsilon: f32,
    pub(super) default_head_len: Option<usize>,
    pub(super) default_tied: bool,
}

pub(super) const PLAIN: Decoder = Decoder {
    activation: ("hidden_act", "silu"),
    rope: Rope { default_base: 1e4, scalings: &["linear", "yarn"], partial: false },
    rotates_neighbours: false,
    fused_qkv: false,
    qkv_bias: false,
    output_bias: false,
    head_norms: false,
    gated_queries: false,
    norms: &[("attn_norm", "input_layernorm"), ("ffn_norm", "post_attention_layernorm")],
    norm_change: Change::None,
    feed_forward: FeedForward::Gated { bias: false },
    default_epsilon: 1e-6,
    default_head_len: None,
    default_tied: false,
};

#[derive(Clone, Copy)]
pub(super) struct Sizes {
    pub(super) width: usize,
    pub(super) heads: usize,
    pub(super) kv_heads: usize,
    pub(super) head_len: usize,
    /// The width inside the feed-forward network, or inside one expert.
    pub(super) inner: usize,
    pub(super) experts: usize,
}

impl Decoder {
    pub(super) fn describe(&self, model: &mut Model) -> Result<()> {
        self.describe_with_rope(model, &rope::section(model.config)?)
    }

    pub(super) fn describe_with_rope(&self, model: &mut Model, rope: &Config) -> Result<()> {
        let sizes = self.describe_ends(model)?;
        model.layers("layers", |model| {
            self.layer_norms(model, &sizes)?;
            self.attention(model, &sizes)?;
            self.feed_forward.describe(model, &sizes)
        })?;
        self.rope.describe(model, rope, sizes.head_len)
    }

    /// All but the layers' tensors and the rotation.
    pub(super) fn describe_ends(&self, model: &mut Model) -> Result<Sizes> {
        let config = model.config;
        config.assume(self.activation.0, self.activation.1)?;
        config.assume("attention_bias", self.qkv_bias)?;
        config
            .assume("mlp_bias", matches!(self.feed_forward, FeedForward::Gated { bias: true }))?;
        let sizes = self.sizes(model)?;
        model.copy_number(
            "attention.layer_norm_rms_epsilon",
            "rms_norm_eps",
            self.default_epsilon,
        )?;

        let table = [model.copy_size("vocab_size", "vocab_size")?, sizes.width];
        model.weight("token_embd", "embed_tokens", &table)?;
        model.module("output_norm", "norm", &[sizes.width], self.norm_change, false)?;
        model.output("embed_tokens.weight", &table, self.default_tied)?;

        // Old checkpoints saved these frequencies, which follow from the settings.
        model.leave_out("*.rotary_emb.inv_freq");
        Ok(sizes)
    }

    pub(super) fn layer_norms(&self, model: &mut Model, sizes: &Sizes) -> Result<()> {
        self.norms.iter().try_for_each(|(name, source)| {
            model.module(name, source, &[sizes.width], self.norm_change, false)
        })
    }

    fn sizes(&self, model: &mut Model) -> Result<Sizes> {
        let config = model.config;
        model.copy_size("block_count", "num_hidden_layers")?;
        model.copy_size("context_length", "max_position_embeddings")?;
        let width = model.copy_size("embedding_length", "hidden_size")?;
        let setting = match self.feed_forward {
            FeedForward::Experts { width, .. } if !config.mentions("intermediate_size") => width,
            _ => "intermediate_size",
        };
        let mut inner = model.copy_size("feed_forward_length", setting)?;
        let heads = model.copy_size("attention.head_count", "num_attention_heads")?;
        let kv_heads = config.size("num_key_value_heads", Some(heads))?;
        if !heads.is_multiple_of(kv_heads) {
            return Err(config.error("num_key_value_heads", "must divide num_attention_heads"));
        }
        let head_len = config.size("head_dim", self.default_head_len.or(Some(width / heads)))?;
        model.set_size("attention.head_count_kv", kv_heads);
        model.set_size("attention.key_length", head_len);
        model.set_size("attention.value_length", head_len);

        let mut experts = 0;
        if let FeedForward::Experts { width, .. } = self.feed_forward {
            let key =
                if config.mentions("num_experts") { "num_experts" } else { "num_local_experts" };
            experts = model.copy_size("expert_count", key)?;
            config.assume("num_local_experts", experts)?;
            if model.copy_size("expert_used_count", "num_experts_per_tok")? > experts {
                return Err(config.error("num_experts_per_tok", format!("is above {key}")));
            }
            if width != "intermediate_size" {
                inner = model.copy_size("expert_feed_forward_length", width)?;
            }
        }
        Ok(Sizes { width, heads, kv_heads, head_len, inner, experts })
    }

    pub(super) fn attention(&self, model: &mut Model, sizes: &Sizes) -> Result<()> {
        let &Sizes { width, head_len, .. } = sizes;
        let (queries, keys) = (sizes.heads * head_len, sizes.kv_heads * head_len);
        if self.fused_qkv {
            model.weight("attn_qkv", "self_attn.qkv_proj", &[queries + 2 * keys, width])?;
        } else {
            let interleave = Change::InterleaveHalves { head_len };
            let with_gates = if self.gated_queries { 2 * queries } else { queries };
            let rotated = if self.rotates_neighbours { interleave } else { Change::None };
            for (letter, rows, change) in
                [("q", with_gates, rotated), ("k", keys, rotated), ("v", keys, Change::None)]
            {
                let (name, source) = (format!("attn_{letter}"), format!("self_attn.{letter}_proj"));
                model.module(&name, &source, &[rows, width], change, self.qkv_bias)?;
            }
        }
        for letter in ["q", "k"].into_iter().filter(|_| self.head_norms) {
            let (name, source) =
                (format!("attn_{letter}_norm"), format!("self_attn.{letter}_norm"));
            model.module(&name, &source, &[head_len], self.norm_change, false)?;
        }
        let shape = [width, queries];
        model.module("attn_output", "self_attn.o_proj", &shape, Change::None, self.output_bias)
    }
}

impl FeedForward {
    pub(super) fn describe(&self, model: &mut Model, sizes: &Sizes) -> Result<()> {
        let &Sizes { width, inner, experts, .. } = sizes;
        match *self {
            Self::Gated { bias } => {
                model.module("ffn_gate", "mlp.gate_proj", &[inner, width], Change::None, bias)?;
                model.module("ffn_up", "mlp.up_proj", &[inner, width], Change::None, bias)?;
                model.module("ffn_down", "mlp.down_proj", &[width, inner], Change::None, bias)
            }
            Self::Fused => {
                model.weight("ffn_up", "mlp.gate_up_proj", &[2 * inner, width])?;
                model.weight("ffn_down", "mlp.down_proj", &[width, inner])
            }
            Self::Experts { module, router, separate, merged, .. } => {
                model.weight("ffn_gate_inp", &format!("{module}.{router}"), &[experts, width])?;
                let [gate_up, down] = merged.map(|name| format!("{module}.{name}"));
                let (inward, outward) = ([experts, inner, width], [experts, width, inner]);
                // Only their shapes tell that Qwen3-VL's published matrices are transposed. One
                // of the two may be square, but not both.
                let is_transposed = model.has_shape(&down, &inward.into())
                    && model.has_shape(&gate_up, &[experts, width, 2 * inner].into());
                let (half, whole): (fn(usize) -> Change, _) = match is_transposed {
                    true => (Change::TransposedHalf, Change::Transpose),
                    false => (Change::Half, Change::None),
                };
                let tensors = [
                    ("ffn_gate_exps.weight", inward, &gate_up, half(0)),
                    ("ffn_up_exps.weight", inward, &gate_up, half(1)),
                    ("ffn_down_exps.weight", outward, &down, whole),
                ];
                for ((name, shape, merged, change), matrix) in tensors.into_iter().zip(separate) {
                    if model.has(merged) {
                        model.tensor(name, merged, &shape, change)?;
                    } else {
                        let source = |n| format!("{module}.experts.{n}.{matrix}.weight");
                        model.stack(name, source, &shape)?;
                    }
                }
                Ok(())
            }
        }
    }
}
