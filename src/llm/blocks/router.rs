//! Choosing each token's experts, and their weights.

use super::scope::Scope;
use crate::{DType, Result, Tensor};

/// The function that turns a router's logits into scores.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::llm) enum Scoring {
    Softmax,
    Sigmoid,
    SqrtSoftplus,
}

/// The ways in which architectures' routers differ. The file adds groups and a selection bias.
#[derive(Clone, Copy)]
pub(in crate::llm) struct Router {
    pub scoring: Scoring,
    /// Whether the scores of a token's experts are made to sum to 1.
    pub normalizes: bool,
    /// A factor on the weights, after that.
    pub scale: f32,
}

impl Router {
    /// Mixtral's, and that of most models since.
    pub const SOFTMAX: Self = Self { scoring: Scoring::Softmax, normalizes: true, scale: 1.0 };
}

/// `(tokens, experts used)` each.
#[derive(Clone, Copy)]
pub(in crate::llm) struct Choice<'g> {
    pub ids: Tensor<'g>,
    pub weights: Tensor<'g>,
}

/// It counts when experts are chosen, and not in their weights.
const SELECTION_BIAS: &str = "exp_probs_b.bias";
/// The experts of each token of the vocabulary, in a layer that does not choose them.
const FIXED_EXPERTS: &str = "ffn_gate_tid2eid.weight";

impl<'g> Scope<'g> {
    /// The router that the file describes. If it names no function, a selection bias tells:
    /// that came with the sigmoid, in DeepSeek-V3.
    pub fn router(self) -> Result<Router> {
        const KEY: &str = "expert_gating_func";
        let settings = self.settings();
        let scoring = match settings.optional_count(KEY)? {
            None if self.has(SELECTION_BIAS) => Scoring::Sigmoid,
            None | Some(1) => Scoring::Softmax,
            Some(2) => Scoring::Sigmoid,
            Some(4) => Scoring::SqrtSoftplus,
            Some(other) => return Err(settings.error(KEY, format!("is {other}, not 1, 2 or 4"))),
        };
        Ok(Router {
            scoring,
            normalizes: settings.optional("expert_weights_norm")?.unwrap_or(false),
            scale: settings.optional_positive("expert_weights_scale")?.unwrap_or(1.0),
        })
    }

    pub fn route(self, x: Tensor<'g>, router: Router) -> Result<Choice<'g>> {
        self.choose(self.linear("ffn_gate_inp", x, self.count("expert_count")?)?, router)
    }

    /// The experts with the highest scores, from the router's `(tokens, experts)` logits.
    pub fn choose(self, logits: Tensor<'g>, router: Router) -> Result<Choice<'g>> {
        let (count, used) = (self.count("expert_count")?, self.count("expert_used_count")?);
        if used > count {
            let complaint = format!("is {used}, but there are only {count} experts");
            return Err(self.settings().error("expert_used_count", complaint));
        }
        let scores = match router.scoring {
            Scoring::Softmax => logits.softmax(),
            Scoring::Sigmoid => logits.sigmoid(),
            Scoring::SqrtSoftplus => logits.softplus().sqrt(),
        };
        let normalized = |weights: Tensor<'g>| match router.normalizes {
            true => weights / weights.sum(-1).maximum(1e-20),
            false => weights,
        };
        let biased = self.optional_weight(SELECTION_BIAS, [count])?.map(|bias| scores + bias);
        let grouped = self.in_best_groups(biased.unwrap_or(scores), used, router.scoring)?;
        let (weights, ids) = match grouped.or(biased) {
            _ if self.has(FIXED_EXPERTS) => {
                let table = self.ids(FIXED_EXPERTS, [self.vocabulary(), used])?;
                // A step does not check its indices.
                let ids = table.get_rows(self.wanted(self.builder.inputs.tokens));
                let ids = ids.maximum(0).minimum(count as i32 - 1);
                (normalized(scores.gather(-1, ids)), ids)
            }
            Some(ranks) => {
                let (_, ids) = ranks.top_k(used);
                (normalized(scores.gather(-1, ids)), ids)
            }
            // The softmax of the best logits alone is the same, and cheaper.
            None if router.scoring == Scoring::Softmax && router.normalizes => {
                let (best, ids) = logits.top_k(used);
                (best.softmax(), ids)
            }
            None => {
                let (best, ids) = scores.top_k(used);
                (normalized(best), ids)
            }
        };
        let weights = if router.scale == 1.0 { weights } else { weights * router.scale };
        Ok(Choice { ids: self.without_padding(ids), weights })
    }

    /// If a token may use only some groups of experts: its scores, with `-inf` for the others.
    /// A group counts as its best expert under a softmax (DeepSeek-V2), and else as its best two.
    fn in_best_groups(
        self,
        scores: Tensor<'g>,
        used: usize,
        scoring: Scoring,
    ) -> Result<Option<Tensor<'g>>> {
        let groups = self.optional_count("expert_group_count")?.unwrap_or(1);
        let kept = self.optional_count("expert_group_used_count")?.unwrap_or(0);
        if groups == 1 || kept == groups {
            return Ok(None);
        }
        let (tokens, count) = (scores.extent(0), scores.extent(1));
        let len = count / groups;
        if !count.is_multiple_of(groups) || kept > groups || kept * len < used {
            let complaint = format!(
                "is {groups}, but {kept} of so many equal groups must hold {used} of {count} experts"
            );
            return Err(self.settings().error("expert_group_count", complaint));
        }
        let grouped = scores.reshape([tokens, groups, len]);
        let leaders = if scoring == Scoring::Softmax { 1 } else { len.min(2) };
        let (_, best) = grouped.top_k(leaders).0.sum(-1).reshape([tokens, groups]).top_k(kept);
        let matches = best.unsqueeze(1).equals(scores.graph().arange(groups).unsqueeze(1));
        let is_kept = matches.cast(DType::F32).sum(-1).gt(0.0);
        Ok(Some(is_kept.select(grouped, f32::NEG_INFINITY).reshape(scores.shape())))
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
