//! Checks all that passes and executors take for granted about an unfused graph.
//!
//! The builder gives nothing else. A graph from a file is trusted only after this: here are the
//! rules between nodes, and `ops` has those of each primitive.

mod expr;
mod ops;

use std::collections::HashSet;

use super::ir::{Ir, Node, NodeId, Op, Operand, Role, Value, ValueType};
use super::layout::Layout;
use super::{Checked, require};
use crate::dtype::check_storable;

pub(crate) fn verify(ir: &Ir) -> Checked<()> {
    let mut verifier = Verifier { ir, storage: Vec::new(), latest: Vec::new() };
    let mut sources = HashSet::new();
    for (id, node) in ir.nodes.iter().enumerate() {
        let is_named = matches!(node.op, Op::Input(_) | Op::Weight(_) | Op::State(_));
        let name = node.op.name();
        require!(!is_named || sources.insert(&node.op), "node {id}: another {name} has its name");
        verifier.admit(node).map_err(|message| format!("node {id} ({name}): {message}"))?;
    }
    let mut names = HashSet::new();
    for (name, value) in &ir.outputs {
        require!(names.insert(name), "two outputs are named {name:?}");
        let of =
            verifier.stored(*value).map_err(|message| format!("output {name:?}: {message}"))?;
        let dtype = of.dtype;
        require!(
            !ir.nodes[verifier.storage[value.node]].op.is_source(),
            "output {name:?} is not computed; copy node {} with a map",
            value.node
        );
        require!(!dtype.is_encoded(), "output {name:?} is {dtype}; cast it to a float type");
    }
    Ok(())
}

/// Its lists have an entry for each node that was admitted.
struct Verifier<'a> {
    ir: &'a Ir,
    /// As [`Ir::storage`].
    storage: Vec<NodeId>,
    /// The node that has the current contents of this one's memory.
    latest: Vec<NodeId>,
}

impl Verifier<'_> {
    fn admit(&mut self, node: &Node) -> Checked<()> {
        node.outputs.iter().try_for_each(check_type)?;
        for (role, operand) in &node.inputs {
            let checked = self.stored(operand.value).and_then(|of| check_view(operand, of));
            checked.map_err(|message| format!("{role}: {message}"))?;
        }
        node.check_storage_types()?;
        ops::check(node)?;

        let id = self.storage.len();
        let storage = match node.input(Role::Destination) {
            Some(destination) => self.written_state(node, destination)?,
            None => id,
        };
        self.storage.push(storage);
        self.latest.push(id);
        self.latest[storage] = id;
        Ok(())
    }

    /// The type of the memory that holds a value, if the value is there now.
    fn stored(&self, Value { node, output }: Value) -> Checked<&ValueType> {
        let storage = *self.storage.get(node).ok_or_else(|| not_earlier(node))?;
        let latest = self.latest[storage];
        require!(latest == node, "node {latest} has overwritten the state of node {node}");
        let outputs = &self.ir.nodes[storage].outputs;
        outputs.get(usize::from(output)).ok_or_else(|| no_result(node, output))
    }

    fn written_state(&self, node: &Node, destination: &Operand) -> Checked<NodeId> {
        let state = self.storage[destination.value.node];
        require!(matches!(self.ir.nodes[state].op, Op::State(_)), "only state can be written");
        require!(!destination.layout.may_overlap(), "the view that it writes overlaps itself");
        let uses = node.inputs.iter().filter(|(_, operand)| operand.value == destination.value);
        require!(
            uses.count() == 1,
            "it reads the state that it writes; copy that with a map first"
        );
        Ok(state)
    }
}

pub(crate) fn not_earlier(node: NodeId) -> String {
    format!("there is no node {node} before it")
}

pub(crate) fn no_result(node: NodeId, output: u8) -> String {
    format!("node {node} has no result {output}")
}

pub(crate) fn check_type(ValueType { dtype, shape }: &ValueType) -> Checked<()> {
    let is_read = dtype.is_float() || dtype.is_encoded() || dtype.is_integer();
    require!(is_read, "graphs do not compute on {dtype}");
    check_storable(*dtype, shape)
}

pub(crate) fn check_view(operand: &Operand, of: &ValueType) -> Checked<()> {
    let layout @ Layout { shape, strides, offset } = &operand.layout;
    require!(operand.dtype == of.dtype, "it reads {} as {}", of.dtype, operand.dtype);
    check_storable(of.dtype, shape)?;
    require!(
        strides.len() == shape.len() && *layout == Layout::from_axes(layout.axes(), *offset),
        "the strides {strides:?} do not fit {shape}"
    );
    let reaches = layout.axes().map(|(extent, stride)| (extent - 1).saturating_mul(stride));
    let last = reaches.fold(*offset, usize::saturating_add);
    require!(last < of.shape.elements(), "its view reaches element {last} of {}", of.shape);
    if of.dtype.is_quantized() {
        let row_len = of.shape.row_len();
        let mut steps = strides.iter().rev().skip(1).chain([offset]);
        require!(
            layout.axes().last() == Some((row_len, 1))
                && steps.all(|step| step.is_multiple_of(row_len)),
            "a view of {} must keep its rows whole",
            of.dtype
        );
    }
    Ok(())
}
