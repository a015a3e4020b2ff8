//! Submitting and waiting. One timeline semaphore counts the submissions that are done.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};

use ash::prelude::VkResult;
use ash::vk;

use super::adapter::Adapter;
use super::choice::Kind;
use super::instance::{failure, lock};
use crate::error::{Error, Result};

/// How long a run is polled for. Waking from a blocking wait takes tens of microseconds, which
/// matters to a decode step and not to anything longer.
const POLLING: Duration = Duration::from_millis(8);

/// A submission's number. The default is done from the start.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Ticket(u64);

pub(super) struct Queue {
    device: ash::Device,
    raw: Mutex<vk::Queue>,
    timeline: vk::Semaphore,
    /// Changed only under the lock of `raw`.
    submitted: AtomicU64,
    polling: Duration,
    timeout: Duration,
    loss: OnceLock<String>,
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
    pub fn new(adapter: &Adapter, device: &ash::Device, timeout: Duration) -> Result<Self> {
        // SAFETY: the device was opened with this queue.
        let raw = unsafe { device.get_device_queue(adapter.queue_family, 0) };
        Ok(Self {
            device: device.clone(),
            raw: Mutex::new(raw),
            timeline: timeline(device).map_err(|result| failure("create a semaphore", result))?,
            submitted: AtomicU64::new(0),
            // A software driver needs the core for the work itself.
            polling: if adapter.kind == Kind::Software { Duration::ZERO } else { POLLING },
            timeout,
            loss: OnceLock::new(),
            is_hung: AtomicBool::new(false),
        })
    }

    /// How the device was lost, if it was.
    pub fn loss(&self) -> Option<&str> {
        self.loss.get().map(String::as_str)
    }

    pub fn is_hung(&self) -> bool {
        self.is_hung.load(Ordering::Relaxed)
    }

    /// Until when waits that start now should poll.
    pub fn polling_deadline(&self) -> Instant {
        Instant::now() + self.polling
    }

    /// # Safety
    ///
    /// `commands` is recorded and not in flight, and all that it uses lives until it is done.
    pub unsafe fn submit(&self, commands: vk::CommandBuffer) -> VkResult<Ticket> {
        let raw = lock(&self.raw);
        let (commands, semaphores) = ([commands], [self.timeline]);
        let values = [self.submitted.load(Ordering::Relaxed) + 1];
        let mut timeline =
            vk::TimelineSemaphoreSubmitInfo::default().signal_semaphore_values(&values);
        let info = vk::SubmitInfo::default()
            .command_buffers(&commands)
            .signal_semaphores(&semaphores)
            .push_next(&mut timeline);
        // SAFETY: the caller's promise, and the lock gives this thread the queue.
        unsafe { self.device.queue_submit(*raw, &[info], vk::Fence::null()) }?;
        self.submitted.store(values[0], Ordering::Relaxed);
        Ok(Ticket(values[0]))
    }

    /// Polls until `poll_until`, and then blocks. The error `TIMEOUT` means that the device hangs.
    pub fn wait(&self, ticket: Ticket, poll_until: Instant) -> VkResult<()> {
        let mut done = self.done()?;
        while done < ticket.0 && Instant::now() < poll_until {
            std::hint::spin_loop();
            done = self.done()?;
        }
        while done < ticket.0 {
            let (semaphores, values) = ([self.timeline], [ticket.0]);
            let info = vk::SemaphoreWaitInfo::default().semaphores(&semaphores).values(&values);
            let patience = if self.is_hung() { 0 } else { self.timeout.as_nanos() };
            // SAFETY: the semaphore is alive.
            match unsafe {
                self.device.wait_semaphores(&info, patience.try_into().unwrap_or(u64::MAX))
            } {
                Ok(()) | Err(vk::Result::TIMEOUT) => {}
                Err(result) => return Err(result),
            }
            if std::mem::replace(&mut done, self.done()?) == done {
                self.is_hung.store(true, Ordering::Relaxed);
                self.loss.get_or_init(|| format!("nothing finished for {:?}", self.timeout));
                return Err(vk::Result::TIMEOUT);
            }
        }
        Ok(())
    }

    fn done(&self) -> VkResult<u64> {
        // SAFETY: the semaphore is alive.
        match unsafe { self.device.get_semaphore_counter_value(self.timeline) }? {
            // Some drivers release all waits on a lost device in this way.
            u64::MAX => Err(vk::Result::ERROR_DEVICE_LOST),
            done => Ok(done),
        }
    }

    /// The error for a failed `submit` or `wait` of `work`. A loss is remembered.
    pub fn failure(&self, result: vk::Result, work: &str) -> Error {
        let cause = match result {
            vk::Result::ERROR_DEVICE_LOST => "the driver gave up".to_owned(),
            vk::Result::TIMEOUT => format!("nothing finished for {:?}", self.timeout),
            _ => return failure(&format!("run {work}"), result),
        };
        let message = format!("{cause} during {work}");
        self.loss.get_or_init(|| message.clone());
        Error::DeviceLost(message)
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        // SAFETY: every submission was waited for by its `Commands`, which held the `Context`.
        unsafe {
            self.device.device_wait_idle().ok();
            self.device.destroy_semaphore(self.timeline, None);
        }
    }
}

/// Holds a queue up, as a kernel that never ends would.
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
        // SAFETY: the semaphore is never destroyed.
        unsafe { self.device.queue_submit(*lock(&self.raw), &[info], vk::Fence::null()) }.unwrap();
        Stall(gate[0])
    }
}

#[cfg(test)]
impl Stall {
    /// Lets the queue finish.
    pub fn release(self, queue: &Queue) {
        let info = vk::SemaphoreSignalInfo::default().semaphore(self.0).value(1);
        // SAFETY: the semaphore is at 0, and the lock gives this thread the queue.
        unsafe {
            queue.device.signal_semaphore(&info).unwrap();
            queue.device.queue_wait_idle(*lock(&queue.raw)).unwrap();
        }
    }
}
