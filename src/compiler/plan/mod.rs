//! The finished schedule of a graph, as plain data: memory, barriers and segments.

mod arena;
mod dot;
mod memory;
mod order;
mod pace;
mod ranges;
mod report;
mod segments;
#[cfg(test)]
mod tests;
mod verify;

use std::collections::BTreeMap;
use std::ops::Range;

pub(crate) use pace::{Pace, Piece, Stint};

use crate::compiler::lower::{self, Lowered, Tunable};
pub(crate) use crate::compiler::lower::{Bank, Cost, banks};
use crate::compiler::passes;
use crate::compiler::shader::{Module, Pipeline};
use crate::dtype::TensorInfo;
use crate::error::Result;
use crate::graph::Graph;
use crate::graph::ir::{Value, ValueType};
use crate::limits::Limits;
use crate::options::Options;

/// How a graph runs on a Vulkan device with given [`Limits`]. Making one needs no device.
#[derive(Clone, Debug, Default)]
pub struct Plan {
    /// The nodes that compute something, before fusion.
    pub(crate) nodes: usize,
    /// How often each rule matched.
    pub(crate) fusions: BTreeMap<&'static str, usize>,
    pub(crate) modules: Vec<Module>,
    pub(crate) pipelines: Vec<Pipeline>,
    pub(crate) dispatches: Vec<Dispatch>,
    pub(crate) segments: Vec<Segment>,
    /// What no segment is estimated to outlast, unless it is a single workgroup.
    pub(crate) max_segment_ms: f64,
    /// The memory that the program brings itself.
    pub(crate) buffers: Vec<Buffer>,
    /// Every input that the graph declares, used or not.
    pub(crate) inputs: Vec<Port>,
    pub(crate) outputs: Vec<Port>,
    /// The weights that are read.
    pub(crate) weights: Vec<Bank>,
    /// Every state tensor that the graph declares.
    pub(crate) state: Vec<Bank>,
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
    /// Scratch memory. It means nothing between runs, so programs that take turns may share it.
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
    pub banks: Vec<PortBank>,
}

/// Where a bank of a port lies, in the layout of `dtype::planar`.
#[derive(Clone, Debug)]
pub(crate) struct PortBank {
    pub bank: Bank,
    pub buffer: usize,
    pub offset: u64,
}

/// With `Options::guards`, the arena and the outputs are filled with `0xFF` before a run, and
/// these bytes of them must be so after it. Their bounds are multiples of 4.
#[derive(Clone, Debug)]
pub(crate) struct Guard {
    pub buffer: usize,
    pub bytes: Range<u64>,
    /// What wrote the tensor beside it.
    pub owner: String,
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
    pub label: String,
    /// The rules that made its node.
    pub fusions: Vec<&'static str>,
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

/// One submission.
#[derive(Clone, Debug)]
pub(crate) struct Segment {
    pub dispatches: Range<usize>,
    pub estimated_ms: f64,
}

impl Plan {
    /// Fuses, lowers and schedules `graph`, and verifies the result.
    pub fn new(graph: &Graph, limits: &Limits, options: &Options) -> Result<Self> {
        limits.check()?;
        options.check()?;
        let ir = passes::simplify(graph.to_ir()?);
        let nodes = ir.nodes.iter().filter(|node| !node.op.is_source()).count();
        let describe = |(name, value): &(String, Value)| {
            let ValueType { dtype, shape } = ir.value_type(*value);
            TensorInfo::new(name, *dtype, shape)
        };
        let outputs = ir.outputs.iter().map(describe).collect();
        let (ir, mut fusions) = match options.fusion {
            true => passes::fuse(ir, &|node| lower::can_run(node, limits, options)),
            false => (ir, BTreeMap::new()),
        };
        let Lowered { launches, modules, pipelines, scratch, joint_writes } =
            lower::lower(&ir, limits, options)?;
        fusions.extend((joint_writes > 0).then_some((lower::joint_writes::RULE, joint_writes)));

        let tensors = memory::Tensors::new(&ir, &scratch, limits);
        let waves = order::waves(&launches, &tensors);
        let mut order: Vec<usize> = (0..launches.len()).collect();
        order.sort_by_key(|&launch| waves[launch]);
        let max_segment_ms = options.max_segment_ms;
        let mut plan =
            Self { nodes, fusions, modules, pipelines, max_segment_ms, ..Self::default() };
        let placer = memory::Placer {
            tensors: &tensors,
            launches: &launches,
            waves: &waves,
            limits,
            options,
        };
        let places = placer.place(&ir, outputs, &mut plan)?;

        for launch in order.iter().map(|&index| &launches[index]) {
            let bindings = tensors.accesses(launch).map(|(id, bytes, writes)| {
                let (place, offset) = places.of(id);
                Binding { place, bytes: offset + bytes.start..offset + bytes.end, writes }
            });
            let dispatches = segments::dispatches(launch, bindings.collect(), limits, options);
            if plan.dispatches.len() + dispatches.size_hint().0 > lower::MAX_DISPATCHES {
                return Err(lower::too_much_work(format_args!("{}", launch.label)));
            }
            plan.dispatches.extend(dispatches);
        }
        plan.segments = segments::cut(&plan.dispatches, limits, options);
        segments::place_barriers(&mut plan.dispatches, &plan.segments);

        verify::verify_data_flow(&launches, &order, &tensors, &places)?;
        plan.verify(limits)?;
        Ok(plan)
    }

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
