//! Hand-made plans on the first Vulkan device.

mod allocations;
mod dialect;
mod failures;
mod running;
mod watchdog;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use super::*;
use crate::compiler::lower::Cost;
use crate::compiler::plan::{
    Binding, Buffer, BufferKind, Dispatch, Place, Plan, Port, PortShard, Segment, Shard, shards,
};
use crate::compiler::shader::{Module, Pipeline};
use crate::dtype::{DType, TensorInfo};
use crate::error::Result;
use crate::limits::Limits;

/// Set by `.ci/run`: the validation layer is on, over a driver that has every tier.
fn is_strict() -> bool {
    std::env::var_os("VKGRAPH_TEST_VALIDATION").is_some()
}

fn adapter() -> Adapter {
    let adapters = Instance::new().and_then(|instance| Adapter::list(&instance));
    let adapter = adapters.into_iter().flatten().flatten().next();
    adapter.expect("these tests need a Vulkan device: run .ci/test")
}

struct Rig {
    context: Arc<Context>,
    pipelines: Pipelines,
    arena: Arena,
    limits: Limits,
}

impl Rig {
    fn new() -> Self {
        Self::with(None, Duration::from_secs(300))
    }

    fn with(cache: Option<&Path>, timeout: Duration) -> Self {
        let adapter = adapter();
        let limits = adapter.limits.clone();
        let context = Context::open(adapter, timeout).unwrap();
        let pipelines = Pipelines::new(&context, cache).unwrap();
        Self { context, pipelines, arena: Arena::default(), limits }
    }

    fn link(&self, plan: &Plan) -> Result<Program> {
        self.link_in(plan, &self.arena)
    }

    fn link_in(&self, plan: &Plan, arena: &Arena) -> Result<Program> {
        let operands =
            Operands { shares_ports: false, weights: Vec::new(), state: Vec::new(), arena };
        Program::new(&self.context, &self.pipelines, plan.clone(), operands, &self.limits)
    }

    fn run(&self, plan: &Plan, input: &[u32]) -> Result<Vec<u32>> {
        run(&mut self.link(plan)?, input)
    }
}

fn run(program: &mut Program, input: &[u32]) -> Result<Vec<u32>> {
    program.set(0, bytemuck::cast_slice(input))?;
    program.submit(None)?;
    program.wait()?;
    let mut output = vec![0; program.plan().outputs[0].info.shape.elements()];
    program.get(0, bytemuck::cast_slice_mut(&mut output))?;
    Ok(output)
}

const INPUT: usize = 0;
const OUTPUT: usize = 1;

/// A plan with an input and an output of so many words, a multiple of 4, and no work yet.
fn empty_plan(input: usize, output: usize) -> Plan {
    let mut plan = Plan { max_segment_ms: f64::INFINITY, ..Plan::default() };
    add_buffer(&mut plan, BufferKind::Inputs, input);
    add_buffer(&mut plan, BufferKind::Outputs, output);
    let port = |name, len, buffer| {
        let info = TensorInfo::new(name, DType::I32, [len]);
        Port { shards: vec![PortShard { shard: whole(&info), buffer, offset: 0 }], info }
    };
    plan.inputs.push(port("x", input, INPUT));
    plan.outputs.push(port("y", output, OUTPUT));
    plan
}

fn whole(info: &TensorInfo) -> Shard {
    shards(info, &Limits::default()).remove(0)
}

fn add_buffer(plan: &mut Plan, kind: BufferKind, words: usize) -> usize {
    plan.buffers.push(Buffer { kind, bytes: 4 * words as u64 });
    plan.buffers.len() - 1
}

/// Adds a dispatch, after a barrier, that reads the first of its buffers and writes the others.
fn add_dispatch(
    plan: &mut Plan,
    source: &str,
    constants: &[(&str, u32)],
    buffers: &[usize],
    groups: u32,
) {
    let head = "struct Groups { start: u32, end: u32 }\nvar<immediate> groups: Groups;";
    plan.modules.push(Module {
        name: "test",
        source: format!("{source}\n{head}"),
        user_kernel: None,
        matrix_block: None,
    });
    plan.pipelines.push(Pipeline {
        module: plan.modules.len() - 1,
        constants: constants.iter().map(|&(name, bits)| (name.to_owned(), bits)).collect(),
        subgroup_size: None,
        bindings: buffers.len() as u32,
    });
    let binding = |(at, &buffer): (usize, &usize)| Binding {
        place: Place::Buffer(buffer),
        bytes: 0..plan.buffers[buffer].bytes,
        writes: at > 0,
    };
    plan.dispatches.push(Dispatch {
        label: format!("step {}", plan.dispatches.len()).into(),
        fusions: [].into(),
        pipeline: plan.pipelines.len() - 1,
        bindings: buffers.iter().enumerate().map(binding).collect(),
        groups: 0..groups,
        grid: [groups, 1, 1],
        barrier: !plan.dispatches.is_empty(),
        cost: Cost::default(),
        tunable: None,
    });
    cut(plan, usize::MAX);
}

/// Makes segments of `len` dispatches.
fn cut(plan: &mut Plan, len: usize) {
    let count = plan.dispatches.len();
    let segment = |start: usize| Segment {
        dispatches: start..count.min(start.saturating_add(len)),
        estimated_ms: 0.0,
    };
    plan.segments = (0..count).step_by(len).map(segment).collect();
    plan.segments
        .iter()
        .for_each(|segment| plan.dispatches[segment.dispatches.start].barrier = false);
}

/// Gives the plan a bound, and each dispatch an estimate.
fn claim_cost(plan: &mut Plan, limits: &Limits, each_ms: f64, bound_ms: f64) {
    plan.max_segment_ms = bound_ms;
    for dispatch in &mut plan.dispatches {
        dispatch.cost.flops = each_ms / 1e3 * limits.flops_per_second;
    }
}

/// Reverses its input, so that each workgroup depends on another of the dispatch before.
const STEP: &str = "
    override ADDEND: u32;
    override LEN: u32;
    @group(0) @binding(0) var<storage> x: array<u32>;
    @group(0) @binding(1) var<storage, read_write> y: array<u32>;
    @compute @workgroup_size(4) fn main(@builtin(global_invocation_id) id: vec3u) {
        let i = 4u * groups.start + id.x;
        if i < 4u * groups.end { y[i] = 3u * x[LEN - 1u - i] + ADDEND; }
    }";

/// `steps` of `STEP` through two arena buffers, with an input and the right output.
fn chain(words: usize, steps: u32) -> (Plan, Vec<u32>, Vec<u32>) {
    let mut plan = empty_plan(words, words);
    let scratch = [0, 1].map(|_| add_buffer(&mut plan, BufferKind::Arena, words));
    let input: Vec<u32> = (0..words as u32).collect();
    let (mut from, mut expected) = (INPUT, input.clone());
    for step in 0..steps {
        let to = if step + 1 == steps { OUTPUT } else { scratch[step as usize % 2] };
        let constants = [("ADDEND", step % 3), ("LEN", words as u32)];
        add_dispatch(&mut plan, STEP, &constants, &[from, to], words as u32 / 4);
        expected =
            expected.iter().rev().map(|x| x.wrapping_mul(3).wrapping_add(step % 3)).collect();
        from = to;
    }
    (plan, input, expected)
}
