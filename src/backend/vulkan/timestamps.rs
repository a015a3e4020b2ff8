//! Profiling: timestamp queries, and the times that are read from them.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use ash::vk;

use super::commands::Recorder;
use super::context::{Context, Owned};
use super::instance::failure;
use crate::compiler::plan::{Piece, Submission};
use crate::error::Result;

/// Whether and how a run is timed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Timing {
    Off,
    /// A timestamp follows each dispatch.
    AsPlanned,
    /// A barrier and a timestamp follow each dispatch.
    EachAlone,
}

/// The queries of a recording. A submission writes one when it begins, one after its first
/// transfers, one after each piece, and one when it ends.
pub(super) struct Timestamps {
    pool: Owned<vk::QueryPool>,
    queries: Vec<Range<usize>>,
}

pub(super) struct SubmissionTimes {
    pub whole: Duration,
    pub pieces: Vec<Duration>,
}

impl Timestamps {
    pub fn new(context: &Arc<Context>, submissions: &[Submission]) -> Result<Self> {
        let mut count = 0;
        let take = |submission: &Submission| {
            let first = count;
            count += submission.pieces.len() + 3;
            first..count
        };
        let queries = submissions.iter().map(take).collect();
        let info = vk::QueryPoolCreateInfo::default()
            .query_type(vk::QueryType::TIMESTAMP)
            .query_count(count as u32);
        // SAFETY: every recording has a submission, so the count is not 0.
        let pool = context.create("create a query pool", |device| unsafe {
            device.create_query_pool(&info, None)
        })?;
        Ok(Self { pool, queries })
    }

    /// Records the reset of a submission's queries, and returns them in the order to write them.
    pub fn reset(
        &self,
        recorder: &Recorder,
        submission: usize,
    ) -> impl Iterator<Item = (vk::QueryPool, usize)> + use<> {
        let (pool, queries) = (self.pool.raw, self.queries[submission].clone());
        recorder.reset_queries(pool, queries.clone());
        queries.map(move |query| (pool, query))
    }

    /// The times of a submission that is done. Vulkan lets timestamps be compared only within one
    /// submission, and only in their valid bits.
    pub fn read(&self, submission: usize) -> Result<SubmissionTimes> {
        let (Owned { raw: pool, context }, queries) = (&self.pool, &self.queries[submission]);
        let (first, mut ticks) = (queries.start as u32, vec![0_u64; queries.len()]);
        let flags = vk::QueryResultFlags::TYPE_64 | vk::QueryResultFlags::WAIT;
        // SAFETY: the pool has those queries, and the submission wrote them all.
        unsafe { context.device.get_query_pool_results(*pool, first, &mut ticks, flags) }
            .map_err(|result| failure("read timestamps", result))?;
        let (bits, period) =
            (context.adapter.timestamp_bits, context.adapter.properties.limits.timestamp_period);
        let between = |start: usize, end: usize| elapsed(ticks[start], ticks[end], bits, period);
        let last = ticks.len() - 1;
        let pieces = (2..last).map(|end| between(end - 1, end)).collect();
        Ok(SubmissionTimes { whole: between(0, last), pieces })
    }
}

/// The time between two readings of a clock with `bits` valid bits and `period` ns a tick.
fn elapsed(start: u64, end: u64, bits: u32, period: f32) -> Duration {
    let mask = u64::MAX >> (64 - bits.clamp(1, 64));
    let ticks = end.wrapping_sub(start) & mask;
    // Timestamps of work that overlaps may be written out of order.
    let ticks = if ticks > mask / 2 { 0 } else { ticks };
    Duration::from_nanos((ticks as f64 * f64::from(period)) as u64)
}

/// The times of a whole run.
#[derive(Default)]
pub(crate) struct RunTimes {
    pub submissions: Vec<Duration>,
    pub(super) pieces: Vec<(Piece, Duration)>,
}

impl RunTimes {
    /// When each dispatch would begin and end if there were no gaps between submissions.
    pub fn dispatches(&self) -> Vec<Range<Duration>> {
        let mut now = Duration::ZERO;
        let span = |pieces: &[(Piece, Duration)]| {
            let start = now;
            now += pieces.iter().map(|(_, time)| time).sum::<Duration>();
            start..now
        };
        self.pieces.chunk_by(|a, b| a.0.dispatch == b.0.dispatch).map(span).collect()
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
