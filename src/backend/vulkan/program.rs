//! The running of a plan.
//!
//! A program that might overrun its bound is timed in its first run, and then recorded again by
//! what its [`Pace`] has learnt. From then on a run only submits, and has no timestamps; the host's
//! clock tells when to time it again.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use super::context::Context;
use super::linked::{Linked, Operands};
use super::pipelines::Pipelines;
use super::queue::Handover;
use super::record::{POISON, Recording, Timing};
use crate::compiler::plan::{Bank, Pace, Piece, Plan, PortBank};
use crate::dtype::planar;
use crate::error::{Error, Result};
use crate::limits::Limits;

/// How many segments a run that can be cancelled keeps queued, so that the device never idles.
const SEGMENTS_AHEAD: usize = 2;

/// The recording comes first, because it must drop before what it uses.
pub(crate) struct Program {
    recording: Recording,
    linked: Linked,
    pace: Pace,
    /// What the next run needs, unless it is profiled.
    due: Timing,
    /// Whether the pace has changed since the recording was made.
    is_stale: bool,
    /// Whether work may be in flight.
    is_busy: bool,
    /// When the run in flight began, once all of it is submitted.
    started: Option<Instant>,
    times: Times,
}

/// Of the latest timed run.
#[derive(Default)]
struct Times {
    segments: Vec<Duration>,
    pieces: Vec<(Piece, Duration)>,
}

fn ms(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}

impl Program {
    pub fn new(
        context: &Arc<Context>,
        pipelines: &Pipelines,
        plan: Plan,
        operands: Operands,
        limits: &Limits,
    ) -> Result<Self> {
        let pace = Pace::new(&plan, limits);
        let linked = Linked::new(context, pipelines, plan, operands, limits)?;
        let needs_caution = pace.cut(&linked.plan, None).len() > linked.plan.segments.len();
        let mut due = Timing::Off;
        if needs_caution && context.adapter.timestamp_bits > 0 {
            linked.warm_up()?;
            due = Timing::AsPlanned;
        }
        let recording = Recording::new(&linked, &pace, None, due)?;
        context.check()?;
        let (is_stale, is_busy, started, times) = Default::default();
        Ok(Self { recording, linked, pace, due, is_stale, is_busy, started, times })
    }

    pub fn plan(&self) -> &Plan {
        &self.linked.plan
    }

    /// Fills one of the plan's inputs from GGUF's layout.
    pub fn set(&mut self, input: usize, bytes: &[u8]) -> Result<()> {
        self.settle()?;
        for port @ PortBank { bank, buffer, .. } in &self.linked.plan.inputs[input].banks {
            let Bank { info, gguf, .. } = bank;
            let mapped = self.linked.memory.mapped[*buffer].as_mut();
            mapped.ok_or_else(|| misplaced(port))?.write(range(port), |to| {
                planar::pack(info.dtype, info.shape.row_len(), &bytes[gguf.clone()], to);
                Ok(())
            })?;
        }
        Ok(())
    }

    /// Reads one of the plan's outputs into GGUF's layout.
    pub fn get(&mut self, output: usize, bytes: &mut [u8]) -> Result<()> {
        self.settle()?;
        for port @ PortBank { bank, buffer, .. } in &self.linked.plan.outputs[output].banks {
            let Bank { info, gguf, .. } = bank;
            let mapped = self.linked.memory.mapped[*buffer].as_ref();
            let from = mapped.ok_or_else(|| misplaced(port))?.read(range(port))?;
            planar::unpack(info.dtype, info.shape.row_len(), from, &mut bytes[gguf.clone()]);
        }
        Ok(())
    }

    /// Queues a run. Given `cancel`, it stays just ahead of the device, and stops and clears the
    /// flag if it finds it set.
    pub fn submit(&mut self, cancel: Option<&AtomicBool>) -> Result<()> {
        self.settle()?;
        match cancel {
            Some(cancel) => self.submit_gradually(self.due, cancel),
            // SAFETY: there are no semaphores.
            None => unsafe { self.submit_between(Handover::default()) },
        }
    }

    /// Queues a whole run, which waits for some semaphores and then signals others.
    ///
    /// # Safety
    ///
    /// The semaphores may be waited for and signalled, and live until that is done.
    pub unsafe fn submit_between(&mut self, Handover { waits, signals }: Handover) -> Result<()> {
        self.settle()?;
        let started = self.begin(self.due)?;
        let last = self.recording.commands.len() - 1;
        for index in 0..=last {
            let handover = Handover {
                waits: if index == 0 { waits } else { &[] },
                signals: if index == last { signals } else { &[] },
            };
            // SAFETY: the caller's promise.
            unsafe { self.recording.commands.submit_with(index, handover) }?;
        }
        self.started = Some(started);
        Ok(())
    }

    /// Records the commands for `submit_timed`.
    pub fn prepare_timed(&mut self) -> Result<()> {
        let adapter = &self.linked.context.adapter;
        if adapter.timestamp_bits == 0 {
            return Err(Error::Unsupported(format!("{} has no timestamps", adapter.name)));
        }
        self.settle()?;
        self.record(Timing::EachAlone)
    }

    /// Queues a run in which each dispatch is alone and timed.
    pub fn submit_timed(&mut self) -> Result<()> {
        self.prepare_timed()?;
        self.submit_gradually(Timing::EachAlone, &AtomicBool::new(false))
    }

    /// Waits for the run that was submitted, and checks its guards.
    pub fn wait(&mut self) -> Result<()> {
        self.settle()?;
        if self.recording.timing == Timing::AsPlanned {
            // So that the next run need only submit.
            self.record(self.due)?;
        }
        let Some(copies) = &self.linked.memory.guards else { return Ok(()) };
        let mut rest = copies.read(0..copies.buffer.bytes)?;
        for guard in &self.plan().guards {
            let bytes;
            (bytes, rest) = rest.split_at((guard.bytes.end - guard.bytes.start) as usize);
            if let Some(at) = bytes.iter().position(|&byte| byte != POISON) {
                let (owner, range) = (&guard.owner, &guard.bytes);
                let message =
                    format!("byte {at} of the guard at {range:?}, beside {owner}, was overwritten");
                return Err(Error::Internal(message));
            }
        }
        Ok(())
    }

    /// How long each submission of the latest timed run took.
    pub fn segment_times(&self) -> &[Duration] {
        &self.times.segments
    }

    /// When each dispatch of the latest timed run began and ended, were there no gaps.
    pub fn times(&self) -> Vec<Range<Duration>> {
        let mut now = Duration::ZERO;
        let dispatches = self.times.pieces.chunk_by(|a, b| a.0.dispatch == b.0.dispatch);
        let span = |pieces: &[(Piece, Duration)]| {
            let start = now;
            now += pieces.iter().map(|(_, time)| time).sum::<Duration>();
            start..now
        };
        dispatches.map(span).collect()
    }

    fn record(&mut self, timing: Timing) -> Result<()> {
        if self.is_stale || !self.recording.is_whole || self.recording.timing != timing {
            self.recording = Recording::new(&self.linked, &self.pace, None, timing)?;
            self.is_stale = false;
        }
        Ok(())
    }

    fn begin(&mut self, timing: Timing) -> Result<Instant> {
        self.record(timing)?;
        if timing != Timing::Off {
            self.times = Times::default();
        }
        self.is_busy = true;
        Ok(Instant::now())
    }

    /// Since this sees each segment finish, it can cut the rest finer if one is late.
    fn submit_gradually(&mut self, timing: Timing, cancel: &AtomicBool) -> Result<()> {
        let started = self.begin(timing)?;
        let poll_until = self.linked.context.queue.polling_deadline();
        let mut next = 0;
        while next < self.recording.commands.len() {
            if let Some(old) = next.checked_sub(SEGMENTS_AHEAD) {
                self.recording.commands.wait(old, poll_until)?;
                if cancel.swap(false, Ordering::Relaxed) {
                    return self.settle().and(Err(Error::Cancelled));
                }
                let stints = &self.recording.stints;
                if let Some(lap) = self.recording.lap(old)?
                    && let Some(from) = stints[next].pieces.first()
                    && self.pace.slow_down(&stints[old], ms(lap.pieces.iter().sum()))
                {
                    let rest = Recording::new(&self.linked, &self.pace, Some(from), timing);
                    self.is_stale = true;
                    self.recording.commands.wait_for_all()?;
                    self.collect_times(next)?;
                    (self.recording, next) = (rest?, 0);
                }
            }
            self.recording.commands.submit(next)?;
            next += 1;
        }
        self.started = Some(started);
        Ok(())
    }

    /// Waits for all that is in flight, and learns from a run that was whole.
    fn settle(&mut self) -> Result<()> {
        if !self.is_busy {
            return Ok(());
        }
        let started = self.started.take();
        let was_pending = self.recording.commands.wait_for_all()?;
        self.is_busy = false;
        let (Some(started), stints) = (started, self.recording.stints.len()) else { return Ok(()) };
        if self.recording.timing != Timing::Off {
            self.collect_times(stints)?;
            let times = self.times.pieces.iter().map(|(piece, time)| (piece, ms(*time)));
            self.pace.learn(&self.linked.plan, ms(self.times.segments.iter().sum()), times);
            (self.due, self.is_stale) = (Timing::Off, true);
        } else if was_pending
            && self.linked.context.adapter.timestamp_bits > 0
            && self.pace.is_in_doubt(self.plan(), stints, ms(started.elapsed()))
        {
            self.due = Timing::AsPlanned;
        }
        Ok(())
    }

    /// Keeps the times of the recording's first submissions.
    fn collect_times(&mut self, count: usize) -> Result<()> {
        for (index, stint) in self.recording.stints[..count].iter().enumerate() {
            if let Some(lap) = self.recording.lap(index)? {
                self.times.segments.push(lap.whole);
                self.times.pieces.extend(stint.pieces.iter().cloned().zip(lap.pieces));
            }
        }
        Ok(())
    }
}

fn range(PortBank { bank: Bank { info, .. }, offset, .. }: &PortBank) -> Range<u64> {
    let row = planar::row_bytes(info.dtype, info.shape.row_len());
    *offset..offset + (info.shape.rows() * row) as u64
}

fn misplaced(port: &PortBank) -> Error {
    Error::Internal(format!("{} is in a buffer that the host cannot reach", port.bank.info))
}
