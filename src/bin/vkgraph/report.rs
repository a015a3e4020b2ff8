//! `vkgraph devices --report`: a device's limits, its self-check and a short benchmark.

use std::env::consts::{ARCH, OS};
use std::time::{Duration, Instant};

use vkgraph::{
    Attention, DType, Device, DeviceId, DeviceKind, DeviceOptions, Error, Graph, Specialization,
    TensorInfo,
};

use crate::console::{Failure, Outcome, print_line};

pub fn print(ids: &[DeviceId]) -> Outcome {
    print_line(format_args!("\nvkgraph {} on {OS} {ARCH}", env!("CARGO_PKG_VERSION")))?;
    if ids.is_empty() {
        let best = Device::best()?;
        print_line(format_args!("no GPU: {}", best.fallback_reason().unwrap_or_default()))?;
    }
    let mut is_sound = true;
    for &id in ids {
        is_sound &= describe(id)?;
    }
    if is_sound { Ok(()) } else { Err(Failure::Error("not every check passed".into())) }
}

/// Prints an error in place, since it belongs in the report.
fn shown<T>(what: &str, result: vkgraph::Result<T>) -> Outcome<Option<T>> {
    match result {
        Ok(value) => Ok(Some(value)),
        Err(error) => print_line(format_args!("  {what} FAILED: {error}")).map(|()| None),
    }
}

/// Returns whether all went well.
fn describe(id: DeviceId) -> Outcome<bool> {
    print_line(format_args!("\n{id}"))?;
    let mut options = DeviceOptions::default();
    // The check is made afresh below, where its failure does not end the report.
    let heeds_check = std::mem::replace(&mut options.self_check, false);
    let Some(unchecked) = shown("opening", Device::open_with(Some(id), &options))? else {
        return Ok(false);
    };
    print_line(format_args!("  {:?}", unchecked.limits()))?;
    print_line(format_args!("  free memory: {} MiB", unchecked.free_memory() >> 20))?;

    let start = Instant::now();
    let Some(checks) = shown("self-check", unchecked.self_check())? else { return Ok(false) };
    print_line(format_args!("  self-check, in {:.1} s:", start.elapsed().as_secs_f64()))?;
    for check in &checks {
        let verdict = check.fault.as_ref().map_or("ok".into(), |it| format!("FAILED: {it}"));
        print_line(format_args!("    {:20} {verdict}", check.tier))?;
    }
    drop(unchecked);

    (options.self_check, options.statistics) = (heeds_check, true);
    let Some(device) = shown("opening", Device::open_with(Some(id), &options))? else {
        return Ok(false);
    };
    Ok(benchmark(&device)? && checks.iter().all(|check| check.fault.is_none()))
}

fn benchmark(device: &Device) -> Outcome<bool> {
    let mut options = device.options().clone();
    options.specialization = Specialization::Always;
    let device = device.with_options(options);
    let peaks = shown("measuring the peaks", device.peaks())?;
    if let Some(peaks) = peaks {
        print_line(format_args!(
            "  peaks: {}",
            rates(peaks.bytes_per_second, peaks.flops_per_second)
        ))?;
    }

    // The sizes are those of an 8B model. A software driver would take minutes for them.
    let scale = if device.info().kind == DeviceKind::Software { 16 } else { 1 };
    let product = |tokens| Work::Product { tokens, rows: 14_336 / scale, depth: 4096 / scale };
    let attention =
        |queries| Work::Attention { queries, keys: 4096 / scale, groups: 8_usize.div_ceil(scale) };
    let prompt = 512 / scale.min(4);
    let mut runs = Vec::from([product(1), product(4), attention(1)].map(|work| (work, "")));
    // These say whether the matrices pay on this GPU.
    let lowerings = if device.limits().coopmat.is_some() { &["", "no_coopmat"][..] } else { &[""] };
    for work in [product(prompt), attention(prompt)] {
        runs.extend(lowerings.iter().map(|&limits| (work, limits)));
    }
    let mut is_sound = peaks.is_some();
    for (work, limits) in runs {
        let name = format!("{} {limits}", work.name());
        match shown(name.trim_end(), device.with_limits(limits).and_then(|it| work.measure(&it)))? {
            Some(text) => print_line(format_args!("  {}: {text}", name.trim_end()))?,
            None => is_sound = false,
        }
    }
    Ok(is_sound)
}

fn rates(bytes_per_second: f64, flops_per_second: f64) -> String {
    format!("{:.1} GB/s, {:.1} GFLOP/s", bytes_per_second / 1e9, flops_per_second / 1e9)
}

#[derive(Clone, Copy)]
enum Work {
    Product {
        tokens: usize,
        rows: usize,
        depth: usize,
    },
    /// With four heads of 128 in each group.
    Attention {
        queries: usize,
        keys: usize,
        groups: usize,
    },
}

impl Work {
    fn name(self) -> String {
        match self {
            Self::Product { tokens, rows, depth } => {
                format!("product Q4_0 {rows}×{depth} tokens={tokens}")
            }
            Self::Attention { queries, keys, groups } => {
                format!("attention F16×128 heads={groups}×4 keys={keys} queries={queries}")
            }
        }
    }

    /// The activations and then the operands that are streamed, and the arithmetic.
    fn operands(self) -> (Vec<TensorInfo>, usize) {
        match self {
            Self::Product { tokens, rows, depth } => {
                let x = TensorInfo::new("x", DType::F32, [tokens, depth]);
                let weight = TensorInfo::new("weight", DType::Q4_0, [rows, depth]);
                (vec![x, weight], 2 * tokens * rows * depth)
            }
            Self::Attention { queries, keys, groups } => {
                let x = TensorInfo::new("x", DType::F32, [queries, 4 * groups, 128]);
                let cache = |name| TensorInfo::new(name, DType::F16, [keys, groups, 128]);
                (vec![x, cache("keys"), cache("values")], 4 * queries * 4 * groups * keys * 128)
            }
        }
    }

    /// Its time and rates, and a line for each kernel that the driver describes.
    fn measure(self, device: &Device) -> vkgraph::Result<String> {
        let (infos, flops) = self.operands();
        let graph = Graph::new();
        let result = match Vec::from_iter(infos.iter().map(|info| graph.weight(info)))[..] {
            [x, keys, values] => x.attention(keys, values, Attention::new()),
            ref factors => factors[0].linear(factors[1]),
        };
        graph.state("result", DType::F32, result.shape()).assign(result);

        let waves = Vec::from_iter((0..1024).map(|at| (at as f32).sin()));
        let fill = |info: &TensorInfo| {
            Ok(info.dtype.encode(&waves)?.repeat(info.shape.elements().div_ceil(waves.len())))
        };
        let data = infos.iter().map(fill).collect::<vkgraph::Result<Vec<_>>>()?;
        let slices =
            infos.iter().zip(&data).map(|(info, all)| (info.clone(), &all[..info.bytes()]));
        let mut program = device.compile(&graph, &device.load_slices(slices)?)?;

        // Some drivers finish compiling in the first run.
        program.profile()?;
        // The GPU's clock rises meanwhile, and the best run counts.
        let (start, mut best) = (Instant::now(), Duration::MAX);
        while start.elapsed() < Duration::from_millis(200) {
            best = best.min(program.profile()?.dispatches.iter().map(|it| it.duration).sum());
        }
        let (bytes, seconds) =
            (infos.iter().map(TensorInfo::bytes).sum::<usize>(), best.as_secs_f64());
        let mut text = format!(
            "{:.1} µs, {}",
            seconds * 1e6,
            rates(bytes as f64 / seconds, flops as f64 / seconds)
        );
        match device.statistics(&graph) {
            Err(Error::Unsupported(_)) => {}
            all => text.extend(all?.iter().map(|it| format!("\n    {}: {it}", it.kernel))),
        }
        Ok(text)
    }
}
