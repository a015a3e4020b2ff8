//! Repeats the launches of a node that was seen before, as each layer of a model repeats the first.
//!
//! Writing a kernel's text costs far more than all else that a plan does for a node. It depends on
//! the node's form, but not on which values the node reads and writes.

use smallvec::SmallVec;

use super::lowerer::Lowerer;
use super::operand;
use super::reuse::{Anchors, Form, Original};
use crate::compiler::fused::Node;
use crate::graph::ir::{Operand, Value};

/// A view that moves by this many elements, or quantized rows, keeps every alignment.
const ALIGNED_STEP: usize = 256;

/// The state of lowering before a new form.
pub(super) struct Recording {
    form: Form,
    anchors: Anchors,
    launches: usize,
    scratch: usize,
    preparations: usize,
}

impl Lowerer<'_> {
    /// Repeats what was kept for this `part` of a node of the same form. If there is nothing, the
    /// caller lowers that part and passes the result to [`keep`](Self::keep).
    ///
    /// The part may depend only on the node, the limits, the options and `extra`: the operands that
    /// it uses beside the node's own.
    pub(super) fn repeat_or_record<'o>(
        &mut self,
        part: &'static str,
        node: &'o Node,
        extra: impl IntoIterator<Item = &'o Operand>,
    ) -> Option<Recording> {
        let (form, anchors) = self.form(part, node, extra);
        let (launches, scratch) = (&mut self.lowered.launches, &mut self.lowered.scratch);
        let Some(original) = self.originals.0.get(&form) else {
            let (launches, scratch, preparations) =
                (launches.len(), scratch.len(), self.preparations.count());
            return Some(Recording { form, anchors, launches, scratch, preparations });
        };

        let copies = launches.len()..;
        launches.extend_from_within(original.launches.clone());
        for access in launches[copies].iter_mut().flat_map(|launch| &mut launch.accesses) {
            match original.anchors.iter().position(|(value, _)| *value == access.value) {
                Some(number) => {
                    let ((_, from), (value, to)) = (original.anchors[number], anchors[number]);
                    access.value = value;
                    access.bytes = access.bytes.start + to - from..access.bytes.end + to - from;
                }
                None => access.value.node += scratch.len() - original.scratch.start,
            }
        }
        scratch.extend_from_within(original.scratch.clone());
        None
    }

    /// Keeps the launches since the recording began, unless they share scratch with other nodes.
    pub(super) fn keep(&mut self, recording: Recording) {
        let Recording { form, anchors, launches, scratch, preparations } = recording;
        let first_own = self.ir.id_bound() + scratch;
        let is_own = |value: Value| {
            value.node >= first_own || anchors.iter().any(|(anchor, _)| *anchor == value)
        };
        let mut accesses = self.lowered.launches[launches..].iter().flat_map(|new| &new.accesses);
        if preparations == self.preparations.count() && accesses.all(|access| is_own(access.value))
        {
            let launches = launches..self.lowered.launches.len();
            let scratch = scratch..self.lowered.scratch.len();
            self.originals.0.insert(form, Original { anchors, launches, scratch });
        }
    }

    fn form<'o>(
        &self,
        part: &'static str,
        node: &'o Node,
        extra: impl IntoIterator<Item = &'o Operand>,
    ) -> (Form, Anchors) {
        let mut anchors = Anchors::new();
        let mut first_elements = SmallVec::<[usize; 8]>::new();
        let own = node.inputs.iter().map(|(role, operand)| (Some(*role), operand));
        let all = own.chain(extra.into_iter().map(|operand| (None, operand)));
        let operands = all.map(|(role, operand)| {
            let is_iota = self.is_iota(operand);
            let known = anchors.iter().position(|(value, _)| *value == operand.value);
            let number = known.unwrap_or_else(|| {
                let (len, bytes) = operand::unit(operand);
                // An iota's offset is its contents.
                let units = if is_iota { 0 } else { operand.layout.offset / len };
                let skipped = units - units % ALIGNED_STEP;
                first_elements.push(skipped * len);
                anchors.push((operand.value, skipped as u64 * bytes as u64));
                anchors.len() - 1
            });
            let mut view = Operand { value: Value::first(number), ..operand.clone() };
            view.layout.offset = view.layout.offset.wrapping_sub(first_elements[number]);
            (role, view, [is_iota, operand.dtype.is_quantized() && self.is_weight(operand)])
        });
        let operands = operands.collect();
        let (op, outputs) = (node.op.clone(), node.outputs.clone());
        (Form { part, op, outputs, location: node.location, operands }, anchors)
    }
}
