//! `backend-ops soak`: memory must stay flat over many steps, and many programs.

use std::fs;

use clap::Args;
use serde_json::json;
use vkgraph::DType::{F16, F32, I32, Q8_0};
use vkgraph::{Attention, Device, Graph, Program, TensorInfo};

use crate::{Common, Outcome, print};

const WIDTH: usize = 64;
const CELLS: usize = 32;

/// Allocators and drivers settle by a few pages for a long time.
const HOST_SLACK: i64 = 1 << 20;

#[derive(Args)]
#[group(id = "soak")]
pub struct Options {
    /// How often one program runs
    #[arg(long, value_name = "N", default_value_t = 100_000)]
    steps: usize,
    /// How often weights are loaded, and a program is compiled, run and dropped
    #[arg(long, value_name = "N", default_value_t = 1000)]
    cycles: usize,
}

pub fn run(common: &Common, options: &Options) -> Outcome {
    // Below the driver's budget, free memory does not move with other processes.
    let device = common.open_device()?.with_limits("memory_bytes=16777216")?;
    let mut program = layer(&device)?;
    let steps = growth(&device, options.steps, |round| step(&mut program, round))?;
    let cycles = growth(&device, options.cycles, |round| step(&mut layer(&device)?, round))?;

    let mut is_flat = true;
    for (what, count, (host, device)) in
        [("steps", options.steps, steps), ("cycles", options.cycles, cycles)]
    {
        if common.json {
            print(json!({ what: count, "host_bytes": host, "device_bytes": device }))?;
        } else {
            let host = host.map_or("unknown".to_owned(), |bytes| format!("{:+} KiB", bytes / 1024));
            print(format_args!("{count} {what}: host {host}, device {device:+} bytes"))?;
        }
        is_flat &= device == 0 && host.is_none_or(|bytes| bytes <= HOST_SLACK);
    }
    if is_flat { Ok(()) } else { Err("memory grew".into()) }
}

/// By how many bytes the host's and the device's memory in use grow in `count` rounds, after a few
/// to warm up.
fn growth(
    device: &Device,
    count: usize,
    mut round: impl FnMut(usize) -> Outcome,
) -> Outcome<(Option<i64>, i64)> {
    (0..20).try_for_each(&mut round)?;
    let (resident, free) = (resident_bytes(), device.free_memory());
    (0..count).try_for_each(round)?;
    let host = resident_bytes().zip(resident).map(|(after, before)| after - before);
    Ok((host, free as i64 - device.free_memory() as i64))
}

/// Known only where there is a `/proc`.
pub fn resident_bytes() -> Option<i64> {
    let report = fs::read_to_string("/proc/self/status").ok()?;
    let kib = report.lines().find_map(|line| line.strip_prefix("VmRSS:"))?;
    Some(1024 * kib.trim().strip_suffix(" kB")?.parse::<i64>().ok()?)
}

/// A decode step in small: a product, a write into a cache, and attention over that.
fn layer(device: &Device) -> Outcome<Program> {
    let info = TensorInfo::new("matrix", Q8_0, [WIDTH, WIDTH]);
    let values: Vec<f32> = (0..WIDTH * WIDTH).map(|at| (at as f32).sin()).collect();
    let weights = device.load_slices([(info.clone(), &Q8_0.encode(&values)?[..])])?;
    let graph = Graph::new();
    let x = graph.input("x", F32, [1, 1, WIDTH]).linear(graph.weight(&info));
    let cache = graph.state("cache", F16, [CELLS, 1, WIDTH]);
    cache.set_rows(graph.input("cell", I32, [1]), x);
    graph.output("y", x.attention(cache, cache, Attention::new()));
    Ok(device.compile(&graph, &weights)?)
}

fn step(program: &mut Program, round: usize) -> Outcome {
    let mut y = [0.0_f32; WIDTH];
    program.set("x", &[(round as f32).cos(); WIDTH])?;
    program.set("cell", &[(round % CELLS) as i32])?;
    program.compute()?;
    program.get_into("y", &mut y)?;
    if y.iter().all(|y| y.is_finite()) { Ok(()) } else { Err("a step gave no number".into()) }
}
