//! Builds the graph of one stage.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use super::control::{self, Expansion};
use super::folding::Folded;
use super::heap::{Heap, Lengths};
use super::patterns::History;
use super::stage::{HostValues, Routine, blame, on_host};
use super::task::{Action, Held, Remainder, Task};
use crate::onnx::array::check_shape;
use crate::onnx::builder::{Builder, Needs};
use crate::onnx::call::Call;
use crate::onnx::ensure;
use crate::onnx::file::File;
use crate::onnx::node::Node;
use crate::onnx::ops::{self, Run};
use crate::onnx::value::{Id, Place, Value};
use crate::{Error, Result};

/// The most nodes of one run, with each iteration of a loop counted.
const MAX_STEPS: usize = 1 << 21;

/// A stage's graph is in the builder that it was traced with.
pub(super) struct Traced {
    pub needs: Needs,
    pub routine: Routine,
    pub has_program: bool,
    pub heap: Lengths,
    pub remainder: Remainder,
}

pub(super) struct Tracer<'g> {
    file: &'g File,
    builder: Builder<'g>,
    folded: &'g mut Folded,
    heap: Heap<'g>,
    history: History<'g>,
    /// Those values that earlier stages left in the heap.
    parked: HashMap<Id, Held>,
    routine: Routine,
    /// The values to read back.
    wanted: BTreeSet<Id>,
    /// Tasks for the host, once those values are there.
    host_tasks: Vec<Arc<Task>>,
    next_id: Id,
    steps: usize,
}

impl<'g> Tracer<'g> {
    pub fn new(
        file: &'g File,
        builder: Builder<'g>,
        folded: &'g mut Folded,
        heap: Lengths,
    ) -> Self {
        let heap = Heap::new(builder.g, heap);
        let (history, parked, routine, wanted, host_tasks, next_id, steps) = Default::default();
        Self {
            file,
            builder,
            folded,
            heap,
            history,
            parked,
            routine,
            wanted,
            host_tasks,
            next_id,
            steps,
        }
    }

    pub fn trace(mut self, start: &Remainder, host: &HostValues) -> Result<Traced> {
        (self.next_id, self.steps) = (start.next_id, start.steps);
        self.builder.draws.set(start.draws);
        let mut held = Vec::from_iter(&start.values);
        held.sort_by_key(|(id, _)| **id);
        for (&id, held) in held {
            let value = self.restore(held, host);
            self.history.values.insert(id, value);
            self.parked.extend(matches!(held, Held::Parked(_)).then(|| (id, held.clone())));
        }

        let (mut tasks, mut waiting) =
            (Vec::from_iter(start.tasks.iter().rev().cloned()), Vec::new());
        while let Some(task) = tasks.pop() {
            if !task.needs().all(|id| self.is_there(id)) {
                waiting.push(task);
                continue;
            }
            self.steps += 1;
            ensure!(self.steps <= MAX_STEPS, "the run takes more than {MAX_STEPS} nodes");
            let blamed = |error| match task.node() {
                Some(node) => blame(node, error),
                None => error,
            };
            match self.perform(&task).map_err(blamed)? {
                Some(more) => tasks.extend(more.into_iter().rev().map(Arc::new)),
                None => waiting.push(task),
            }
        }
        self.finish(waiting)
    }

    fn restore(&mut self, held: &Held, host: &HostValues) -> Value<'g> {
        match held {
            Held::Known(array) => Value::known(array.clone()),
            Held::Fed(id) => Value::fed(*id, &host[id]),
            Held::Parked(parked) => self.heap.load(parked),
            Held::Sequence(items) => Value::sequence(items.iter().map(|it| self.restore(it, host))),
        }
    }

    fn is_there(&mut self, id: Id) -> bool {
        if !self.history.values.contains_key(&id) {
            let Some(array) = self.file.constants.get(&id) else { return false };
            self.history.values.insert(id, Value::known(array.clone()));
        }
        true
    }

    /// Makes a value known, or else asks for it to be read back.
    fn demand(&mut self, id: Id) -> Result<bool> {
        match self.history.values[&id].place.clone() {
            Place::Known(_) => {}
            Place::Fed(source, array) => {
                self.routine.guards.push((source, array.clone()));
                self.history.values.insert(id, Value::known(array));
            }
            Place::Traced(_) => {
                self.wanted.insert(id);
                return Ok(false);
            }
            _ => return Err(Error::Invalid("a sequence is given for a tensor".into())),
        }
        Ok(true)
    }

    /// Gives the tasks that take its place, or `None` if it has to wait for a read-back.
    fn perform(&mut self, task: &Arc<Task>) -> Result<Option<Vec<Task>>> {
        let op = task.node().map(|node| ops::at(node.row));
        let needed = op.map_or(&[][..], |op| op.on_host).iter();
        let mut is_ready = true;
        for &id in needed.filter_map(|&at| task.inputs.get(at)?.as_ref()) {
            is_ready &= self.demand(id)?;
        }
        if !is_ready {
            return Ok(None);
        }

        let inputs = task.inputs.iter().map(|id| id.map(|id| self.history.values[&id].clone()));
        let inputs = Vec::from_iter(inputs);
        let is_known = inputs.iter().flatten().all(|value| value.array().is_some());
        let outputs = match (task.node(), op.map(|op| op.run)) {
            (Some(node), Some(Run::Control)) => {
                let (builder, values) = (&self.builder, &inputs[..]);
                let call = Call { g: builder.g, builder, node, values };
                let (constants, next_id) = (&self.file.constants, &mut self.next_id);
                let values = &mut self.history.values;
                let tasks = control::expand(Expansion { call, task, constants, values, next_id })?;
                self.builder.g.check()?;
                return Ok(tasks);
            }
            (Some(node), Some(Run::Host(_))) if is_known => {
                let arrays = inputs.iter().map(|value| value.as_ref()?.array().cloned());
                on_host(node, &Vec::from_iter(arrays))?.into_iter().map(Value::known).collect()
            }
            (Some(node), Some(Run::Graph(_) | Run::Unfolded(_))) => {
                self.translate(task, node, &inputs)?
            }
            _ if matches!(task.action, Action::Alias) => inputs.into_iter().flatten().collect(),
            _ => {
                let is_traced = |id: &Id| matches!(self.history.values[id].place, Place::Traced(_));
                self.wanted.extend(task.reads().filter(is_traced));
                self.host_tasks.push(task.clone());
                return Ok(Some(Vec::new()));
            }
        };
        if let Some(last) =
            task.outputs.iter().rposition(Option::is_some).filter(|&it| it >= outputs.len())
        {
            crate::onnx::refuse!("output {}", last + 1);
        }
        for (id, value) in
            task.outputs.iter().zip(outputs).filter_map(|(id, it)| Some(((*id)?, it)))
        {
            check_shape(&value.shape)?;
            self.history.values.insert(id, value);
            self.history.producers.insert(id, task.clone());
        }
        Ok(Some(Vec::new()))
    }

    fn translate(
        &mut self,
        task: &Task,
        node: &Node,
        values: &[Option<Value<'g>>],
    ) -> Result<Vec<Value<'g>>> {
        let (op, builder) = (ops::at(node.row), &self.builder);
        let (Run::Graph(translate) | Run::Unfolded(translate)) = op.run else { unreachable!() };
        if let Run::Graph(_) = op.run
            && let Some(arrays) = self.folded.fold(builder.host, (node, op, translate), values)?
        {
            return Ok(arrays.into_iter().map(Value::known).collect());
        }
        let outputs = translate(&Call { g: builder.g, builder, node, values })?;
        builder.g.check()?;
        // What the fused op replaces is dropped when the graph is compiled, unless others read it.
        let fused = self.history.recognize(builder, task, &outputs);
        builder.g.check()?;
        Ok(fused.map_or(outputs, |value| vec![value]))
    }

    /// Reads back what is wanted, and keeps what the waiting tasks will read.
    fn finish(mut self, tasks: Vec<Arc<Task>>) -> Result<Traced> {
        for &id in &self.wanted {
            let value = &self.history.values[&id];
            self.builder.output(&id.to_string(), value)?;
            self.routine.reads.push((id, value.kind));
        }
        let mut from_host = self.wanted.clone();
        for task in std::mem::take(&mut self.host_tasks) {
            let inputs = task.inputs.iter().map(|id| id.map(|id| self.keep(id))).collect();
            from_host.extend(task.outputs.iter().flatten());
            self.routine.host_tasks.push((task, inputs));
        }
        let (mut values, mut fed) = (HashMap::new(), BTreeSet::new());
        for id in BTreeSet::from_iter(tasks.iter().flat_map(|task| task.reads())) {
            let held = match self.history.values.contains_key(&id) {
                _ if from_host.contains(&id) => Held::Fed(id),
                true => self.keep(id),
                false => continue,
            };
            let items =
                if let Held::Sequence(items) = &held { items } else { std::slice::from_ref(&held) };
            fed.extend(
                items.iter().filter_map(|it| if let Held::Fed(id) = it { Some(*id) } else { None }),
            );
            values.insert(id, held);
        }
        self.builder.g.check()?;

        let Self { routine, next_id, steps, .. } = self;
        let (fed, draws) = (Vec::from_iter(fed), self.builder.draws.get());
        Ok(Traced {
            needs: self.builder.finish(),
            has_program: !routine.reads.is_empty() || self.heap.is_written,
            routine,
            heap: self.heap.needed,
            remainder: Remainder { tasks, values, fed, next_id, draws, steps },
        })
    }

    fn keep(&mut self, id: Id) -> Held {
        fn hold<'g>(value: &Value<'g>, heap: &mut Heap<'g>) -> Held {
            match &value.place {
                Place::Known(array) => Held::Known(array.clone()),
                Place::Fed(source, _) => Held::Fed(*source),
                Place::Traced(tensor) => Held::Parked(heap.park(*tensor, value.kind)),
                Place::Sequence(all) => {
                    Held::Sequence(all.iter().map(|it| hold(it, heap)).collect())
                }
                Place::Opaque => unreachable!("only folding makes such values"),
            }
        }

        match self.parked.get(&id) {
            _ if self.wanted.contains(&id) => Held::Fed(id),
            Some(held) => held.clone(),
            None => hold(&self.history.values[&id], &mut self.heap),
        }
    }
}
