//! Tries each tier of a device on a few small graphs, and turns off those that compute wrongly.
//!
//! A driver may offer what it does not do right, and Vulkan leaves the layout of cooperative
//! matrices open. The verdicts are kept, so that only the first opening under a driver pays.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Mutex, PoisonError};

use super::device::{Device, Opened};
use super::info::DeviceId;
use super::vulkan::Gpu;
use crate::dtype::{DType, TensorInfo};
use crate::error::{Error, Result};
use crate::formats::{read_json, write_atomically};
use crate::graph::{Attention, CustomOp, Graph};
use crate::options::{Options, Precision, Specialization};

/// The outcome of [`Device::self_check`] for one tier.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TierCheck {
    /// `baseline`, or the field of [`Limits`](crate::Limits) that offers the tier.
    pub tier: &'static str,
    /// What went wrong, if anything did.
    pub fault: Option<String>,
}

struct Tier {
    name: &'static str,
    /// The item of `Limits::lowered` that turns it off. The baseline has none.
    switch: &'static str,
    /// Between them, these run the kernels that the tier brings.
    trials: &'static [Trial],
}

/// Each is tried together with those before it that have passed.
const TIERS: [Tier; 6] = {
    use Trial::{Attention, Halves, Product, SmallScales};
    [
        Tier { name: "baseline", switch: "", trials: &[Product(1), Product(32)] },
        Tier { name: "subgroup_size", switch: "no_subgroups", trials: &[Product(1), Attention(1)] },
        Tier { name: "int_dot", switch: "no_int_dot", trials: &[Product(1), Product(32)] },
        Tier { name: "f16", switch: "no_f16", trials: &[Halves] },
        Tier { name: "coopmat", switch: "no_coopmat", trials: &[Product(32), Attention(80)] },
        Tier {
            name: "known_matrix_layout",
            switch: "no_matrix_layout",
            trials: &[Product(8), SmallScales, Attention(80)],
        },
    ]
};

#[derive(Clone, Copy, Debug)]
enum Trial {
    /// So many normalized tokens times a quantized matrix.
    Product(usize),
    /// The same for 48 tokens, and blocks whose f16 factors are subnormal.
    SmallScales,
    /// So many queries over enough keys to be split among workgroups.
    Attention(usize),
    /// Arithmetic in f16.
    Halves,
}

/// Rounding to 8 bits leaves errors of up to a fiftieth of a typical result. A wrong lane or row
/// leaves ones as large as the result.
const TOLERANCE: f32 = 0.1;

/// A graph with an output for each trial, and its weights.
struct Scene {
    graph: Graph,
    weights: Vec<(TensorInfo, Vec<u8>)>,
}

impl Scene {
    fn new(trials: &[Trial]) -> Result<Self> {
        let (graph, mut weights) = (Graph::new(), Vec::new());
        let mut noise = |dtype: DType, shape: &[usize], size: f32| {
            let info = TensorInfo::new(weights.len().to_string(), dtype, shape);
            let value = |at: usize| {
                let bits = ((at + (weights.len() << 20)) as u32).wrapping_mul(0x9e37_79b9);
                size * (bits ^ bits >> 15).wrapping_mul(0x85eb_ca6b).cast_signed() as f32 / 2e9
            };
            let bytes = dtype.encode(&Vec::from_iter((0..info.shape.elements()).map(value)))?;
            weights.push((info.clone(), bytes));
            Ok::<_, Error>(graph.weight(&info))
        };
        for trial in trials {
            let result = match *trial {
                Trial::Product(tokens) => {
                    let x = noise(DType::F32, &[tokens, 256], 1.0)?;
                    x.rms_norm(1e-5).linear(noise(DType::Q8_0, &[32, 256], 1.0)?)
                }
                Trial::SmallScales => noise(DType::F32, &[48, 256], 1.0)?.linear(noise(
                    DType::Q4_K,
                    &[32, 256],
                    0.01,
                )?),
                Trial::Attention(queries) => {
                    let cache = [if queries == 1 { 512 } else { 64 }, 1, 64];
                    let keys = noise(DType::F16, &cache, 1.0)?;
                    let values = noise(DType::F16, &cache, 1.0)?;
                    noise(DType::F32, &[queries, 2, 64], 4.0)?.attention(
                        keys,
                        values,
                        Attention::new(),
                    )
                }
                Trial::Halves => {
                    let wgsl = "enable f16;
                        fn run(at: u32) { emit(at, f32(f16(x(at)) * f16(x(at)) - f16(x(at)))); }";
                    let op =
                        CustomOp::new("halves", wgsl, DType::F32, [64]).cpu(|inputs, results| {
                            results.iter_mut().zip(inputs[0]).for_each(|(y, x)| *y = x * x - x);
                        });
                    graph.custom(op.input("x", noise(DType::F32, &[64], 1.0)?))
                }
            };
            graph.output(&format!("{trial:?}"), result);
        }
        Ok(Self { graph, weights })
    }

    fn run(&self, device: &Device, precision: Precision) -> Result<Vec<Vec<f32>>> {
        let specialization = Specialization::Always;
        let device =
            device.with_options(Options { precision, specialization, ..Options::default() });
        let weights = self.weights.iter().map(|(info, bytes)| (info.clone(), &bytes[..]));
        let mut program = device.compile(&self.graph, &device.load_slices(weights)?)?;
        program.compute()?;
        let outputs = program.outputs().to_vec();
        outputs.iter().map(|output| program.get(&output.name)).collect()
    }
}

/// What `device` gets wrong of these trials, if anything.
fn find_fault(device: &Device, trials: &[Trial]) -> Result<Option<String>> {
    let scene = Scene::new(trials)?;
    let results = match scene.run(device, Precision::default()) {
        // A driver that refuses one tier's kernel can still run the others.
        Err(refusal @ Error::Vulkan(_)) => return Ok(Some(refusal.to_string())),
        results => results?,
    };
    let expected = scene.run(&Device::open(DeviceId::Cpu)?, Precision::Exact)?;
    let is_wrong = |(got, expected): (&Vec<f32>, &Vec<f32>)| {
        let typical = (expected.iter().map(|x| x * x).sum::<f32>() / expected.len() as f32).sqrt();
        !got.iter().zip(expected).all(|(a, b)| (a - b).abs() <= TOLERANCE * typical)
    };
    Ok(results.iter().zip(&expected).position(is_wrong).map(|at| match trials[at] {
        Trial::Product(tokens) => format!("a product of {tokens} × 256 activations was wrong"),
        Trial::SmallScales => "a product with subnormal scales was wrong".to_owned(),
        Trial::Attention(queries) => format!("attention of {queries} × 2 queries was wrong"),
        Trial::Halves => "a product in f16 was wrong".to_owned(),
    }))
}

/// Each fault or its absence, under the version of the kernels, the trials and the tiers that were on.
type Verdicts = BTreeMap<String, Option<String>>;

/// Tries the tiers that have no verdict yet, and adds theirs. Returns the outcome of each tier that
/// was offered, and the list that turns off those that failed.
fn check_tiers(device: &Device, verdicts: &mut Verdicts) -> Result<(Vec<TierCheck>, String)> {
    let (mut checks, mut failed) = (Vec::new(), String::new());
    for (at, Tier { name, switch, trials }) in TIERS.iter().enumerate() {
        let later = Vec::from_iter(TIERS[at + 1..].iter().map(|tier| tier.switch)).join(",");
        let device = device.with_limits(&failed)?.with_limits(&later)?;
        if at > 0 && device.limits().lowered(switch)? == *device.limits() {
            continue;
        }
        let tiers = device.limits().tiers().join(", ");
        let key = format!("{} {trials:?} [{tiers}]", env!("CARGO_PKG_VERSION"));
        let fault = match verdicts.get(&key) {
            Some(known) => known.clone(),
            None => find_fault(&device, trials).inspect_err(|error| {
                // The next opening then does without the tier.
                if at > 0 && matches!(error, Error::DeviceLost(_)) {
                    verdicts.insert(key.clone(), Some(error.to_string()));
                }
            })?,
        };
        checks.push(TierCheck { tier: name, fault: fault.clone() });
        match (at, &fault) {
            // That is not kept, since it rules the device out.
            (0, Some(_)) => break,
            (_, Some(_)) => failed += &format!("{switch},"),
            _ => {}
        }
        verdicts.insert(key, fault);
    }
    Ok((checks, failed))
}

/// The same for a Vulkan device's own limits, with the verdicts that are kept for its driver.
fn check_and_keep(device: &Device, is_afresh: bool) -> Result<(Vec<TierCheck>, String)> {
    /// By the driver's identity. It serves where no folder does.
    static IN_PROCESS: Mutex<BTreeMap<String, Verdicts>> = Mutex::new(BTreeMap::new());
    let in_process = || IN_PROCESS.lock().unwrap_or_else(PoisonError::into_inner);

    let no_gpu = || Error::Unsupported("only a Vulkan device has tiers to check".to_owned());
    let context = &device.backend_as::<Gpu>().ok_or_else(no_gpu)?.context;
    let identity = context.identity();
    let path = device.cache_folder().map(|it| it.join(format!("self-check/{identity}.json")));
    let on_disk: Verdicts = path.as_ref().and_then(|it| read_json(it).ok()).unwrap_or_default();
    let mut verdicts = Verdicts::new();
    if !is_afresh {
        verdicts.extend(in_process().get(&identity).cloned().unwrap_or_default());
        verdicts.extend(on_disk.clone());
    }

    // With pipelines of its own, the check leaves no trace in the device's.
    let backend = Box::new(Gpu::new(context.clone(), None)?);
    let info = device.info().clone();
    let own = Device::new(Opened { backend, info, fallback_reason: None, cache_folder: None });
    let outcome = check_tiers(&own, &mut verdicts);
    if let Some(path) = path.filter(|_| verdicts != on_disk)
        && let Err(error) = write(&path, &verdicts)
    {
        tracing::warn!("the self-check's results are not kept: {error}");
    }
    in_process().insert(identity, verdicts);
    outcome
}

fn write(path: &Path, verdicts: &Verdicts) -> Result<()> {
    path.parent().map_or(Ok(()), std::fs::create_dir_all).map_err(Error::io(path))?;
    write_atomically(path, format!("{:#}\n", serde_json::json!(verdicts)).as_bytes())
}

/// The device without the tiers that fail.
pub(super) fn admit(device: &Device) -> Result<Device> {
    let (checks, failed) = check_and_keep(device, false)?;
    without_faults(device, &checks, &failed)
}

fn without_faults(device: &Device, checks: &[TierCheck], failed: &str) -> Result<Device> {
    let name = &device.info().name;
    for (at, TierCheck { tier, fault }) in checks.iter().enumerate() {
        match fault {
            Some(fault) if at == 0 => {
                return Err(Error::Unsupported(format!("{name} failed its self-check: {fault}")));
            }
            Some(fault) => tracing::warn!(
                "{tier} is turned off on {name}, which is slower, because it failed the self-check: \
                 {fault}. `vkgraph devices --report` checks again"
            ),
            None => {}
        }
    }
    device.with_limits(failed)
}

impl Device {
    /// Compares each tier of the device's own limits with the CPU, on a few small graphs.
    ///
    /// Opening a device does the same the first time under a driver, and turns off what fails. This
    /// call replaces those verdicts for later openings, and leaves this device's limits as they are.
    ///
    /// # Errors
    ///
    /// [`Error::Unsupported`] for the CPU or a group, [`Error::OutOfMemory`] and
    /// [`Error::DeviceLost`].
    pub fn self_check(&self) -> Result<Vec<TierCheck>> {
        check_and_keep(self, true).map(|(checks, _)| checks)
    }
}

#[cfg(test)]
mod tests;
