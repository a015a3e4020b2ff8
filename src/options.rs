//! The choices that shape a plan, and where its compiled forms are kept.

use std::collections::BTreeMap;
use std::env;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

/// How a graph is compiled. With equal graphs, [`Limits`](crate::Limits) and options, results
/// are equal to the bit.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Options {
    /// Whether nodes are fused. Fusion changes rounding and nothing else.
    pub fusion: bool,
    /// How far the factors of a product may be rounded.
    pub precision: Precision,
    /// The most dispatches in one submission.
    pub max_segment_dispatches: usize,
    /// The longest that one submission may take, by estimate and then by measurement. Drivers
    /// reset a GPU that stays in one for about two seconds.
    pub max_segment_ms: f64,
    /// For testing kernels: gives each tensor its own memory, filled with NaN before the run and
    /// with guard bytes on both sides. A run that changes a guard fails.
    pub guards: bool,
    /// Tile and workgroup choices that replace the defaults.
    pub tuning: Tuning,
    /// Whether pipelines are built for exact sizes, or shared among sizes.
    pub specialization: Specialization,
    /// Whether kernels store up to 2 MiB of `F32` and `I32` outputs straight in the host's memory,
    /// unless the graph also reads one. That saves a copy's few tens of microseconds, but a kernel
    /// that scatters its results is slower across the bus.
    pub direct_outputs: bool,
    /// Set from the weights: whether some might decode to more than f16 can hold. Guarding the
    /// tiled product against that costs 4% of its time.
    pub(crate) has_large_scales: bool,
    /// Set by a group, whose many stages share the memory of their inputs and outputs.
    pub(crate) is_stage: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            fusion: true,
            precision: Precision::default(),
            max_segment_dispatches: 2048,
            max_segment_ms: 100.0,
            guards: false,
            tuning: Tuning::default(),
            specialization: Specialization::default(),
            direct_outputs: false,
            has_large_scales: false,
            is_stage: false,
        }
    }
}

impl Options {
    pub(crate) fn check(&self) -> Result<()> {
        let Self { max_segment_dispatches: dispatches, max_segment_ms: ms, .. } = *self;
        let message =
            || format!("a segment of at most {dispatches} dispatches and {ms} ms holds no work");
        (dispatches > 0 && ms > 0.0).then_some(()).ok_or_else(|| Error::Invalid(message()))
    }
}

/// How far the factors of matmul and attention may be rounded. Sums are always `f32`, and
/// rounded factors are scaled first, so that large values stay finite.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Precision {
    /// Every factor is an `f32`.
    Exact,
    /// Activations may be rounded to match what they multiply: to f16 for `F16` data, and to f16
    /// or integers of 8 or 16 bits for quantized data.
    #[default]
    MatchWeights,
}

/// Whether a pipeline is built for the exact sizes of its tensors. Building one takes milliseconds
/// to seconds, and one that is shared among sizes runs a little slower.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Specialization {
    /// The first graph gets exact pipelines. If the device then compiles it at other sizes, or with
    /// other literals, the values that changed are read at run time, so that later sizes find their
    /// pipelines built. Graphs count as the same if their inputs and outputs have the same names and
    /// their weights the same shapes. Results do not depend on what was compiled before,
    /// but for the sign and payload of a NaN.
    #[default]
    Auto,
    /// Every size gets pipelines and tiles of its own. This is for programs that keep to a few sizes
    /// and run each many times. Its results may round differently from those of `Auto`.
    Always,
    /// For testing kernels: like `Auto` for a graph that is the first of its kind.
    First,
    /// For testing kernels: like `Auto` once every value that may change has changed.
    Never,
}

/// For each kernel and problem size that was tuned, the variant to use.
///
/// A variant that the device or the kernel does not have gives way to the nearest that they do, so no
/// entry can make a result wrong.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Tuning(pub(crate) BTreeMap<String, String>);

/// A folder for files that can be made again.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Cache {
    /// `VKGRAPH_CACHE_DIR`, or else `vkgraph` in the user's cache folder.
    #[default]
    Default,
    /// This folder.
    At(PathBuf),
    /// Nothing is read or written.
    Off,
}

impl Cache {
    /// The folder, if there is to be one. It may not exist yet.
    pub fn folder(&self) -> Option<PathBuf> {
        let var = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let user_cache = || {
            if cfg!(windows) {
                var("LOCALAPPDATA")
            } else if cfg!(target_os = "macos") {
                Some(env::home_dir()?.join("Library/Caches"))
            } else {
                var("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")))
            }
        };
        match self {
            Self::Default => {
                var("VKGRAPH_CACHE_DIR").or_else(|| Some(user_cache()?.join("vkgraph")))
            }
            Self::At(folder) => Some(folder.clone()),
            Self::Off => None,
        }
    }
}
