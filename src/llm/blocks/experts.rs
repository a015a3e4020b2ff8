//! Mixtures of experts.

use super::dense::Gating;
use super::scope::Scope;
use crate::{Result, Tensor};

impl<'g> Scope<'g> {
    pub fn has_experts(self) -> Result<bool> {
        Ok(self.settings().optional_count("expert_count")?.is_some())
    }

    /// Sends each token to the experts that the router scores highest, and weights their results
    /// by the softmax of those scores. A softmax over all experts whose largest values are then
    /// made to sum to 1, as some papers put it, is the same thing.
    pub fn experts(self, x: Tensor<'g>, gating: Gating<'g>) -> Result<Tensor<'g>> {
        let (settings, width) = (self.settings(), self.sizes().width);
        let (count, used) = (settings.count("expert_count")?, settings.count("expert_used_count")?);
        if used > count {
            let complaint = format!("is {used}, but there are only {count} experts");
            return Err(settings.error("expert_used_count", complaint));
        }
        let groups = settings.optional_count("expert_group_count")?.unwrap_or(1);
        if groups > 1 && settings.optional_count("expert_group_used_count")? != Some(groups) {
            let complaint = format!("is {groups}, but routing by groups is not supported");
            return Err(settings.error("expert_group_count", complaint));
        }
        let inner = match settings.optional_count("expert_feed_forward_length")? {
            Some(inner) => inner,
            None => settings.count("feed_forward_length")?,
        };
        self.note_width(used * inner.max(width));
        self.builder.findings.borrow_mut().has_experts = true;

        let (scores, ids) = self.linear("ffn_gate_inp", x, count)?.top_k(used);
        let ids = self.without_padding(ids);
        let project = |name: &str, x: Tensor<'g>, outputs: usize| -> Result<Tensor<'g>> {
            let weight = self.weight(&format!("{name}.weight"), [count, outputs, x.extent(-1)])?;
            let bias = self.optional_weight(&format!("{name}.bias"), [count, outputs])?;
            let x = self.builder.hadamard.input(&self.full_name(&format!("{name}.weight")), x)?;
            let y = x.expert_linear(weight, ids);
            let scales = self.weight_scales(name, count)?;
            let y = scales.map_or(y, |scales| y * scales.unsqueeze(-1).get_rows(ids));
            Ok(bias.map_or(y, |bias| y + bias.get_rows(ids)))
        };
        let gate = project("ffn_gate_exps", x.unsqueeze(1), inner)?;
        let up = project("ffn_up_exps", x.unsqueeze(1), inner)?;
        let results = project("ffn_down_exps", gating(gate, up), width)?;
        let mixed = (results * scores.softmax().unsqueeze(-1)).sum(1).reshape(x.shape());

        Ok(match settings.optional_count("expert_shared_feed_forward_length")? {
            Some(inner) => mixed + self.gated("_shexp", x, inner, gating)?,
            None => mixed,
        })
    }

    /// Gives padding tokens the expert -1, which costs nothing.
    fn without_padding(self, ids: Tensor<'g>) -> Tensor<'g> {
        let builder = self.builder;
        if !builder.step.masks_experts {
            return ids;
        }
        let rows = builder.picked_rows().filter(|_| builder.picked.get());
        rows.unwrap_or(builder.inputs.cells).unsqueeze(1).ge(0).select(ids, -1)
    }
}
