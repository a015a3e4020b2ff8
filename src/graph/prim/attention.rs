//! Scaled dot-product attention.

use super::attention_gradient::{AttentionGradient, Differentiated};
use super::cut::{Cut, Cutter, Join};
use super::operands::{Kind, Operands};
use super::primitive::{Fusion, Primitive, Results};
use super::scoring::{self, Scoring};
use crate::dtype::DType;
use crate::graph::grad::{Backward, widened};
use crate::graph::ir::{Operand, Role, Value, ValueType};
use crate::graph::{Checked, Tensor, require};

/// `Query (..., T, H, D)`, `Keys (..., S, G, D)` and `Values (..., S, G, Dv)` give
/// `(..., T, H, Dv)`; head `h` reads group `h / (H / G)`. Query `t` sees the keys
/// `Ranges[..., t, 0]..Ranges[..., t, 1]` whose `Mask (..., T, H, S)` is not `-inf`, and never
/// touches others; with none it gives zeros. `Sinks (H)` are scores that have no value. With
/// `statistics`, output 1 is `(..., T, H, 2)`: a finite shift near each row's largest score, and
/// the sum of `exp(score - shift)`. One logarithm would lose the sum beside a shift of -1e9.
///
/// With `Pages (V)`, the keys and values are pools `(P, L, G, _)` and `S` is `V × L`. Key `c` is
/// cell `c % L` of page `Pages[c / L]`, and is hidden if the pool has no such page.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Attention {
    pub scoring: Scoring,
    pub statistics: bool,
    /// The longest range that is expected. Only estimates of the work depend on it.
    pub max_keys: Option<usize>,
}

impl Primitive for Attention {
    fn name(&self) -> &'static str {
        "attention"
    }

    fn results(&self, operands: &mut Operands<'_>) -> Checked<Results> {
        let shape = self.scoring.take_operands(operands)?;
        operands.optional(Role::Sinks, Kind::Floats, &shape.last_axes::<2>()[..1])?;
        if !self.statistics {
            operands.allow_empty();
        }
        let statistics = self.statistics.then(|| shape.with_row_len(2));
        Ok([shape]
            .into_iter()
            .chain(statistics)
            .map(|shape| ValueType::new(DType::F32, shape))
            .collect())
    }

    fn cuts(&self, node: Cutter<'_>) -> Vec<Cut> {
        scoring::cuts(node, Join::Apart, Join::Softmax)
    }

    fn fusion(&self) -> Fusion {
        Fusion::Epilogue
    }

    fn gradient<'g>(&self, step: &mut Backward<'_, 'g>) -> Checked<()> {
        let at = step.node.location;
        require!(!step.node.has(Role::Pages), "attention over pages at {at} has no gradient");
        let scoring = self.scoring;
        let graph = step.graph();
        let statistics = self.statistics(step);
        let [shift, total] = statistics.chunk(-1);
        // The shift cancels out of every probability, so it takes no gradient.
        let probability =
            |score: Tensor<'g>| (score - shift.detach()).exp() / total.select(total, 1.0);
        let mut overlap = (step.dy() * step.output(0)).sum(-1);
        if let Some(&Some(of_statistics)) = step.dy.get(1) {
            overlap = overlap - of_statistics.slice(-1, 1..) * total;
        }

        let statistics = graph.concat(&[statistics, overlap], -1);
        let mut operands = vec![(Role::Upstream, step.dy()), (Role::Statistics, statistics)];
        let roles =
            step.node.inputs.iter().map(|(role, _)| *role).filter(|role| *role != Role::Sinks);
        operands.extend(roles.map(|role| (role, step.input(role))));
        for of in Differentiated::ALL {
            let add =
                |at| graph.add(AttentionGradient { scoring, of }, graph.operands(&operands)?, at);
            step.give(of.role(), |_| Ok(graph.build("attention_gradient", add)))?;
        }

        step.give(Role::Sinks, |step| {
            let heads = step.node[Role::Sinks].shape()[0];
            let terms = probability(widened(step.input(Role::Sinks)).unsqueeze(-1)) * overlap;
            Ok(-terms.reshape([terms.shape().elements() / heads, heads]).sum(0).reshape([heads]))
        })?;
        step.give(Role::Mask, |step| of_mask(step, scoring, probability, overlap))
    }
}

impl Attention {
    /// Output 1 of the node, which is given one if it has none yet.
    fn statistics<'g>(self, step: &Backward<'_, 'g>) -> Tensor<'g> {
        step.graph().build("attention", |_| {
            let ir = &mut step.graph().builder.borrow_mut().ir;
            let mut node = ir[step.id].clone();
            node.op = Self { statistics: true, ..self }.into();
            node.outputs = node.op.infer(&node.inputs, None)?;
            let statistics = Operand::whole(Value { node: step.id, output: 1 }, &node.outputs[1]);
            ir.replace(step.id, node);
            Ok(statistics)
        })
    }
}

/// Only this gradient stores the score matrix.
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
