//! A user's kernel, behind accessors that check every index.

use super::expression::Results;
use super::kernel::{Combine, Kernel, splice, subgroup_size, threads_up_to};
use super::launch::Cost;
use super::lowerer::Lowerer;
use super::operand::{device_bytes, number};
use super::recipe::wgsl;
use crate::compiler::fused::Node;
use crate::compiler::shader::{USER_PREFIX, UserKernel};
use crate::error::Result;
use crate::graph::ir::Role;
use crate::graph::prim::{Custom, Grid, Op};
use crate::limits::Limits;

/// For each element of each operand, where the op gives no figure.
const DEFAULT_FLOPS: f64 = 16.0;

/// A workgroup that is smaller than a subgroup runs on the baseline, and so keeps its size.
pub(super) fn limits_for(node: &Node, limits: Limits) -> Limits {
    let Some(Op::Custom(custom)) = &node.op.core else { return limits };
    match custom.grid {
        Some(Grid::Workgroups { threads, .. }) if threads < subgroup_size(&limits) => {
            Limits { subgroup_size: None, ..limits }
        }
        _ => limits,
    }
}

impl Lowerer<'_> {
    pub(super) fn custom(&mut self, node: &Node, custom: &Custom) -> Result<()> {
        let elements = node.output().shape.elements();
        let mut interface = String::new();
        let (mut kernel, groups) = match custom.grid.unwrap_or(Grid::Invocations(elements)) {
            Grid::Invocations(count) => {
                let threads = threads_up_to(128, self.limits);
                let mut kernel = Kernel::new(self, wgsl!("custom/invocations"), threads);
                kernel.set("INVOCATIONS", count);
                interface += "@compute @workgroup_size(1) fn vkgraph_calls() { run(0u); }\n";
                (kernel, count.div_ceil(threads as usize))
            }
            Grid::Workgroups { count, threads } => {
                let mut kernel = Kernel::new(self, wgsl!("custom/workgroups"), threads);
                kernel.team("team_sum", threads, Combine::Sum, "f32");
                kernel.team("team_max", threads, Combine::Max, "u32");
                interface += &format!(
                    "@compute @workgroup_size(1) fn vkgraph_calls() {{ run(0u, 0u); }}
const THREADS = {threads}u;
fn workgroup_sum(value: f32) -> f32 {{ return value; }}
fn workgroup_max(value: f32) -> f32 {{ return value; }}\n"
                );
                (kernel, count)
            }
        };

        for (part, name) in (0..).zip(&custom.input_names) {
            let (operand, inner) = (&node[Role::Part(part)], format!("input{part}"));
            let (ty, outer) = (number(operand.dtype), format!("{USER_PREFIX}{name}"));
            kernel.read_rows(&inner, operand, operand.shape().elements())?;
            kernel.instantiate(wgsl!("custom/input"), &inner);
            for (suffix, ty) in [("", ty.to_owned()), ("_4", format!("vec4<{ty}>"))] {
                let signature = format!("{suffix}(index: u32) -> {ty}");
                splice!(
                    kernel,
                    "fn {outer}{signature} {{ return {inner}_checked{suffix}(index); }}"
                );
                interface += &format!("fn {name}{signature} {{ return {ty}(); }}\n");
            }
        }
        for (name, value) in &custom.constants {
            // Not `@varying`: the user's arithmetic might round differently with it.
            splice!(kernel, "override {USER_PREFIX}{name}: {};", value.wgsl_type);
            kernel.set(format!("{USER_PREFIX}{name}"), value.bits);
            interface += &format!("override {name}: {};\n", value.wgsl_type);
        }
        let ty = number(custom.dtype);
        kernel.emit(node, Results { count: 1, dtype: custom.dtype }, elements)?;
        splice!(kernel.include(wgsl!("custom/output")), "alias Number = {ty};");
        interface += &format!("fn emit(index: u32, value: {ty}) {{}}\n");
        interface += &format!("fn emit_4(index: u32, values: vec4<{ty}>) {{}}\n");
        let (wgsl, has_matrices) = (custom.wgsl.clone(), custom.has_matrices);
        kernel.add_user_kernel(custom.name, UserKernel { wgsl, interface, has_matrices });

        let operands = || node.inputs.iter().map(|(_, operand)| operand);
        let touched: f64 = operands().map(|operand| operand.shape().elements() as f64).sum();
        let flops = custom.flops.unwrap_or(DEFAULT_FLOPS * touched);
        let draft =
            kernel.finish(groups, Cost { flops, bytes: operands().map(device_bytes).sum() });
        self.launch(node, draft)
    }
}
