//! Submits a program's runs, in the submissions that its watchdog asks for.
//!
//! A program that might exceed the time limit is timed in its first run, and then recorded again
//! from the measurements. Later runs only submit, without timestamps, until the host's clock shows
//! that the speed has changed.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use super::program::{InFlight, Program};
use super::queue::Semaphores;
use super::record::Recording;
use super::timestamps::{RunTimes, Timing};
use crate::error::{Error, Result};

/// How many submissions a run that can be cancelled keeps queued, so that the device never idles.
const SUBMISSIONS_AHEAD: usize = 2;

fn ms(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}

impl Program {
    /// Queues a run. Given `cancel`, it stays just ahead of the device, and stops and clears the
    /// flag if it finds it set.
    pub fn submit(&mut self, cancel: Option<&AtomicBool>) -> Result<()> {
        self.wait_until_idle()?;
        match cancel {
            Some(cancel) => self.submit_gradually(self.next_timing, cancel),
            // SAFETY: there are no semaphores.
            None => unsafe { self.submit_between(Semaphores::default()) },
        }
    }

    /// Queues a whole run, which waits for some semaphores and then signals others.
    ///
    /// # Safety
    ///
    /// The semaphores may be waited for and signalled, and live until that is done.
    pub unsafe fn submit_between(&mut self, semaphores: Semaphores) -> Result<()> {
        self.wait_until_idle()?;
        let started = self.begin(self.next_timing)?;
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

    /// Records the commands for `submit_timed`, or says why the device cannot be profiled.
    pub fn prepare_timed(&mut self) -> Result<()> {
        let adapter = &self.linked.context.adapter;
        if adapter.timestamp_bits == 0 {
            return Err(Error::Unsupported(format!("{} has no timestamps", adapter.name)));
        }
        self.wait_until_idle()?;
        self.record(Timing::EachAlone)
    }

    /// Queues a run in which each dispatch is alone and timed.
    pub fn submit_timed(&mut self) -> Result<()> {
        self.prepare_timed()?;
        self.submit_gradually(Timing::EachAlone, &AtomicBool::new(false))
    }

    /// Waits for all that is in flight. If that was a whole run, the watchdog gets its times.
    pub(super) fn wait_until_idle(&mut self) -> Result<()> {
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
                &self.linked.plan,
                ms(self.times.submissions.iter().sum()),
                pieces,
            );
            (self.next_timing, self.is_stale) = (Timing::Off, true);
        } else if was_pending
            && self.linked.context.adapter.timestamp_bits > 0
            && self.watchdog.needs_timing(&self.linked.plan, count, ms(started.elapsed()))
        {
            self.next_timing = Timing::AsPlanned;
        }
        Ok(())
    }

    /// Waits for the run that was submitted, and checks its guards.
    pub fn wait(&mut self) -> Result<()> {
        self.wait_until_idle()?;
        if self.recording.timing == Timing::AsPlanned {
            // Recording now lets the next run start at once.
            self.record(self.next_timing)?;
        }
        self.linked.check_guards()
    }

    /// Records a whole run, unless the present recording is that.
    fn record(&mut self, timing: Timing) -> Result<()> {
        if self.is_stale || !self.recording.is_whole || self.recording.timing != timing {
            self.recording = Recording::new(&self.linked, &self.watchdog, None, timing)?;
            self.is_stale = false;
        }
        Ok(())
    }

    fn begin(&mut self, timing: Timing) -> Result<Instant> {
        self.record(timing)?;
        if timing != Timing::Off {
            self.times = RunTimes::default();
        }
        self.in_flight = InFlight::PartOfRun;
        Ok(Instant::now())
    }

    /// Sees each submission finish, and in a timed run cuts the rest finer if one is late.
    fn submit_gradually(&mut self, timing: Timing, cancel: &AtomicBool) -> Result<()> {
        let started = self.begin(timing)?;
        let poll_until = self.linked.context.queue.polling_deadline();
        let mut next = 0;
        while next < self.recording.commands.len() {
            if let Some(old) = next.checked_sub(SUBMISSIONS_AHEAD) {
                self.recording.commands.wait(old, poll_until)?;
                if cancel.swap(false, Ordering::Relaxed) {
                    return self.wait_until_idle().and(Err(Error::Cancelled));
                }
                let submissions = &self.recording.submissions;
                if let Some(times) = self.recording.times(old)?
                    && let Some(from) = submissions[next].pieces.first()
                    && self
                        .watchdog
                        .observe_submission(&submissions[old], ms(times.pieces.iter().sum()))
                {
                    let rest = Recording::new(&self.linked, &self.watchdog, Some(from), timing);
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
