//! Turns a linked plan into command buffers, with timestamps if they are wanted.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use ash::vk;

use super::chores::{self, Chore, Contents};
use super::commands::{Commands, Party, Recorder};
use super::context::Owned;
use super::instance::failure;
use super::linked::Linked;
use super::memory::Mapped;
use super::tensors::Region;
use crate::compiler::plan::{BufferKind, Guard, Pace, Piece, Stint};
use crate::error::Result;

/// What `Options::guards` fills memory with: a NaN in every float type.
pub(super) const POISON: u8 = 0xff;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Timing {
    Off,
    /// A timestamp follows each dispatch.
    AsPlanned,
    /// A barrier does too.
    EachAlone,
}

/// The submissions of a run, or of its rest. The commands drop first.
pub(super) struct Recording {
    pub commands: Commands,
    /// One for each command buffer. One that only copies has no pieces.
    pub stints: Vec<Stint>,
    pub timing: Timing,
    pub is_whole: bool,
    clock: Option<Clock>,
}

/// Each submission notes when it begins, has done its first chores, has done each piece, and ends.
struct Clock {
    pool: Owned<vk::QueryPool>,
    queries: Vec<Range<usize>>,
}

/// How long a submission took.
pub(super) struct Lap {
    pub whole: Duration,
    pub pieces: Vec<Duration>,
}

impl Clock {
    fn new(linked: &Linked, stints: &[Stint]) -> Result<Self> {
        let mut count = 0;
        let take = |stint: &Stint| {
            let first = count;
            count += stint.pieces.len() + 3;
            first..count
        };
        let queries = stints.iter().map(take).collect();
        let info = vk::QueryPoolCreateInfo::default()
            .query_type(vk::QueryType::TIMESTAMP)
            .query_count(count as u32);
        // SAFETY: there is a stint, so the count is not 0.
        let pool = linked.context.create("create a query pool", |device| unsafe {
            device.create_query_pool(&info, None)
        })?;
        Ok(Self { pool, queries })
    }
}

impl Recording {
    /// Records a run, or its rest from where a piece starts. The first submission takes the inputs
    /// in, and the last hands the outputs back, so a short run is a single one.
    pub fn new(linked: &Linked, pace: &Pace, from: Option<&Piece>, timing: Timing) -> Result<Self> {
        let before = chores::batches(if from.is_none() { linked.prologue() } else { Vec::new() });
        let after = chores::batches(linked.epilogue());
        let mut stints = vec![Stint::default(); before.len() - 1];
        stints.extend(pace.cut(&linked.plan, from));
        let last_with_work = stints.len().max(before.len()) - 1;
        stints.resize(last_with_work + after.len(), Stint::default());

        let clock = (timing != Timing::Off).then(|| Clock::new(linked, &stints)).transpose()?;
        let mut commands = Commands::new(&linked.context, stints.len())?;
        for (index, Stint { pieces, .. }) in stints.iter().enumerate() {
            let summary = linked.summary(pieces);
            let work = format!("segment {} of {} ({summary})", index + 1, stints.len());
            commands.record(index, work, |recorder| {
                let mut queries = clock.as_ref().map(|Clock { pool, queries }| {
                    recorder.reset_queries(pool.raw, queries[index].clone());
                    queries[index].clone().map(|query| (pool.raw, query))
                });
                let mut stamp = |recorder: &Recorder| {
                    if let Some((pool, query)) = queries.as_mut().and_then(Iterator::next) {
                        recorder.timestamp(pool, query);
                    }
                };

                stamp(recorder);
                if let Some(batch) = before.get(index) {
                    // Of what the prologue writes, only the arena is shared with other programs.
                    if linked.memory.guards.is_some() {
                        recorder.barrier(Party::device(), Party::COPIES);
                    }
                    batch.iter().for_each(|chore| chore.record(recorder));
                }
                recorder.barrier(Party::device(), Party::KERNELS);
                stamp(recorder);
                for (position, piece) in pieces.iter().enumerate() {
                    let waits = linked.plan.dispatches[piece.dispatch].barrier && position > 0;
                    if waits && timing != Timing::EachAlone {
                        recorder.barrier(Party::KERNELS, Party::KERNELS);
                    }
                    linked.dispatch(recorder, piece);
                    if timing == Timing::EachAlone {
                        recorder.barrier(Party::KERNELS, Party::KERNELS);
                    }
                    stamp(recorder);
                }
                if let Some(batch) = index.checked_sub(last_with_work).map(|at| &after[at]) {
                    recorder.barrier(Party::device(), Party::COPIES);
                    batch.iter().for_each(|chore| chore.record(recorder));
                    recorder.barrier(Party::COPIES, Party::HOST);
                }
                stamp(recorder);
            })?;
        }
        Ok(Self { commands, stints, timing, is_whole: from.is_none(), clock })
    }

    /// The times of a submission that is done, if they were taken. Vulkan lets timestamps be
    /// compared only within one submission, and only in their valid bits.
    pub fn lap(&self, index: usize) -> Result<Option<Lap>> {
        let Some(Clock { pool, queries }) = &self.clock else { return Ok(None) };
        let (context, first) = (&pool.context, queries[index].start as u32);
        let mut ticks = vec![0_u64; queries[index].len()];
        let flags = vk::QueryResultFlags::TYPE_64 | vk::QueryResultFlags::WAIT;
        // SAFETY: the pool has those queries, and the submission wrote them all.
        unsafe { context.device.get_query_pool_results(pool.raw, first, &mut ticks, flags) }
            .map_err(|result| failure("read timestamps", result))?;
        let (bits, period) =
            (context.adapter.timestamp_bits, context.adapter.properties.limits.timestamp_period);
        let between = |start: usize, end: usize| elapsed(ticks[start], ticks[end], bits, period);
        let last = ticks.len() - 1;
        let pieces = (2..last).map(|end| between(end - 1, end)).collect();
        Ok(Some(Lap { whole: between(0, last), pieces }))
    }
}

/// The time between two readings of a clock of so many bits, and nanoseconds a tick.
fn elapsed(start: u64, end: u64, bits: u32, period: f32) -> Duration {
    let mask = u64::MAX >> (64 - bits.clamp(1, 64));
    let ticks = end.wrapping_sub(start) & mask;
    // Timestamps of work that overlaps may be written out of order.
    let ticks = if ticks > mask / 2 { 0 } else { ticks };
    Duration::from_nanos((ticks as f64 * f64::from(period)) as u64)
}

impl Linked {
    /// Dispatches each pipeline once with no workgroup to run. Some drivers finish building it
    /// only then, which would pass for a slow kernel.
    pub fn warm_up(&self) -> Result<()> {
        let mut is_warm = vec![false; self.pipelines.len()];
        let mut commands = Commands::new(&self.context, is_warm.len().max(1))?;
        for (dispatch, planned) in self.plan.dispatches.iter().enumerate() {
            if std::mem::replace(&mut is_warm[planned.pipeline], true) {
                continue;
            }
            // Each is a submission of its own, since together they could pass for a hang.
            let work = format!("the first use of {}", planned.label);
            commands.record(planned.pipeline, work, |recorder| {
                recorder.barrier(Party::device(), Party::KERNELS);
                self.dispatch(recorder, &Piece { dispatch, groups: 0..0, grid: [1; 3] });
                recorder.barrier(Party::KERNELS, Party::device());
            })?;
            commands.submit(planned.pipeline)?;
        }
        commands.wait_for_all().map(drop)
    }

    fn dispatch(&self, recorder: &mut Recorder, piece: &Piece) {
        let planned = &self.plan.dispatches[piece.dispatch];
        let (pipeline, set) = (&self.pipelines[planned.pipeline], self.sets[piece.dispatch]);
        recorder.dispatch(piece, &planned.label, pipeline, set);
    }

    fn summary(&self, pieces: &[Piece]) -> String {
        const SHOWN_AT_EACH_END: usize = 4;
        let label = |piece: &Piece| &*self.plan.dispatches[piece.dispatch].label;
        let mut labels: Vec<_> = pieces.iter().map(label).collect();
        let hidden = SHOWN_AT_EACH_END..labels.len().saturating_sub(SHOWN_AT_EACH_END);
        let note = format!("{} more", hidden.len());
        if !hidden.is_empty() {
            labels.splice(hidden, [&*note]);
        }
        if labels.is_empty() { "inputs or outputs".to_owned() } else { labels.join("; ") }
    }

    /// Each of the plan's buffers, with its copy on the host if it has one.
    fn buffers(&self) -> impl Iterator<Item = (&BufferKind, &Region, Option<&Mapped>)> {
        let memory = self.memory.buffers.iter().zip(&self.memory.mapped);
        self.plan.buffers.iter().zip(memory).map(|(buffer, (region, mapped))| {
            let copy =
                mapped.as_ref().filter(|mapped| !Arc::ptr_eq(&mapped.buffer, &region.buffer));
            (&buffer.kind, region, copy)
        })
    }

    fn prologue(&self) -> Vec<Chore<'_>> {
        let has_guards = self.memory.guards.is_some();
        let chores = self.buffers().filter_map(|(kind, region, copy)| {
            Some(region.chore(match (kind, copy) {
                (BufferKind::Inputs, Some(copy)) => Contents::Copy(&copy.buffer, 0),
                (BufferKind::Counters, _) => Contents::Fill(0),
                (BufferKind::Arena | BufferKind::Outputs, _) if has_guards => {
                    Contents::Fill(POISON)
                }
                _ => return None,
            }))
        });
        chores.collect()
    }

    fn epilogue(&self) -> Vec<Chore<'_>> {
        let mut chores = Vec::new();
        for (kind, Region { buffer, bytes, .. }, copy) in self.buffers() {
            if let (BufferKind::Outputs, Some(copy)) = (kind, copy) {
                let contents = Contents::Copy(buffer, 0);
                chores.push(Chore { to: &copy.buffer, offset: 0, bytes: *bytes, contents });
            }
        }
        if let Some(copies) = &self.memory.guards {
            let mut offset = 0;
            for Guard { buffer, bytes, .. } in &self.plan.guards {
                let contents = Contents::Copy(&self.memory.buffers[*buffer].buffer, bytes.start);
                let bytes = bytes.end - bytes.start;
                chores.push(Chore { to: &copies.buffer, offset, bytes, contents });
                offset += bytes;
            }
        }
        chores
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_clock_may_wrap_in_its_valid_bits_and_never_runs_backwards() {
        let readings = [(10, 30, 64), ((1 << 36) - 5, 15, 36), (7 << 36, 20, 36), (30, 10, 64)];
        let nanos = readings.map(|(start, end, bits)| elapsed(start, end, bits, 2.5).as_nanos());
        assert_eq!(nanos, [50, 50, 50, 0]);
    }
}
