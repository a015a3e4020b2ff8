//! The memory bandwidth and the rate of arithmetic that a device reaches.

use std::time::{Duration, Instant};

use super::device::Device;
use super::profile::DispatchTime;
use super::weights::Weights;
use crate::dtype::DType;
use crate::error::Result;
use crate::graph::Graph;
use crate::graph::prim::CustomOp;
use crate::limits::Limits;
use crate::options::Specialization;

/// The rates that bound every kernel on a device.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Peaks {
    /// Of summing or copying a large tensor, whichever is faster.
    pub bytes_per_second: f64,
    /// Of arithmetic on registers alone: by cooperative matrices if the limits offer them, else by
    /// packed integer dot products or in `f32`, whichever is faster.
    pub flops_per_second: f64,
}

impl Device {
    /// Measures the device's peaks. That takes memory for a moment, so it is best done before a model
    /// is loaded.
    ///
    /// # Errors
    ///
    /// Those of [`Program::profile`](crate::Program::profile), which only a Vulkan device offers.
    pub fn peaks(&self) -> Result<Peaks> {
        // State is in the device's own memory, and needs no upload.
        let traffic = |graph: &Graph, rows| {
            let [x, copy] = ["x", "copy"].map(|name| graph.state(name, DType::F32, [rows, 4096]));
            graph.state("sums", DType::F32, [rows, 1]).assign(x.sum(-1));
            copy.assign(x);
            let bytes = 4 * rows * 4096;
            Probe { work: 3.0 * bytes as f64, memory: 2 * bytes as u64 }
        };
        let bytes_per_second = peak(self, [256, 4096, 32_768], traffic, |one| one.bytes)?;
        let mut flops_per_second = 0.0;
        for unit in Unit::of(self.limits()) {
            let arithmetic = |graph: &Graph, rounds| unit.probe(graph, self.limits(), rounds);
            let rate = peak(self, [1, 64, 4096], arithmetic, |one| one.flops)?;
            flops_per_second = rate.max(flops_per_second);
        }
        Ok(Peaks { bytes_per_second, flops_per_second })
    }
}

/// A kind of multiply-add, as the declarations that `arithmetic.wgsl` needs.
struct Unit {
    wgsl: String,
    /// Of one `multiply_add`, for each thread.
    flops: u32,
}

impl Unit {
    fn of(limits: &Limits) -> Vec<Self> {
        if let Some((side, lanes)) = limits.coopmat.zip(limits.subgroup_size) {
            let wgsl = include_str!("matrices.wgsl");
            let wgsl = wgsl.replace("SIDE", &side.to_string());
            return vec![Self { wgsl, flops: 2 * side.pow(3) / lanes }];
        }
        let floats = Self { wgsl: include_str!("floats.wgsl").into(), flops: 8 };
        let bytes = Self { wgsl: include_str!("bytes.wgsl").into(), flops: 32 };
        [floats].into_iter().chain(limits.int_dot.then_some(bytes)).collect()
    }

    fn probe(&self, graph: &Graph, limits: &Limits, rounds: usize) -> Probe {
        /// As in the kernel.
        const ROUND_PRODUCTS: usize = 16;
        const THREADS: usize = 128;
        let groups = 8 * limits.compute_units as usize;
        let work = (groups * THREADS * rounds * ROUND_PRODUCTS) as f64 * f64::from(self.flops);
        let wgsl = self.wgsl.clone() + include_str!("arithmetic.wgsl");
        let op = CustomOp::new("arithmetic", wgsl, DType::F32, [groups * THREADS]);
        let op = op.workgroups(groups, THREADS as u32).constant("ROUNDS", rounds as u32);
        let op = op.constant("IS_COMPOSED", limits.matrix_block.is_some());
        let sums = graph.custom(op.flops(work).with_matrices());
        graph.state("sums", DType::F32, sums.shape()).assign(sums);
        Probe { work, memory: 4 * (groups * THREADS) as u64 }
    }
}

impl Peaks {
    /// The share of the nearer peak that these rates reach, and that peak's name.
    pub fn nearer(&self, bytes_per_second: f64, flops_per_second: f64) -> (f64, &'static str) {
        let memory = bytes_per_second / self.bytes_per_second;
        let arithmetic = flops_per_second / self.flops_per_second;
        if memory >= arithmetic { (memory, "GB/s") } else { (arithmetic, "FLOP/s") }
    }
}

/// What a graph that measures a peak will take.
struct Probe {
    /// In bytes or in operations, like the peak.
    work: f64,
    memory: u64,
}

/// The best rate of any dispatch, at the largest of the rising `sizes` that the device has the
/// memory for and is quick at. Smaller ones only predict its time: they may fit in a cache.
fn peak(
    device: &Device,
    sizes: [usize; 3],
    build: impl Fn(&Graph, usize) -> Probe,
    work_of: fn(&DispatchTime) -> f64,
) -> Result<f64> {
    let mut options = device.options().clone();
    options.specialization = Specialization::Always;
    let device = &device.with_options(options);
    const PATIENCE: Duration = Duration::from_millis(150);
    const RUNS: usize = 20;
    let mut rate = 0.0;
    for (index, size) in sizes.into_iter().enumerate() {
        let graph = Graph::new();
        let Probe { work, memory } = build(&graph, size);
        let suits = work / rate <= PATIENCE.as_secs_f64() && memory <= device.free_memory() / 2;
        if index > 0 && !suits {
            break;
        }
        let mut program = device.compile(&graph, &Weights::default())?;
        // Some drivers finish compiling in the first run.
        program.profile()?;
        let start = Instant::now();
        rate = 0.0;
        for _ in 0..RUNS {
            let dispatches = program.profile()?.dispatches;
            let timed = dispatches.iter().filter(|one| !one.duration.is_zero());
            rate = timed.map(|one| work_of(one) / one.duration.as_secs_f64()).fold(rate, f64::max);
            if start.elapsed() > PATIENCE {
                break;
            }
        }
    }
    Ok(rate)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn peaks_are_measured_within_the_memory_that_there_is() {
        let device = Device::open(crate::DeviceId::Vulkan(0)).unwrap();
        let is_plausible = |rate| (1e3..1e17).contains(&rate);
        for limits in ["", "no_coopmat"] {
            let peaks = device
                .with_limits(&format!("memory_bytes=16000000,{limits}"))
                .unwrap()
                .peaks()
                .unwrap();
            assert!(is_plausible(peaks.bytes_per_second) && is_plausible(peaks.flops_per_second));
        }
    }

    #[test]
    fn rates_are_compared_with_the_peak_that_they_are_nearer_to() {
        let peaks = Peaks { bytes_per_second: 1e12, flops_per_second: 1e14 };
        assert_eq!(peaks.nearer(1e11, 25e12), (0.25, "FLOP/s"));
        assert_eq!(peaks.nearer(8e11, 2e12), (0.8, "GB/s"));
    }
}
