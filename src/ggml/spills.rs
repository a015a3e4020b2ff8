//! Keeps apart the tensors of a program to which ggml has given the same memory.
//!
//! ggml's allocator lets a result take the place of an input that earlier nodes have finished with.
//! A program does not keep to the order of the nodes, so one of the two lies elsewhere in a run.

use vkgraph::Result;
use vkgraph::memory::Buffer;

use crate::require;
use crate::split::Root;

/// For each root, its offset in the spill buffer if it lies there, and the size of that buffer.
pub fn choose(roots: &[Root]) -> Result<(Vec<Option<u64>>, u64)> {
    let mut is_spilled: Vec<_> = roots.iter().map(|root| root.is_padded()).collect();
    for (at, root) in roots.iter().enumerate().filter(|(_, root)| root.is_bound()) {
        let conflicts = |old: &&Root| {
            old.is_bound() && (old.is_written() || root.is_written()) && old.overlaps(root)
        };
        let earlier: Vec<_> = roots[..at].iter().filter(conflicts).collect();
        require!(
            earlier.iter().all(|old| old.last <= root.first),
            "two tensors in use share their memory, but neither is a view of the other"
        );
        // What is written goes back after the run in the order of the roots, so the later wins.
        let in_place = earlier.iter().filter(|old| !is_spilled[old.whole.root]);
        if earlier.iter().any(|old| old.is_written())
            || in_place.map(|old| old.bytes).sum::<usize>() > root.bytes
        {
            is_spilled[at] = true;
        } else {
            earlier.iter().for_each(|old| is_spilled[old.whole.root] = true);
        }
    }
    let mut end = 0;
    let place = |(root, is_spilled): (&Root, bool)| {
        let bytes =
            if is_spilled { (root.bytes as u64).next_multiple_of(Buffer::ALIGNMENT) } else { 0 };
        end += bytes;
        is_spilled.then_some(end - bytes)
    };
    let offsets = roots.iter().zip(is_spilled).map(place).collect();
    Ok((offsets, end))
}
