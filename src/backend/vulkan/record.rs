//! Turns a linked plan into command buffers, with timestamps if they are wanted.

use super::commands::{BarrierScope, Commands, Recorder};
use super::linked::Linked;
use super::timestamps::{SubmissionTimes, Timestamps, Timing};
use super::transfers;
use crate::compiler::plan::{Piece, Submission, Watchdog};
use crate::error::Result;

/// The submissions of a run, or of its rest. The commands drop first.
pub(super) struct Recording {
    pub commands: Commands,
    /// One for each command buffer. One that only copies has no pieces.
    pub submissions: Vec<Submission>,
    pub timing: Timing,
    pub is_whole: bool,
    timestamps: Option<Timestamps>,
}

impl Recording {
    /// Records a run, or its rest from where a piece starts. The first submission takes the inputs
    /// in, and the last hands the outputs back, so a short run is a single one.
    pub fn new(
        linked: &Linked,
        watchdog: &Watchdog,
        from: Option<&Piece>,
        timing: Timing,
    ) -> Result<Self> {
        let before =
            transfers::batches(if from.is_none() { linked.transfers_before() } else { Vec::new() });
        let after = transfers::batches(linked.transfers_after());
        let mut submissions = vec![Submission::default(); before.len() - 1];
        submissions.extend(watchdog.submissions(&linked.plan, from));
        let last_with_work = submissions.len().max(before.len()) - 1;
        submissions.resize(last_with_work + after.len(), Submission::default());

        let timestamps = (timing != Timing::Off)
            .then(|| Timestamps::new(&linked.context, &submissions))
            .transpose()?;
        let mut commands = Commands::new(&linked.context, submissions.len())?;
        for (index, Submission { pieces, .. }) in submissions.iter().enumerate() {
            let summary = linked.summary(pieces);
            let work = format!("segment {} of {} ({summary})", index + 1, submissions.len());
            commands.record(index, work, |recorder| {
                let mut queries = timestamps.as_ref().map(|it| it.reset(recorder, index));
                let mut stamp = |recorder: &Recorder| {
                    if let Some((pool, query)) = queries.as_mut().and_then(Iterator::next) {
                        recorder.timestamp(pool, query);
                    }
                };

                stamp(recorder);
                if let Some(batch) = before.get(index) {
                    // The poison fills the arena, which another program may still be using.
                    if linked.memory.guards.is_some() {
                        recorder.barrier(BarrierScope::device(), BarrierScope::COPIES);
                    }
                    batch.iter().for_each(|transfer| transfer.record(recorder));
                }
                recorder.barrier(BarrierScope::device(), BarrierScope::KERNELS);
                stamp(recorder);
                for (position, piece) in pieces.iter().enumerate() {
                    let waits = linked.plan.dispatches[piece.dispatch].barrier && position > 0;
                    if waits && timing != Timing::EachAlone {
                        recorder.barrier(BarrierScope::KERNELS, BarrierScope::KERNELS);
                    }
                    linked.dispatch(recorder, piece);
                    if timing == Timing::EachAlone {
                        recorder.barrier(BarrierScope::KERNELS, BarrierScope::KERNELS);
                    }
                    stamp(recorder);
                }
                if let Some(batch) = index.checked_sub(last_with_work).map(|at| &after[at]) {
                    if !batch.is_empty() {
                        recorder.barrier(BarrierScope::device(), BarrierScope::COPIES);
                    }
                    batch.iter().for_each(|transfer| transfer.record(recorder));
                    recorder.barrier(BarrierScope::device(), BarrierScope::HOST);
                }
                stamp(recorder);
            })?;
        }
        Ok(Self { commands, submissions, timing, is_whole: from.is_none(), timestamps })
    }

    /// The times of a submission that is done, if they were taken.
    pub fn times(&self, index: usize) -> Result<Option<SubmissionTimes>> {
        self.timestamps.as_ref().map(|timestamps| timestamps.read(index)).transpose()
    }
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
                recorder.barrier(BarrierScope::device(), BarrierScope::KERNELS);
                self.dispatch(recorder, &Piece { dispatch, groups: 0..0, grid: [1; 3] });
                recorder.barrier(BarrierScope::KERNELS, BarrierScope::device());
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
}
