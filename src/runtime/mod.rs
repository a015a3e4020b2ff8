//! The public API for running graphs: [`Device`], [`Weights`], [`State`] and [`Program`].
//!
//! Every name, type and shape is checked here, once for all back ends.

mod backend;
mod buffer;
mod catalog;
mod compare;
mod cpu;
mod device;
mod evaluate;
mod group;
mod host_memory;
mod info;
pub mod interop;
mod open;
mod peaks;
mod profile;
mod program;
mod self_check;
mod signature;
mod state;
mod statistics;
mod transfers;
mod tune;
mod tuning_file;
mod vulkan;
mod weights;

pub use buffer::{Buffer, Placed};
pub use compare::Divergence;
pub use device::Device;
pub use info::{DeviceId, DeviceInfo, DeviceOptions};
pub use peaks::Peaks;
pub use profile::{DispatchTime, Profile};
pub use program::{Canceller, Program};
pub use self_check::TierCheck;
pub use state::State;
pub use statistics::KernelStatistics;
pub use transfers::Transfers;
pub use tune::TuningResult;
pub use weights::Weights;
