//! Takes out of a split what changes from token to token, so that decoding keeps its program.
//!
//! ggml states in a view's shape how much of a cache attention reads, and in a view's offset where
//! a copy writes. Here attention gets a longer view and the number of its keys, and the copy the
//! numbers of its rows.

use crate::memory::Address;
use crate::split::{Form, Node, Split, View};

/// A mask is padded to about so many elements, and beyond that to a power of two of keys.
const MASK_ELEMENTS: usize = 1 << 20;

/// The keys that a mask lets through are found in `f32`.
const MAX_KEYS: usize = 1 << 24;

/// The host writes the number of each row of a copy, so large copies keep their offsets.
const MAX_ROWS: usize = 64;

/// What was taken out.
#[derive(Default)]
pub struct Variables {
    pub integers: Vec<i32>,
    /// For each root of `Form::Padded`, how it lies in ggml's memory.
    pub masks: Vec<(Address, View)>,
}

impl Variables {
    pub fn take_from(split: &mut Split) -> Self {
        let mut variables = Self::default();
        let mut masks: Vec<_> =
            split.nodes.iter().filter_map(mask_of).map(|mask| mask.root).collect();
        masks.sort_unstable();
        masks.dedup();
        for mask in masks {
            variables.take_keys(split, mask);
        }
        (0..split.nodes.len()).for_each(|node| _ = variables.take_rows(split, node));
        variables
    }

    /// Lengthens the keys and values of all attention under one mask, if only that reads the mask.
    fn take_keys(&mut self, split: &mut Split, mask: usize) -> Option<()> {
        let Split { roots, nodes } = split;
        let (whole, first) = (roots[mask].whole, roots[mask].first);
        // The mask is an input, or a cast of one.
        let cast = (roots[mask].form == Form::Computed && nodes[first].operation.name == "CPY")
            .then_some(first);
        let input = cast.map_or(Some(whole), |cast| nodes[cast].source(0))?;
        let is_input = roots[input.root].form == Form::InMemory
            && !roots[input.root].is_written()
            && input == roots[input.root].whole
            && input.shape == whole.shape
            && cast.is_none_or(|cast| nodes[cast].result == whole)
            && input.dtype.is_float()
            && input.is_contiguous()
            && whole.is_contiguous()
            && input.elements() > 0;
        is_input.then_some(())?;

        let (keys, mut capacity, mut readers) = (whole.shape[3], MAX_KEYS, Vec::new());
        for (at, node) in nodes.iter().enumerate().filter(|(at, _)| Some(*at) != cast) {
            let uses =
                node.views().filter(|view| view.root == mask || view.root == input.root).count();
            if uses == 0 {
                continue;
            }
            (uses == 1 && mask_of(node) == Some(whole)).then_some(())?;
            for cache in [node.source(1)?, node.source(2)?] {
                let root = &roots[cache.root];
                // A quantized cache is converted in each run, as far as the view goes.
                let is_cache = root.form == Form::InMemory && cache.dtype.is_float();
                (is_cache && cache.shape[2] == keys && cache.elements() > 0).then_some(())?;
                let spare = root.bytes.checked_sub(cache.end())?;
                capacity = capacity.min(keys + spare.checked_div(cache.strides[2])?);
            }
            readers.push(at);
        }
        let rows = (whole.elements() / keys).next_power_of_two();
        let cells = keys.next_power_of_two().max(MASK_ELEMENTS / rows).min(capacity);
        (cells >= keys && rows * cells <= i32::MAX as usize).then_some(())?;

        let variable = self.integers.len();
        self.integers.push(keys as i32);
        self.masks.push((std::mem::take(&mut roots[input.root].address), input));
        let [padded_input, padded] = [input, whole].map(|mut view| {
            view.shape[3] = cells;
            (roots[view.root].whole, roots[view.root].bytes) = (view.packed(), view.bytes());
            view.packed()
        });
        roots[input.root].form = Form::Padded(variable);
        if let Some(cast) = cast.map(|cast| &mut nodes[cast]) {
            (cast.sources[0], cast.unread, cast.result) =
                (Some(padded_input), padded.shape, padded);
        }
        for at in readers {
            let node = &mut nodes[at];
            node.sources[1..3].iter_mut().flatten().for_each(|cache| cache.shape[2] = cells);
            (node.sources[3], node.variable) = (Some(padded), Some(variable));
        }
        Some(())
    }

    /// Turns the offset of a copy into a cache into the numbers of rows there.
    fn take_rows(&mut self, split: &mut Split, node: usize) -> Option<()> {
        let node = Some(&mut split.nodes[node]).filter(|node| node.operation.name == "CPY")?;
        let (source, result) = (node.source(0)?, node.result);
        let root = &split.roots[result.root];
        let row_bytes = source.shape[3] * result.dtype.block_bytes();
        let (first, count) = (result.offset / row_bytes, result.bytes() / row_bytes);
        let is_rows = root.form == Form::InMemory
            && result.dtype.is_float()
            && result.is_contiguous()
            && result.offset.is_multiple_of(row_bytes)
            && root.bytes.is_multiple_of(row_bytes)
            && result.bytes() < root.bytes
            && count <= MAX_ROWS;
        is_rows.then_some(())?;
        let rows = i32::try_from(first).ok()?..i32::try_from(first + count).ok()?;
        (node.result.offset, node.variable) = (0, Some(self.integers.len()));
        self.integers.extend(rows);
        Some(())
    }
}

fn mask_of(node: &Node) -> Option<View> {
    node.source(3).filter(|_| node.operation.name == "FLASH_ATTN_EXT")
}
