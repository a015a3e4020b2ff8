//! Times the variants of a program's kernels, and keeps the winners for the device.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rayon::prelude::*;

use super::device::Device;
use super::program::Program;
use super::tuning_file;
use crate::error::{Error, Result};
use crate::options::{Specialization, Tuning};

/// The relative error that a variant's outputs may have. Variants differ in the order of their
/// sums, which stays well below this through a whole model, while a faulty kernel exceeds it.
const TOLERANCE: f64 = 0.05;
const RUNS: usize = 3;

/// The variants that were tried for one kernel on one problem.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TuningResult {
    /// The kernel and the problem's size.
    pub problem: String,
    /// Each variant that gave the right results, with the mean time of a dispatch. The default
    /// comes first.
    pub times: Vec<(String, Duration)>,
    /// The variants that gave wrong results.
    pub rejected: Vec<String>,
}

impl TuningResult {
    /// The fastest variant and its time.
    pub fn winner(&self) -> Option<&(String, Duration)> {
        self.times.iter().min_by_key(|(_, time)| *time)
    }
}

/// The variants of each problem, by its key.
type Problems = BTreeMap<Arc<str>, Arc<[String]>>;

impl Device {
    /// Times up to `variants` tile and workgroup choices for each kernel of a program, and checks
    /// their outputs against those of the defaults.
    ///
    /// `build` compiles the program on the handle that it is given, and sets its inputs. Each
    /// program runs several times, and must give the same outputs every time.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] unless this is a single Vulkan device, and any error of `build` or a run.
    pub fn tune(
        &self,
        variants: usize,
        build: impl Fn(&Device) -> Result<Program> + Sync,
    ) -> Result<Vec<TuningResult>> {
        let build_round = |problems: &Problems, round: usize| {
            let choices = problems
                .iter()
                .filter_map(|(key, all)| Some((key.to_string(), all.get(round)?.clone())));
            let mut options = self.options().clone();
            options.tuning = Tuning(choices.collect());
            options.specialization = Specialization::Always;
            build(&self.with_options(options))
        };
        let mut default = build_round(&Problems::new(), 0)?;
        let plan =
            default.plan().ok_or_else(|| Error::Invalid("only a GPU can be tuned".to_owned()))?;
        let tunables = plan.dispatches.iter().filter_map(|dispatch| dispatch.tunable.clone());
        let problems: Problems = tunables.map(|tunable| (tunable.key, tunable.variants)).collect();
        default.compute()?;
        let expected = compared_outputs(&mut default)?;
        let mut best_time = Duration::MAX;

        let result = |key: &Arc<str>| TuningResult {
            problem: key.to_string(),
            times: Vec::new(),
            rejected: Vec::new(),
        };
        let mut results: Vec<TuningResult> = problems.keys().map(result).collect();
        let rounds: Vec<usize> =
            (0..problems.values().map(|all| all.len()).max().unwrap_or(0).min(variants)).collect();
        // Building pipelines takes far longer than timing them, so rounds are built side by side.
        for rounds in rounds.chunks(rayon::current_num_threads()) {
            let programs: Vec<_> =
                rounds.par_iter().map(|&round| build_round(&problems, round)).collect();
            for (&round, program) in rounds.iter().zip(programs) {
                let mut program = program?;
                warm_up(&mut default, &mut best_time)?;
                let times = mean_times(&mut program)?;
                let is_right = agree(&compared_outputs(&mut program)?, &expected);
                for ((key, all), result) in problems.iter().zip(&mut results) {
                    match (all.get(round), times.get(key)) {
                        (Some(variant), Some(&time)) if is_right => {
                            result.times.push((variant.clone(), time))
                        }
                        (variant, _) => result.rejected.extend(variant.cloned()),
                    }
                }
            }
        }
        Ok(results)
    }

    /// Adds the winners to those that are kept for this device and driver in the cache folder.
    /// A `Device` that is opened later starts with them in its options. Returns the file.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] without a cache folder, and [`Error::Io`] if the file cannot be written.
    pub fn keep_winners(&self, results: &[TuningResult]) -> Result<PathBuf> {
        let no_cache =
            || Error::Invalid("there is no cache folder to keep the tuning in".to_owned());
        let folder = self.cache_folder().ok_or_else(no_cache)?;
        let mut tuning = tuning_file::read(folder, self.info());
        let winners = results
            .iter()
            .filter_map(|result| Some((result.problem.clone(), result.winner()?.0.clone())));
        tuning.0.extend(winners);
        tuning_file::write(folder, self.info(), tuning)
    }
}

/// An idle GPU lowers its clock. This runs `program` until it is back at the best time seen.
fn warm_up(program: &mut Program, best_time: &mut Duration) -> Result<()> {
    let is_first = *best_time == Duration::MAX;
    let start = Instant::now();
    while start.elapsed() < Duration::from_millis(500) {
        let began = Instant::now();
        program.compute()?;
        let time = began.elapsed();
        *best_time = time.min(*best_time);
        if !is_first && time < best_time.mul_f32(1.05) {
            break;
        }
    }
    Ok(())
}

/// For each problem, the mean over its dispatches of each one's best time.
fn mean_times(program: &mut Program) -> Result<BTreeMap<Arc<str>, Duration>> {
    let runs = (0..RUNS).map(|_| program.profile()).collect::<Result<Vec<_>>>()?;
    let mut totals = BTreeMap::<Arc<str>, (Duration, u32)>::new();
    for (index, dispatch) in program.plan().iter().flat_map(|plan| &plan.dispatches).enumerate() {
        if let Some(tunable) = &dispatch.tunable {
            let (time, count) = totals.entry(tunable.key.clone()).or_default();
            *time +=
                runs.iter().map(|run| run.dispatches[index].duration).min().unwrap_or_default();
            *count += u32::from(dispatch.groups.start == 0 && !tunable.is_follow_up);
        }
    }
    Ok(totals.into_iter().map(|(key, (time, count))| (key, time / count.max(1))).collect())
}

/// The float outputs, or if there are none the others. Indices count only as a last resort, since
/// rounding alone can change one.
fn compared_outputs(program: &mut Program) -> Result<Vec<f32>> {
    let outputs = program.outputs().to_vec();
    let has_floats = outputs.iter().any(|info| info.dtype.is_float());
    let mut values = Vec::new();
    for info in outputs.iter().filter(|info| info.dtype.is_float() || !has_floats) {
        values.extend(info.dtype.decode(&program.get_bytes(&info.name)?)?);
    }
    Ok(values)
}

fn agree(values: &[f32], expected: &[f32]) -> bool {
    let pairs = values.iter().zip(expected).filter(|(_, expected)| expected.is_finite());
    let squares = pairs.map(|(value, expected)| {
        (f64::from(value - expected).powi(2), f64::from(*expected).powi(2))
    });
    let (error, size) = squares.fold((0.0, 0.0), |sums, each| (sums.0 + each.0, sums.1 + each.1));
    error <= TOLERANCE * TOLERANCE * size
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::dtype::DType::{self, Bool, F16, F32, I32};
    use crate::graph::Graph;
    use crate::runtime::{DeviceId, Weights};

    #[test]
    fn outputs_of_every_type_are_compared() {
        let compared = |types: &[DType]| {
            let graph = Graph::new();
            let x = graph.constant(&[0.0_f32, 1.0], [2]);
            types.iter().for_each(|&dtype| graph.output(&dtype.to_string(), x.cast(dtype)));
            let device = Device::open(DeviceId::Cpu).unwrap();
            let mut program = device.compile(&graph, &Weights::default()).unwrap();
            program.compute().unwrap();
            compared_outputs(&mut program).unwrap()
        };
        for types in [&[F32][..], &[F16], &[I32], &[Bool], &[I32, F16]] {
            assert_eq!(compared(types), [0.0, 1.0], "{types:?}");
        }
    }
}
