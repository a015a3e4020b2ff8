//! Checks every finished plan, so that a scheduling bug is an error and not a wrong number.

use std::collections::HashSet;
use std::ops::Range;

use foldhash::fast::RandomState;

use super::data::{Binding, Dispatch, Place, Plan};
use super::memory::{Places, TensorId, Tensors};
use super::ranges::{Map, RangeMap};
use crate::compiler::lower::{Launch, Shard};
use crate::error::{Error, Result};
use crate::limits::Limits;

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
            let Some(dispatches) = self.dispatches.get(segment.dispatches.clone()) else {
                return ensure(false, "a segment", "has dispatches that do not exist");
            };
            let waves = dispatches.chunk_by(|_, next| !next.barrier);
            waves.filter(|wave| wave.len() > 1).try_for_each(verify_no_race)?;
        }
        ensure(next == self.dispatches.len(), "a dispatch", "is in no segment")
    }

    fn verify_limits(&self, dispatch: &Dispatch, limits: &Limits) -> Result<()> {
        let Dispatch { label, pipeline, bindings, groups, grid, .. } = dispatch;
        let covered: u64 = grid.iter().map(|&extent| u64::from(extent)).product();
        ensure(
            grid.iter().all(|&extent| extent <= limits.max_workgroups),
            label,
            "has too large a grid",
        )?;
        ensure(covered >= groups.len() as u64, label, "has too small a grid")?;
        ensure(bindings.len() <= limits.max_bindings as usize, label, "has too many bindings")?;
        let declared = self.pipelines.get(*pipeline).map(|pipeline| pipeline.bindings as usize);
        ensure(declared == Some(bindings.len()), label, "does not match its pipeline")?;
        bindings.iter().try_for_each(|Binding { place, bytes, writes }| {
            let size = match *place {
                Place::Buffer(index) => self.buffers.get(index).map(|buffer| buffer.bytes),
                Place::Weight(index) => self.weights.get(index).map(Shard::bytes),
                Place::State(index) => self.state.get(index).map(Shard::bytes),
            };
            ensure(
                bytes.start < bytes.end && size.is_some_and(|size| bytes.end <= size),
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
    let written: HashSet<Place, RandomState> = bindings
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

/// The launch that wrote each byte last.
type Writers = RangeMap<Option<usize>>;

/// Bytes of a tensor, and the launch whose result they must hold, or `None` for what they held
/// before the run.
type Expectation = (TensorId, Range<u64>, Option<usize>);

/// Checks that reordering and the reuse of memory changed no data flow: wherever an access would
/// find some launch's bytes if the launches ran one by one on memory of their own, it finds that
/// launch's bytes in the given order and places too.
pub(super) fn verify_data_flow(
    launches: &[Launch],
    order: &[usize],
    tensors: &Tensors,
    places: &Places,
) -> Result<()> {
    let (expected, spans) = expectations(launches, tensors);
    let placed = |id, bytes: &Range<u64>| {
        let (place, offset) = places.of(id);
        (place, offset + bytes.start..offset + bytes.end)
    };
    let mut memory: Map<Place, Writers> = Map::default();
    for &index in order {
        let launch = &launches[index];
        let mut is_intact = true;
        for (id, bytes, writer) in &expected[spans[index].clone()] {
            let (place, bytes) = placed(*id, bytes);
            match memory.get(&place) {
                Some(writers) => writers.for_each_run(&bytes, |_, had| is_intact &= had == *writer),
                None => is_intact &= writer.is_none(),
            }
        }
        ensure(is_intact, &launch.label, "finds other data than it was built to read")?;

        for (id, bytes, _) in tensors.accesses(launch).filter(|access| access.2) {
            let (place, bytes) = placed(id, &bytes);
            let others = tensors.accesses(launch).filter(|(other, ..)| *other != id);
            let overlaps = others
                .map(|(other, its, _)| placed(other, &its))
                .any(|(at, its)| at == place && its.start < bytes.end && bytes.start < its.end);
            ensure(!overlaps, &launch.label, "writes over another of its tensors")?;
            memory.entry(place).or_default().update(&bytes, |_| Some(index));
        }
    }
    Ok(())
}

/// What each launch finds in program order, where each tensor has memory of its own: one list,
/// and each launch's span of it.
fn expectations(launches: &[Launch], tensors: &Tensors) -> (Vec<Expectation>, Vec<Range<usize>>) {
    let mut memory: Vec<Writers> = (0..tensors.count()).map(|_| Writers::default()).collect();
    let mut found = Vec::with_capacity(launches.iter().map(|it| it.accesses.len()).sum());
    let run = |(index, launch): (usize, &Launch)| {
        let first = found.len();
        for (id, bytes, _) in tensors.accesses(launch) {
            memory[id].for_each_run(&bytes, |bytes, writer| {
                // Arena bytes that nothing wrote are padding or about to be written.
                if writer.is_some() || !tensors.is_transient(id) {
                    found.push((id, bytes, writer));
                }
            });
        }
        for (id, bytes, _) in tensors.accesses(launch).filter(|access| access.2) {
            memory[id].update(&bytes, |_| Some(index));
        }
        first..found.len()
    };
    let spans = launches.iter().enumerate().map(run).collect();
    (found, spans)
}
