//! Qwen3-Next and Qwen3.5: gated delta nets, gated attention, and an MTP layer.

use super::decoder::{Decoder, FeedForward, PLAIN, Sizes};
use super::llama_family::{QWEN_EXPERTS, check_qwen_experts};
use crate::Result;
use crate::llm::convert::model::Model;
use crate::llm::convert::recipe::Change;
use crate::llm::convert::rope::{self, Rope};

const DENSE: Decoder = Decoder {
    rope: Rope { partial: true, ..PLAIN.rope },
    head_norms: true,
    gated_queries: true,
    norms: &[("attn_norm", "input_layernorm"), ("post_attention_norm", "post_attention_layernorm")],
    norm_change: Change::AddOne,
    default_head_len: Some(256),
    ..PLAIN
};
const SPARSE: Decoder = Decoder { feed_forward: QWEN_EXPERTS, ..DENSE };

pub(super) fn dense(model: &mut Model) -> Result<()> {
    describe(model, &DENSE, false)
}

pub(super) fn sparse(model: &mut Model) -> Result<()> {
    describe(model, &SPARSE, false)
}

pub(super) fn next(model: &mut Model) -> Result<()> {
    describe(model, &SPARSE, true)
}

fn describe(model: &mut Model, decoder: &Decoder, is_next: bool) -> Result<()> {
    let config = model.config;
    config.assume("attn_output_gate", true)?;
    config.assume("output_gate_type", "swish")?;
    config.assume("use_sliding_window", false)?;
    config.assume("mtp_use_dedicated_embeddings", false)?;
    check_qwen_experts(config, true)?;
    // The state is always F32, and the tensors tell whether the MTP layers were kept.
    config.get("mamba_ssm_dtype");
    config.get("mtp_num_hidden_layers");
    let sizes = decoder.describe_ends(model)?;
    describe_rope(model, decoder, sizes.head_len, is_next)?;
    let net = DeltaNet::read(model, sizes.width)?;
    let shared =
        match decoder.feed_forward {
            FeedForward::Experts { .. } => Some(model.copy_size(
                "expert_shared_feed_forward_length",
                "shared_expert_intermediate_size",
            )?),
            _ => None,
        };
    let layer = |model: &mut Model, is_recurrent: bool| {
        decoder.layer_norms(model, &sizes)?;
        match is_recurrent {
            true if is_next => net.describe_grouped(model)?,
            true => net.describe_tiled(model)?,
            false => decoder.attention(model, &sizes)?,
        }
        decoder.feed_forward.describe(model, &sizes)?;
        shared.map_or(Ok(()), |inner| shared_expert(model, &sizes, inner))
    };

    let (layers, period) =
        (model.size("block_count"), config.size("full_attention_interval", Some(4))?);
    let kinds = config.layer_kinds(layers, "linear_attention")?;
    let mut recurrent = Vec::new();
    for index in model.layer_numbers() {
        recurrent
            .push(kinds.as_ref().map_or(!(index + 1).is_multiple_of(period), |kinds| kinds[index]));
        model
            .in_layer(index, &format!("layers.{index}"), |model| layer(model, recurrent[index]))?;
    }
    for draft in 0.. {
        let source = format!("mtp.layers.{draft}");
        if !model.has(&format!("{source}.input_layernorm.weight")) {
            break;
        }
        model.in_layer(layers + draft, &source, |model| layer(model, false))?;
        recurrent.push(false);
    }
    if recurrent.len() > layers {
        model.in_layer(layers, "mtp", |model| mtp_ends(model, sizes.width))?;
        model.set_size("block_count", recurrent.len());
        model.set_size("nextn_predict_layers", recurrent.len() - layers);
    }
    model.set_size("full_attention_interval", period);
    model.set("attention.recurrent_layers", recurrent);
    Ok(())
}

fn describe_rope(
    model: &mut Model,
    decoder: &Decoder,
    head_len: usize,
    is_next: bool,
) -> Result<()> {
    const SHARE: &str = "partial_rotary_factor";
    let rope = rope::section(model.config)?;
    if !rope.mentions(SHARE) {
        model.config.number(SHARE, None)?;
    }
    if !is_next {
        rope::interleaved_sections(model, &rope, [11, 11, 10])?;
    }
    decoder.rope.describe(model, &rope, head_len)
}

fn shared_expert(model: &mut Model, sizes: &Sizes, inner: usize) -> Result<()> {
    let width = sizes.width;
    model.weight("ffn_gate_shexp", "mlp.shared_expert.gate_proj", &[inner, width])?;
    model.weight("ffn_up_shexp", "mlp.shared_expert.up_proj", &[inner, width])?;
    model.weight("ffn_down_shexp", "mlp.shared_expert.down_proj", &[width, inner])?;
    let gate = model.read("mlp.shared_expert_gate.weight", &[1, width])?;
    model.values("ffn_gate_inp_shexp.weight", &[width], gate);
    Ok(())
}

fn mtp_ends(model: &mut Model, width: usize) -> Result<()> {
    for (name, source) in [
        ("nextn.enorm", "pre_fc_norm_embedding"),
        ("nextn.hnorm", "pre_fc_norm_hidden"),
        ("nextn.shared_head_norm", "norm"),
    ] {
        model.module(name, source, &[width], Change::AddOne, false)?;
    }
    model.weight("nextn.eh_proj", "fc", &[width, 2 * width])
}

#[derive(Clone, Copy)]
struct DeltaNet {
    width: usize,
    heads: usize,
    head_len: usize,
    /// How many key heads there are.
    groups: usize,
    key_len: usize,
    taps: usize,
}

impl DeltaNet {
    fn read(model: &mut Model, width: usize) -> Result<Self> {
        let heads = model.copy_size("ssm.time_step_rank", "linear_num_value_heads")?;
        let groups = model.copy_size("ssm.group_count", "linear_num_key_heads")?;
        if !heads.is_multiple_of(groups) {
            let complaint = "must divide linear_num_value_heads";
            return Err(model.config.error("linear_num_key_heads", complaint));
        }
        let head_len = model.config.size("linear_value_head_dim", None)?;
        model.set_size("ssm.inner_size", heads * head_len);
        let key_len = model.copy_size("ssm.state_size", "linear_key_head_dim")?;
        let taps = model.copy_size("ssm.conv_kernel", "linear_conv_kernel_dim")?;
        Ok(Self { width, heads, head_len, groups, key_len, taps })
    }

    /// Qwen3-Next's one matrix has a query, a key, values and gates for each group in turn.
    fn describe_grouped(self, model: &mut Model) -> Result<()> {
        let Self { width, heads, groups, .. } = self;
        let (keys, inner) = (groups * self.key_len, heads * self.head_len);
        let total = 2 * (keys + inner);
        let source_row = |row: usize| {
            let (start, len) = match row.checked_sub(2 * keys) {
                None => (row / keys * keys, keys),
                Some(later) => (2 * keys + later / inner * inner, inner),
            };
            let (within, each) = (row - start, len / groups);
            within / each * (total / groups) + start / groups + within % each
        };
        let source = ("linear_attn.in_proj_qkvz.weight", &[total, width][..]);
        model.reordered("attn_qkv.weight", source, [total - inner, width], source_row, |it| it)?;
        let gate_row = |row| source_row(total - inner + row);
        model.reordered("attn_gate.weight", source, [inner, width], gate_row, |it| it)?;
        model.weight("ssm_ba", "linear_attn.in_proj_ba", &[2 * heads, width])?;
        self.describe_rest(model, |head| head)
    }

    /// In a `qwen35` file, head `h` belongs to group `h mod groups`. The checkpoint has the heads
    /// of a group side by side.
    fn describe_tiled(self, model: &mut Model) -> Result<()> {
        let Self { width, heads, groups, .. } = self;
        let head = |head: usize| head % groups * (heads / groups) + head / groups;
        let (start, inner) = (2 * groups * self.key_len, heads * self.head_len);
        let mut matrix = |name: &str, source: &str, rows, row: &dyn Fn(usize) -> usize| {
            let source = format!("linear_attn.in_proj_{source}.weight");
            let name = format!("{name}.weight");
            model.reordered(&name, (&source, &[rows, width]), [rows, width], row, |it| it)
        };
        matrix("attn_qkv", "qkv", start + inner, &|row| self.channel(row, start, head))?;
        matrix("attn_gate", "z", inner, &|row| self.channel(row, 0, head))?;
        matrix("ssm_alpha", "a", heads, &head)?;
        matrix("ssm_beta", "b", heads, &head)?;
        self.describe_rest(model, head)
    }

    /// `head` gives the checkpoint's number for each of the file's heads.
    fn describe_rest(self, model: &mut Model, head: impl Fn(usize) -> usize + Copy) -> Result<()> {
        let Self { width, heads, taps, .. } = self;
        let (start, inner) = (2 * self.groups * self.key_len, heads * self.head_len);
        let source = ("linear_attn.conv1d.weight", &[start + inner, 1, taps][..]);
        let row = |row| self.channel(row, start, head);
        model.reordered("ssm_conv1d.weight", source, [start + inner, taps], row, |it| it)?;
        let source = ("linear_attn.out_proj.weight", &[width, inner][..]);
        let column = |column| self.channel(column, 0, head);
        model.reordered("ssm_out.weight", source, [width, inner], |it| it, column)?;

        let log_rates = model.read("linear_attn.A_log", &[heads])?;
        model.values("ssm_a", &[heads], (0..heads).map(|h| -log_rates[head(h)].exp()).collect());
        let bias = model.read("linear_attn.dt_bias", &[heads])?;
        model.values("ssm_dt.bias", &[heads], (0..heads).map(|h| bias[head(h)]).collect());
        model.weight("ssm_norm", "linear_attn.norm", &[self.head_len])
    }

    /// The checkpoint's place for a channel, where the heads' channels begin at `start`.
    fn channel(self, index: usize, start: usize, head: impl Fn(usize) -> usize) -> usize {
        let len = self.head_len;
        index.checked_sub(start).map_or(index, |own| start + head(own / len) * len + own % len)
    }
}
