//! Where the GPU's time goes in one step of a model.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::{Duration, Instant};

use serde_json::json;

use super::bench::RandomText;
use crate::dtype::DType;
use crate::error::Result;
use crate::formats::write_atomically;
use crate::graph::Graph;
use crate::llm::{Logits, Session};
use crate::runtime::{Device, DispatchTime, Profile, Weights};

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
    fn nearer(&self, bytes_per_second: f64, flops_per_second: f64) -> (f64, &'static str) {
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
/// memory for and is quick at. Smaller ones only foretell its time: they may fit in a cache.
fn peak(
    device: &Device,
    sizes: [usize; 3],
    build: impl Fn(&Graph, usize) -> Probe,
    work_of: fn(&DispatchTime) -> f64,
) -> Result<f64> {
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

/// Times a step of `tokens` tokens after `depth` others, and keeps the fastest of a few runs.
pub fn measure(session: &mut Session, tokens: usize, depth: usize) -> Result<Profile> {
    const RUNS: usize = 5;
    let mut text = RandomText::new(session, 1);
    text.feed(session, depth, Logits::None)?;
    text.feed(session, tokens, Logits::Last)?;
    let runs = (0..RUNS).map(|_| session.profile_last_step()).collect::<Result<Vec<_>>>()?;
    Ok(runs.into_iter().min_by_key(total_time).unwrap_or_default())
}

fn total_time(profile: &Profile) -> Duration {
    profile.dispatches.iter().map(|dispatch| dispatch.duration).sum()
}

/// Two tables, the costliest rows first: by kernel, and by what the dispatches compute.
pub fn report(profile: &Profile, peaks: &Peaks) -> String {
    let by_kernel = table(profile, peaks, "kernel", |dispatch| &dispatch.kernel);
    let by_work = table(profile, peaks, "dispatch", |dispatch| &dispatch.label);
    let (count, total) = (profile.dispatches.len(), micros(total_time(profile)));
    format!(
        "{by_kernel}\n{by_work}\n{count} dispatches, {total:.1} µs with a barrier after each\n\
         measured peaks: {} GB/s in a sum or a copy, {} TFLOP/s in an F16 product",
        three_digits(peaks.bytes_per_second / 1e9),
        three_digits(peaks.flops_per_second / 1e12),
    )
}

/// Devices differ by a factor of a million.
fn three_digits(number: f64) -> String {
    format!("{number:.*}", (2.0 - number.log10().floor()).clamp(0.0, 9.0) as usize)
}

fn table(
    profile: &Profile,
    peaks: &Peaks,
    title: &str,
    group_of: fn(&DispatchTime) -> &str,
) -> String {
    let mut groups = BTreeMap::<&str, Profile>::new();
    for dispatch in &profile.dispatches {
        groups.entry(group_of(dispatch)).or_default().dispatches.push(dispatch.clone());
    }
    let mut groups = Vec::from_iter(groups);
    groups.sort_by_key(|(_, group)| std::cmp::Reverse(total_time(group)));

    let mut text =
        format!(" share   total µs  count    each µs     GB/s  TFLOP/s  of the peak  {title}\n");
    let whole = micros(total_time(profile));
    for (name, group) in groups {
        let (time, count) = (micros(total_time(&group)), group.dispatches.len());
        let per_second = |amount: fn(&DispatchTime) -> f64| {
            group.dispatches.iter().map(amount).sum::<f64>() / time * 1e6
        };
        let (bytes, flops) = (per_second(|one| one.bytes), per_second(|one| one.flops));
        let (reached, peak) = peaks.nearer(bytes, flops);
        text += &format!(
            "{:5.1}% {time:10.1} {count:6} {:10.1} {:8.1} {:8.2} {:4.0}% {peak:6}  {name}\n",
            100.0 * time / whole,
            time / count as f64,
            bytes / 1e9,
            flops / 1e12,
            100.0 * reached,
        );
    }
    text
}

/// Writes a Chrome trace, which Perfetto opens.
pub fn write_trace(profile: &Profile, path: &Path) -> Result<()> {
    let event = |dispatch: &DispatchTime| {
        json!({
            "name": dispatch.kernel, "ph": "X", "pid": 0, "tid": 0,
            "ts": micros(dispatch.start), "dur": micros(dispatch.duration),
            "args": { "label": dispatch.label, "flops": dispatch.flops, "bytes": dispatch.bytes },
        })
    };
    let events: Vec<_> = profile.dispatches.iter().map(event).collect();
    write_atomically(path, json!({ "traceEvents": events }).to_string().as_bytes())
}

fn micros(time: Duration) -> f64 {
    time.as_secs_f64() * 1e6
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::runtime::DeviceId;

    #[test]
    fn peaks_are_measured_within_the_memory_that_there_is() {
        let device = Device::open(DeviceId::Vulkan(0)).unwrap();
        let peaks = Peaks::measure(&device.with_limits("memory_bytes=16000000").unwrap()).unwrap();
        let is_plausible = |rate| (1e3..1e17).contains(&rate);
        assert!(is_plausible(peaks.bytes_per_second) && is_plausible(peaks.flops_per_second));
    }

    #[test]
    fn each_row_is_compared_with_the_peak_that_it_is_nearer_to() {
        let dispatch = |kernel: &str, shape: &str, micros, bytes, flops| DispatchTime {
            label: format!("{kernel} {shape}"),
            kernel: kernel.to_owned(),
            start: Duration::ZERO,
            duration: Duration::from_micros(micros),
            flops,
            bytes,
        };
        let dispatches = vec![
            dispatch("vector", "(1, 8)", 10, 5e6, 1e7),
            dispatch("vector", "(1, 16)", 30, 27e6, 6e7),
            dispatch("tile", "(8, 8)", 60, 6e6, 1.5e9),
        ];
        let peaks = Peaks { bytes_per_second: 1e12, flops_per_second: 1e14 };
        insta::assert_snapshot!(report(&Profile { dispatches }, &peaks));
    }
}
