//! The work that a run has left.

use std::collections::HashMap;
use std::sync::Arc;

use super::heap::Parked;
use crate::onnx::array::Array;
use crate::onnx::file::File;
use crate::onnx::node::Node;
use crate::onnx::value::Id;

pub(super) struct Task {
    pub action: Action,
    pub inputs: Vec<Option<Id>>,
    /// The values of a node's `captures`.
    pub captures: Vec<Id>,
    pub outputs: Vec<Option<Id>>,
}

pub(super) enum Action {
    Node(Arc<Node>),
    /// The rest of a `Loop` or a `Scan`, with the node's inputs as they are after `done` iterations.
    /// `collected` has the scan outputs of each of those.
    Iterate {
        node: Arc<Node>,
        done: usize,
        collected: Vec<Id>,
    },
    /// Each output is that input.
    Alias,
    /// The input is this output of the model.
    Output(usize),
}

impl Task {
    /// `id` gives each of the node's slots its value.
    pub fn of(node: &Arc<Node>, id: impl Fn(usize) -> Id) -> Self {
        let ids = |slots: &[Option<usize>]| slots.iter().map(|slot| slot.map(&id)).collect();
        let (inputs, outputs) = (ids(&node.inputs), ids(&node.outputs));
        let captures = node.captures.iter().map(|&slot| id(slot)).collect();
        Self { action: Action::Node(node.clone()), inputs, captures, outputs }
    }

    pub fn node(&self) -> Option<&Arc<Node>> {
        match &self.action {
            Action::Node(node) | Action::Iterate { node, .. } => Some(node),
            Action::Alias | Action::Output(_) => None,
        }
    }

    /// What it cannot start without.
    pub fn needs(&self) -> impl Iterator<Item = Id> {
        self.inputs.iter().flatten().chain(&self.captures).copied()
    }

    /// Also what a loop reads only at its end.
    pub fn reads(&self) -> impl Iterator<Item = Id> {
        let collected = match &self.action {
            Action::Iterate { collected, .. } => &collected[..],
            _ => &[],
        };
        self.needs().chain(collected.iter().copied())
    }
}

/// Where a value is between two stages.
#[derive(Clone)]
pub(super) enum Held {
    Known(Array),
    /// On the host, under this id.
    Fed(Id),
    Parked(Parked),
    Sequence(Vec<Held>),
}

/// A run as it stands between two stages.
pub(super) struct Remainder {
    pub tasks: Vec<Arc<Task>>,
    /// All that the tasks read, but for the file's constants and each other's outputs.
    pub values: HashMap<Id, Held>,
    /// The ids of the fed ones among them.
    pub fed: Vec<Id>,
    pub next_id: Id,
    pub draws: u64,
    /// How many tasks were done before.
    pub steps: usize,
}

impl Remainder {
    /// The whole model, without the nodes that no output needs.
    pub fn start(file: &File) -> Self {
        let main = &file.main;
        let mut is_read = vec![false; main.slots.end];
        let outputs = main.outputs.iter().enumerate().map(|(at, &slot)| {
            let (captures, outputs) = Default::default();
            Task { action: Action::Output(at), inputs: vec![Some(slot)], captures, outputs }
        });
        let mut tasks = Vec::new();
        for task in main.nodes.iter().map(|node| Task::of(node, |slot| slot)).chain(outputs).rev() {
            if task.node().is_none() || task.outputs.iter().flatten().any(|&id| is_read[id]) {
                task.reads().for_each(|id| is_read[id] = true);
                tasks.push(Arc::new(task));
            }
        }
        tasks.reverse();
        let values = main.inputs.iter().map(|&id| (id, Held::Fed(id))).collect();
        Self {
            tasks,
            values,
            fed: main.inputs.clone(),
            next_id: main.slots.end,
            draws: 0,
            steps: 0,
        }
    }
}
