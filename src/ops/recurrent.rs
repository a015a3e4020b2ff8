//! State space layers and linear attention: cases of one recurrence.
//!
//! Decays are computed in `F32`, since in a narrower type one near 1 would become 1.

use crate::dtype::DType;
use crate::graph::{Checked, Recurrence, Tensor, Update, require};

/// Runs a recurrence whose state has a row for each key element, where ours has a column.
fn run_transposed<'g>(
    mut recurrence: Recurrence<'g>,
    update: &Update<'g>,
) -> Checked<(Tensor<'g>, Tensor<'g>)> {
    update.values.dims::<4>("the values")?;
    recurrence.start = recurrence.start.transpose(-1, -2);
    let (results, states) = recurrence.run(update)?;
    Ok((results, states.transpose(-1, -2)))
}

impl<'g> Tensor<'g> {
    /// Mamba's selective scan of `x (B, T, H, P)`, with a state `(B, H, P, N)`. For each token,
    /// `S = S diag(exp(Δ a)) + Δ x bᵀ` with `Δ = softplus(dt)`, and the result is `S c`.
    ///
    /// `dt` is `(B, T, H)`, and `a` is `(H, N)`, or `(H, 1)` as in Mamba-2. `b` and `c` are
    /// `(B, T, G, N)`, and each group serves `H / G` consecutive heads.
    #[track_caller]
    pub fn ssm_scan(
        self,
        dt: Self,
        a: Self,
        b: Self,
        c: Self,
        recurrence: Recurrence<'g>,
    ) -> (Self, Self) {
        self.graph().composite("ssm_scan", || {
            let ([batch, tokens, heads, _], [.., groups, _]) = (self.dims("x")?, b.dims::<4>("b")?);
            require!(
                groups > 0 && heads.is_multiple_of(groups),
                "{groups} groups do not divide {heads} heads"
            );
            a.dims::<2>("a")?;
            let grouped =
                |x: Self| x.reshape([batch, tokens, groups, heads / groups, x.extent(-1)]);
            let delta =
                dt.to(DType::F32).softplus().broadcast_to([batch, tokens, heads]).unsqueeze(-1);
            let (written, decay) = (grouped(delta * self), grouped((delta * a).exp()));
            recurrence.run(&Update::new(c.unsqueeze(-2), b.unsqueeze(-2), written, decay))
        })
    }

    /// RWKV-6's time mixing of receptances `r`, with a state `(B, H, Dk, Dv)`. For each token the
    /// result is `rᵀ (S + diag(bonus) k vᵀ)`, and then `S = diag(decay) S + k vᵀ`.
    ///
    /// `values` is `(B, T, H, Dv)`, `bonus` is `(H, Dk)`, and the others are `(B, T, H, Dk)`.
    #[track_caller]
    pub fn rwkv_wkv6(
        self,
        keys: Self,
        values: Self,
        decay: Self,
        bonus: Self,
        recurrence: Recurrence<'g>,
    ) -> (Self, Self) {
        self.graph().composite("rwkv_wkv6", || {
            bonus.dims::<2>("the bonus")?;
            let own_weight = (self.to(DType::F32) * bonus * keys).sum(-1);
            let update = Update { reads_first: true, ..Update::new(self, keys, values, decay) };
            let (results, states) = run_transposed(recurrence, &update)?;
            Ok((results + own_weight * values, states))
        })
    }

    /// RWKV-7's time mixing of receptances `r`, with a state `(B, H, Dv, Dk)`. For each token,
    /// `S = S diag(decay) + (S a) bᵀ + v kᵀ`, and the result is `S r`.
    ///
    /// `values` is `(B, T, H, Dv)`, and the others are `(B, T, H, Dk)`.
    #[track_caller]
    pub fn rwkv_wkv7(
        self,
        keys: Self,
        values: Self,
        decay: Self,
        a: Self,
        b: Self,
        recurrence: Recurrence<'g>,
    ) -> (Self, Self) {
        self.graph().composite("rwkv_wkv7", || {
            values.dims::<4>("the values")?;
            let plain = Update::new(self, keys, values, decay);
            recurrence.run(&Update { feedback_query: Some(a), feedback_key: Some(b), ..plain })
        })
    }

    /// Gated linear attention of queries `q`, with a state `(B, H, Dk, Dv)`. For each token,
    /// `S = diag(gate) S + k vᵀ`, and the result is `scale × qᵀ S`.
    ///
    /// `values` is `(B, T, H, Dv)`, and the others are `(B, T, H, Dk)`.
    #[track_caller]
    pub fn gated_linear_attn(
        self,
        keys: Self,
        values: Self,
        gate: Self,
        scale: f32,
        recurrence: Recurrence<'g>,
    ) -> (Self, Self) {
        self.graph().composite("gated_linear_attn", || {
            let (results, states) =
                run_transposed(recurrence, &Update::new(self, keys, values, gate))?;
            Ok((results * scale, states))
        })
    }

    /// The gated delta net of queries `q`, with a state `(B, H, Dv, Dk)`. For each token,
    /// `S = S diag(exp(log_decay))`, then `S += beta (v - S k) kᵀ`, giving `scale × S q`.
    ///
    /// Queries and keys are `(B, T, G, Dk)`, and head `h` reads group `h mod G`. `values` is
    /// `(B, T, H, Dv)`, `log_decay` is `(B, T, H, 1 or Dk)`, and `beta` is `(B, T, H)`. ggml's
    /// `scale` is `1 / sqrt(Dk)`.
    #[track_caller]
    pub fn gated_delta_net(
        self,
        keys: Self,
        values: Self,
        log_decay: Self,
        beta: Self,
        scale: f32,
        recurrence: Recurrence<'g>,
    ) -> (Self, Self) {
        self.graph().composite("gated_delta_net", || {
            let [batch, tokens, heads, _] = values.dims("the values")?;
            let [.., groups, _] = keys.dims::<4>("the keys")?;
            require!(
                groups > 0 && heads.is_multiple_of(groups),
                "{groups} groups do not divide {heads} heads"
            );
            let [.., decay_len] = log_decay.dims::<4>("the log decay")?;
            let grouped = |x: Self, len: usize| {
                let x = x.broadcast_to([batch, tokens, heads, len]);
                x.reshape([batch, tokens, heads / groups, groups, len])
            };
            let (query, keys) = (self.unsqueeze(-3), keys.unsqueeze(-3));
            let decay = grouped(log_decay.to(DType::F32).exp(), decay_len);
            let beta = grouped(beta.to(DType::F32).unsqueeze(-1), 1);
            let plain = Update::new(query, keys, beta * grouped(values, values.extent(-1)), decay);
            let update = Update { feedback_query: Some(-(beta * keys * decay)), ..plain };
            let (results, states) = recurrence.run(&update)?;
            Ok((results * scale, states))
        })
    }
}
