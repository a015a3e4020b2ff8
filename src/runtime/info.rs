//! Naming, describing and configuring devices.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use crate::error::{Error, Result};
use crate::limits::{DeviceKind, Limits};
use crate::options::Cache;

/// A device's name on the command line: `cpu`, or `vulkan:0` and so on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DeviceId {
    /// The CPU executor, which needs no driver.
    Cpu,
    /// A Vulkan device, by its position in the loader's list.
    Vulkan(usize),
    /// Several devices that [`Device::group`](super::Device::group) joined.
    Group,
}

impl fmt::Display for DeviceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu => f.pad("cpu"),
            Self::Group => f.pad("group"),
            Self::Vulkan(index) => f.pad(&format!("vulkan:{index}")),
        }
    }
}

impl FromStr for DeviceId {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match name.strip_prefix("vulkan:").map(str::parse) {
            Some(Ok(index)) => Ok(Self::Vulkan(index)),
            None if name == "cpu" => Ok(Self::Cpu),
            _ => Err(Error::Invalid(format!("{name:?} is not a device; write cpu or vulkan:N"))),
        }
    }
}

/// A description of a device.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// What to open it by.
    pub id: DeviceId,
    /// Its product name.
    pub name: String,
    /// What it is made of.
    pub kind: DeviceKind,
    /// The driver's name and version.
    pub driver: String,
    /// Its place on the PCI bus, such as `0000:c1:00.0`, if the driver tells it.
    pub pci_address: Option<String>,
    /// Its own limits, before any lowering.
    pub limits: Limits,
}

/// How a device is opened.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceOptions {
    /// Where compiled pipelines are kept between processes.
    pub cache: Cache,
    /// How long a wait may last while no submission finishes. After that the device counts as
    /// lost. The default is five minutes, which suits a software driver on a busy machine.
    pub timeout: Duration,
    /// Whether the tiers are [checked](super::Device::self_check) the first time that the device is
    /// opened under a driver. They are, unless `VKGRAPH_SELF_CHECK` is `0`.
    pub self_check: bool,
    /// Whether [`Device::statistics`](super::Device::statistics) is to work. Pipelines are then
    /// not kept on disk. It has no effect on a device that is adopted.
    pub statistics: bool,
}

impl Default for DeviceOptions {
    fn default() -> Self {
        Self {
            cache: Cache::Default,
            timeout: Duration::from_secs(300),
            self_check: std::env::var_os("VKGRAPH_SELF_CHECK").is_none_or(|value| value != "0"),
            statistics: false,
        }
    }
}
