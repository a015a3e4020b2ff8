//! Submits a program's runs, in the submissions that its [`Watchdog`] asks for.
//!
//! A program that might exceed the time limit is timed in its first run, and then recorded again
//! from the measurements. Later runs only submit, without timestamps, until the host's clock shows
//! that the speed has changed.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use super::linked::Linked;
use super::queue::Semaphores;
use super::record::Recording;
use super::timestamps::{RunTimes, Timing};
use crate::compiler::plan::Watchdog;
use crate::error::{Error, Result};
use crate::limits::Limits;

/// How many submissions a run that can be cancelled keeps queued, so that the device never idles.
const SUBMISSIONS_AHEAD: usize = 2;

/// Its methods take the `Linked` that it was made for.
pub(super) struct Submitter {
    recording: Recording,
    watchdog: Watchdog,
    /// The timing of the next run, unless it is profiled.
    next_timing: Timing,
    /// Whether the watchdog's expected times have changed since the recording was made.
    is_stale: bool,
    in_flight: InFlight,
    /// Of the latest timed run.
    pub times: RunTimes,
}

/// How much of a run may be in flight.
#[derive(Clone, Copy, PartialEq)]
enum InFlight {
    Nothing,
    PartOfRun,
    /// With the time at which it began.
    WholeRun(Instant),
}

fn ms(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}

impl Submitter {
    pub fn new(linked: &Linked, limits: &Limits) -> Result<Self> {
        let watchdog = Watchdog::new(&linked.plan, limits);
        let is_cut = watchdog.submissions(&linked.plan, None).len() > linked.plan.segments.len();
        let mut next_timing = Timing::Off;
        if is_cut && linked.context.adapter.timestamp_bits > 0 {
            linked.warm_up()?;
            next_timing = Timing::AsPlanned;
        }
        Ok(Self {
            recording: Recording::new(linked, &watchdog, None, next_timing)?,
            watchdog,
            next_timing,
            is_stale: false,
            in_flight: InFlight::Nothing,
            times: RunTimes::default(),
        })
    }

    /// Queues a whole run at once.
    ///
    /// # Safety
    ///
    /// The semaphores may be waited for and signalled, and live until that is done.
    pub unsafe fn submit_all(&mut self, linked: &Linked, semaphores: Semaphores) -> Result<()> {
        self.wait(linked)?;
        let started = self.begin(linked, self.next_timing)?;
        let last = self.recording.commands.len() - 1;
        for index in 0..=last {
            let semaphores = Semaphores {
                waits: if index == 0 { semaphores.waits } else { &[] },
                signals: if index == last { semaphores.signals } else { &[] },
            };
            // SAFETY: the caller's promise.
            unsafe { self.recording.commands.submit_with(index, semaphores) }?;
        }
        self.in_flight = InFlight::WholeRun(started);
        Ok(())
    }

    /// Queues a run just ahead of the device, until it finds `cancel` set.
    pub fn submit_until(&mut self, linked: &Linked, cancel: &AtomicBool) -> Result<()> {
        self.wait(linked)?;
        self.submit_gradually(linked, self.next_timing, cancel)
    }

    pub fn prepare_profile(&mut self, linked: &Linked) -> Result<()> {
        let adapter = &linked.context.adapter;
        if adapter.timestamp_bits == 0 {
            return Err(Error::Unsupported(format!("{} has no timestamps", adapter.name)));
        }
        self.wait(linked)?;
        self.record(linked, Timing::EachAlone)
    }

    pub fn submit_profile(&mut self, linked: &Linked) -> Result<()> {
        self.prepare_profile(linked)?;
        self.submit_gradually(linked, Timing::EachAlone, &AtomicBool::new(false))
    }

    /// Waits for all that is in flight. If that was a whole run, the watchdog gets its times.
    pub fn wait(&mut self, linked: &Linked) -> Result<()> {
        if self.in_flight == InFlight::Nothing {
            return Ok(());
        }
        let in_flight = std::mem::replace(&mut self.in_flight, InFlight::PartOfRun);
        let was_pending = self.recording.commands.wait_for_all()?;
        self.in_flight = InFlight::Nothing;
        let InFlight::WholeRun(started) = in_flight else { return Ok(()) };
        let count = self.recording.submissions.len();
        if self.recording.timing != Timing::Off {
            self.collect_times(count)?;
            let pieces = self.times.pieces.iter().map(|(piece, time)| (piece, ms(*time)));
            self.watchdog.observe_run(
                &linked.plan,
                ms(self.times.submissions.iter().sum()),
                pieces,
            );
            (self.next_timing, self.is_stale) = (Timing::Off, true);
        } else if was_pending
            && linked.context.adapter.timestamp_bits > 0
            && self.watchdog.needs_timing(&linked.plan, count, ms(started.elapsed()))
        {
            self.next_timing = Timing::AsPlanned;
        }
        Ok(())
    }

    /// Waits, and after a timed run records the next one, so that it need only be submitted.
    pub fn wait_and_prepare(&mut self, linked: &Linked) -> Result<()> {
        self.wait(linked)?;
        if self.recording.timing == Timing::AsPlanned {
            self.record(linked, self.next_timing)?;
        }
        Ok(())
    }

    /// Records a whole run, unless the present recording is that.
    fn record(&mut self, linked: &Linked, timing: Timing) -> Result<()> {
        if self.is_stale || !self.recording.is_whole || self.recording.timing != timing {
            self.recording = Recording::new(linked, &self.watchdog, None, timing)?;
            self.is_stale = false;
        }
        Ok(())
    }

    fn begin(&mut self, linked: &Linked, timing: Timing) -> Result<Instant> {
        self.record(linked, timing)?;
        if timing != Timing::Off {
            self.times = RunTimes::default();
        }
        self.in_flight = InFlight::PartOfRun;
        Ok(Instant::now())
    }

    /// Sees each submission finish, and in a timed run cuts the rest finer if one is late.
    fn submit_gradually(
        &mut self,
        linked: &Linked,
        timing: Timing,
        cancel: &AtomicBool,
    ) -> Result<()> {
        let started = self.begin(linked, timing)?;
        let poll_until = linked.context.queue.polling_deadline();
        let mut next = 0;
        while next < self.recording.commands.len() {
            if let Some(old) = next.checked_sub(SUBMISSIONS_AHEAD) {
                self.recording.commands.wait(old, poll_until)?;
                if cancel.swap(false, Ordering::Relaxed) {
                    return self.wait(linked).and(Err(Error::Cancelled));
                }
                let submissions = &self.recording.submissions;
                if let Some(times) = self.recording.times(old)?
                    && let Some(from) = submissions[next].pieces.first()
                    && self
                        .watchdog
                        .observe_submission(&submissions[old], ms(times.pieces.iter().sum()))
                {
                    let rest = Recording::new(linked, &self.watchdog, Some(from), timing);
                    self.is_stale = true;
                    self.recording.commands.wait_for_all()?;
                    self.collect_times(next)?;
                    (self.recording, next) = (rest?, 0);
                }
            }
            self.recording.commands.submit(next)?;
            next += 1;
        }
        self.in_flight = InFlight::WholeRun(started);
        Ok(())
    }

    /// Keeps the times of the recording's first `count` submissions.
    fn collect_times(&mut self, count: usize) -> Result<()> {
        for (index, submission) in self.recording.submissions[..count].iter().enumerate() {
            if let Some(times) = self.recording.times(index)? {
                self.times.submissions.push(times.whole);
                self.times.pieces.extend(submission.pieces.iter().cloned().zip(times.pieces));
            }
        }
        Ok(())
    }
}
