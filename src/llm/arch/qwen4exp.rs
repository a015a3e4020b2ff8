//! Qwen3.5's layers between gated hyper-connections, which keep several residual streams. Attention
//! is sparse, and one layer adds embeddings of n-grams.

use crate::llm::blocks::{Gate, Norms, Router, Scope, Sections, SelfAttention, swiglu};
use crate::{Pairing, Result, Tensor};

pub(super) fn qwen4exp(model: Scope<'_>) -> Result<Tensor<'_>> {
    let rope = model.grid_rope(Pairing::Halves, Sections::Interleaved)?;
    let (norms, gate) = (Norms::Heads, Some(Gate::WithQueries));
    let attention = SelfAttention { norms, gate, ..SelfAttention::rotary(&rope) };
    let mut streams = model.token_streams()?;
    for layer in model.layers() {
        if layer.has("ple_key.weight") {
            streams = streams + ngram_term(layer, streams, model.ngram_vectors()?)?;
        }
        let (h, normed) = read(layer, "hc_attn", streams)?;
        let mixed = match layer.is_delta_net()? {
            true => layer.gated_delta_net(h, Tensor::sigmoid)?,
            false => layer.attention(
                h,
                SelfAttention { places: layer.sparse_places(h, &rope)?, ..attention },
            )?,
        };
        streams = layer.keep_wanted(streams + spread(layer, "hc_attn", mixed, normed)?);
        let (h, normed) = read(layer, "hc_ffn", streams)?;
        streams =
            streams + spread(layer, "hc_ffn", layer.experts(h, Router::SOFTMAX, swiglu)?, normed)?;
    }
    model.logits(read(model, "output_hc", model.mtp_output(streams))?.0)
}

/// A block's input, which is a gated mean of the normed streams, and those streams end to end.
fn read<'g>(scope: Scope<'g>, name: &str, streams: Tensor<'g>) -> Result<(Tensor<'g>, Tensor<'g>)> {
    let (normed, count) = (scope.stream_norm(&format!("{name}_norm"), streams)?, streams.extent(1));
    let flat = normed.reshape([normed.extent(0), count * normed.extent(2)]);
    let low =
        scope.linear(&format!("{name}_down"), flat, scope.count("hyper_connection.low_rank")?)?;
    let gates = scope.linear(&format!("{name}_up"), (low / count as f32).silu(), flat.extent(1))?;
    Ok(((gates.sigmoid().reshape(normed.shape()) * normed).mean(1).squeeze(1), flat))
}

/// What each stream gets of a block's result.
fn spread<'g>(
    layer: Scope<'g>,
    name: &str,
    y: Tensor<'g>,
    normed: Tensor<'g>,
) -> Result<Tensor<'g>> {
    let count = normed.extent(1) / y.extent(1);
    let logits = layer.linear(&format!("{name}_inject"), normed, count)? / count as f32;
    Ok(y.unsqueeze(1) * (logits.sigmoid() * 2.0).unsqueeze(-1))
}

/// Each stream takes the n-grams' value as far as it agrees with their key.
fn ngram_term<'g>(layer: Scope<'g>, streams: Tensor<'g>, ngrams: Tensor<'g>) -> Result<Tensor<'g>> {
    let (tokens, width) = (streams.extent(0), streams.extent(2));
    let all = streams.extent(1) * width;
    let keys = layer.linear("ple_key", ngrams, all)?.reshape(streams.shape());
    let keys = layer.stream_norm("ple_norm_key", keys)?;
    let agreement =
        (keys * layer.stream_norm("ple_norm_query", streams)?).sum(-1) / (width as f32).sqrt();
    let gates = (agreement.abs().maximum(1e-6).sqrt() * agreement.sign()).sigmoid();
    let values = gates * layer.linear("ple_value", ngrams, width)?.unsqueeze(1);
    let normed = layer.stream_norm("ple_norm_conv", values)?.reshape([tokens, all]);
    let (taps, dilation) = (layer.count("ple.conv_kernel")?, layer.count("ple.ngram_size")?);
    let smoothed = layer.causal_convolution("ple_conv1d", normed, [taps, dilation])?;
    Ok(values + smoothed.silu().reshape(streams.shape()))
}
