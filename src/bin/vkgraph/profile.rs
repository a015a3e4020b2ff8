//! `vkgraph profile`

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use serde_json::json;
use vkgraph::files::{check_output, write_atomically};
use vkgraph::{DeviceId, DispatchTime, Peaks, Profile, Result, onnx};

use crate::console::{Outcome, print_line};
use crate::flags::{DeviceFlags, SessionFlags, at_least_one, load};
use crate::onnx::InputFlags;
use crate::random_text::run_step;
use crate::source::Source;

/// The fastest of at least this many runs is shown.
const RUNS: usize = 5;
/// An idle GPU takes up to this long to raise its clock.
const WARM_UP: Duration = Duration::from_secs(1);

/// Shows the GPU's time for each kernel and dispatch of one step, or of an ONNX model's run
#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    source: Source,
    /// The tokens in the step
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = at_least_one())]
    tokens: usize,
    /// Tokens in the cache before the step
    #[arg(short, long, value_name = "N", default_value_t = 0)]
    depth: usize,
    /// Also writes a Chrome trace, which Perfetto opens
    #[arg(long, value_name = "OUT.json")]
    trace: Option<PathBuf>,
    #[command(flatten)]
    inputs: InputFlags,
    #[command(flatten)]
    session: SessionFlags,
    #[command(flatten)]
    device: DeviceFlags,
}

impl Arguments {
    pub fn run(self) -> Outcome {
        if let Some(model) = self.source.onnx()? {
            return self.profile_onnx(&model);
        }
        self.inputs.refuse()?;
        let mut options = self.session.options(Some(self.depth.saturating_add(self.tokens)));
        options.batch = options.batch.max(self.tokens);
        let model = match &self.trace {
            Some(path) => self.source.open_for_output(path)?,
            None => self.source.open()?,
        };
        let device = self.device.open()?;
        let peaks = device.peaks()?;
        let mut session = load(&model, &device, &options, self.tokens)?;
        run_step(&mut session, self.tokens, self.depth)?;
        self.show(repeated(|| session.profile_last_step())?, &peaks)
    }

    fn profile_onnx(&self, model: &onnx::Model) -> Outcome {
        if let Some(path) = &self.trace {
            check_output(path, model.paths().iter().chain(&self.inputs.input))?;
        }
        let device = self.device.open()?;
        let mut session = self.inputs.load(model, &device)?;
        let mut timed = || {
            let start = Instant::now();
            session.compute().map(|()| start.elapsed())
        };
        let (first, mut times) = (timed()?, repeated(&mut timed)?);
        times.sort();
        print_line(format_args!(
            "a run takes {:.3} ms (the median of {}), with {} read-backs; the first took {:.0} ms",
            micros(times[times.len() / 2]) / 1e3,
            times.len(),
            session.read_backs(),
            micros(first) / 1e3,
        ))?;
        if device.info().id == DeviceId::Cpu {
            return Ok(());
        }

        let runs = repeated(|| {
            let mut all = Profile::default();
            session.compute_with(|program| {
                let (earlier, mut stage) = (total_time(&all), program.profile()?.dispatches);
                stage.iter_mut().for_each(|dispatch| dispatch.start += earlier);
                all.dispatches.append(&mut stage);
                Ok(())
            })?;
            Ok(all)
        })?;
        self.show(runs, &device.peaks()?)
    }

    fn show(&self, runs: Vec<Profile>, peaks: &Peaks) -> Outcome {
        let measured = runs.into_iter().min_by_key(total_time).unwrap_or_default();
        if let Some(path) = &self.trace {
            write_trace(&measured, path)?;
        }
        print_line(report(&measured, peaks))
    }
}

fn repeated<T>(mut run: impl FnMut() -> Result<T>) -> Result<Vec<T>> {
    let (start, mut runs) = (Instant::now(), Vec::new());
    while runs.len() < RUNS || start.elapsed() < WARM_UP {
        runs.push(run()?);
    }
    Ok(runs)
}

fn total_time(profile: &Profile) -> Duration {
    profile.dispatches.iter().map(|dispatch| dispatch.duration).sum()
}

/// Two tables, the costliest rows first: by kernel, and by what the dispatches compute.
fn report(profile: &Profile, peaks: &Peaks) -> String {
    let by_kernel = table(profile, peaks, "kernel", |dispatch| &dispatch.kernel);
    let by_work = table(profile, peaks, "dispatch", |dispatch| &dispatch.label);
    let (count, total) = (profile.dispatches.len(), micros(total_time(profile)));
    format!(
        "{by_kernel}\n{by_work}\n{count} dispatches, {total:.1} µs with a barrier after each\n\
         measured peaks: {} GB/s in a sum or a copy, {} TFLOP/s in arithmetic alone",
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
fn write_trace(profile: &Profile, path: &Path) -> Result<()> {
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
