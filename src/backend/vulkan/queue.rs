//! Submitting and waiting. One timeline semaphore counts the submissions that are done.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use ash::prelude::VkResult;
use ash::vk;
use smallvec::SmallVec;

use super::adapter::Adapter;
use super::instance::{failure, lock};
use crate::error::{Error, Result};

/// How long a run is polled for. Waking from a blocking wait takes tens of microseconds, which
/// matters to a decode step and not to anything longer.
pub(super) const POLLING: Duration = Duration::from_millis(8);

/// The value of the timeline semaphore at which a submission is done.
#[derive(Clone, Copy, Debug)]
pub(super) struct SubmissionId(u64);

/// An application's queue, with the lock that it holds whenever it uses it.
pub(crate) struct HostQueue {
    pub raw: vk::Queue,
    pub lock: Arc<Mutex<()>>,
}

/// An application's semaphores, each with its value if it is a timeline.
#[derive(Clone, Copy, Default)]
pub(crate) struct Semaphores<'a> {
    pub waits: &'a [(vk::Semaphore, u64)],
    pub signals: &'a [(vk::Semaphore, u64)],
}

pub(super) struct Queue {
    device: ash::Device,
    raw: vk::Queue,
    /// Held while `raw` is used.
    lock: Arc<Mutex<()>>,
    is_owned: bool,
    timeline: vk::Semaphore,
    /// The number of submissions so far. It changes only under the lock.
    submitted: AtomicU64,
    polling: Duration,
    timeout: Duration,
    loss_cause: OnceLock<String>,
    /// Whether a wait failed while the device may still be using memory.
    is_hung: AtomicBool,
}

fn timeline(device: &ash::Device) -> VkResult<vk::Semaphore> {
    let mut kind =
        vk::SemaphoreTypeCreateInfo::default().semaphore_type(vk::SemaphoreType::TIMELINE);
    // SAFETY: the device was opened with timeline semaphores.
    unsafe {
        device.create_semaphore(&vk::SemaphoreCreateInfo::default().push_next(&mut kind), None)
    }
}

impl Queue {
    /// The queue must be dropped before `device` is closed.
    pub fn new(
        adapter: &Adapter,
        device: &ash::Device,
        host: Option<HostQueue>,
        timeout: Duration,
    ) -> Result<Self> {
        let is_owned = host.is_none();
        let HostQueue { raw, lock } = host.unwrap_or_else(|| HostQueue {
            // SAFETY: the device was opened with this queue.
            raw: unsafe { device.get_device_queue(adapter.queue_family, 0) },
            lock: Arc::default(),
        });
        Ok(Self {
            device: device.clone(),
            raw,
            lock,
            is_owned,
            timeline: adapter.instance.call("create a semaphore", || timeline(device))?,
            submitted: AtomicU64::new(0),
            // A software driver needs the core for the work itself.
            polling: if adapter.limits.is_software { Duration::ZERO } else { POLLING },
            timeout,
            loss_cause: OnceLock::new(),
            is_hung: AtomicBool::new(false),
        })
    }

    /// How the device was lost, if it was.
    pub fn loss_cause(&self) -> Option<&str> {
        self.loss_cause.get().map(String::as_str)
    }

    pub fn is_hung(&self) -> bool {
        self.is_hung.load(Ordering::Relaxed)
    }

    /// The time until which a wait that starts now should poll.
    pub fn polling_deadline(&self) -> Instant {
        Instant::now() + self.polling
    }

    /// # Safety
    ///
    /// `commands` is recorded and not in flight, and all that it uses lives until it is done.
    /// So do the semaphores, which may be waited for and signalled.
    pub unsafe fn submit(
        &self,
        commands: vk::CommandBuffer,
        semaphores: Semaphores,
    ) -> VkResult<SubmissionId> {
        type Few<T> = SmallVec<[T; 4]>;
        let _guard = lock(&self.lock);
        let number = self.submitted.load(Ordering::Relaxed) + 1;
        let (waits, wait_values): (Few<_>, Few<_>) = semaphores.waits.iter().copied().unzip();
        let signals = semaphores.signals.iter().copied().chain([(self.timeline, number)]);
        let (signals, signal_values): (Few<_>, Few<_>) = signals.unzip();
        let stages = Few::from_elem(vk::PipelineStageFlags::ALL_COMMANDS, waits.len());
        let mut values = vk::TimelineSemaphoreSubmitInfo::default()
            .wait_semaphore_values(&wait_values)
            .signal_semaphore_values(&signal_values);
        let info = vk::SubmitInfo::default()
            .wait_semaphores(&waits)
            .wait_dst_stage_mask(&stages)
            .command_buffers(std::slice::from_ref(&commands))
            .signal_semaphores(&signals)
            .push_next(&mut values);
        // SAFETY: the caller's promise, and the lock gives this thread the queue.
        unsafe { self.device.queue_submit(self.raw, &[info], vk::Fence::null()) }?;
        self.submitted.store(number, Ordering::Relaxed);
        Ok(SubmissionId(number))
    }

    /// Polls until `poll_until`, and then blocks. Returns whether the submission was still to
    /// finish. The error `TIMEOUT` means that the device hangs.
    pub fn wait(&self, submission: SubmissionId, poll_until: Instant) -> VkResult<bool> {
        self.try_wait(submission, poll_until).inspect_err(|&result| {
            // Only a lost device is known to have let go of the submission's memory.
            if result != vk::Result::ERROR_DEVICE_LOST {
                self.is_hung.store(true, Ordering::Relaxed);
                self.loss_cause.get_or_init(|| self.cause(result));
            }
        })
    }

    fn try_wait(&self, submission: SubmissionId, poll_until: Instant) -> VkResult<bool> {
        let mut done = self.done()?;
        let was_pending = done < submission.0;
        while done < submission.0 && Instant::now() < poll_until {
            std::hint::spin_loop();
            done = self.done()?;
        }
        while done < submission.0 {
            let (semaphores, values) = ([self.timeline], [submission.0]);
            let info = vk::SemaphoreWaitInfo::default().semaphores(&semaphores).values(&values);
            let timeout_ns = if self.is_hung() { 0 } else { self.timeout.as_nanos() };
            // SAFETY: the semaphore is alive.
            match unsafe {
                self.device.wait_semaphores(&info, timeout_ns.try_into().unwrap_or(u64::MAX))
            } {
                Ok(()) | Err(vk::Result::TIMEOUT) => {}
                Err(result) => return Err(result),
            }
            if std::mem::replace(&mut done, self.done()?) == done {
                return Err(vk::Result::TIMEOUT);
            }
        }
        Ok(was_pending)
    }

    fn done(&self) -> VkResult<u64> {
        // SAFETY: the semaphore is alive.
        match unsafe { self.device.get_semaphore_counter_value(self.timeline) }? {
            // Some drivers release all waits on a lost device in this way.
            u64::MAX => Err(vk::Result::ERROR_DEVICE_LOST),
            done => Ok(done),
        }
    }

    /// The error for a failed `submit` or `wait` of `work`. A loss_cause is remembered.
    pub fn failure(&self, result: vk::Result, work: &str) -> Error {
        if result != vk::Result::ERROR_DEVICE_LOST && !self.is_hung() {
            return failure(&format!("run {work}"), result);
        }
        let message = format!("{} during {work}", self.cause(result));
        self.loss_cause.get_or_init(|| message.clone());
        Error::DeviceLost(message)
    }

    fn cause(&self, result: vk::Result) -> String {
        match result {
            vk::Result::ERROR_DEVICE_LOST => "the driver gave up".to_owned(),
            vk::Result::TIMEOUT => format!("nothing finished for {:?}", self.timeout),
            _ => format!("a wait failed ({result:?})"),
        }
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        // SAFETY: every submission was waited for by its `Commands`, which held the `Context`.
        // An application's queue may never be idle, so only one of our own is waited for.
        unsafe {
            if self.is_owned {
                self.device.queue_wait_idle(self.raw).ok();
            }
            self.device.destroy_semaphore(self.timeline, None);
        }
    }
}

/// Blocks a queue, as a kernel that never ends would.
#[cfg(test)]
pub(super) struct Stall(vk::Semaphore);

#[cfg(test)]
impl Queue {
    pub fn stall(&self) -> Stall {
        let gate = [timeline(&self.device).unwrap()];
        let mut values = vk::TimelineSemaphoreSubmitInfo::default().wait_semaphore_values(&[1]);
        let info = vk::SubmitInfo::default()
            .wait_semaphores(&gate)
            .wait_dst_stage_mask(&[vk::PipelineStageFlags::ALL_COMMANDS])
            .push_next(&mut values);
        let _guard = lock(&self.lock);
        // SAFETY: the semaphore lives until the queue is released.
        unsafe { self.device.queue_submit(self.raw, &[info], vk::Fence::null()) }.unwrap();
        Stall(gate[0])
    }
}

#[cfg(test)]
impl Stall {
    /// Lets the queue finish.
    pub fn release(self, queue: &Queue) {
        let info = vk::SemaphoreSignalInfo::default().semaphore(self.0).value(1);
        let _guard = lock(&queue.lock);
        // SAFETY: the semaphore is at 0, and the lock gives this thread the queue.
        unsafe {
            queue.device.signal_semaphore(&info).unwrap();
            queue.device.queue_wait_idle(queue.raw).unwrap();
            queue.device.destroy_semaphore(self.0, None);
        }
    }
}
