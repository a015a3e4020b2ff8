//! `backend-ops compile`: has the driver build each case's pipelines, and runs nothing.

use clap::Args;
use rayon::prelude::*;
use vkgraph::{Device, DeviceId, DeviceOptions, Specialization};

use crate::case::{Case, Set};
use crate::{Common, Outcome, print};

#[derive(Args)]
#[group(id = "compile")]
pub struct Options {
    /// Takes the cases of `perf` and not the quick set, and fails one whose kernels spill registers
    #[arg(long)]
    spills: bool,
}

pub fn run(common: &Common, options: &Options) -> Outcome {
    let mut opening = DeviceOptions::default();
    (opening.statistics, opening.cache) = (options.spills, vkgraph::Cache::Off);
    let device = common.open_device_as(&opening, Specialization::Always)?;
    if device.info().id == DeviceId::Cpu {
        return Err("the CPU has no pipelines to build".into());
    }
    let cases = common.select(&[if options.spills { Set::Perf } else { Set::Quick }]);
    let fault = |case: &Case| {
        let error = compile(case, &device, options).err()?;
        Some(format!("FAILED {}\n  {error}", case.name))
    };
    let faults: Vec<_> = cases.par_iter().with_max_len(1).filter_map(fault).collect();
    faults.iter().try_for_each(print)?;
    let (passed, pipelines) = (cases.len() - faults.len(), device.pipelines_built());
    print(format_args!("{passed} passed, {} failed, {pipelines} pipelines", faults.len()))?;
    match (passed, faults.len()) {
        (0, 0) => Err("no case was selected".into()),
        (_, 0) => Ok(()),
        _ => Err("not every case compiled as it should".into()),
    }
}

fn compile(case: &Case, device: &Device, options: &Options) -> Outcome {
    let (device, scene) = (case.restrict(device)?, case.scene());
    if !options.spills {
        return Ok(device.prepare(&scene.graph)?);
    }
    match device.statistics(&scene.graph)?.iter().find(|kernel| kernel.spills().next().is_some()) {
        Some(kernel) => Err(format!("{} spills: {kernel}", kernel.kernel).into()),
        None => Ok(()),
    }
}
