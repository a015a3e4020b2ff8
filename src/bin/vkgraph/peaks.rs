//! The memory bandwidth and the matrix rate that a device reaches.

use std::time::{Duration, Instant};

use vkgraph::{DType, Device, DispatchTime, Graph, Result, Specialization, Weights};

/// The best rates that ordinary graphs reach on a device.
#[derive(Clone, Copy, Debug)]
pub struct Peaks {
    /// Of summing or copying a large tensor, whichever is faster.
    pub bytes_per_second: f64,
    /// Of a large product with an `F16` matrix.
    pub flops_per_second: f64,
}

impl Peaks {
    /// Takes memory for a moment, so it is best done before a model is loaded.
    pub fn measure(device: &Device) -> Result<Self> {
        // State is in the device's own memory, and needs no upload.
        let traffic = |graph: &Graph, rows| {
            let [x, copy] = ["x", "copy"].map(|name| graph.state(name, DType::F32, [rows, 4096]));
            graph.state("sums", DType::F32, [rows, 1]).assign(x.sum(-1));
            copy.assign(x);
            let bytes = 4 * rows * 4096;
            Probe { work: 3.0 * bytes as f64, memory: 2 * bytes as u64 }
        };
        let product = |graph: &Graph, side| {
            let [x, y] = ["x", "y"].map(|name| graph.state(name, DType::F32, [side, side]));
            y.assign(x.linear(graph.state("matrix", DType::F16, [side, side])));
            Probe { work: 2.0 * (side as f64).powi(3), memory: 12 * (side * side) as u64 }
        };
        Ok(Self {
            bytes_per_second: peak(device, [256, 4096, 32_768], traffic, |one| one.bytes)?,
            flops_per_second: peak(device, [256, 1024, 4096], product, |one| one.flops)?,
        })
    }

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
        let device = Device::open(vkgraph::DeviceId::Vulkan(0)).unwrap();
        let peaks = Peaks::measure(&device.with_limits("memory_bytes=16000000").unwrap()).unwrap();
        let is_plausible = |rate| (1e3..1e17).contains(&rate);
        assert!(is_plausible(peaks.bytes_per_second) && is_plausible(peaks.flops_per_second));
    }

    #[test]
    fn rates_are_compared_with_the_peak_that_they_are_nearer_to() {
        let peaks = Peaks { bytes_per_second: 1e12, flops_per_second: 1e14 };
        assert_eq!(peaks.nearer(1e11, 25e12), (0.25, "FLOP/s"));
        assert_eq!(peaks.nearer(8e11, 2e12), (0.8, "GB/s"));
    }
}
