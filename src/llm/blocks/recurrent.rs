//! Layers that carry a state of fixed size from token to token, instead of a cache that grows.

use super::Scope;
use crate::dtype::DType;
use crate::error::Result;
use crate::graph::Tensor;

/// The extents of a recurrent layer, under the keys that Mamba introduced.
struct Extents {
    heads: usize,
    /// The length of a head's input and output.
    head_len: usize,
    /// The length of the vectors that write to and read from the state.
    key_len: usize,
    /// How many of those vectors there are; heads share them.
    groups: usize,
}

impl<'g> Scope<'g> {
    /// Mamba-2's state space layer: `S = S·exp(Δ·A) + Δ·x ⊗ B`, and `y = S·C + D·x`.
    pub fn state_space(self, x: Tensor<'g>) -> Result<Tensor<'g>> {
        let Extents { heads, head_len, key_len, groups } = self.recurrent_extents()?;
        let (tokens, inner, keys) = (x.extent(0), heads * head_len, groups * key_len);
        self.note_width(2 * (inner + keys));
        let [gate, mixed, delta] =
            self.stacked_linear("ssm_in", x, [inner, inner + 2 * keys, heads])?;
        let mixed = self.causal_convolution(mixed)?.silu();

        // The axes are (token, group, head of the group, value, key).
        let members = heads / groups;
        let per_head = |name| Ok(self.weight(name, [heads, 1])?.reshape([groups, members, 1, 1]));
        let [rate, skip]: [Result<Tensor<'g>>; 2] = ["ssm_a", "ssm_d"].map(per_head);
        let input = mixed.slice(1, ..inner).reshape([tokens, groups, members, head_len, 1]);
        let [writer, reader] = [inner, inner + keys]
            .map(|at| mixed.slice(1, at..at + keys).reshape([tokens, groups, 1, 1, key_len]));
        let delta = (delta + self.weight("ssm_dt.bias", [heads])?).softplus();
        let delta = delta.reshape([tokens, groups, members, 1, 1]);
        let (decay, written) = ((delta * rate?).exp(), delta * input);
        let y = self.scan("ssm_state", &[groups, members, head_len, key_len], |state, now| {
            let state = state * now(decay) + now(written) * now(writer);
            (state, (state * now(reader)).sum(-1))
        });

        let y = (y + input * skip?).reshape([tokens, inner]) * gate.silu();
        let eps = self.settings().positive("attention.layer_norm_rms_epsilon")?;
        let gain = self.weight("ssm_norm.weight", [groups, inner / groups])?;
        let y = y.reshape([tokens, groups, inner / groups]).rms_norm(eps) * gain;
        self.linear("ssm_out", y.reshape([tokens, inner]), self.sizes().width)
    }

    /// The gated delta net: `S` decays, is corrected by `β·(v − S·k) ⊗ k`, and gives `y = S·q`.
    pub fn gated_delta_net(self, x: Tensor<'g>) -> Result<Tensor<'g>> {
        let Extents { heads, head_len, key_len, groups } = self.recurrent_extents()?;
        let (tokens, inner, keys) = (x.extent(0), heads * head_len, groups * key_len);
        self.note_width(2 * (inner + keys));
        let mixed = self.causal_convolution(self.linear("attn_qkv", x, 2 * keys + inner)?)?.silu();

        // The axes are (token, head of the group, group, value, key).
        let members = heads / groups;
        let eps = self.settings().positive("attention.layer_norm_rms_epsilon")?;
        let [query, key] = [0, keys].map(|at| {
            let vectors = mixed.slice(1, at..at + keys).reshape([tokens, 1, groups, 1, key_len]);
            vectors.rms_norm(eps / key_len as f32) / (key_len as f32).sqrt()
        });
        let query = query / (key_len as f32).sqrt();
        let value = mixed.slice(1, 2 * keys..).reshape([tokens, members, groups, head_len, 1]);
        let delta = self.linear("ssm_alpha", x, heads)? + self.weight("ssm_dt.bias", [heads])?;
        let decay = (delta.softplus() * self.weight("ssm_a", [heads])?).exp();
        let [decay, beta] = [decay, self.linear("ssm_beta", x, heads)?.sigmoid()]
            .map(|per_head| per_head.reshape([tokens, members, groups, 1, 1]));
        let y = self.scan("ssm_state", &[members, groups, head_len, key_len], |state, now| {
            let state = state * now(decay);
            let surprise = now(value) - (state * now(key)).sum(-1);
            let state = state + now(beta) * surprise * now(key);
            (state, (state * now(query)).sum(-1))
        });

        let y = self.rms_norm("ssm_norm", y.reshape([tokens, heads, head_len]))?;
        let y = y.reshape([tokens, inner]) * self.linear("attn_gate", x, inner)?.silu();
        self.linear("ssm_out", y, self.sizes().width)
    }

    fn recurrent_extents(self) -> Result<Extents> {
        let settings = self.settings();
        let (inner, heads) =
            (settings.count("ssm.inner_size")?, settings.count("ssm.time_step_rank")?);
        let (key_len, groups) =
            (settings.count("ssm.state_size")?, settings.count("ssm.group_count")?);
        if !inner.is_multiple_of(heads) || !heads.is_multiple_of(groups) {
            let complaint =
                format!("is {heads}, which must divide {inner} and be a multiple of {groups}");
            return Err(settings.error("ssm.time_step_rank", complaint));
        }
        Ok(Extents { heads, head_len: inner / heads, key_len, groups })
    }

    /// Mixes each channel of `(tokens, channels)` with its own last few values.
    fn causal_convolution(self, x: Tensor<'g>) -> Result<Tensor<'g>> {
        let (taps, channels) = (self.settings().count("ssm.conv_kernel")?, x.extent(1));
        let weight = self.weight("ssm_conv1d.weight", [channels, taps])?;
        let y = self.scan("conv_state", &[channels, taps], |window, now| {
            let window = x.graph().concat(&[window, now(x).unsqueeze(-1)], -1).slice(-1, 1..);
            (window, (window * weight).sum(-1).reshape([1, channels]))
        });
        Ok(self.optional_weight("ssm_conv1d.bias", [channels])?.map_or(y, |bias| y + bias))
    }

    /// Unrolls a recurrence over the step's tokens, and joins what they yield.
    ///
    /// `advance` takes the state of a token's sequence, and a function that cuts that token out of
    /// a tensor. It returns the new state and the token's result. A sequence's first token reads
    /// row -1, which is zeros, and padding also writes there, which is nowhere.
    fn scan(
        self,
        name: &str,
        shape: &[usize],
        advance: impl Fn(Tensor<'g>, &dyn Fn(Tensor<'g>) -> Tensor<'g>) -> (Tensor<'g>, Tensor<'g>),
    ) -> Tensor<'g> {
        let builder = self.builder;
        let states = self.state(name, DType::F32, [&[builder.cache.sequences], shape].concat());
        let largest = &mut builder.findings.borrow_mut().largest_recurrent_state;
        *largest = shape.iter().product::<usize>().max(*largest);

        let sources = builder.inputs.positions.gt(0).select(builder.inputs.sequences, -1);
        let results = (0..builder.step.tokens).map(|token| {
            let now = |tensor: Tensor<'g>| tensor.slice(0, token..=token);
            let (state, result) = advance(states.get_rows(now(sources)), &now);
            states.set_rows(now(builder.inputs.sequences), state);
            result
        });
        builder.graph.concat(&results.collect::<Vec<_>>(), 0)
    }
}
