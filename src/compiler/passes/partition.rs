//! Spreads a graph over several devices: first its weights and state, then the work that follows
//! them.

use std::collections::HashMap;

use crate::dtype::TensorInfo;
use crate::error::{Error, Result};
use crate::graph::ir::{Ir, Node, NodeId, Operand, Role, Value};
use crate::graph::prim::{Leaf, Op};

/// The device of each weight and state tensor.
pub(crate) type Homes = HashMap<Leaf, usize>;

/// A weight's key in [`Homes`].
pub(crate) fn weight_leaf(info: &TensorInfo) -> Leaf {
    Leaf::Weight(info.name.as_str().into())
}

/// The weights and state that a node touches.
fn residents<'a>(
    ir: &'a Ir,
    storage: &'a [NodeId],
    node: &'a Node,
) -> impl Iterator<Item = NodeId> + 'a {
    let stored = node.inputs.iter().map(|(_, operand)| storage[operand.value.node]);
    stored.filter(|&id| matches!(ir[id].leaf(), Some(Leaf::Weight(_) | Leaf::State(_))))
}

/// The weights and state in the order of their first use, in sets that must share a device
/// because some node touches several of them.
pub(crate) fn bundles(ir: &Ir) -> Vec<Vec<(Leaf, TensorInfo)>> {
    let storage = ir.storage();
    let mut bundles: Vec<Vec<NodeId>> = Vec::new();
    let mut bundle_of: HashMap<NodeId, usize> = HashMap::new();
    for (_, node) in ir.nodes() {
        let touched: Vec<NodeId> = residents(ir, &storage, node).collect();
        for &id in &touched {
            bundle_of.entry(id).or_insert_with(|| {
                bundles.push(vec![id]);
                bundles.len() - 1
            });
        }
        let Some(first) = touched.iter().map(|id| bundle_of[id]).min() else { continue };
        for id in touched {
            if bundle_of[&id] != first {
                let joining = std::mem::take(&mut bundles[bundle_of[&id]]);
                bundle_of.extend(joining.iter().map(|&id| (id, first)));
                bundles[first].extend(joining);
            }
        }
    }
    let describe = |id: NodeId| match ir[id].leaf() {
        Some(leaf @ (Leaf::Weight(name) | Leaf::State(name))) => (leaf.clone(), ir[id].info(name)),
        _ => unreachable!("only weights and state are bundled"),
    };
    bundles.into_iter().map(|bundle| bundle.into_iter().map(describe).collect()).collect()
}

/// Weights of which a run reads only the parts that the same ids choose: a table of embeddings, or
/// the experts of one layer with their biases.
pub(crate) struct Sparse {
    pub weights: Vec<TensorInfo>,
    /// For experts, the arithmetic of their products. For a table it is 0.
    pub flops: f64,
}

/// In the order of their first use.
pub(crate) fn sparse_weights(ir: &Ir) -> Vec<Sparse> {
    let storage = ir.storage();
    let mut sets: Vec<(Vec<NodeId>, f64)> = Vec::new();
    let mut set_of_ids: HashMap<Value, usize> = HashMap::new();
    // `None` for one that is also read in another way.
    let mut set_of: HashMap<NodeId, Option<usize>> = HashMap::new();
    for (_, node) in ir.nodes() {
        let ids = node.input(Role::Ids).filter(|_| matches!(node.op, Op::Matmul | Op::Gather));
        for id in residents(ir, &storage, node) {
            let set = ids.map(|ids| {
                *set_of_ids.entry(ids.value).or_insert_with(|| {
                    sets.push(Default::default());
                    sets.len() - 1
                })
            });
            let known = set_of.entry(id).or_insert(set);
            *known = known.filter(|_| *known == set);
            let Some((members, flops)) = set.map(|set| &mut sets[set]) else { continue };
            members.extend((!members.contains(&id)).then_some(id));
            let depth = node.input(Role::Weight).map_or(0, |weight| weight.shape().row_len());
            *flops += 2.0 * node.output().shape.elements() as f64 * depth as f64;
        }
    }
    let weight = |id: NodeId| match ir[id].leaf() {
        Some(Leaf::Weight(name)) if set_of[&id].is_some() => Some(ir[id].info(name)),
        _ => None,
    };
    let sparse = |(members, flops): (Vec<NodeId>, f64)| {
        let weights: Vec<_> = members.iter().copied().filter_map(weight).collect();
        // Tables can part, as where one of them is also the output's matrix. Experts cannot.
        let is_whole = flops == 0.0 || weights.len() == members.len();
        (is_whole && !weights.is_empty()).then_some(Sparse { weights, flops })
    };
    sets.into_iter().filter_map(sparse).collect()
}

/// Consecutive nodes that run on one device. A value that leaves it is an output under its
/// [`port_name`], and an input of that name wherever it is read.
#[derive(Default)]
pub(crate) struct Stage {
    pub device: usize,
    pub ir: Ir,
    /// What it has for the original's values.
    local: HashMap<Value, Value>,
}

/// No name of a user's is likely to start like this.
pub(crate) fn port_name(value: Value) -> String {
    format!("\0{}.{}", value.node, value.output)
}

impl Stage {
    fn push(&mut self, node: Node) -> Value {
        Value::first(self.ir.add(node))
    }

    fn export(&mut self, value: Value) {
        let name = port_name(value);
        if self.ir.outputs.iter().all(|(known, _)| *known != name) {
            self.ir.outputs.push((name, self.local[&value]));
        }
    }
}

/// A node runs where its weights and state are, and one that has none where the node before it ran.
pub(crate) fn partition(ir: &Ir, homes: &Homes) -> Result<Vec<Stage>> {
    let storage = ir.storage();
    let mut stages = vec![Stage::default()];
    let mut stage_of = vec![0; ir.id_bound()];
    for (id, node) in ir.nodes().filter(|(_, node)| node.leaf().is_none()) {
        let mut devices = residents(ir, &storage, node)
            .map(|id| ir[id].leaf().and_then(|leaf| homes.get(leaf)).copied().unwrap_or(0));
        if let Some(device) = devices.next() {
            if devices.any(|other| other != device) {
                let (op, at) = (node.op.name(), node.location);
                return Err(Error::Unsupported(format!(
                    "{op} at {at} needs weights or state that were placed on different devices"
                )));
            }
            if stages.last().is_some_and(|stage| stage.device != device) {
                stages.push(Stage { device, ..Stage::default() });
            }
        }

        let (stage, earlier) = stages.split_last_mut().expect("there is a first stage");
        stage_of[id] = earlier.len();
        let mut copy = node.clone();
        for (_, Operand { value, .. }) in &mut copy.inputs {
            // Leaves are repeated where they are needed. So is state, whose earlier writes are done.
            let stored = Value::first(storage[value.node]);
            let is_repeated = !stage.local.contains_key(value) && ir[stored.node].leaf().is_some();
            let original = if is_repeated { stored } else { *value };
            if !stage.local.contains_key(&original) {
                let leaf = if is_repeated {
                    ir[original.node].clone()
                } else {
                    earlier[stage_of[original.node]].export(original);
                    let input = Leaf::Input(port_name(original).into());
                    Node::new(input, Vec::new(), ir.value_type(original).clone(), node.location)
                };
                let local = stage.push(leaf);
                stage.local.insert(original, local);
            }
            *value = stage.local[&original];
        }
        let local = stage.push(copy);
        let outputs = 0..node.outputs.len() as u8;
        stage
            .local
            .extend(outputs.map(|output| (Value { node: id, output }, Value { output, ..local })));
    }

    for (_, value) in &ir.outputs {
        stages[stage_of[value.node]].export(*value);
    }
    Ok(stages)
}
