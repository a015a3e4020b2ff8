//! Llama 4: attention within chunks, but for every fourth layer, which has no rotation. A router's
//! weights multiply the inputs of its experts.

use crate::llm::blocks::{
    Norms, Router, Scope, Scoring, SelfAttention, Temperature, WindowKind, swiglu,
};
use crate::{Pairing, Result, Tensor};

const CHUNK: usize = 8192;
const ROUTER: Router = Router { scoring: Scoring::Sigmoid, normalizes: false, scale: 1.0 };

pub(super) fn llama4(model: Scope<'_>) -> Result<Tensor<'_>> {
    let (settings, rope) = (model.settings(), model.rope(Pairing::Adjacent)?);
    // A window of 0 marks a model whose layers all rotate and see everything.
    let chunk = settings.optional("attention.sliding_window")?.unwrap_or(CHUNK);
    // The file does not say that Maverick, with its 128 experts, lacks the norms.
    let has_norms = model.optional_count("expert_count")? != Some(128);
    let norms = if has_norms { Norms::AfterRope } else { Norms::None };
    let temperature = Some(Temperature {
        scale: settings.optional_positive("attention.temperature_scale")?.unwrap_or(0.1),
        period: model.optional_count("attention.temperature_length")?.unwrap_or(CHUNK),
        offset: 1,
    });

    let mut x = model.token_vectors()?;
    for layer in model.layers() {
        let attention = match chunk > 0 && layer.ends_group_of(4) {
            true => SelfAttention { temperature, ..SelfAttention::default() },
            false => SelfAttention { norms, ..SelfAttention::rotary(&rope) },
        };
        let window = (chunk > 0 && layer.slides(4)?).then_some(chunk);
        let attention = SelfAttention { window, window_kind: WindowKind::Chunked, ..attention };
        x = layer.keep_wanted(x + layer.attention(layer.rms_norm("attn_norm", x)?, attention)?);
        x = x + feed_forward(layer, layer.rms_norm("ffn_norm", x)?)?;
    }
    model.logits(model.rms_norm("output_norm", x)?)
}

fn feed_forward<'g>(layer: Scope<'g>, x: Tensor<'g>) -> Result<Tensor<'g>> {
    if !layer.has_experts() {
        return layer.gated_feed_forward(x, swiglu);
    }
    let choice = layer.route(x, ROUTER)?;
    let inputs = x.unsqueeze(1) * choice.weights.unsqueeze(-1);
    let mixed = layer.gated_experts(inputs, choice.ids, swiglu)?.sum(1).squeeze(1);
    Ok(layer.shared_expert(x, swiglu)?.map_or(mixed, |shared| mixed + shared))
}
