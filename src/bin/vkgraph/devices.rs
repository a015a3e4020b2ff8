//! `vkgraph devices`

use vkgraph::{Device, DeviceInfo, DeviceKind, Limits};

use crate::console::{Outcome, print_line};

/// Lists the devices that can be used
#[derive(clap::Args)]
pub struct Arguments {}

impl Arguments {
    pub fn run(self) -> Outcome {
        for DeviceInfo { id, name, kind, driver, limits, .. } in Device::list() {
            let memory = limits.memory_bytes as f64 / f64::from(1 << 30);
            print_line(format_args!("{id:9} {name} ({kind}, {memory:.1} GiB; {driver})"))?;
            if kind != DeviceKind::Cpu {
                print_line(format_args!("{:9} {}", "", abilities(&limits).join(", ")))?;
            }
        }
        Ok(())
    }
}

fn abilities(limits: &Limits) -> Vec<String> {
    let abilities = [
        Some(format!("bindings of {} MiB", limits.max_binding_bytes >> 20)),
        Some(format!("{} KiB of shared memory", limits.max_shared_bytes >> 10)),
        limits.subgroup_size.map(|size| format!("subgroups of {size}")),
        limits.f16.then(|| "f16".to_owned()),
        limits.int_dot.then(|| "integer dot products".to_owned()),
        limits.coopmat.map(|side| format!("{side}×{side} cooperative matrices")),
    ];
    abilities.into_iter().flatten().collect()
}
