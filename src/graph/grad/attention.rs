//! The gradients of attention. Only that of the mask stores the score matrix.

use super::{Backward, widened};
use crate::graph::ir::{Differentiated, Role, Scoring};
use crate::graph::{Checked, Tensor};

pub(super) fn attention<'g>(step: &mut Backward<'_, 'g>, scoring: Scoring) -> Checked<()> {
    let graph = step.graph();
    let statistics = graph.statistics_of(step.id);
    let [shift, total] = statistics.chunk(-1);
    // The shift cancels out of every probability, so it takes no gradient.
    let probability = |score: Tensor<'g>| (score - shift.detach()).exp() / total.select(total, 1.0);
    let mut overlap = (step.dy() * step.output(0)).sum(-1);
    if let Some(&Some(of_statistics)) = step.dy.get(1) {
        overlap = overlap - of_statistics.slice(-1, 1..) * total;
    }

    let statistics = graph.concat(&[statistics, overlap], -1);
    let mut operands = vec![(Role::Upstream, step.dy()), (Role::Statistics, statistics)];
    let roles = step.node.inputs.iter().map(|(role, _)| *role).filter(|role| *role != Role::Sinks);
    operands.extend(roles.map(|role| (role, step.input(role))));
    for of in Differentiated::ALL {
        step.give(of.role(), |_| Ok(graph.attention_gradient(scoring, of, &operands)))?;
    }

    step.give(Role::Sinks, |step| {
        let heads = step.node[Role::Sinks].shape()[0];
        let terms = probability(widened(step.input(Role::Sinks)).unsqueeze(-1)) * overlap;
        Ok(-terms.reshape([terms.shape().elements() / heads, heads]).sum(0).reshape([heads]))
    })?;
    step.give(Role::Mask, |step| of_mask(step, scoring, probability, overlap))
}

fn of_mask<'g>(
    step: &Backward<'_, 'g>,
    scoring: Scoring,
    probability: impl Fn(Tensor<'g>) -> Tensor<'g>,
    overlap: Tensor<'g>,
) -> Checked<Tensor<'g>> {
    let (graph, mask) = (step.graph(), step.input(Role::Mask));
    let [heads, cells] = step.node[Role::Mask].shape().last_axes();
    let slopes: Vec<f32> = (0..heads).map(|h| scoring.slopes.map_or(1.0, |it| it.of(h))).collect();
    let slopes = graph.constant(&slopes, [heads, 1]);

    let scaled = dots(step.input(Role::Query), step.input(Role::Keys))? * scoring.scale.get();
    let capped = scoring.soft_cap.map_or(scaled, |cap| (scaled / cap.get()).tanh() * cap.get());
    let probabilities = probability(capped + slopes * mask);
    let surplus = dots(step.dy(), step.input(Role::Values))? - overlap;
    let mut gradient = mask.equals(f32::NEG_INFINITY).select(0.0, probabilities * surplus * slopes);
    if step.node.has(Role::Ranges) {
        let (ranges, cell) = (step.input(Role::Ranges).unsqueeze(-2), graph.arange(cells));
        let is_in_range = cell.ge(ranges.slice(-1, ..1)) * cell.lt(ranges.slice(-1, 1..));
        gradient = is_in_range.select(gradient, 0.0);
    }
    Ok(gradient)
}

/// `(..., T, H, D)` and `(..., S, G, D)` give `(..., T, H, S)`.
fn dots<'g>(rows: Tensor<'g>, cache: Tensor<'g>) -> Checked<Tensor<'g>> {
    let (shape, [cells, groups, _]) = (rows.checked_shape()?, cache.checked_shape()?.last_axes());
    let ([tokens, heads, depth], batch) = (shape.last_axes(), &shape[..shape.len() - 3]);
    let [rows, cache] =
        [(rows, heads / groups, tokens), (widened(cache), 1, cells)].map(|(x, members, len)| {
            x.transpose(-3, -2).reshape([batch, &[groups, members, len, depth]].concat())
        });
    Ok(rows.linear(cache).reshape([batch, &[heads, tokens, cells]].concat()).transpose(-3, -2))
}
