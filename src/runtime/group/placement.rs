//! Which member of a group holds each weight and state tensor.

use super::streaming::{Slots, slots_of};
use crate::backend::memory_budget::size;
use crate::compiler::passes::partition::{Homes, Sparse, bundles, sparse_weights, weight_leaf};
use crate::dtype::TensorInfo;
use crate::error::{Error, Result};
use crate::graph::ir::Ir;
use crate::graph::prim::Leaf;
use crate::runtime::device::Device;

#[derive(Clone, Default)]
pub(super) struct Placement {
    pub homes: Homes,
    /// What each member holds.
    pub bytes: Vec<u64>,
    /// How many layers have their experts on the host.
    pub offloaded: usize,
    pub slots: Slots,
}

impl Placement {
    pub fn new(group: &str, members: &[Device], ir: &Ir, reserve: u64) -> Result<Self> {
        let mut free: Vec<u64> =
            members.iter().map(|member| member.free_memory().saturating_sub(reserve)).collect();
        let (mut placement, bundles) =
            (Self { bytes: vec![0; members.len()], ..Self::default() }, bundles(ir));
        if let [first, .., last] = members
            && last.pages_weights()
            && !first.pages_weights()
        {
            let needed = footprint(first, bundles.iter().flatten().map(|(_, info)| info));
            placement.offload(members, ir, needed, free[..members.len() - 1].iter().sum());
            free[0] = free[0].saturating_sub(footprint(first, &placement.slots.tensors));
        }

        let mut owner = 0;
        for bundle in bundles {
            if bundle.iter().all(|(leaf, _)| placement.homes.contains_key(leaf)) {
                continue;
            }
            let taken = |owner: usize| {
                let is_paged =
                    |leaf| matches!(leaf, &Leaf::Weight(_)) && members[owner].pages_weights();
                let allocated = bundle.iter().filter(|(leaf, _)| !is_paged(leaf));
                footprint(&members[owner], allocated.map(|(_, info)| info))
            };
            let has_room = |&owner: &usize| taken(owner) <= free[owner];
            owner = (owner..members.len()).find(has_room).ok_or_else(|| {
                let (name, full) = (&bundle[0].1.name, size(placement.bytes.iter().sum()));
                Error::OutOfMemory(format!(
                    "{group} is full with {full}, before {name:?} has a place"
                ))
            })?;
            free[owner] -= taken(owner);
            placement.bytes[owner] +=
                footprint(&members[owner], bundle.iter().map(|(_, info)| info));
            placement.homes.extend(bundle.iter().map(|(leaf, _)| (leaf.clone(), owner)));
        }
        Ok(placement)
    }

    /// Leaves the weights that a run reads least of on the host, which is the last member, until
    /// the others have `room` for the rest: first tables, and then experts from the last layer back.
    fn offload(&mut self, members: &[Device], ir: &Ir, mut needed: u64, room: u64) {
        let (first, host) = (&members[0], members.len() - 1);
        let (tables, experts): (Vec<_>, Vec<_>) =
            sparse_weights(ir).into_iter().partition(|set| set.flops == 0.0);
        for Sparse { weights, flops } in tables.into_iter().chain(experts.into_iter().rev()) {
            if needed + footprint(first, &self.slots.tensors) <= room {
                return;
            }
            needed -= footprint(first, &weights);
            self.bytes[host] += footprint(&members[host], &weights);
            self.homes.extend(weights.iter().map(|info| (weight_leaf(info), host)));
            if flops > 0.0 {
                self.offloaded += 1;
                let new: Vec<_> =
                    slots_of(&weights).filter(|slot| !self.slots.tensors.contains(slot)).collect();
                self.slots.tensors.extend(new);
            }
        }
        // Every run needs the other weights, so they have the first claim to the memory.
        if needed + footprint(first, &self.slots.tensors) > room {
            self.slots.tensors.clear();
        }
    }
}

fn footprint<'a>(device: &Device, tensors: impl IntoIterator<Item = &'a TensorInfo>) -> u64 {
    tensors.into_iter().map(|info| device.footprint(info)).sum()
}
