//! `backend-ops sizes`: what it costs to compile a model anew for each size of its input.

use std::time::{Duration, Instant};

use clap::Args;
use vkgraph::{Cache, DType, Device, DeviceOptions, Program, Specialization, TensorInfo, Weights};

use crate::data::{Fill, Rng};
use crate::models::{self, Model, Net};
use crate::soak::resident_bytes;
use crate::{Common, Outcome, print};

#[derive(Args)]
#[group(id = "sizes")]
pub struct Options {
    /// How many random sizes each model is compiled for
    #[arg(long, value_name = "N", default_value_t = 200, value_parser = clap::value_parser!(u16).range(2..))]
    count: u16,
    /// The layers of each model
    #[arg(long, value_name = "N", default_value_t = 6)]
    layers: usize,
    /// At how many of the sizes shared pipelines are compared with specialized ones
    #[arg(long, value_name = "N", default_value_t = 8)]
    compared: usize,
}

pub fn run(common: &Common, options: &Options) -> Outcome {
    let mut models = Vec::from(models::ALL);
    if let Some(name) = &common.case {
        models.retain(|model| model.name == name);
    }
    if models.is_empty() {
        return Err(format!("the models are {:?}", models::ALL.map(|model| model.name)).into());
    }
    for model in &models {
        let bench = Bench::new(common, model, options.layers)?;
        bench.sweep(&models::sizes(model.largest, options.count.into()).collect::<Vec<_>>())?;
        // Spread evenly over their logarithms, and mostly odd.
        for step in 1..=options.compared {
            let size = (0.97 * model.largest as f64).powf(step as f64 / options.compared as f64);
            bench.compare(common, size as usize + 1)?;
        }
    }
    Ok(())
}

/// A model on a device that has compiled nothing else.
struct Bench<'a> {
    model: &'a Model,
    layers: usize,
    device: Device,
    weights: Weights,
}

/// What one size cost.
struct Sample {
    pipelines: usize,
    /// Building and compiling the graph.
    host: Duration,
    /// That, and how much longer the first run took than the second: some drivers compile only then.
    whole: Duration,
}

impl<'a> Bench<'a> {
    fn new(common: &Common, model: &'a Model, layers: usize) -> Outcome<Self> {
        let mut cold = DeviceOptions::default();
        (cold.cache, cold.self_check) = (Cache::Off, false);
        let device =
            common.configured(&Device::open_with(common.device, &cold)?, Specialization::Auto)?;
        let infos = (model.build)(1, layers).weights.into_inner();
        let fill = |info: &TensorInfo| {
            // Drawing the millions of values of a table would take longer than the benchmark.
            let period = TensorInfo::new("", info.dtype, [1009]);
            let period = Fill::bell(0.04).bytes(&period, &mut Rng::new(&info.name))?;
            Ok(period.repeat(info.bytes().div_ceil(period.len()))[..info.bytes()].to_vec())
        };
        let data = infos.iter().map(fill).collect::<Outcome<Vec<_>>>()?;
        let weights = device.load_slices(infos.into_iter().zip(data.iter().map(Vec::as_slice)))?;
        Ok(Self { model, layers, device, weights })
    }

    /// The program, with its inputs set, and the time that building and compiling it took.
    fn compile(&self, size: usize) -> Outcome<(Program, Duration)> {
        let started = Instant::now();
        let Net { graph, .. } = (self.model.build)(size, self.layers);
        let mut program = self.device.compile(&graph, &self.weights)?;
        let time = started.elapsed();
        for info in program.inputs().to_vec() {
            let fill =
                if info.dtype == DType::I32 { Fill::ids(2) } else { Fill::uniform(0.999..1.0) };
            program.set_bytes(&info.name, &fill.bytes(&info, &mut Rng::new(&info.name))?)?;
        }
        Ok((program, time))
    }

    fn sweep(&self, sizes: &[usize]) -> Outcome {
        let (mut samples, mut resident) = (Vec::new(), Vec::new());
        for (index, &size) in sizes.iter().enumerate() {
            let before = self.device.pipelines_built();
            let (mut program, host) = self.compile(size)?;
            let whole = host + time(&mut program)?.saturating_sub(time(&mut program)?);
            samples.push(Sample { pipelines: self.device.pipelines_built() - before, host, whole });
            drop(program);
            if index == 0 || (index + 1).is_multiple_of(sizes.len().div_ceil(4)) {
                let mib =
                    resident_bytes().map_or("?".to_owned(), |bytes| (bytes >> 20).to_string());
                resident.push(format!("{mib} after {}", index + 1));
            }
        }
        let (name, first) = (self.model.name, &samples[0]);
        let total: usize = samples.iter().map(|sample| sample.pipelines).sum();
        let reused = || samples.iter().filter(|sample| sample.pipelines == 0);
        let spread = |of: fn(&Sample) -> Duration| {
            let mut times: Vec<_> = reused().map(of).collect();
            times.sort();
            let at = |share: usize| times.get(times.len().saturating_sub(1) * share / 100).copied();
            let [median, most, longest] = [50, 95, 100].map(|share| at(share).unwrap_or_default());
            format!("median {median:.1?}, 95% {most:.1?}, longest {longest:.1?}")
        };
        print(format_args!(
            "{name}: {} pipelines for the first size ({}), {total} for all {}
  first size: {:.1?} on the host, {:.1?} in all
  {} sizes needed no new pipeline
    on the host: {}
    in all: {}
  resident MiB: {}",
            first.pipelines,
            sizes[0],
            sizes.len(),
            first.host,
            first.whole,
            reused().count(),
            spread(|sample| sample.host),
            spread(|sample| sample.whole),
            resident.join(", "),
        ))
    }

    /// Times the program that shares the sweep's pipelines against specialized ones.
    fn compare(&self, common: &Common, size: usize) -> Outcome {
        let fresh = |specialization| {
            let device = common.configured(&self.device, specialization)?;
            Self { device, weights: self.weights.clone(), ..*self }.compile(size)
        };
        let mut programs = [
            self.compile(size)?.0,
            fresh(Specialization::First)?.0,
            fresh(Specialization::Always)?.0,
        ];
        let mut best = [Duration::MAX; 3];
        // Taking turns evens out the changes of a GPU's clock.
        let (started, mut rounds) = (Instant::now(), 0);
        while rounds < 2 || started.elapsed() < Duration::from_millis(300) {
            for (program, best) in programs.iter_mut().zip(&mut best) {
                *best = (*best).min(time(program)?).min(time(program)?);
            }
            rounds += 1;
        }
        let [shared, first, always] = best;
        let slower = |other: Duration| 100.0 * (shared.as_secs_f64() / other.as_secs_f64() - 1.0);
        print(format_args!(
            "  size {size}: shared {shared:.1?}, {:+.0}% on specialized ({first:.1?}), {:+.0}% on \
             `Always` ({always:.1?})",
            slower(first),
            slower(always),
        ))?;
        let [shared, first, _] = &mut programs;
        for info in shared.outputs().to_vec() {
            let bits = |program: &mut Program| -> Outcome<Vec<u32>> {
                Ok(match info.dtype {
                    DType::I32 => bytemuck::cast_vec(program.get::<i32>(&info.name)?),
                    _ => bytemuck::cast_vec(program.get::<f32>(&info.name)?),
                })
            };
            if bits(shared)? != bits(first)? {
                return Err(
                    format!("{info} differs between shared and specialized pipelines").into()
                );
            }
        }
        Ok(())
    }
}

fn time(program: &mut Program) -> Outcome<Duration> {
    let started = Instant::now();
    program.compute()?;
    Ok(started.elapsed())
}
