//! Confirms `Limits::known_matrix_layout` when a device is opened.
//!
//! Vulkan does not say which lane holds which element of a cooperative matrix. The fastest kernels
//! assume NVIDIA's layout, so two products that rely on it run once on data with a known answer.

use super::device::Device;
use crate::dtype::{DType, TensorInfo};
use crate::error::{Error, Result};
use crate::graph::Graph;

const SIDE: usize = 16;
const DEPTH: usize = 128;
/// The tiled product takes them all, and the skinny one the first `SIDE`. Between them they fill or
/// read each kind of matrix by lanes, and one factor comes from memory in Vulkan's own order.
const TOKENS: usize = 2 * SIDE;

/// Returns the device, without `known_matrix_layout` if it claims that and fails the trial.
pub(super) fn confirm_matrix_layout(device: Device) -> Result<Device> {
    if !device.limits().known_matrix_layout {
        return Ok(device);
    }
    let cause = match matrix_layout_holds(&device) {
        Ok(true) => return Ok(device),
        Ok(false) => "a trial product was wrong".to_owned(),
        // A driver that refuses this kernel can still run the portable one.
        Err(refusal @ Error::Vulkan(_)) => refusal.to_string(),
        Err(error) => return Err(error),
    };
    tracing::warn!("cooperative matrices have an unknown layout, so prompts are slower: {cause}");
    device.with_limits("no_matrix_layout")
}

/// Whether products that rely on `Limits::known_matrix_layout` are exact on small integers.
/// Any other layout would pair weights with the wrong activations, or swap rows.
fn matrix_layout_holds(device: &Device) -> Result<bool> {
    let scrambled = |seed: usize, rows: usize| -> Vec<f32> {
        let value = |i: usize| ((i + seed) as u32).wrapping_pow(2).wrapping_mul(0x9e37_79b9) >> 25;
        // A 127 in every block makes its Q8_0 scale 1.
        (0..rows * DEPTH).map(|i| if i % 32 == 0 { 127.0 } else { value(i) as f32 }).collect()
    };
    let (weights, x) = (scrambled(0, SIDE), scrambled(SIDE * DEPTH, TOKENS));
    let info = TensorInfo::new("weight", DType::Q8_0, [SIDE, DEPTH]);
    let graph = Graph::new();
    let (tokens, weight) = (graph.constant(&x, [TOKENS, DEPTH]), graph.weight(&info));
    graph.output("all", tokens.linear(weight));
    graph.output("first", tokens.slice(0, ..SIDE).linear(weight));

    let loaded = device.load_slices([(info, &DType::Q8_0.encode(&weights)?[..])])?;
    let mut program = device.compile(&graph, &loaded)?;
    program.compute()?;
    let dot = |token: &[f32], row: &[f32]| token.iter().zip(row).map(|(a, b)| a * b).sum::<f32>();
    let exact =
        x.chunks(DEPTH).flat_map(|token| weights.chunks(DEPTH).map(move |row| dot(token, row)));
    let exact = Vec::from_iter(exact);
    Ok(program.get::<f32>("all")? == exact && program.get::<f32>("first")? == exact[..SIDE * SIDE])
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::compiler::plan::Plan;
    use crate::limits::Limits;
    use crate::options::{Options, Precision};
    use crate::runtime::backend::{
        Backend, Executable, Job, Run, StateMemory, WeightMemory, WeightSource,
    };
    use crate::runtime::device::Opened;
    use crate::runtime::info::{DeviceId, DeviceInfo};

    /// What a driver makes of the kernel that assumes the layout.
    #[derive(Clone, Copy, Debug, PartialEq)]
    enum Fault {
        None,
        SwappedRows,
        RefusedPipeline,
    }

    /// Claims NVIDIA's matrices, and has a fault in every program whose plan relies on their
    /// layout. No software driver has such matrices, so the first Vulkan device does the work with
    /// kernels of its own.
    struct Driver {
        real: Device,
        fault: Fault,
    }

    impl Backend for Driver {
        fn footprint(&self, info: &TensorInfo) -> u64 {
            self.real.footprint(info)
        }

        fn free_memory(&self, _: &Limits) -> u64 {
            self.real.free_memory()
        }

        fn load(
            &self,
            infos: &[TensorInfo],
            from: WeightSource,
            _: &Limits,
        ) -> Result<WeightMemory> {
            self.real.backend().load(infos, from, self.real.limits())
        }

        fn state(&self, infos: &[TensorInfo], _: &Limits) -> Result<Arc<dyn StateMemory>> {
            self.real.backend().state(infos, self.real.limits())
        }

        fn prepare(&self, graph: &Graph, _: &Limits, _: &Options) -> Result<()> {
            self.real.prepare(graph)
        }

        fn compile(&self, job: &Job) -> Result<Box<dyn Executable>> {
            let plan = Plan::new(job.graph, job.limits, job.options)?;
            let mut tunables = plan.dispatches.iter().filter_map(|it| it.tunable.as_ref());
            let assumes_layout = tunables.any(|tunable| tunable.key.contains("Registers"));
            // Its own kernels might round activations to 8 bits, which those for the layout do not.
            let exact = Options { precision: Precision::Exact, ..job.options.clone() };
            let program = self.real.backend().compile(&Job {
                options: &exact,
                limits: self.real.limits(),
                weights: job.weights.clone(),
                state_positions: job.state_positions.clone(),
                ..*job
            })?;
            match if assumes_layout { self.fault } else { Fault::None } {
                Fault::None => Ok(program),
                Fault::SwappedRows => Ok(Box::new(SwappedRows(program))),
                Fault::RefusedPipeline => Err(Error::Vulkan("could not build kernel".to_owned())),
            }
        }
    }

    /// Exchanges the results of weight rows 1 and 8 of each matrix of 16.
    struct SwappedRows(Box<dyn Executable>);

    impl Executable for SwappedRows {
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
            bytes.as_chunks_mut::<4>().0.chunks_mut(SIDE).for_each(|results| results.swap(1, 8));
            Ok(())
        }
    }

    fn device_with(fault: Fault) -> Device {
        let real = Device::open(DeviceId::Vulkan(0)).expect("this test needs a Vulkan device");
        let limits = Limits {
            subgroup_size: Some(32),
            f16: true,
            coopmat: Some(16),
            known_matrix_layout: true,
            max_workgroup_size: 1024,
            max_shared_bytes: 49_152,
            ..Limits::default()
        };
        let info = DeviceInfo { limits, ..real.info().clone() };
        let backend = Box::new(Driver { real, fault });
        Device::new(Opened { backend, info, fallback_reason: None, cache_folder: None })
    }

    /// Whether a product of another type and shape than the trial's agrees with the CPU reference.
    fn multiplies_rightly(device: &Device) -> bool {
        let waves = |len: usize| Vec::from_iter((0..len).map(|at| (at as f32 * 0.7).sin()));
        let info = TensorInfo::new("weight", DType::Q4_0, [48, 256]);
        let bytes = DType::Q4_0.encode(&waves(48 * 256)).unwrap();
        let graph = Graph::new();
        graph.output("y", graph.constant(&waves(40 * 256), [40, 256]).linear(graph.weight(&info)));
        let run = |device: &Device| {
            let mut program =
                device.compile(&graph, &device.load_slices([(info.clone(), &bytes[..])])?)?;
            program.compute()?;
            program.get::<f32>("y")
        };
        let exact = Options { precision: Precision::Exact, ..Options::default() };
        let expected = run(&Device::open(DeviceId::Cpu).unwrap().with_options(exact)).unwrap();
        // Results reach 128, and f16 factors leave an error of about a thousandth of that.
        run(device).is_ok_and(|y| y.iter().zip(&expected).all(|(a, b)| (a - b).abs() < 0.2))
    }

    #[test]
    fn a_device_with_the_known_layout_keeps_it() {
        let device = confirm_matrix_layout(device_with(Fault::None)).unwrap();
        assert!(device.limits().known_matrix_layout && multiplies_rightly(&device));
    }

    #[test]
    fn a_device_that_fails_the_trial_takes_the_portable_kernel() {
        for fault in [Fault::SwappedRows, Fault::RefusedPipeline] {
            let untried = device_with(fault);
            assert!(!multiplies_rightly(&untried), "{fault:?} must matter");
            let portable = Limits { known_matrix_layout: false, ..untried.limits().clone() };
            let device = confirm_matrix_layout(untried).unwrap();
            assert_eq!(*device.limits(), portable, "{fault:?}");
            assert!(multiplies_rightly(&device), "{fault:?}");
        }
    }
}
