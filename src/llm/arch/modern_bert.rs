//! ModernBERT: an encoder with a norm before each block, and a window in most layers.

use crate::llm::blocks::{Scope, SelfAttention, WindowKind};
use crate::{Pairing, Result, Tensor};

pub(super) fn modern_bert<'g>(model: Scope<'g>) -> Result<Tensor<'g>> {
    let settings = model.settings();
    let (rope, window_rope) = (model.rope(Pairing::Halves)?, model.window_rope(Pairing::Halves)?);
    let global = SelfAttention::rotary(&rope);
    let (window, window_kind) = (model.window()?, WindowKind::Symmetric);
    let local = SelfAttention { window, window_kind, ..SelfAttention::rotary(&window_rope) };
    let period = settings.optional("attention.sliding_window_pattern")?.unwrap_or(3);
    let gating: fn(Tensor<'g>, Tensor<'g>) -> Tensor<'g> =
        match settings.optional("hidden_activation")?.unwrap_or("gelu") {
            "gelu" => |gate, up| gate.gelu_erf() * up,
            "silu" | "swish" => |gate, up| gate.silu() * up,
            other => {
                let complaint = format!("is {other:?}, not gelu or silu");
                return Err(settings.error("hidden_activation", complaint));
            }
        };

    let mut x = model.unbiased_layer_norm("token_embd_norm", model.token_vectors()?)?;
    for layer in model.layers() {
        let is_global = window.is_none() || layer.index().is_multiple_of(period);
        let h = if layer.index() == 0 { x } else { layer.unbiased_layer_norm("attn_norm", x)? };
        x = layer.keep_wanted(x + layer.attention(h, if is_global { global } else { local })?);
        x = x + layer.stacked_feed_forward(layer.unbiased_layer_norm("ffn_norm", x)?, gating)?;
    }
    model.unbiased_layer_norm("output_norm", x)
}
