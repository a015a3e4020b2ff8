//! `backend-ops perf`: times cases of the sizes found in models.

use std::time::{Duration, Instant};

use serde::Serialize;
use vkgraph::{Device, Error, Program, Result};

use crate::case::{Case, Set};
use crate::{Common, Outcome, print};

/// Copies of a case take turns until they hold this much, so that no cache serves their data.
const ROTATED_BYTES: usize = 160 << 20;
const MAX_COPIES: usize = 24;
/// A GPU idles while a case's data is made, and lowers its clock. The runs of the first half of this
/// time raise it again, and do not count.
const DURATION: Duration = Duration::from_millis(400);

#[derive(Serialize)]
struct Timing {
    op: &'static str,
    case: String,
    microseconds: f64,
    bytes_per_second: f64,
    /// The CPU executor does not count them.
    flops_per_second: Option<f64>,
    kernels: Vec<String>,
}

pub fn run(common: &Common, variants: Option<usize>) -> Outcome {
    let (device, cases) = (common.open_device()?, common.select(&[Set::Perf]));
    let width =
        cases.iter().map(|case| case.name.len()).max().ok_or("no case is timed for that")?;
    if !common.json {
        print(format_args!(
            "{:width$} {:>11} {:>8} {:>9}  kernels",
            "case", "µs", "GB/s", "GFLOP/s"
        ))?;
    }
    let (mut timings, mut failed) = (Vec::new(), 0);
    for case in &cases {
        match time(case, &device) {
            Ok(timing) if common.json => timings.push(timing),
            Ok(Timing {
                case, microseconds, bytes_per_second, flops_per_second, kernels, ..
            }) => {
                let flops =
                    flops_per_second.map_or("-".into(), |rate| format!("{:.0}", rate / 1e9));
                let (bytes, kernels) = (bytes_per_second / 1e9, kernels.join(" "));
                print(format_args!(
                    "{case:width$} {microseconds:11.1} {bytes:8.1} {flops:>9}  {kernels}"
                ))?;
            }
            Err(error) => {
                eprintln!("{}: {error}", case.name);
                failed += 1;
            }
        }
        variants.map_or(Ok(()), |count| list_variants(case, &device, count))?;
    }
    if common.json {
        print(serde_json::to_string(&timings)?)?;
    }
    if failed == 0 { Ok(()) } else { Err(format!("{failed} cases could not run").into()) }
}

fn list_variants(case: &Case, device: &Device, count: usize) -> Outcome {
    let data = case.scene().data()?;
    let results = device.tune(count, |device| {
        let mut program = data.compile(&case.scene().graph, device)?;
        data.compute(&mut program).map(|()| program)
    })?;
    for result in results {
        print(format_args!("  {}", result.problem))?;
        for (variant, time) in &result.times {
            print(format_args!("    {:9.1} µs  {variant}", time.as_secs_f64() * 1e6))?;
        }
    }
    Ok(())
}

/// The median run, or for a chain the best.
fn time(case: &Case, device: &Device) -> Result<Timing> {
    let scene = case.scene();
    let data = scene.data()?;
    let mut copies = Vec::new();
    for _ in 0..ROTATED_BYTES.div_ceil(data.bytes().max(1)).min(MAX_COPIES) {
        data.compute(copies.push_mut(data.compile(&scene.graph, device)?))?;
    }
    if let Some(links) = case.links {
        return time_chain(case, &mut copies[0], data.bytes(), links);
    }
    let mut runs = repeat(|run| {
        let turn = run % copies.len();
        time_once(case, &mut copies[turn], data.bytes())
    })?;
    runs.sort_by(|a, b| a.microseconds.total_cmp(&b.microseconds));
    Ok(runs.swap_remove(runs.len() / 2))
}

fn repeat<T>(mut run: impl FnMut(usize) -> Result<T>) -> Result<Vec<T>> {
    let (started, mut runs) = (Instant::now(), Vec::new());
    while runs.len() < 4 || started.elapsed() < DURATION {
        runs.push(run(runs.len())?);
    }
    Ok(runs.split_off(runs.len() / 2))
}

/// The wall time of `compute()` for each link, which no timestamp lengthens.
fn time_chain(case: &Case, program: &mut Program, bytes: usize, links: usize) -> Result<Timing> {
    if program.plan().is_some_and(|plan| plan.barriers() + 1 < links) {
        return Err(Error::Internal("the links of the chain do not wait for each other".into()));
    }
    let runs = repeat(|_| {
        let started = Instant::now();
        program.compute().map(|()| started.elapsed())
    })?;
    let best = runs.into_iter().min().unwrap_or_default().as_secs_f64() * 1e6;
    // One profiled run counts the work, and names the kernels.
    let mut timing = time_once(case, program, bytes)?;
    let speedup = timing.microseconds / best;
    timing.microseconds = best / links as f64;
    timing.bytes_per_second *= speedup;
    timing.flops_per_second = timing.flops_per_second.map(|rate| rate * speedup);
    timing.kernels.truncate(timing.kernels.len().div_ceil(links));
    Ok(timing)
}

fn time_once(case: &Case, program: &mut Program, data_bytes: usize) -> Result<Timing> {
    let (elapsed, bytes, flops, kernels) = if program.plan().is_some() {
        let all = program.profile()?.dispatches;
        let start = all.iter().map(|it| it.start).min().unwrap_or_default();
        let end = all.iter().map(|it| it.start + it.duration).max().unwrap_or_default();
        let (bytes, flops) =
            (all.iter().map(|it| it.bytes).sum(), all.iter().map(|it| it.flops).sum());
        (end - start, bytes, Some(flops), all.into_iter().map(|it| it.kernel).collect())
    } else {
        let started = Instant::now();
        program.compute()?;
        (started.elapsed(), data_bytes as f64, None, Vec::new())
    };
    let seconds = elapsed.as_secs_f64();
    Ok(Timing {
        op: case.op,
        case: case.name.clone(),
        microseconds: seconds * 1e6,
        bytes_per_second: bytes / seconds,
        flops_per_second: flops.map(|flops: f64| flops / seconds),
        kernels,
    })
}
