//! DeepSeek-V4: compressed attention and experts, between hyper-connections whose mixing of the
//! residual streams is doubly stochastic.

use crate::llm::blocks::Scope;
use crate::{Pairing, Result, Tensor};

pub(super) fn deepseek4(model: Scope<'_>) -> Result<Tensor<'_>> {
    let plain = model.unscaled_window_rope_at(Pairing::Adjacent, model.rope_base()?)?;
    let base = model.settings().positive("attention.compress_rope_freq_base")?;
    let stretched = model.rope_at(Pairing::Adjacent, base)?;
    let mut streams = model.token_streams()?;
    for layer in model.layers() {
        streams = layer.keep_wanted(connect(layer, "hc_attn", streams, |x| {
            layer.compressed_attention(layer.rms_norm("attn_norm", x)?, [&plain, &stretched])
        })?);
        streams =
            connect(layer, "hc_ffn", streams, |x| experts(layer, layer.rms_norm("ffn_norm", x)?))?;
    }
    let streams = model.mtp_output(streams);
    let [reads] = mixing_logits(model, "output_hc", streams, [streams.extent(1)])?;
    model.logits(model.rms_norm("output_norm", read(model, streams, reads)?)?)
}

/// Runs `block` on a blend of the streams, mixes them, and adds a share of its result to each.
fn connect<'g>(
    layer: Scope<'g>,
    name: &str,
    streams: Tensor<'g>,
    block: impl FnOnce(Tensor<'g>) -> Result<Tensor<'g>>,
) -> Result<Tensor<'g>> {
    let (tokens, count) = (streams.extent(0), streams.extent(1));
    let [reads, writes, mixes] =
        mixing_logits(layer, name, streams, [count, count, count * count])?;
    let iterations = layer.count("hyper_connection.sinkhorn_iterations")?;
    let mixes = mixes.reshape([tokens, count, count]).sinkhorn(iterations, epsilon(layer)?);
    let mixed = (mixes.unsqueeze(-1) * streams.unsqueeze(2)).sum(1).squeeze(1);
    let y = block(read(layer, streams, reads)?)?;
    Ok(mixed + y.unsqueeze(1) * (writes.sigmoid() * 2.0).unsqueeze(-1))
}

fn mixing_logits<'g, const N: usize>(
    scope: Scope<'g>,
    name: &str,
    streams: Tensor<'g>,
    lens: [usize; N],
) -> Result<[Tensor<'g>; N]> {
    let flat = streams.reshape([streams.extent(0), streams.extent(1) * streams.extent(2)]);
    let total = lens.iter().sum();
    let logits = scope.linear(&format!("{name}_fn"), scope.plain_rms_norm(flat)?, total)?;
    let scales = scope.weight(&format!("{name}_scale.weight"), [N])?;
    let biases = scope.weight(&format!("{name}_base.weight"), [total])?;
    Ok(std::array::from_fn(|part| {
        let start: usize = lens[..part].iter().sum();
        let own = |x: Tensor<'g>| x.slice(-1, start..start + lens[part]);
        own(logits) * scales.slice(0, part..=part) + own(biases)
    }))
}

fn read<'g>(scope: Scope<'g>, streams: Tensor<'g>, logits: Tensor<'g>) -> Result<Tensor<'g>> {
    Ok((streams * (logits.sigmoid() + epsilon(scope)?).unsqueeze(-1)).sum(1).squeeze(1))
}

fn epsilon(scope: Scope<'_>) -> Result<f32> {
    scope.settings().positive("hyper_connection.epsilon")
}

fn experts<'g>(layer: Scope<'g>, x: Tensor<'g>) -> Result<Tensor<'g>> {
    let clamped = |key| {
        let limit = layer.settings().number_of_layer(key, layer.index())?.unwrap_or(f32::MAX);
        Ok::<_, crate::Error>(move |gate: Tensor<'g>, up: Tensor<'g>| {
            gate.minimum(limit).silu() * up.clamp(-limit, limit)
        })
    };
    // This bias is for the tokens of images, for which there is no projector.
    layer.pass_over("exp_probs_b_vl");
    let choice = layer.route(x, layer.router()?)?;
    let mixed = layer.chosen_experts(x, choice, clamped("swiglu_clamp_exp")?)?;
    let shared = layer.shared_expert(x, clamped("swiglu_clamp_shexp")?)?;
    Ok(shared.map_or(mixed, |shared| mixed + shared))
}
