//! `If`, `Loop` and `Scan`. Each is replaced by the nodes of a branch, or of one iteration and a
//! task for the rest. So a loop whose length is known is unrolled within one stage.

use std::collections::HashMap;

use super::task::{Action, Task};
use crate::onnx::array::{Array, Type, check_shape};
use crate::onnx::call::{Call, axis, concat};
use crate::onnx::node::{Body, Slot};
use crate::onnx::value::{Id, Value};
use crate::onnx::{ensure, refuse};
use crate::{Error, Result};

const MAX_ITERATIONS: usize = 1 << 14;

pub(super) struct Expansion<'a, 'g> {
    pub call: Call<'a, 'g>,
    pub task: &'a Task,
    pub constants: &'a HashMap<Slot, Array>,
    pub values: &'a mut HashMap<Id, Value<'g>>,
    pub next_id: &'a mut Id,
}

/// Gives the tasks that take a node's place, or `None` if a loop's results are not all there yet.
pub(super) fn expand(mut it: Expansion<'_, '_>) -> Result<Option<Vec<Task>>> {
    let (done, collected) = match &it.task.action {
        Action::Iterate { done, collected, .. } => (*done, &collected[..]),
        _ => (0, &[][..]),
    };
    ensure!(done <= MAX_ITERATIONS, "it has more than {MAX_ITERATIONS} iterations");
    match it.call.op {
        "If" => it.branch(),
        "Loop" => it.repeat(done, collected),
        _ => it.scan(done, collected),
    }
}

impl<'g> Expansion<'_, 'g> {
    fn branch(&mut self) -> Result<Option<Vec<Task>>> {
        let name = if self.call.scalar(0)? != 0 { "then_branch" } else { "else_branch" };
        let (mut tasks, results) = self.instantiate(self.call.node.graph(name)?, &[])?;
        tasks.push(self.alias(results));
        Ok(Some(tasks))
    }

    fn repeat(&mut self, done: usize, collected: &[Id]) -> Result<Option<Vec<Task>>> {
        let (c, body) = (&self.call, self.call.node.graph("body")?);
        let carried = self.required_inputs(2)?;
        ensure!(body.outputs.len() > carried.len(), "its body has too few outputs");
        let has_condition = c.has(1);
        if (c.has(0) && c.scalar(0)? <= done as i64) || (has_condition && c.scalar(1)? == 0) {
            return self.finish(body, carried, 1, collected);
        }
        let counters = [(Type::I64, done as i64), (Type::Bool, 1)]
            .map(|(kind, x)| self.define(Value::known(Array::from_ints(kind, [], &[x]))));
        let (mut tasks, results) = self.instantiate(body, &[&counters[..], &carried].concat())?;
        let (next, scanned) = results[1..].split_at(carried.len());
        let head =
            [self.task.inputs.first().copied().flatten(), has_condition.then_some(results[0])];
        let inputs = head.into_iter().chain(next.iter().copied().map(Some)).collect();
        tasks.push(self.rest(done, inputs, [collected, scanned].concat()));
        Ok(Some(tasks))
    }

    fn scan(&mut self, done: usize, collected: &[Id]) -> Result<Option<Vec<Task>>> {
        if self.call.opset < 9 {
            refuse!("the form of opset 8");
        }
        let (body, inputs) = (self.call.node.graph("body")?, self.required_inputs(0)?);
        let count = self.call.count("num_scan_inputs")?;
        ensure!(count <= inputs.len(), "it has too few inputs");
        let (carried, scanned) = inputs.split_at(inputs.len() - count);
        ensure!(body.outputs.len() >= carried.len(), "its body has too few outputs");

        let (mut arguments, mut steps) = (carried.to_vec(), None);
        for at in 0..count {
            let value = self.call.value(carried.len() + at)?;
            let along = axis(self.entry("scan_input_axes", at), value.shape.len())?;
            let len = value.shape[along];
            ensure!(*steps.get_or_insert(len) == len, "its inputs differ in length");
            if done < len {
                let is_reversed = self.entry("scan_input_directions", at) != 0;
                let step = if is_reversed { len - 1 - done } else { done };
                let slice = self.call.builder.tensor(value)?.slice(along as isize, step..=step);
                arguments
                    .push(self.define(Value::traced(slice.squeeze(along as isize), value.kind)));
            }
        }
        if steps == Some(done) {
            return self.finish(body, carried.to_vec(), 0, collected);
        }
        let (mut tasks, results) = self.instantiate(body, &arguments)?;
        let (next, outputs) = results.split_at(carried.len());
        let inputs = next.iter().chain(scanned).copied().map(Some).collect();
        tasks.push(self.rest(done, inputs, [collected, outputs].concat()));
        Ok(Some(tasks))
    }

    /// The outputs of a loop: its carried values, and each scan output of all iterations, stacked.
    /// The body has `skipped` outputs before those.
    fn finish(
        &mut self,
        body: &Body,
        mut results: Vec<Id>,
        skipped: usize,
        collected: &[Id],
    ) -> Result<Option<Vec<Task>>> {
        let value = |id| {
            self.values
                .get(id)
                .cloned()
                .or_else(|| self.constants.get(id).cloned().map(Value::known))
        };
        let Some(collected) = collected.iter().map(value).collect::<Option<Vec<_>>>() else {
            return Ok(None);
        };
        let declared = &body.declared[skipped + results.len()..];
        for (at, of) in declared.iter().enumerate() {
            let mut items = Vec::from_iter(collected.iter().skip(at).step_by(declared.len()));
            if self.entry("scan_output_directions", at) != 0 {
                items.reverse();
            }
            let first = items.first().map(|value| (value.kind, value.shape.clone()));
            let unknown =
                || Error::Invalid("it never ran, and an output has no declared shape".into());
            let (kind, shape) = first.or_else(|| of.clone()).ok_or_else(unknown)?;
            check_shape(&shape)?;
            let along = axis(self.entry("scan_output_axes", at), shape.len() + 1)?;
            let part = |it| Ok(self.call.builder.tensor(it)?.unsqueeze(along as isize));
            let parts = items.into_iter().map(part).collect::<Result<Vec<_>>>()?;
            let stacked = if parts.is_empty() {
                let shape = [&shape[..along], &[0], &shape[along..]].concat();
                Value::known(Array::from_ints(kind, shape, &[]))
            } else {
                Value::traced(concat(self.call.g, &parts, along), kind)
            };
            results.push(self.define(stacked));
        }
        Ok(Some(vec![self.alias(results)]))
    }

    /// The tasks of one pass through a body, and the ids of its outputs.
    fn instantiate(&mut self, body: &Body, arguments: &[Id]) -> Result<(Vec<Task>, Vec<Id>)> {
        let (declared, given) = (body.inputs.len(), arguments.len());
        ensure!(declared == given, "its subgraph has {declared} inputs, and is given {given}");
        let first = std::mem::replace(self.next_id, *self.next_id + body.slots.len());
        let captured = self.call.captures.iter().zip(&self.task.captures);
        let bound: HashMap<_, _> = captured.chain(body.inputs.iter().zip(arguments)).collect();
        let id = |slot: Slot| match bound.get(&slot) {
            Some(&&id) => id,
            None if self.constants.contains_key(&slot) => slot,
            None => first + slot - body.slots.start,
        };
        let tasks = body.nodes.iter().map(|node| Task::of(node, id)).collect();
        Ok((tasks, body.outputs.iter().map(|&slot| id(slot)).collect()))
    }

    fn required_inputs(&self, first: usize) -> Result<Vec<Id>> {
        let ids = self.task.inputs.iter().skip(first).copied().collect::<Option<_>>();
        ids.ok_or_else(|| Error::Invalid("an input is missing".into()))
    }

    /// An entry of an attribute whose default is all zeros.
    fn entry(&self, name: &str, at: usize) -> i64 {
        self.call.int_list(name).ok().and_then(|list| list.get(at).copied()).unwrap_or(0)
    }

    fn define(&mut self, value: Value<'g>) -> Id {
        self.values.insert(*self.next_id, value);
        std::mem::replace(self.next_id, *self.next_id + 1)
    }

    fn alias(&self, results: Vec<Id>) -> Task {
        let (inputs, outputs) =
            (results.into_iter().map(Some).collect(), self.task.outputs.clone());
        Task { action: Action::Alias, inputs, captures: Vec::new(), outputs }
    }

    fn rest(&self, done: usize, inputs: Vec<Option<Id>>, collected: Vec<Id>) -> Task {
        let node = self.task.node().expect("only nodes are expanded").clone();
        let (captures, outputs) = (self.task.captures.clone(), self.task.outputs.clone());
        Task {
            action: Action::Iterate { node, done: done + 1, collected },
            inputs,
            captures,
            outputs,
        }
    }
}
