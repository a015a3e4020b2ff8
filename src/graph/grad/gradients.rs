//! Walks from a loss back to the variables.

use std::collections::HashMap;

use super::backward::{Backward, Forward, carriers, outputs};
use super::view::{self, Share};
use crate::graph::ir::{NodeId, Operand, Value};
use crate::graph::{Checked, Graph, Tensor, require};

impl Graph {
    /// The `F32` gradient of `loss`, which has one element, with respect to each variable.
    ///
    /// This adds the backward pass to the graph, as far as it lies between the variables and the
    /// loss. Gradients are ordinary tensors: they can be outputs, update state, or be part of
    /// another loss.
    ///
    /// - A variable is any float tensor: an input, a weight, state or an intermediate. The gradient
    ///   of a view is that of the elements which it shows, through whichever view they were read.
    /// - Of a state tensor, the variable is the newest version that the loss depends on. Gradients
    ///   flow through writes, and a later write does not change what the backward pass reads.
    /// - Kinks follow PyTorch. Comparisons and `floor` have a zero gradient; `round_even` and casts
    ///   between float types pass it on.
    ///
    /// It is a building error if the loss does not depend on a variable, or does so only through
    /// integers or [`detach`](Tensor::detach), or if an op on the way has no gradient.
    ///
    /// ```
    /// # use vkgraph::{DType, Graph};
    /// # let g = Graph::new();
    /// let w = g.state("w", DType::F32, [4]);
    /// let loss = (w * w).sum(0);
    /// w.assign(w - g.gradients(loss, &[w])[0] * 0.1);
    /// g.check().unwrap();
    /// ```
    #[track_caller]
    pub fn gradients<'g>(&'g self, loss: Tensor<'g>, variables: &[Tensor<'g>]) -> Vec<Tensor<'g>> {
        // After an error the variables stand in, since they have the right shapes.
        let mut gradients = variables.to_vec();
        self.composite("gradients", || {
            gradients =
                differentiate(self, loss, variables)?.into_iter().collect::<Checked<_>>()?;
            Ok(())
        });
        gradients
    }

    /// Like [`gradients`](Self::gradients), with `None` for a variable that the loss does not
    /// depend on, as PyTorch's `allow_unused` gives.
    #[track_caller]
    pub fn gradients_where_used<'g>(
        &'g self,
        loss: Tensor<'g>,
        variables: &[Tensor<'g>],
    ) -> Vec<Option<Tensor<'g>>> {
        let mut gradients = vec![None; variables.len()];
        self.composite("gradients", || {
            gradients = differentiate(self, loss, variables)?.into_iter().map(Result::ok).collect();
            Ok(())
        });
        gradients
    }
}

/// Each variable's gradient, or why it has none.
fn differentiate<'g>(
    graph: &'g Graph,
    loss: Tensor<'g>,
    variables: &[Tensor<'g>],
) -> Checked<Vec<Checked<Tensor<'g>>>> {
    let loss = graph.operand(loss)?;
    require!(
        loss.dtype.is_float() && loss.shape().elements() == 1,
        "the loss must be one float, not {}",
        loss.describe()
    );
    let forward = Forward::new(graph);
    let is_version_of = |state: NodeId, id: &NodeId| forward.storage[*id] == state;
    let last = (0..forward.storage.len()).rfind(|id| is_version_of(loss.value.node, id));
    let loss = Operand { value: Value { node: last.unwrap_or_default(), ..loss.value }, ..loss };

    let reached = forward.behind(loss.value);
    let variables = variables.iter().enumerate().map(|(number, &variable)| {
        let variable = graph.operand(variable)?;
        let what = || format!("variable {number} ({})", forward.describe(&variable));
        require!(variable.dtype.is_float(), "{} is not of a float type", what());
        require!(!variable.layout.may_overlap(), "{} shows some elements twice", what());
        let storage = Value { node: forward.storage[variable.value.node], ..variable.value };
        Ok(match reached.get(&storage) {
            Some(&node) => Ok(Operand { value: Value { node, ..variable.value }, ..variable }),
            None if variable.layout.is_empty() => Ok(variable),
            None => Err(format!("the loss has no differentiable path to {}", what())),
        })
    });
    let variables = variables.collect::<Checked<Vec<_>>>()?;

    let active = forward.ahead_of(variables.iter().flatten().map(|variable| variable.value));
    let seed = graph.constant(&[1.0_f32], loss.shape());
    let mut shares = HashMap::from([(loss.value, vec![Share::new(&loss, seed)])]);
    let mut gradients: HashMap<Value, Tensor<'g>> = HashMap::new();
    for (id, node) in forward.ir.nodes().rev().skip_while(|(id, _)| *id > loss.value.node) {
        let mut dy = Vec::new();
        for value in outputs(id, node) {
            let total = |shares| view::total(graph, shares, forward.shape(value));
            dy.push(shares.remove(&value).map(total).transpose()?);
            gradients.extend(dy.last().copied().flatten().map(|gradient| (value, gradient)));
        }
        let is_active = carriers(node).any(|it| active.contains(&it.value));
        if dy.iter().any(Option::is_some) && is_active && !node.is_void() {
            let (forward, active, shares) = (&forward, &active, &mut shares);
            node.op.gradient(&mut Backward { node, id, dy, forward, active, shares })?;
        }
    }
    let gradient_of = |variable: Operand| match gradients.get(&variable.value) {
        Some(&whole) if !variable.layout.is_empty() => view::seen_through(whole, &variable.layout),
        _ => view::zeros(graph, variable.shape()),
    };
    Ok(variables.into_iter().map(|variable| variable.map(gradient_of)).collect())
}
