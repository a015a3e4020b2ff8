//! `backend-ops stress`: tensors beyond 4 GiB, and work that would outlast a driver's watchdog.
//!
//! The CPU reference would take minutes at these sizes, so the data is made to have cheap answers.

use std::cell::OnceCell;
use std::time::{Duration, Instant};

use clap::Args;
use rayon::prelude::*;
use serde::Serialize;
use vkgraph::DType::{self, F16, F32, Q4_0};
use vkgraph::{Attention, Device, DeviceKind, Graph, Program, Tensor, TensorInfo, Weights};

use crate::data::Rng;
use crate::{Common, Outcome, print};

/// How far a result may be off, as a share of the root mean square of the right ones.
const TOLERANCE: f64 = 0.02;

#[derive(Args)]
#[group(id = "stress")]
pub struct Options {
    /// The share of the full sizes, which take 16 GiB of device memory and 6 GiB of the host's
    #[arg(long, default_value_t = 1.0, value_parser = parse_scale)]
    scale: f64,
}

fn parse_scale(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|scale| (1e-6..=8.0).contains(scale)).ok_or("expected 1e-6 to 8")
}

#[derive(Serialize)]
struct Report {
    trial: String,
    /// The largest error, as a share of what is allowed.
    tolerance_used: f64,
    /// Absent if the program is too short to be timed of its own accord.
    first_run: Option<Segments>,
    later_run: Segments,
    bound_ms: f64,
    /// Of a whole later run, by the host's clock.
    run_ms: f64,
}

#[derive(Clone, Copy, Default, Serialize)]
struct Segments {
    count: usize,
    longest_ms: f64,
}

impl Segments {
    fn of(program: &Program) -> Option<Self> {
        let times = program.segment_times();
        Some(Self { count: times.len(), longest_ms: ms(*times.iter().max()?) })
    }
}

fn ms(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}

impl Report {
    fn longest_ms(&self) -> f64 {
        self.later_run.longest_ms.max(self.first_run.unwrap_or_default().longest_ms)
    }
}

impl std::fmt::Display for Report {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let [first, later] = [self.first_run, Some(self.later_run)].map(|run| {
            run.map_or("-".to_owned(), |run| format!("{:.1} of {}", run.longest_ms, run.count))
        });
        let Self { trial, run_ms, tolerance_used: used, .. } = self;
        write!(f, "{trial:<54} {first:>14} {later:>14} {run_ms:>9.1} {:>8.0}%", 100.0 * used)
    }
}

struct Bench<'a> {
    common: &'a Common,
    device: Device,
    scale: f64,
    reports: Vec<Report>,
}

pub fn run(common: &Common, options: &Options) -> Outcome {
    let device = common.open_device()?;
    if device.info().kind == DeviceKind::Cpu {
        return Err("the CPU has no buffers or submissions to stress; name a Vulkan device".into());
    }
    if !common.json {
        let [first, later] = ["first", "later"].map(|run| format!("{run} run"));
        print(format_args!("{:<54} {:>29}", "", "longest segment in ms, of N"))?;
        print(format_args!("{:<54} {first:>14} {later:>14} {:>9} tolerance", "trial", "run, ms"))?;
    }
    let mut bench = Bench { common, device, scale: options.scale, reports: Vec::new() };
    [F16, Q4_0].into_iter().try_for_each(|dtype| bench.large_tensor(dtype))?;
    bench.long_attention()?;
    bench.chain()?;

    let Bench { device, reports, .. } = bench;
    let longest = reports.iter().map(Report::longest_ms).fold(0.0, f64::max);
    let bound = device.options().max_segment_ms;
    match common.json {
        true => print(serde_json::to_string(&reports)?)?,
        false => print(format_args!("longest segment: {longest:.1} ms; bound: {bound} ms"))?,
    }
    if reports.is_empty() {
        Err("no trial ran".into())
    } else if let Some(report) = reports.iter().find(|report| report.tolerance_used > 1.0) {
        Err(format!("{} gave wrong values", report.trial).into())
    // A software driver's clock runs on while other processes have the cores.
    } else if longest > bound && device.info().kind != DeviceKind::Software {
        Err("a segment outlasted its bound".into())
    } else {
        Ok(())
    }
}

/// A tensor in which each row is one of a few, by no period that a wrapped offset could share.
struct Table {
    info: TensorInfo,
    seed: u64,
    /// The distinct rows, as they are stored and as numbers.
    stored: Vec<Vec<u8>>,
    values: Vec<Vec<f32>>,
}

impl Table {
    const KINDS: usize = 251;

    fn new(name: &str, dtype: DType, shape: &[usize]) -> Outcome<Self> {
        let (mut rng, len) = (Rng::new(name), shape[shape.len() - 1]);
        let seed = rng.below(usize::MAX) as u64;
        let stored = (0..Self::KINDS).map(|_| dtype.encode(&small_integers(&mut rng, len)));
        let stored = stored.collect::<Result<Vec<_>, _>>()?;
        let values = stored.iter().map(|row| dtype.decode(row)).collect::<Result<_, _>>()?;
        Ok(Self { info: TensorInfo::new(name, dtype, shape), seed, stored, values })
    }

    fn kind(&self, row: usize) -> usize {
        Rng::at(self.seed.wrapping_add(row as u64)).below(Self::KINDS)
    }

    fn bytes(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.info.bytes()];
        let rows = bytes.par_chunks_mut(self.stored[0].len()).enumerate();
        rows.for_each(|(row, to)| to.copy_from_slice(&self.stored[self.kind(row)]));
        bytes
    }

    /// The product of `x` with each kind of row.
    fn dots(&self, x: &[f32]) -> Vec<f64> {
        let dot = |row: &Vec<f32>| row.iter().zip(x).map(|(a, b)| f64::from(a * b)).sum();
        self.values.iter().map(dot).collect()
    }
}

fn load(device: &Device, tables: &[&Table]) -> Outcome<Weights> {
    let bytes: Vec<_> = tables.iter().map(|table| table.bytes()).collect();
    let tensors = tables.iter().zip(&bytes).map(|(table, bytes)| (table.info.clone(), &bytes[..]));
    Ok(device.load_slices(tensors)?)
}

/// From -7 to 7, which f16 holds exactly.
fn small_integers(rng: &mut Rng, len: usize) -> Vec<f32> {
    (0..len).map(|_| rng.below(15) as f32 - 7.0).collect()
}

/// The largest error of `got`, as a share of what is allowed.
fn tolerance_used(got: &[f32], want: impl Fn(usize) -> f64 + Sync) -> f64 {
    let each = got.par_iter().enumerate().map(|(index, &got)| {
        let want = want(index);
        (if got.is_nan() { f64::INFINITY } else { (f64::from(got) - want).abs() }, want * want)
    });
    let (worst, squares) = each.reduce(|| (0.0, 0.0), |a, b| (a.0.max(b.0), a.1 + b.1));
    worst / (TOLERANCE * (squares / got.len() as f64).sqrt()).max(f64::MIN_POSITIVE)
}

impl Bench<'_> {
    /// `full` times the scale to this power, in whole steps.
    fn size(&self, full: usize, power: f64, step: usize) -> usize {
        ((full as f64 * self.scale.powf(power)).ceil() as usize).next_multiple_of(step)
    }

    /// Runs the graph that `build` makes, and has `check` judge the output of its first run.
    fn trial(
        &mut self,
        (op, detail): (&str, String),
        weights: impl FnOnce(&Device) -> Outcome<Weights>,
        build: impl for<'g> FnOnce(&'g Graph) -> Tensor<'g>,
        check: impl FnOnce(&[f32]) -> f64,
    ) -> Outcome {
        let trial = format!("{op} {detail}").to_lowercase();
        if !self.common.wants(op) || self.common.case.as_ref().is_some_and(|it| !trial.contains(it))
        {
            return Ok(());
        }
        let graph = Graph::new();
        graph.output("y", build(&graph).cast(F32));
        let mut program = self.device.compile(&graph, &weights(&self.device)?)?;
        program.compute()?;
        let (first_run, first) = (Segments::of(&program), program.get::<f32>("y")?);

        let started = Instant::now();
        program.compute()?;
        let run_ms = ms(started.elapsed());
        let second = program.get::<f32>("y")?;
        if bytemuck::cast_slice::<_, u32>(&first) != bytemuck::cast_slice::<_, u32>(&second) {
            return Err(format!("{trial} differs when the program runs again").into());
        }
        program.profile()?;
        let report = self.reports.push_mut(Report {
            trial,
            tolerance_used: check(&first),
            first_run,
            later_run: Segments::of(&program).unwrap_or_default(),
            bound_ms: self.device.options().max_segment_ms,
            run_ms,
        });
        if self.common.json { Ok(()) } else { print(report) }
    }

    /// 5 GiB through every op that must take them.
    fn large_tensor(&mut self, dtype: DType) -> Outcome {
        const LEN: usize = 4096;
        const EXPERTS: usize = 16;
        let row_bytes = TensorInfo::new("", dtype, [LEN]).bytes();
        let rows = self.size((5_u64 << 30).div_ceil(row_bytes as u64) as usize, 1.0, EXPERTS);
        let table = Table::new("table", dtype, &[rows, LEN])?;
        let (loaded, info) = (OnceCell::new(), &table.info);
        let weights = |device: &Device| -> Outcome<Weights> {
            let weights = loaded.get().cloned().map_or_else(|| load(device, &[&table]), Ok)?;
            Ok(loaded.get_or_init(|| weights).clone())
        };
        let gib = info.bytes() as f64 / f64::from(1 << 30);
        let name = |op, detail: &str| (op, format!("{dtype} {gib:.3} GiB {detail}"));

        // Activations of -1, 0 and 1 survive any rounding.
        let mut rng = Rng::new("activations");
        let x: Vec<f32> = (0..8 * LEN).map(|_| rng.below(3) as f32 - 1.0).collect();
        let dots: Vec<_> = x.chunks(LEN).map(|token| table.dots(token)).collect();
        for tokens in [1, 8] {
            self.trial(
                name("mul_mat", &format!("tokens={tokens}")),
                weights,
                |g| g.constant(&x[..tokens * LEN], [tokens, LEN]).linear(g.weight(info)),
                |y| tolerance_used(y, |at| dots[at / rows][table.kind(at % rows)]),
            )?;
        }

        let (experts, each) = ([15, 0, 12], rows / EXPERTS);
        self.trial(
            name("mul_mat_id", "3 of 16 experts"),
            weights,
            |g| {
                let matrices = g.weight(info).reshape([EXPERTS, each, LEN]);
                let ids = g.constant(&experts, [1, 3]);
                g.constant(&x[..LEN], [1, 1, LEN]).expert_linear(matrices, ids)
            },
            |y| {
                let row = |at: usize| experts[at / each] as usize * each + at % each;
                tolerance_used(y, |at| dots[0][table.kind(row(at))])
            },
        )?;

        let ids: Vec<i32> = (0..=100).rev().map(|step| ((rows - 1) * step / 100) as i32).collect();
        self.trial(
            name("get_rows", "101 rows"),
            weights,
            |g| g.weight(info).get_rows(g.constant(&ids, [ids.len()])),
            |y| {
                let row = |at: usize| &table.values[table.kind(ids[at / LEN] as usize)];
                tolerance_used(y, |at| row(at)[at % LEN].into())
            },
        )?;

        if dtype.is_quantized() {
            return Ok(());
        }
        // A product sums up every element that was written.
        let sum: f64 = x[..LEN].iter().copied().map(f64::from).sum();
        self.trial(
            name("scale", "through scratch into state"),
            weights,
            |g| {
                let state = g.state("state", dtype, [rows, LEN]);
                state.assign(g.weight(info) * 2.0);
                g.constant(&x[..LEN], [1, LEN]).linear(state + 1.0)
            },
            |y| tolerance_used(y, |row| 2.0 * dots[0][table.kind(row)] + sum),
        )
    }

    /// 512 queries over 131,072 keys, with the heads of an 8B model.
    fn long_attention(&mut self) -> Outcome {
        const HEADS: usize = 32;
        const GROUPS: usize = 8;
        const LEN: usize = 128;
        const SCALE: f32 = 1.0 / 128.0;
        let (queries, cells) = (self.size(512, 0.5, 1), self.size(131_072, 0.5, 1));
        let query = Table::new("query", F32, &[queries, HEADS, LEN])?;
        let keys = Table::new("keys", F16, &[cells, GROUPS, LEN])?;
        let values = Table::new("values", F16, &[cells, GROUPS, LEN])?;

        let answer = |kind: usize, group: usize| {
            let scores = keys.dots(&query.values[kind]);
            let weights: Vec<_> = scores.iter().map(|dot| (dot * f64::from(SCALE)).exp()).collect();
            let mut shares = [0.0; Table::KINDS];
            for row in (group..cells * GROUPS).step_by(GROUPS) {
                shares[values.kind(row)] += weights[keys.kind(row)];
            }
            let total: f64 = shares.iter().sum();
            let mix = |at: usize| -> f64 {
                shares
                    .iter()
                    .zip(&values.values)
                    .map(|(share, row)| share * f64::from(row[at]))
                    .sum()
            };
            (0..LEN).map(|at| mix(at) / total).collect::<Vec<_>>()
        };
        let rows = queries * HEADS;
        let check = |y: &[f32]| {
            let samples = (0..=64).into_par_iter().map(|step| (rows - 1) * step / 64);
            let used = samples.map(|row| {
                let want = answer(query.kind(row), row % HEADS / (HEADS / GROUPS));
                tolerance_used(&y[row * LEN..][..LEN], |at| want[at])
            });
            used.reduce(|| 0.0, f64::max)
        };
        self.trial(
            ("flash_attn_ext", format!("{queries} queries over {cells} keys")),
            |device| load(device, &[&query, &keys, &values]),
            |g| {
                let [query, keys, values] = [&query, &keys, &values].map(|it| g.weight(&it.info));
                query.attention(keys, values, Attention::new().scale(SCALE))
            },
            check,
        )
    }

    /// 100 products with a matrix that permutes, which no kernel can tell from a dense one.
    fn chain(&mut self) -> Outcome {
        const LINKS: usize = 100;
        let side = self.size(4096, 0.5, 8);
        let (x, order) = (Table::new("x", F32, &[side, side])?, Rng::new("order").shuffled(side));
        let mut matrix = vec![0.0; side * side];
        order.iter().enumerate().for_each(|(row, column)| matrix[row * side + column] = 1.0);
        let info = TensorInfo::new("matrix", F16, [side, side]);
        let tensors = [(x.info.clone(), &x.bytes()[..]), (info.clone(), &F16.encode(&matrix)?[..])];
        let sources: Vec<_> = (0..side).map(|at| (0..LINKS).fold(at, |at, _| order[at])).collect();
        self.trial(
            ("mul_mat", format!("{LINKS} in a chain, of {side}x{side}x{side}")),
            |device| Ok(device.load_slices(tensors)?),
            |g| (0..LINKS).fold(g.weight(&x.info), |x, _| x.linear(g.weight(&info))),
            |y| tolerance_used(y, |at| x.values[x.kind(at / side)][sources[at % side]].into()),
        )
    }
}
