use std::sync::Arc;

use super::*;
use crate::compiler::plan::Plan;
use crate::limits::Limits;
use crate::options::Cache;
use crate::runtime::backend::{
    Backend, Executable, Job, Run, StateMemory, WeightMemory, WeightSource,
};
use crate::runtime::info::{DeviceInfo, DeviceOptions};

#[derive(Clone, Copy, Debug)]
enum Fault {
    SwappedResults,
    RefusedPipeline,
    LostDevice,
}

/// Claims every tier, and has a fault in each program with a certain text in one of its kernels.
/// The CPU does the work.
struct Driver {
    cpu: Device,
    faulty_text: &'static str,
    fault: Fault,
}

impl Backend for Driver {
    fn footprint(&self, info: &TensorInfo) -> u64 {
        self.cpu.footprint(info)
    }

    fn free_memory(&self, _: &Limits) -> u64 {
        self.cpu.free_memory()
    }

    fn load(&self, infos: &[TensorInfo], from: WeightSource, _: &Limits) -> Result<WeightMemory> {
        self.cpu.backend().load(infos, from, self.cpu.limits())
    }

    fn state(&self, infos: &[TensorInfo], _: &Limits) -> Result<Arc<dyn StateMemory>> {
        self.cpu.backend().state(infos, self.cpu.limits())
    }

    fn prepare(&self, graph: &Graph, _: &Limits, _: &Options) -> Result<()> {
        self.cpu.prepare(graph)
    }

    fn compile(&self, job: &Job) -> Result<Box<dyn Executable>> {
        let plan = Plan::new(job.graph, job.limits, job.options)?;
        let program = self.cpu.backend().compile(&Job {
            limits: self.cpu.limits(),
            weights: job.weights.clone(),
            state_positions: job.state_positions.clone(),
            ..*job
        })?;
        match self.fault {
            _ if !plan.modules.iter().any(|it| it.source.contains(self.faulty_text)) => Ok(program),
            Fault::SwappedResults => Ok(Box::new(SwappedResults(program))),
            Fault::RefusedPipeline => Err(Error::Vulkan("could not build kernel".to_owned())),
            Fault::LostDevice => Err(Error::DeviceLost("could not submit".to_owned())),
        }
    }
}

/// Exchanges results 1 and 8 of each 16.
struct SwappedResults(Box<dyn Executable>);

impl Executable for SwappedResults {
    fn set(&mut self, input: usize, bytes: &[u8]) -> Result<()> {
        self.0.set(input, bytes)
    }

    fn submit(&mut self, run: Run) -> Result<()> {
        self.0.submit(run)
    }

    fn wait(&mut self) -> Result<()> {
        self.0.wait()
    }

    fn get(&mut self, output: usize, bytes: &mut [u8]) -> Result<()> {
        self.0.get(output, bytes)?;
        bytes.as_chunks_mut::<4>().0.chunks_mut(16).for_each(|results| results.swap(1, 8));
        Ok(())
    }
}

fn device_with(faulty_text: &'static str, fault: Fault) -> Device {
    let cpu = Device::open(DeviceId::Cpu).unwrap();
    let limits = Limits {
        subgroup_size: Some(32),
        f16: true,
        int_dot: true,
        coopmat: Some(16),
        known_matrix_layout: true,
        max_bindings: 32,
        max_workgroup_size: 1024,
        max_shared_bytes: 49_152,
        compute_units: 132,
        ..Limits::default()
    };
    let info = DeviceInfo { limits, ..cpu.info().clone() };
    let backend = Box::new(Driver { cpu, faulty_text, fault });
    Device::new(Opened { backend, info, fallback_reason: None, cache_folder: None })
}

fn admitted(device: &Device, verdicts: &mut Verdicts) -> Result<Limits> {
    let (checks, failed) = check_tiers(device, verdicts)?;
    Ok(without_faults(device, &checks, &failed)?.limits().clone())
}

#[test]
fn a_fault_in_a_tiers_kernel_turns_off_that_tier_and_no_other() {
    for (faulty_text, fault, switch) in [
        ("no kernel has this", Fault::SwappedResults, ""),
        ("@file common/with_subgroups", Fault::SwappedResults, "no_subgroups"),
        ("@file attention/splits", Fault::SwappedResults, "no_subgroups"),
        ("@file matmul/vector_int16", Fault::SwappedResults, "no_int_dot"),
        ("@file matmul/tile_int8", Fault::RefusedPipeline, "no_int_dot"),
        ("@file custom/invocations", Fault::SwappedResults, "no_f16"),
        ("@file matmul/fragments_from_shared", Fault::SwappedResults, "no_coopmat"),
        ("@file attention/scores_in_patches", Fault::RefusedPipeline, "no_coopmat"),
        ("@file matmul/fragments_in_registers", Fault::SwappedResults, "no_matrix_layout"),
        ("@file matmul/skinny", Fault::SwappedResults, "no_matrix_layout"),
        ("@file attention/scores_in_registers", Fault::RefusedPipeline, "no_matrix_layout"),
    ] {
        let device = device_with(faulty_text, fault);
        let limits = admitted(&device, &mut Verdicts::new()).unwrap();
        assert_eq!(limits, device.limits().lowered(switch).unwrap(), "{faulty_text}");
    }
}

#[test]
fn a_wrong_baseline_rules_the_device_out_and_is_tried_again() {
    let mut verdicts = Verdicts::new();
    let error = admitted(&device_with("@file", Fault::SwappedResults), &mut verdicts).unwrap_err();
    assert!(error.to_string().contains("failed its self-check: a product of 1 ×"), "{error}");
    assert!(verdicts.is_empty());
}

#[test]
fn a_tier_that_loses_the_device_is_off_at_the_next_opening() {
    let (device, mut verdicts) = (device_with("coop_mat", Fault::LostDevice), Verdicts::new());
    assert!(matches!(admitted(&device, &mut verdicts), Err(Error::DeviceLost(_))));
    let limits = admitted(&device, &mut verdicts).unwrap();
    assert_eq!(limits, device.limits().lowered("no_coopmat").unwrap());
    // With every verdict known, nothing runs.
    assert_eq!(admitted(&device_with("@file", Fault::LostDevice), &mut verdicts).unwrap(), limits);
}

#[test]
fn a_verdict_on_fewer_trials_does_not_count() {
    let mut passed = Verdicts::new();
    admitted(&device_with("no kernel has this", Fault::SwappedResults), &mut passed).unwrap();
    let fewer = passed.into_iter().map(|(key, fault)| (key.replace("SmallScales, ", ""), fault));
    let device = device_with("@file matmul/skinny", Fault::SwappedResults);
    assert!(!admitted(&device, &mut fewer.collect()).unwrap().known_matrix_layout);
}

#[test]
fn a_real_device_passes_and_later_openings_follow_the_file() {
    let folder = tempfile::tempdir().unwrap();
    let cache = Cache::At(folder.path().into());
    let options = DeviceOptions { cache, self_check: true, ..DeviceOptions::default() };
    let open = || Device::open_with(Some(DeviceId::Vulkan(0)), &options).unwrap();
    let device = open();
    assert_eq!((device.limits(), device.pipelines_built()), (&device.info().limits, 0));

    let mut files = std::fs::read_dir(folder.path().join("self-check")).unwrap();
    let path = files.next().unwrap().unwrap().path();
    let passed: Verdicts = read_json(&path).unwrap();
    assert_eq!(passed.len(), 1 + device.limits().tiers().len());
    std::fs::write(&path, "damaged").unwrap();
    assert_eq!(open().limits(), device.limits());
    assert_eq!(read_json::<Verdicts>(&path).unwrap(), passed);

    let mut failed = passed.clone();
    let first_tier = format!("[{}]", device.limits().tiers()[0]);
    *failed.iter_mut().find(|(key, _)| key.ends_with(&first_tier)).unwrap().1 = Some("no".into());
    write(&path, &failed).unwrap();
    assert_eq!(open().limits().subgroup_size, None);
    assert!(device.self_check().unwrap().iter().all(|check| check.fault.is_none()));
    assert_eq!(open().limits(), device.limits());
}
