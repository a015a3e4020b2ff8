//! Gemma 2 and 3: norms on both sides of each block, and a sliding window in most layers.

use crate::llm::blocks::{Norms, Scope, SelfAttention, WindowKind, geglu, soft_cap};
use crate::{Attention, Pairing, Result, Tensor};

pub(super) fn gemma2(model: Scope<'_>) -> Result<Tensor<'_>> {
    let settings = model.settings();
    let (rope, window_rope) = (model.rope(Pairing::Halves)?, model.window_rope(Pairing::Halves)?);
    let cap = settings.optional_positive("attn_logit_softcapping")?.unwrap_or(50.0);
    let scores = scores(model, 46)?.soft_cap(cap);
    let global = SelfAttention { scores, ..SelfAttention::rotary(&rope) };
    let window = model.window()?.or(Some(4096));
    let local = SelfAttention { rope: Some(&window_rope), window, ..global };
    let logit_cap = settings.optional_positive("final_logit_softcapping")?.or(Some(30.0));
    decoder(model, local, global, 2, logit_cap)
}

pub(super) fn gemma3(model: Scope<'_>) -> Result<Tensor<'_>> {
    gemma3_with(model, WindowKind::Sliding)
}

/// Gemma 3 as an encoder.
pub(super) fn gemma_embedding(model: Scope<'_>) -> Result<Tensor<'_>> {
    gemma3_with(model, WindowKind::Symmetric)
}

fn gemma3_with(model: Scope<'_>, window_kind: WindowKind) -> Result<Tensor<'_>> {
    let settings = model.settings();
    let rope = model.rope(Pairing::Halves)?;
    let window_rope = model.unscaled_window_rope(Pairing::Halves)?;
    let scores = scores(model, 62)?;
    let global = SelfAttention {
        scores,
        norms: Norms::Heads,
        sees_whole_images: window_kind == WindowKind::Sliding,
        window_kind,
        ..SelfAttention::rotary(&rope)
    };
    let local = match model.window()? {
        None => global,
        window => SelfAttention { rope: Some(&window_rope), window, ..global },
    };
    decoder(model, local, global, 6, settings.optional_positive("final_logit_softcapping")?)
}

/// The 27B models scale scores by width / heads instead of the head length. GGUF does not record
/// that, so they are known by their number of layers.
fn scores(model: Scope<'_>, layers_of_27b: usize) -> Result<Attention<'_>> {
    let (sizes, heads) = (model.sizes(), model.heads()?);
    let len = if sizes.layers == layers_of_27b { sizes.width / heads.count } else { heads.key_len };
    Ok(Attention::new().scale((len as f32).sqrt().recip()))
}

/// Every `period`th layer is global, unless the file has another pattern.
fn decoder<'g>(
    model: Scope<'g>,
    local: SelfAttention<'_, 'g>,
    global: SelfAttention<'_, 'g>,
    period: usize,
    logit_cap: Option<f32>,
) -> Result<Tensor<'g>> {
    let mut x = model.scaled_token_vectors((model.sizes().width as f32).sqrt())?;
    for layer in model.layers() {
        let attention = if layer.slides(period)? { local } else { global };
        let attended = layer.attention(layer.rms_norm("attn_norm", x)?, attention)?;
        x = layer.keep_wanted(x + layer.rms_norm("post_attention_norm", attended)?);
        let fed = layer.gated_feed_forward(layer.rms_norm("ffn_norm", x)?, geglu)?;
        x = x + layer.rms_norm("post_ffw_norm", fed)?;
    }
    model.adjusted_logits(model.rms_norm("output_norm", x)?, |logits| soft_cap(logits, logit_cap))
}
