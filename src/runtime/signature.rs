//! What the runtime must know of a graph: its named tensors, and what to check in each run.

use std::collections::HashSet;

use crate::dtype::TensorInfo;
use crate::error::Result;
use crate::graph::Graph;
use crate::graph::ir::{IndexCheck, Ir, Role};
use crate::graph::prim::Leaf;

#[derive(Default)]
pub(super) struct Signature {
    pub inputs: Vec<TensorInfo>,
    /// The first `own_outputs` are the user's, and the others are for `checks`.
    pub outputs: Vec<TensorInfo>,
    pub own_outputs: usize,
    pub weights: Vec<TensorInfo>,
    pub state: Vec<TensorInfo>,
    /// Those of `state` that the graph writes.
    pub written: Vec<TensorInfo>,
    /// Those of `state` that must have been given values.
    pub parameters: Vec<TensorInfo>,
    pub checks: Vec<IndexCheck>,
}

impl Signature {
    pub fn of(graph: &Graph) -> Result<Self> {
        graph.with_ir(Self::of_ir)
    }

    fn of_ir(ir: &Ir) -> Self {
        let (mut read, mut written) = (HashSet::new(), HashSet::new());
        for (role, operand) in ir.nodes().flat_map(|(_, node)| &node.inputs) {
            if matches!(ir[operand.value.node].leaf(), Some(Leaf::State(_))) {
                let uses = if *role == Role::Destination { &mut written } else { &mut read };
                uses.insert(operand.value.node);
            }
        }
        let mut signature = Self { own_outputs: ir.own_outputs().len(), ..Self::default() };
        for (id, node) in ir.nodes() {
            match node.leaf() {
                Some(Leaf::Input(name)) => signature.inputs.push(node.info(name)),
                Some(Leaf::Weight(name)) => signature.weights.push(node.info(name)),
                Some(Leaf::State(name)) => {
                    let is_needed = read.contains(&id) && ir.parameters.contains(name);
                    signature.parameters.extend(is_needed.then(|| node.info(name)));
                    signature.written.extend(written.contains(&id).then(|| node.info(name)));
                    signature.state.push(node.info(name));
                }
                _ => {}
            }
        }
        for (name, value) in &ir.outputs {
            let output = ir.value_type(*value);
            signature.outputs.push(TensorInfo::new(name, output.dtype, &output.shape));
        }
        Self { checks: ir.checks.clone(), ..signature }
    }
}

/// The tensors that a graph names, each list in the order of their declarations.
impl Graph {
    /// The inputs.
    ///
    /// # Errors
    /// Those of [`check`](Self::check).
    pub fn inputs(&self) -> Result<Vec<TensorInfo>> {
        Ok(Signature::of(self)?.inputs)
    }

    /// The weights.
    ///
    /// # Errors
    /// Those of [`check`](Self::check).
    pub fn weights(&self) -> Result<Vec<TensorInfo>> {
        Ok(Signature::of(self)?.weights)
    }

    /// The state tensors, for [`Device::state`](crate::Device::state).
    ///
    /// # Errors
    /// Those of [`check`](Self::check).
    pub fn states(&self) -> Result<Vec<TensorInfo>> {
        Ok(Signature::of(self)?.state)
    }
}
