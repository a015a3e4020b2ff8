//! The finished schedule of a graph, as plain data: memory, barriers and segments.

mod arena;
mod barriers;
mod data;
mod dot;
mod memory;
mod order;
mod ranges;
mod report;
mod submissions;
#[cfg(test)]
mod tests;
mod verify;
mod watchdog;

use std::collections::BTreeMap;

pub use data::Plan;
pub(crate) use data::*;
pub(crate) use submissions::{Piece, Submission};
pub(crate) use watchdog::Watchdog;

use crate::compiler::fused::unfused;
use crate::compiler::lower::{self, Lowered};
pub(crate) use crate::compiler::lower::{Shard, shards};
use crate::compiler::passes;
use crate::dtype::TensorInfo;
use crate::error::Result;
use crate::graph::Graph;
use crate::graph::ir::{Value, ValueType};
use crate::limits::Limits;
use crate::options::Options;

impl Plan {
    /// Fuses, lowers and schedules `graph`, and verifies the result.
    ///
    /// ```
    /// use vkgraph::{DType, Graph, Limits, Options, Plan};
    ///
    /// let graph = Graph::new();
    /// graph.output("y", (graph.input("x", DType::F32, [64]) * 2.0).exp());
    /// let plan = Plan::new(&graph, &Limits::default(), &Options::default())?;
    /// assert_eq!(plan.dispatches(), 1);
    /// println!("{plan}");
    /// # Ok::<(), vkgraph::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Graph`](crate::Error::Graph) for the first mistake in building the graph,
    /// [`Invalid`](crate::Error::Invalid) for limits or options that cannot work, and
    /// [`Unsupported`](crate::Error::Unsupported) if an op cannot be divided to fit the limits.
    pub fn new(graph: &Graph, limits: &Limits, options: &Options) -> Result<Self> {
        limits.check()?;
        options.check()?;
        let mut ir = passes::simplify(graph.with_ir(unfused)?);
        let nodes = ir.nodes().filter(|(_, node)| node.leaf().is_none()).count();
        let describe = |(name, value): &(String, Value)| {
            let ValueType { dtype, shape } = ir.value_type(*value);
            TensorInfo::new(name, *dtype, shape)
        };
        let outputs = ir.outputs.iter().map(describe).collect();
        let mut fusions = match options.fusion {
            true => passes::fuse(&mut ir, &|node| lower::can_run(node, limits, options)),
            false => BTreeMap::new(),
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
        plan.specialization = options.specialization;
        plan.direct_outputs = options.direct_outputs;
        let placer = memory::Placer {
            tensors: &tensors,
            launches: &launches,
            waves: &waves,
            limits,
            options,
        };
        let places = placer.place(&ir, outputs, &mut plan)?;

        plan.dispatches.reserve(launches.len());
        for launch in order.iter().map(|&index| &launches[index]) {
            let bindings = tensors.accesses(launch).map(|(id, bytes, writes)| {
                let (place, offset) = places.of(id);
                Binding { place, bytes: offset + bytes.start..offset + bytes.end, writes }
            });
            let dispatches = submissions::dispatches(launch, bindings.collect(), limits, options);
            if plan.dispatches.len() + dispatches.size_hint().0 > lower::MAX_DISPATCHES {
                return Err(lower::too_much_work(format_args!("{}", launch.label)));
            }
            plan.dispatches.extend(dispatches);
        }
        plan.segments = submissions::segments(&plan.dispatches, limits, options);
        barriers::place(&mut plan.dispatches, &plan.segments);

        verify::verify_data_flow(&launches, &order, &tensors, &places)?;
        plan.verify(limits)?;
        Ok(plan)
    }
}
