//! From ggml's nodes to a [`Split`], and which of their results ggml can observe.

use std::ptr;

use foldhash::{HashMap, HashSet};
use vkgraph::{Error, Result};

use crate::abi::{Cgraph, Tensor};
use crate::gpu::Gpu;
use crate::memory::{Location, Usage};
use crate::ops::{self, Operation};
use crate::require;
use crate::split::{Form, Node, Root, Split, View};

/// A tensor's identity.
fn key(tensor: &Tensor<'_>) -> usize {
    ptr::from_ref(tensor).addr()
}

/// Describes as many of the nodes as can run in one program, and says how many those are.
pub fn split(gpu: &Gpu, graph: &Cgraph<'_>, nodes: &[&Tensor<'_>]) -> Result<(Split, usize)> {
    let mut builder = Builder::new(|root: &Tensor<'_>| root.locate(gpu));
    let mut seen = HashSet::default();
    for node in nodes {
        // A node that comes again is computed again, which one program would not do.
        if seen.contains(&key(node)) || builder.reads_an_alias(node) {
            break;
        }
        seen.insert(key(node));
        if node.is_chosen() {
            let cause = |error| format!("{} {:?} cannot run: {error}", node.op(), node.name());
            builder.add(node).map_err(|error| Error::Unsupported(cause(error)))?;
        }
    }
    let is_wanted = match seen.len() == nodes.len() {
        true => builder.wanted(graph, nodes),
        // ggml's counts do not tell what the other nodes read.
        false => vec![true; builder.split.roots.len()],
    };
    builder.choose_stores(&is_wanted);
    Ok((builder.split, seen.len()))
}

/// Describes a node that may have no memory yet.
pub fn single(node: &Tensor<'_>) -> Result<Split> {
    let mut builder = Builder::new(|_: &Tensor<'_>| Ok(Location::default()));
    builder.add(node)?;
    Ok(builder.split)
}

struct Builder<F> {
    split: Split,
    /// The position of each root, and what its buffer is for.
    positions: HashMap<usize, usize>,
    usages: Vec<Usage>,
    /// For each buffer, the roots there that have been written.
    written: HashMap<usize, Vec<usize>>,
    locate: F,
}

impl<F: Fn(&Tensor<'_>) -> Result<Location>> Builder<F> {
    fn new(locate: F) -> Self {
        let (split, positions, usages, written) = Default::default();
        Self { split, positions, usages, written, locate }
    }

    /// Whether a source is new here, but lies where an earlier node has written. In a compute buffer
    /// that is only memory which the allocator has used again.
    fn reads_an_alias(&self, node: &Tensor<'_>) -> bool {
        let sources = node.src.iter().flatten().map(|source| source.root().0);
        let mut new = sources.filter(|root| {
            !self.positions.contains_key(&key(root)) && !ptr::eq(*root, node.root().0)
        });
        let is_written = |root: &Tensor<'_>| {
            let Ok(Location { address, usage: Usage::Unknown }) = (self.locate)(root) else {
                return false;
            };
            let mut written = self.written.get(&address.buffer).into_iter().flatten();
            written.any(|&at| self.split.roots[at].overlaps_range(address, root.bytes()))
        };
        !ops::is_view(node.op()) && new.any(is_written)
    }

    fn add(&mut self, tensor: &Tensor<'_>) -> Result<()> {
        let name = tensor.op();
        if ops::is_view(name) || tensor.shape().contains(&0) {
            return Ok(());
        }
        let operation = Operation::named(name)?;
        let count = tensor.src.iter().rposition(Option::is_some).map_or(0, |last| last + 1);
        let sources = tensor.src[..count].iter().enumerate().map(|(index, source)| {
            source.filter(|_| operation.unread != Some(index)).map(|it| self.view(it)).transpose()
        });
        let sources = sources.collect::<Result<_>>()?;
        let unread =
            operation.unread.and_then(|index| tensor.src[index]).map_or([0; 4], Tensor::shape);

        let (known, at) = (self.split.roots.len(), self.split.nodes.len());
        let result = self.view(tensor)?;
        let root = &mut self.split.roots[result.root];
        if root.last_write.replace(at).is_none() {
            self.written.entry(root.address.buffer).or_default().push(result.root);
        }
        if result.root == known && result.covers(root) {
            root.form = Form::Stored;
        }
        let node = Node {
            operation,
            parameters: tensor.op_params,
            sources,
            unread,
            result,
            variable: None,
        };
        for view in operation.also_writes.iter().filter_map(|&index| node.source(index)) {
            self.split.roots[view.root].last_write = Some(at);
        }
        self.split.nodes.push(node);
        Ok(())
    }

    fn view(&mut self, tensor: &Tensor<'_>) -> Result<View> {
        let (owner, at, roots) = (tensor.root().0, self.split.nodes.len(), &mut self.split.roots);
        let position = *self.positions.entry(key(owner)).or_insert(roots.len());
        if position == roots.len() {
            let bytes = owner.bytes();
            let Location { address, usage } =
                if bytes > 0 { (self.locate)(owner)? } else { Location::default() };
            self.usages.push(usage);
            roots.push(Root {
                whole: View::of(owner, position)?,
                bytes,
                address,
                form: Form::InMemory,
                first: at,
                last: at,
                last_write: None,
                is_weight: usage == Usage::Weights,
            });
        }
        let root = &mut roots[position];
        root.last = at;
        let view = if ptr::eq(owner, tensor) { root.whole } else { View::of(tensor, position)? };
        require!(view.dtype == root.whole.dtype, "it reads {} as {}", root.whole.dtype, view.dtype);
        Ok(view)
    }

    /// Leaves `Form::Stored` only to the roots that ggml can read after the split.
    fn choose_stores(&mut self, is_wanted: &[bool]) {
        let reused = self.reused_buffers();
        let roots = &mut self.split.roots;
        let is_overwritten = |root: &Root| {
            let mut later = roots[root.whole.root + 1..].iter().filter(|it| it.first >= root.last);
            later.any(|it| it.is_written() && it.overlaps(root))
        };
        // Where each tensor has memory of its own, a program may read any of them.
        let is_kept = |(root, &is_wanted): (&Root, &bool)| {
            root.form != Form::Stored
                || !reused.contains(&root.address.buffer)
                || is_wanted && !is_overwritten(root)
        };
        let are_kept: Vec<_> = roots.iter().zip(is_wanted).map(is_kept).collect();
        for (root, _) in roots.iter_mut().zip(are_kept).filter(|(_, is_kept)| !is_kept) {
            (root.form, root.address) = (Form::Computed, Default::default());
        }
    }

    /// For each root, whether it or a view of it is flagged, is used elsewhere, or is never used.
    fn wanted(&self, graph: &Cgraph<'_>, nodes: &[&Tensor<'_>]) -> Vec<bool> {
        let mut uses = HashMap::<usize, usize>::default();
        for source in nodes.iter().flat_map(|node| node.src.iter().flatten()) {
            *uses.entry(key(source)).or_default() += 1;
        }
        let position = |tensor: &Tensor<'_>| self.positions.get(&key(tensor.root().0)).copied();
        // The uses of a root that is no node are not known. A root comes before its views.
        let mut is_wanted = vec![true; self.split.roots.len()];
        for &node in nodes {
            let Some(root) = position(node) else { continue };
            let here = uses.get(&key(node)).copied().unwrap_or(0);
            // A cast is its own source.
            let own = node.src.iter().flatten().filter(|source| ptr::eq(**source, node)).count();
            let (is_unused, is_view) = (here == own, !ptr::eq(node.root().0, node));
            is_wanted[root] = is_view && is_wanted[root]
                || node.is_flagged()
                || is_unused
                || here != graph.uses(node);
        }
        // The scheduler's callback stops at a node, and may read its sources, as llama-imatrix does.
        if let (None, Some(last)) = (graph.uid(), nodes.last()) {
            last.src
                .iter()
                .flatten()
                .filter_map(|it| position(it))
                .for_each(|root| is_wanted[root] = true);
        }
        is_wanted
    }

    /// The buffers in which ggml's allocator gives the memory of one tensor to the next. An RPC
    /// server is not told what a buffer is for, so there only the addresses show it.
    fn reused_buffers(&self) -> HashSet<usize> {
        let roots = self.split.roots.iter().zip(&self.usages).filter(|(root, _)| root.bytes > 0);
        let (declared, mut others): (Vec<_>, _) = roots
            .filter(|(_, usage)| **usage != Usage::Weights)
            .partition(|(_, usage)| **usage == Usage::Compute);
        others.sort_unstable_by_key(|(root, _)| root.address);
        let take_turns =
            |a: &Root, b: &Root| a.overlaps(b) && (a.last <= b.first || b.last <= a.first);
        let shared = others.array_windows().filter(|[a, b]| take_turns(a.0, b.0)).map(|[a, _]| a);
        declared.iter().chain(shared).map(|(root, _)| root.address.buffer).collect()
    }
}
