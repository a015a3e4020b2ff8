//! The GPUs that ggml is offered. Each is opened when it is first needed.

use std::env;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, Weak};

use vkgraph::{Device, DeviceId, DeviceInfo, Error, Result};

use crate::lock;
use crate::memory::Memory;
use crate::stream::Stream;
use crate::support::Support;

pub struct Gpu {
    pub name: String,
    pub info: DeviceInfo,
    pub support: Support,
    opened: OnceLock<Result<Opened, String>>,
    /// A failure after which the contents of its buffers are unknown.
    fault: OnceLock<String>,
}

pub struct Opened {
    pub device: Device,
    /// A stream is never locked while this is.
    memory: Mutex<Memory>,
    streams: Mutex<Vec<Weak<Mutex<Stream>>>>,
}

impl Gpu {
    /// The devices that `VKGRAPH_DEVICE` names, or else the real GPUs.
    pub fn list() -> Result<Vec<Self>> {
        let named = |name: &str| {
            let id: DeviceId = name.trim().parse().unwrap_or(DeviceId::Cpu);
            let found = Device::list().into_iter().find(|it| it.id == id && id != DeviceId::Cpu);
            let missing =
                || format!("VKGRAPH_DEVICE names {name:?}, which is no Vulkan device here");
            found.ok_or_else(|| Error::Invalid(missing()))
        };
        let infos = match env::var("VKGRAPH_DEVICE").ok().filter(|names| !names.is_empty()) {
            Some(names) => names.split(',').map(named).collect::<Result<_>>()?,
            None => Device::list_gpus(),
        };
        let new = |(index, info): (usize, DeviceInfo)| Self {
            name: format!("VKGraph{index}"),
            support: Support::new(&info.limits),
            info,
            opened: OnceLock::new(),
            fault: OnceLock::new(),
        };
        Ok(infos.into_iter().enumerate().map(new).collect())
    }

    pub fn open(&self) -> Result<&Opened> {
        let open = || -> Result<_> {
            let device = Device::open(self.info.id)?;
            Ok(Opened { memory: Memory::new(&device)?.into(), device, streams: Mutex::default() })
        };
        let opened = self.opened.get_or_init(|| open().map_err(|error| error.to_string()));
        opened
            .as_ref()
            .map_err(|cause| Error::Invalid(format!("{} cannot be opened: {cause}", self.name)))
    }

    /// Makes every later graph and read fail.
    pub fn fail(&self, error: &Error) {
        if self.fault.set(error.to_string()).is_ok() {
            tracing::error!("{}: {error}", self.name);
        }
    }

    pub fn check(&self) -> Result<()> {
        self.fault
            .get()
            .map_or(Ok(()), |cause| Err(Error::Invalid(format!("it has failed before: {cause}"))))
    }
}

impl Opened {
    pub fn memory(&self) -> MutexGuard<'_, Memory> {
        lock(&self.memory)
    }

    pub fn stream(&self) -> Result<Arc<Mutex<Stream>>> {
        let stream = Arc::new(Mutex::new(Stream::new(&self.device)?));
        let mut streams = lock(&self.streams);
        streams.retain(|stream| stream.strong_count() > 0);
        streams.push(Arc::downgrade(&stream));
        Ok(stream)
    }

    /// Frees a buffer, with the programs that would keep it alive.
    pub fn free(&self, buffer: usize) -> Result<()> {
        let streams: Vec<_> = lock(&self.streams).iter().filter_map(Weak::upgrade).collect();
        streams.iter().for_each(|stream| lock(stream).forget(buffer));
        self.memory().free(buffer)
    }
}
