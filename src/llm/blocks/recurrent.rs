//! Layers that carry a state of fixed size from token to token, instead of a cache that grows.

use super::scope::{Builder, Scope};
use crate::{DType, Recurrence, Result, Tensor};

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

/// The runs of consecutive tokens that sequences have in a step. There is a place for as many as
/// there could be. Every layer derives the same, so they are computed once.
struct Runs<'g> {
    /// Each token's run, or -1 for padding.
    of_tokens: Tensor<'g>,
    /// Each run's first and last token.
    first: Tensor<'g>,
    last: Tensor<'g>,
    /// The row of the state that each run reads. At the start of a text it is -1, which is zeros.
    sources: Tensor<'g>,
    /// The row that it writes. For an empty run it is -1, which is nowhere.
    targets: Tensor<'g>,
}

impl<'g> Runs<'g> {
    fn new(builder: &Builder<'g>) -> Self {
        let (graph, sequences) = (builder.graph, builder.inputs.sequences);
        let positions = builder.inputs.positions;
        let (tokens, held) = (builder.step.tokens, builder.cache.sequences);
        if tokens == 1 {
            let (zero, sources) = (graph.arange(1), positions.gt(0).select(sequences, -1));
            return Self { of_tokens: zero, first: zero, last: zero, sources, targets: sequences };
        }
        let matches =
            |rows: Tensor<'g>, columns| rows.unsqueeze(-1).equals(columns).cast(DType::F32);
        let count = tokens.min(held);
        let owners = if held <= tokens { graph.arange(held) } else { sequences };
        let of_tokens = matches(sequences, owners).argmax().reshape([tokens]);
        let of_tokens = sequences.lt(0).select(-1, of_tokens);
        let members = matches(graph.arange(count), of_tokens);
        let first = members.argmax().reshape([count]);
        let len = members.sum(-1).cast(DType::I32).reshape([count]);
        let targets = len.gt(0).select(owners, -1);
        let sources = positions.get_rows(first).gt(0).select(targets, -1);
        Self { of_tokens, first, last: first + len - 1, sources, targets }
    }
}

impl<'g> Scope<'g> {
    /// Mamba-2's state space layer: `S = S·exp(Δ·A) + Δ·x ⊗ B`, and `y = S·C + D·x`.
    pub fn state_space(self, x: Tensor<'g>) -> Result<Tensor<'g>> {
        let Extents { heads, head_len, key_len, groups } = self.recurrent_extents()?;
        let (tokens, inner, keys) = (x.extent(0), heads * head_len, groups * key_len);
        self.note_width(2 * (inner + keys));
        let [gate, mixed, delta] =
            self.stacked_linear("ssm_in", x, [inner, inner + 2 * keys, heads])?;
        let mixed = self.ssm_convolution(mixed)?.silu();

        let [rate, skip] = [self.weight("ssm_a", [heads, 1])?, self.weight("ssm_d", [heads, 1])?];
        let input = mixed.slice(1, ..inner).reshape([1, tokens, heads, head_len]);
        let [writer, reader] = [inner, inner + keys]
            .map(|at| mixed.slice(1, at..at + keys).reshape([1, tokens, groups, key_len]));
        let delta = delta + self.weight("ssm_dt.bias", [heads])?;
        let y = self.recur([heads, head_len, key_len], |recurrence| {
            input.ssm_scan(delta, rate, writer, reader, recurrence)
        });

        let y = (y + input * skip).reshape([tokens, inner]) * gate.silu();
        let gain = self.weight("ssm_norm.weight", [groups, inner / groups])?;
        let y = y.reshape([tokens, groups, inner / groups]).rms_norm(self.rms_epsilon()?) * gain;
        self.linear("ssm_out", y.reshape([tokens, inner]), self.sizes().width)
    }

    /// The gated delta net: `S` decays, is corrected by `β·(v − S·k) ⊗ k`, and gives `y = S·q`.
    /// `activation` is that of the gate on the result.
    pub fn gated_delta_net(
        self,
        x: Tensor<'g>,
        activation: fn(Tensor<'g>) -> Tensor<'g>,
    ) -> Result<Tensor<'g>> {
        let Extents { heads, head_len, key_len, groups } = self.recurrent_extents()?;
        let (tokens, inner, keys) = (x.extent(0), heads * head_len, groups * key_len);
        self.note_width(2 * (inner + keys));
        let [mixed, gate] = self.delta_net_inputs(x, [keys, inner], groups)?;
        let mixed = self.ssm_convolution(mixed)?.silu();

        // Qwen3-Next has the heads that share a key side by side, and one matrix for both rates.
        let is_grouped = self.has("ssm_ba.weight");
        let [beta, delta] = if is_grouped {
            let both = self.linear("ssm_ba", x, 2 * heads)?;
            let both = both.reshape([tokens, groups, 2, heads / groups]);
            [0, 1].map(|at| both.slice(2, at..=at).reshape([tokens, heads]))
        } else {
            [self.linear("ssm_beta", x, heads)?, self.linear("ssm_alpha", x, heads)?]
        };
        let (eps, copies) = (self.rms_epsilon()?, if is_grouped { heads / groups } else { 1 });
        let scale = (key_len as f32).sqrt().recip();
        let [query, key] = [0, keys].map(|at| {
            let vectors = mixed.slice(1, at..at + keys).reshape([tokens, groups, 1, key_len]);
            let vectors = vectors.broadcast_to([tokens, groups, copies, key_len]);
            vectors.reshape([1, tokens, groups * copies, key_len]).rms_norm(eps / key_len as f32)
                * scale
        });
        let value = mixed.slice(1, 2 * keys..).reshape([1, tokens, heads, head_len]);
        let delta = delta + self.weight("ssm_dt.bias", [heads])?;
        let log_decay = delta.softplus() * self.weight("ssm_a", [heads])?;
        let log_decay = log_decay.reshape([1, tokens, heads, 1]);
        let beta = beta.sigmoid();
        let y = self.recur([heads, head_len, key_len], |recurrence| {
            query.gated_delta_net(key, value, log_decay, beta, scale, recurrence)
        });

        let y = self.rms_norm("ssm_norm", y.reshape([tokens, heads, head_len]))?;
        let y = y.reshape([tokens, inner]) * activation(gate);
        let hadamard = &self.builder.hadamard;
        let y = match hadamard.groups_heads && hadamard.rotates(&self.full_name("ssm_out.weight")) {
            true => y.reshape([tokens, heads / groups, groups, head_len]).transpose(1, 2),
            false => y,
        };
        self.linear("ssm_out", y.reshape([tokens, inner]), self.sizes().width)
    }

    /// Whether this layer of a hybrid is a delta net. By default, all but every fourth are.
    pub fn is_delta_net(self) -> Result<bool> {
        let period = self.optional_count("full_attention_interval")?.unwrap_or(4);
        Ok(!self.is_mtp()
            && self.flag("attention.recurrent_layers")?.unwrap_or(!self.ends_group_of(period)))
    }

    /// The queries, keys and values side by side, and the gate on the result.
    fn delta_net_inputs(
        self,
        x: Tensor<'g>,
        [keys, inner]: [usize; 2],
        groups: usize,
    ) -> Result<[Tensor<'g>; 2]> {
        if self.has("attn_qkv.weight") || !self.has("ssm_in.weight") {
            self.pass_over("ssm_in");
            return Ok([
                self.linear("attn_qkv", x, 2 * keys + inner)?,
                self.linear("attn_gate", x, inner)?,
            ]);
        }
        // The first Qwen3-Next files have one matrix, with all four for each group in turn.
        let (tokens, total) = (x.extent(0), 2 * (keys + inner));
        let all = self.linear("ssm_in", x, total)?.reshape([tokens, groups, total / groups]);
        let mut end = 0;
        let [query, key, value, gate] = [keys, keys, inner, inner].map(|len| {
            end += len / groups;
            all.slice(2, end - len / groups..end).reshape([tokens, len])
        });
        Ok([x.graph().concat(&[query, key, value], 1), gate])
    }

    /// LFM2's block: a convolution of a few taps, between two gates.
    pub fn short_convolution(self, x: Tensor<'g>) -> Result<Tensor<'g>> {
        let (width, taps) = (self.sizes().width, self.count("shortconv.l_cache")?);
        let [before, after, values] = self.stacked_linear("shortconv.in_proj", x, [width; 3])?;
        let mixed = self.causal_convolution("shortconv.conv", before * values, [taps, 1])?;
        self.linear("shortconv.out_proj", mixed * after, width)
    }

    fn ssm_convolution(self, x: Tensor<'g>) -> Result<Tensor<'g>> {
        self.causal_convolution("ssm_conv1d", x, [self.count("ssm.conv_kernel")?, 1])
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
    pub fn causal_convolution(
        self,
        name: &str,
        x: Tensor<'g>,
        [taps, dilation]: [usize; 2],
    ) -> Result<Tensor<'g>> {
        let channels = x.extent(1);
        let weight = self.weight(&format!("{name}.weight"), [channels, taps])?;
        let earlier = self.earlier_rows(&format!("{name}_state"), x, (taps - 1) * dilation);
        let weight = weight.transpose(0, 1);
        let y = (earlier.slice_by(1, .., dilation) * weight.slice(0, ..taps - 1)).sum(1);
        let y = y.reshape(x.shape()) + x * weight.slice(0, taps - 1..);
        Ok(self.optional_weight(&format!("{name}.bias"), [channels])?.map_or(y, |bias| y + bias))
    }

    /// `(tokens, count, channels)`: the rows of `x` before each token's, with zeros before a text.
    pub(super) fn earlier_rows(self, state: &str, x: Tensor<'g>, count: usize) -> Tensor<'g> {
        let taps = count + 1;
        let (graph, runs, channels) = (x.graph(), Runs::new(self.builder), x.extent(1));
        self.note_width(taps * channels);
        let states = self.recurrent_state(state, &[taps, channels]);

        if x.extent(0) == 1 {
            let earlier = states.get_rows(runs.sources).slice(1, 1..);
            states.set_rows(runs.targets, graph.concat(&[earlier, x.unsqueeze(1)], 1));
            return earlier;
        }

        // A token's window reaches back through its own run, and then into that run's history.
        let kept_rows = runs.sources.extent(0) * taps;
        let history = states.get_rows(runs.sources).reshape([kept_rows, channels]);
        let run = runs.of_tokens.unsqueeze(-1);
        let place =
            graph.arange(x.extent(0)).unsqueeze(-1) + graph.arange(taps) - (taps as i32 - 1);
        let in_run = place - runs.first.get_rows(run);
        let rows = in_run.ge(0).select(place + kept_rows as i32, (run + 1) * taps as i32 + in_run);
        let windows = graph.concat(&[history, x], 0).get_rows(rows);
        states.set_rows(runs.targets, windows.get_rows(runs.last));
        windows.slice(1, ..count)
    }

    /// Gives `op` the states of the step's sequences, and keeps those that it returns.
    fn recur(
        self,
        shape: [usize; 3],
        op: impl FnOnce(Recurrence<'g>) -> (Tensor<'g>, Tensor<'g>),
    ) -> Tensor<'g> {
        let (runs, states) = (Runs::new(self.builder), self.recurrent_state("ssm_state", &shape));
        let recurrence = Recurrence::new(states.get_rows(runs.sources));
        let is_single = self.builder.step.tokens == 1;
        let (y, new) =
            op(if is_single { recurrence } else { recurrence.sequences(runs.of_tokens) });
        states.set_rows(runs.targets, new);
        y
    }

    /// A tensor of this shape for each sequence and each snapshot.
    fn recurrent_state(self, name: &str, shape: &[usize]) -> Tensor<'g> {
        let rows = self.builder.cache.sequences + self.builder.cache.snapshots;
        let states = self.state(name, DType::F32, [&[rows], shape].concat());
        let findings = &mut *self.builder.findings.borrow_mut();
        findings.recurrent_states.insert(self.full_name(name));
        let largest = &mut findings.largest_recurrent_state;
        *largest = shape.iter().product::<usize>().max(*largest);
        states
    }
}
