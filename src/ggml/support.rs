//! Which nodes the back end takes.

use std::sync::Mutex;

use foldhash::HashMap;
use vkgraph::{Graph, Limits, Options, Plan, Result};

use crate::abi::Tensor;
use crate::split::Split;
use crate::{describe, lock, ops, require, translate};

const MAX_ANSWERS: usize = 1 << 14;

/// So many tokens pay for bringing the weights from the host.
const MIN_OFFLOADED_TOKENS: usize = 32;

pub struct Support {
    limits: Limits,
    /// ggml asks several times about each node of each graph.
    answers: Mutex<HashMap<Split, bool>>,
}

impl Support {
    pub fn new(limits: &Limits) -> Self {
        Self { limits: limits.clone(), answers: Mutex::default() }
    }

    /// A node is supported if it can be translated, so there is no second list to keep right.
    pub fn has(&self, node: &Tensor<'_>) -> bool {
        if ops::is_view(node.op()) {
            return true;
        }
        let Ok(split) = describe::single(node) else { return false };
        let mut answers = lock(&self.answers);
        if answers.len() >= MAX_ANSWERS {
            answers.clear();
        }
        *answers.entry(split).or_insert_with_key(|split| {
            let declined =
                |error: &_| tracing::debug!("{} {:?} is declined: {error}", node.op(), node.name());
            self.check(split).inspect_err(declined).is_ok()
        })
    }

    fn check(&self, split: &Split) -> Result<()> {
        let largest = split.roots.iter().map(|root| root.bytes as u64).max().unwrap_or(0);
        require!(largest <= self.limits.max_buffer_bytes, "a tensor is larger than a buffer");
        let graph = Graph::new();
        translate::split(&graph, split, 0)?;
        // Planning takes long, and only an op that must be divided can fail it.
        if largest > self.limits.max_binding_bytes {
            Plan::new(&graph, &self.limits, &Options::default())?;
        }
        Ok(())
    }
}

/// Whether a node whose weights are on the host should run here all the same.
pub fn is_worth_its_weights(node: &Tensor<'_>) -> bool {
    let [outer, planes, rows, _] = node.shape();
    let tokens = match node.op() {
        "GET_ROWS" => 0,
        "MUL_MAT" => rows,
        "MUL_MAT_ID" | "ROPE" | "ROPE_BACK" => planes,
        _ => outer * planes * rows,
    };
    tokens >= MIN_OFFLOADED_TOKENS
}
