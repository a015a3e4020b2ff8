//! Mixtures of experts.

use super::dense::{Gating, swiglu};
use super::router::{Choice, Router};
use super::scope::Scope;
use crate::{Result, Tensor};

impl<'g> Scope<'g> {
    pub fn has_experts(self) -> bool {
        self.has("ffn_gate_inp.weight")
    }

    /// A SwiGLU network, or a mixture of them if this layer has one.
    pub fn dense_or_experts(self, x: Tensor<'g>, router: Router) -> Result<Tensor<'g>> {
        match self.has_experts() {
            true => self.experts(x, router, swiglu),
            false => self.gated_feed_forward(x, swiglu),
        }
    }

    /// The weighted sum of each token's experts, and the shared one if there is one.
    pub fn experts(
        self,
        x: Tensor<'g>,
        router: Router,
        gating: impl Gating<'g>,
    ) -> Result<Tensor<'g>> {
        // It comes first, so that it runs beside the router and is added by the experts' product.
        let shared = self.shared_expert(x, gating)?;
        let mixed = self.chosen_experts(x, self.route(x, router)?, gating)?;
        Ok(shared.map_or(mixed, |shared| mixed + shared))
    }

    pub fn chosen_experts(
        self,
        x: Tensor<'g>,
        choice: Choice<'g>,
        gating: impl Gating<'g>,
    ) -> Result<Tensor<'g>> {
        Ok(choice.mix(self.gated_experts(x.unsqueeze(1), choice.ids, gating)?))
    }

    /// Each chosen expert's result, for an input `(tokens, 1 or experts used, width)`.
    pub fn gated_experts(
        self,
        x: Tensor<'g>,
        ids: Tensor<'g>,
        gating: impl Gating<'g>,
    ) -> Result<Tensor<'g>> {
        let inner = self.expert_len()?;
        let [gate, up] = if self.has("ffn_gate_up_exps.weight") {
            self.expert_linear("ffn_gate_up_exps", x, ids, [inner; 2])?
        } else {
            let [gate] = self.expert_linear("ffn_gate_exps", x, ids, [inner])?;
            let [up] = self.expert_linear("ffn_up_exps", x, ids, [inner])?;
            [gate, up]
        };
        let [results] =
            self.expert_linear("ffn_down_exps", gating(gate, up), ids, [x.extent(-1)])?;
        Ok(results)
    }

    /// The weighted sum of experts that have no gate matrix.
    pub fn ungated_experts(
        self,
        x: Tensor<'g>,
        choice: Choice<'g>,
        activation: fn(Tensor<'g>) -> Tensor<'g>,
    ) -> Result<Tensor<'g>> {
        let (ids, inner) = (choice.ids, self.expert_len()?);
        let [up] = self.expert_linear("ffn_up_exps", x.unsqueeze(1), ids, [inner])?;
        let [results] = self.expert_linear("ffn_down_exps", activation(up), ids, [x.extent(-1)])?;
        Ok(choice.mix(results))
    }

    /// The expert that every token goes to, which a sigmoid may gate.
    pub fn shared_expert(
        self,
        x: Tensor<'g>,
        gating: impl Gating<'g>,
    ) -> Result<Option<Tensor<'g>>> {
        let several = self.optional_count("expert_shared_count")?;
        let inner = match self.optional_count("expert_shared_feed_forward_length")? {
            Some(inner) => inner,
            None if self.has("ffn_up_shexp.weight") || several.is_some() => {
                several.unwrap_or(1) * self.expert_len()?
            }
            None => return Ok(None),
        };
        let y = self.gated("_shexp", x, inner, gating)?;
        Ok(Some(match self.has("ffn_gate_inp_shexp.weight") {
            true => y * self.linear("ffn_gate_inp_shexp", x, 1)?.sigmoid(),
            false => y,
        }))
    }

    fn expert_len(self) -> Result<usize> {
        let own = self.optional_count("expert_feed_forward_length")?;
        own.map_or_else(|| self.count("feed_forward_length"), Ok)
    }

    /// [`stacked_linear`](Self::stacked_linear) with the matrices of the experts `ids`.
    fn expert_linear<const N: usize>(
        self,
        name: &str,
        x: Tensor<'g>,
        ids: Tensor<'g>,
        outputs: [usize; N],
    ) -> Result<[Tensor<'g>; N]> {
        let (count, total) = (self.count("expert_count")?, outputs.iter().sum());
        let weight = self.weight(&format!("{name}.weight"), [count, total, x.extent(-1)])?;
        let bias = self.optional_weight(&format!("{name}.bias"), [count, total])?;
        let scales = self.weight_scales(name, count)?;
        let x = self.builder.hadamard.input(&self.full_name(&format!("{name}.weight")), x)?;
        self.note_width(ids.extent(1) * outputs[0]);
        self.builder.findings.borrow_mut().has_experts = true;
        let mut end = 0;
        Ok(outputs.map(|len| {
            end += len;
            let y = x.expert_linear(weight.slice(1, end - len..end), ids);
            let y = scales.map_or(y, |scales| y * scales.unsqueeze(-1).get_rows(ids));
            bias.map_or(y, |bias| y + bias.slice(1, end - len..end).get_rows(ids))
        }))
    }
}

impl<'g> Choice<'g> {
    fn mix(self, results: Tensor<'g>) -> Tensor<'g> {
        (results * self.weights.unsqueeze(-1)).sum(1).squeeze(1)
    }
}
