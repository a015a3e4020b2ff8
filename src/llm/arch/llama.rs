//! Llama, and the models that differ from it only in their attention and their router.

use crate::llm::blocks::{Norms, Router, Scope, Sections, SelfAttention};
use crate::{Pairing, Result, Tensor};

/// Also Mistral and Mixtral.
pub(super) fn llama(model: Scope<'_>) -> Result<Tensor<'_>> {
    let rope = model.rope(Pairing::Adjacent)?;
    let attention = SelfAttention { window: model.window()?, ..SelfAttention::rotary(&rope) };
    decoder(model, |_| attention, Router::SOFTMAX)
}

pub(super) fn mistral3(model: Scope<'_>) -> Result<Tensor<'_>> {
    let (rope, temperature) = (model.rope(Pairing::Adjacent)?, model.temperature()?);
    let attention = SelfAttention { temperature, ..SelfAttention::rotary(&rope) };
    decoder(model, |_| attention, Router::SOFTMAX)
}

/// Every fourth layer has no rotation.
pub(super) fn smollm3<'g>(model: Scope<'g>) -> Result<Tensor<'g>> {
    let rope = model.rope(Pairing::Adjacent)?;
    let attention = |layer: Scope<'g>| match layer.ends_group_of(4) {
        true => SelfAttention::default(),
        false => SelfAttention::rotary(&rope),
    };
    decoder(model, attention, Router::SOFTMAX)
}

pub(super) fn minimax_m2(model: Scope<'_>) -> Result<Tensor<'_>> {
    let rope = model.rope(Pairing::Halves)?;
    let attention = SelfAttention { norms: Norms::Whole, ..SelfAttention::rotary(&rope) };
    let router = model.layers().next().unwrap_or(model).router()?;
    decoder(model, |_| attention, Router { normalizes: true, ..router })
}

/// Also Qwen2-VL, and Qwen2 with experts.
pub(super) fn qwen2(model: Scope<'_>) -> Result<Tensor<'_>> {
    let rope = model.grid_rope(Pairing::Halves, Sections::Consecutive)?;
    let router = Router { normalizes: false, ..Router::SOFTMAX };
    decoder(model, |_| SelfAttention::rotary(&rope), router)
}

/// Also Qwen3-VL, each dense or with experts.
pub(super) fn qwen3(model: Scope<'_>) -> Result<Tensor<'_>> {
    let rope = model.grid_rope(Pairing::Halves, Sections::Interleaved)?;
    let attention = SelfAttention { norms: Norms::Heads, ..SelfAttention::rotary(&rope) };
    decoder(model, |_| attention, Router::SOFTMAX)
}

fn decoder<'a, 'g>(
    model: Scope<'g>,
    attention: impl Fn(Scope<'g>) -> SelfAttention<'a, 'g>,
    router: Router,
) -> Result<Tensor<'g>> {
    let mut x = model.token_vectors()?;
    for layer in model.layers() {
        let h = layer.rms_norm("attn_norm", x)?;
        x = layer.keep_wanted(x + layer.attention(h, attention(layer))?);
        x = x + layer.dense_or_experts(layer.rms_norm("ffn_norm", x)?, router)?;
        x = layer.with_deepstack(x)?;
    }
    model.logits(model.rms_norm("output_norm", x)?)
}
