//! `vkgraph devices`

use vkgraph::{Device, DeviceId, DeviceInfo, DeviceKind};

use crate::console::{Outcome, print_line};
use crate::report;

/// Lists the devices that can be used
#[derive(clap::Args)]
pub struct Arguments {
    /// Also checks and times each GPU, and prints one text that describes it for a bug report
    #[arg(long)]
    report: bool,
    /// Reports on this device alone, which may be a software driver
    #[arg(long, value_name = "vulkan:N", requires = "report")]
    device: Option<DeviceId>,
}

impl Arguments {
    pub fn run(self) -> Outcome {
        let devices = Device::list();
        for DeviceInfo { id, name, kind, driver, limits, .. } in &devices {
            let memory = limits.memory_bytes as f64 / f64::from(1 << 30);
            print_line(format_args!("{id:9} {name} ({kind}, {memory:.1} GiB; {driver})"))?;
            if *kind != DeviceKind::Cpu {
                let mut abilities = vec![
                    format!("bindings of {} MiB", limits.max_binding_bytes >> 20),
                    format!("{} KiB of shared memory", limits.max_shared_bytes >> 10),
                ];
                abilities.extend(limits.tiers());
                print_line(format_args!("{:9} {}", "", abilities.join(", ")))?;
            }
        }
        if !self.report {
            return Ok(());
        }
        let is_gpu = |it: &&DeviceInfo| !matches!(it.kind, DeviceKind::Cpu | DeviceKind::Software);
        let gpus = || devices.iter().filter(is_gpu).map(|it| it.id).collect();
        report::print(&self.device.map_or_else(gpus, |id| vec![id]))
    }
}
