//! The types that make up a plan.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use crate::compiler::lower::{Cost, Shard, Tunable};
use crate::compiler::shader::{Module, Pipeline};
use crate::dtype::TensorInfo;
use crate::options::Specialization;

/// How a graph runs on a Vulkan device with given [`Limits`](crate::Limits). Making one needs no
/// device.
#[derive(Clone, Debug, Default)]
pub struct Plan {
    /// The nodes that compute something, before fusion.
    pub(crate) nodes: usize,
    /// How often each rule matched.
    pub(crate) fusions: BTreeMap<&'static str, usize>,
    pub(crate) modules: Vec<Module>,
    pub(crate) pipelines: Vec<Pipeline>,
    pub(crate) specialization: Specialization,
    pub(crate) direct_outputs: bool,
    pub(crate) dispatches: Vec<Dispatch>,
    pub(crate) segments: Vec<Segment>,
    /// No segment's estimated time exceeds this, unless it is a single workgroup.
    pub(crate) max_segment_ms: f64,
    /// The buffers that the program allocates.
    pub(crate) buffers: Vec<Buffer>,
    /// Every input that the graph declares, used or not.
    pub(crate) inputs: Vec<Port>,
    pub(crate) outputs: Vec<Port>,
    /// The weights that are read.
    pub(crate) weights: Vec<Shard>,
    /// Every state tensor that the graph declares.
    pub(crate) state: Vec<Shard>,
    pub(crate) guards: Vec<Guard>,
}

/// One Vulkan buffer, no larger than `Limits::max_buffer_bytes`.
#[derive(Clone, Debug)]
pub(crate) struct Buffer {
    pub kind: BufferKind,
    /// A multiple of 16, never 0.
    pub bytes: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum BufferKind {
    /// Scratch memory. It keeps nothing between runs, so the programs of one state share it.
    Arena,
    /// Filled from the host before the first segment.
    Inputs,
    /// Read by the host after the last segment. Later dispatches may read it too.
    Outputs,
    /// Filled once, with these bytes.
    Constants(Vec<u8>),
    /// Zeroed before the first segment.
    Counters,
}

/// An input or an output.
#[derive(Clone, Debug)]
pub(crate) struct Port {
    pub info: TensorInfo,
    pub shards: Vec<PortShard>,
}

impl Port {
    /// An empty tensor has none.
    pub fn filled_shards(&self) -> impl Iterator<Item = &PortShard> {
        self.shards.iter().filter(|it| !it.shard.gguf.is_empty())
    }
}

/// Where a shard of a port lies, in the layout of `dtype::planar`.
#[derive(Clone, Debug)]
pub(crate) struct PortShard {
    pub shard: Shard,
    pub buffer: usize,
    pub offset: u64,
}

/// With `Options::guards`, the arena and the outputs are filled with `0xFF` before a run, and
/// these bytes must still be `0xFF` after it. Their bounds are multiples of 4.
#[derive(Clone, Debug)]
pub(crate) struct Guard {
    pub buffer: usize,
    pub bytes: Range<u64>,
    /// The label of the launch that writes the tensor beside it.
    pub owner: Arc<str>,
}

/// Memory that starts on a multiple of 256 bytes. Each index is into the plan's list of its kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) enum Place {
    Buffer(usize),
    Weight(usize),
    State(usize),
}

/// One storage-buffer descriptor.
#[derive(Clone, Debug)]
pub(crate) struct Binding {
    pub place: Place,
    /// Starts on a multiple of `Limits::binding_alignment`, and ends on one of 16.
    pub bytes: Range<u64>,
    pub writes: bool,
}

#[derive(Clone, Debug)]
pub(crate) struct Dispatch {
    /// The op, its shapes and the user's line.
    pub label: Arc<str>,
    /// The rules that made its node.
    pub fusions: Arc<[&'static str]>,
    pub pipeline: usize,
    /// Binding `i` of descriptor set 0.
    pub bindings: Vec<Binding>,
    /// The numbers of the workgroups to run. The kernel's push constants are its two bounds.
    pub groups: Range<u32>,
    /// At least as many workgroups as `groups` holds.
    pub grid: [u32; 3],
    /// Whether it must wait for all dispatches before it. A segment's first always does, and
    /// that barrier is not listed here.
    pub barrier: bool,
    pub cost: Cost,
    pub tunable: Option<Tunable>,
}

impl Dispatch {
    /// The estimate of its traffic, which counts repeated reads, as far as its bindings hold as much.
    pub fn distinct_bytes(&self) -> f64 {
        self.cost.bytes.min(
            self.bindings
                .iter()
                .map(|binding| (binding.bytes.end - binding.bytes.start) as f64)
                .sum(),
        )
    }
}

/// The dispatches of one submission, unless the watchdog cuts it further.
#[derive(Clone, Debug)]
pub(crate) struct Segment {
    pub dispatches: Range<usize>,
    pub estimated_ms: f64,
}

impl Plan {
    /// The number of dispatches.
    pub fn dispatches(&self) -> usize {
        self.dispatches.len()
    }

    /// The number of times that a dispatch waits for earlier ones.
    pub fn barriers(&self) -> usize {
        let within = self.dispatches.iter().filter(|dispatch| dispatch.barrier).count();
        within + self.segments.len().saturating_sub(1)
    }

    /// The number of submissions. A first run, or a device that proves slow, takes more.
    pub fn segments(&self) -> usize {
        self.segments.len()
    }

    /// The scratch memory that a run needs.
    pub fn arena_bytes(&self) -> u64 {
        let arena = self.buffers.iter().filter(|buffer| buffer.kind == BufferKind::Arena);
        arena.map(|buffer| buffer.bytes).sum()
    }

    /// Each fusion rule that matched, with the number of sites.
    pub fn fusions(&self) -> impl Iterator<Item = (&str, usize)> {
        self.fusions.iter().map(|(rule, sites)| (*rule, *sites))
    }
}
