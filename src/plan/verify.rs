//! Checks every finished plan, so that a scheduling bug is an error and not a wrong number.

use std::collections::HashMap;
use std::ops::Range;

use super::memory::{Places, Tensors};
use super::ranges::RangeMap;
use super::{Binding, Dispatch, Place, Plan};
use crate::dtype::planar;
use crate::error::{Error, Result};
use crate::limits::Limits;
use crate::lower::Launch;

fn ensure(holds: bool, label: &str, fault: &str) -> Result<()> {
    holds
        .then_some(())
        .ok_or_else(|| Error::Internal(format!("the plan is wrong: {label} {fault}")))
}

impl Plan {
    /// Checks that the plan keeps within the limits and its memory, and has no race.
    pub(crate) fn verify(&self, limits: &Limits) -> Result<()> {
        self.dispatches.iter().try_for_each(|dispatch| self.verify_limits(dispatch, limits))?;
        let mut next = 0;
        for segment in &self.segments {
            ensure(
                segment.dispatches.start == next,
                "a segment",
                "does not follow the one before",
            )?;
            next = segment.dispatches.end;
            let dispatches = &self.dispatches[segment.dispatches.clone()];
            dispatches.chunk_by(|_, next| !next.barrier).try_for_each(verify_no_race)?;
        }
        ensure(next == self.dispatches.len(), "a dispatch", "is in no segment")
    }

    fn verify_limits(&self, dispatch: &Dispatch, limits: &Limits) -> Result<()> {
        let Dispatch { label, bindings, groups, grid, .. } = dispatch;
        let covered: u64 = grid.iter().map(|&extent| u64::from(extent)).product();
        ensure(
            grid.iter().all(|&extent| extent <= limits.max_workgroups),
            label,
            "has too large a grid",
        )?;
        ensure(covered >= groups.len() as u64, label, "has too small a grid")?;
        ensure(bindings.len() <= limits.max_bindings as usize, label, "has too many bindings")?;
        bindings.iter().try_for_each(|Binding { place, bytes, writes }| {
            let size = match *place {
                Place::Buffer(index) => self.buffers[index].bytes,
                Place::Weight(index) => planar::tensor_bytes(&self.weights[index]),
                Place::State(index) => planar::tensor_bytes(&self.state[index]),
            };
            ensure(
                bytes.start < bytes.end && bytes.end <= size,
                label,
                "reaches outside its memory",
            )?;
            ensure(
                bytes.end - bytes.start <= limits.max_binding_bytes,
                label,
                "has too large a binding",
            )?;
            ensure(
                bytes.start.is_multiple_of(limits.binding_alignment.into()),
                label,
                "has a misaligned binding",
            )?;
            ensure(!(*writes && matches!(place, Place::Weight(_))), label, "writes a weight")
        })
    }
}

/// Sweeps the bindings in the order of their addresses. This shares no code with what placed the
/// barriers.
fn verify_no_race(concurrent: &[Dispatch]) -> Result<()> {
    let numbered = concurrent.iter().enumerate();
    let mut bindings: Vec<(usize, &Binding)> = numbered
        .flat_map(|(index, dispatch)| dispatch.bindings.iter().map(move |binding| (index, binding)))
        .collect();
    let written: std::collections::HashSet<Place> = bindings
        .iter()
        .filter(|(_, binding)| binding.writes)
        .map(|(_, binding)| binding.place)
        .collect();
    bindings.retain(|(_, binding)| written.contains(&binding.place));
    bindings.sort_by_key(|(_, binding)| (binding.place, binding.bytes.start));

    let (mut open_reads, mut open_writes) = (Vec::<(usize, &Binding)>::new(), Vec::new());
    for (index, binding) in bindings {
        let meets = |open: &mut Vec<(usize, &Binding)>| {
            open.retain(|(_, other)| {
                other.place == binding.place && other.bytes.end > binding.bytes.start
            });
            open.iter().any(|(other, _)| *other != index)
        };
        let races = meets(&mut open_writes) || binding.writes && meets(&mut open_reads);
        ensure(
            !races,
            &concurrent[index].label,
            "races with another dispatch: a barrier is missing",
        )?;
        if binding.writes { &mut open_writes } else { &mut open_reads }.push((index, binding));
    }
    Ok(())
}

/// Checks that reordering and the reuse of memory changed no data flow: wherever an access would
/// find some launch's bytes if the launches ran one by one on memory of their own, it finds that
/// launch's bytes in the given order and places too.
pub(super) fn verify_data_flow(
    launches: &[Launch],
    order: &[usize],
    tensors: &Tensors,
    places: &Places,
) -> Result<()> {
    /// The launch that wrote last.
    type Writers = RangeMap<Option<usize>>;

    let mut own_memory: HashMap<usize, Writers> = HashMap::new();
    let mut expected: Vec<Vec<(usize, Range<u64>, Option<usize>)>> =
        Vec::with_capacity(launches.len());
    for (index, launch) in launches.iter().enumerate() {
        let mut found = Vec::new();
        for (id, bytes, _) in tensors.accesses(launch) {
            let runs: Vec<_> = own_memory.entry(id).or_default().runs(&bytes).collect();
            let ends = runs.iter().skip(1).map(|(start, _)| *start).chain([bytes.end]);
            let runs =
                runs.iter().zip(ends).map(|(&(start, writer), end)| (id, start..end, writer));
            // Arena bytes that nothing wrote are padding or about to be written, and may hold anything.
            found.extend(runs.filter(|(.., writer)| writer.is_some() || !tensors.is_transient(id)));
        }
        expected.push(found);
        for (id, bytes, _) in tensors.accesses(launch).filter(|access| access.2) {
            own_memory.entry(id).or_default().update(&bytes, |_| Some(index));
        }
    }

    let mut real_memory: HashMap<Place, Writers> = HashMap::new();
    let placed = |id, bytes: &Range<u64>| {
        let (place, offset) = places.of(id);
        (place, offset + bytes.start..offset + bytes.end)
    };
    for &index in order {
        for (id, bytes, writer) in &expected[index] {
            let (place, bytes) = placed(*id, bytes);
            let is_intact =
                real_memory.entry(place).or_default().runs(&bytes).all(|run| run.1 == *writer);
            ensure(
                is_intact,
                &launches[index].label,
                "finds other data than it was built to read",
            )?;
        }
        for (id, bytes, _) in tensors.accesses(&launches[index]).filter(|access| access.2) {
            let (place, bytes) = placed(id, &bytes);
            real_memory.entry(place).or_default().update(&bytes, |_| Some(index));
        }
    }
    Ok(())
}
