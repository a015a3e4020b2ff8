//! An expression as WGSL functions: a node's epilogue, or the prologue that computes its `X`.

use super::kernel::{Kernel, splice};
use super::operand::number;
use super::recipe::wgsl;
use crate::compiler::fused::Node;
use crate::dtype::DType;
use crate::error::Result;
use crate::graph::expr::{Expr, Step, StepId};
use crate::graph::func::Func;
use crate::graph::ir::{Operand, Role};

/// The results that a kernel passes to `emit`.
#[derive(Clone, Copy)]
pub(super) struct Results {
    pub count: usize,
    pub dtype: DType,
}

impl Results {
    pub const NONE: Self = Self::floats(0);

    pub const fn floats(count: usize) -> Self {
        Self { count, dtype: DType::F32 }
    }

    /// `, r0: f32, r1: f32`, with each item spelled by `item`.
    pub fn list(self, item: impl Fn(usize, &str) -> String) -> String {
        (0..self.count).map(|r| format!(", {}", item(r, number(self.dtype)))).collect()
    }
}

pub(super) fn without_first_comma(list: &str) -> &str {
    list.trim_start_matches(", ")
}

/// An expression, with what its leaves stand for.
pub(super) struct Scope<'a> {
    /// Starts the names of its operands.
    prefix: &'static str,
    expr: &'a Expr,
    args: Vec<&'a Operand>,
    tables: Vec<&'a Operand>,
    results: Results,
}

pub(super) fn numbered(node: &Node, role: fn(u8) -> Role) -> Vec<&Operand> {
    (0..=u8::MAX).map_while(|number| node.input(role(number))).collect()
}

impl<'a> Scope<'a> {
    pub fn epilogue(node: &'a Node, results: Results) -> Self {
        let (args, tables) = (numbered(node, Role::Arg), numbered(node, Role::Table));
        Self { prefix: "", expr: &node.op.epilogue, args, tables, results }
    }

    fn prologue(node: &'a Node) -> Option<Self> {
        let expr = node.op.prologue.as_deref()?;
        let (args, tables) =
            (numbered(node, Role::PrologueArg), numbered(node, Role::PrologueTable));
        Some(Self { prefix: "x_", expr, args, tables, results: Results::NONE })
    }

    /// Like [`Results::list`].
    pub fn list_args(&self, item: impl Fn(usize, &str) -> String) -> String {
        let args = self.args.iter().enumerate();
        args.map(|(a, arg)| format!(", {}", item(a, number(arg.dtype)))).collect()
    }

    /// The WGSL type of each step.
    fn types(&self) -> Vec<&'static str> {
        let is_int = self.expr.integer_steps(|leaf| match *leaf {
            Step::Arg(a) => self.args[usize::from(a)].dtype.is_integer(),
            Step::Lookup { table, .. } => self.tables[usize::from(table)].dtype.is_integer(),
            _ => self.results.dtype.is_integer(),
        });
        is_int.into_iter().map(|is_int| if is_int { "i32" } else { "f32" }).collect()
    }
}

impl Kernel<'_> {
    /// Like [`read_rows`](Self::read_rows) of the node's `X`, which its prologue may compute.
    pub fn read_x(&mut self, node: &Node) -> Result<&mut Self> {
        let x = &node[Role::X];
        let Some(scope) = Scope::prologue(node) else {
            return self.read_rows("x", x, x.shape().row_len());
        };
        Ok(self.read_scope(&scope)?.compute_rows(
            "x",
            &scope,
            scope.expr.last(),
            x.shape().row_len(),
        ))
    }

    /// Makes a step of an expression without results look like an operand in rows of `len`.
    pub fn compute_rows(
        &mut self,
        name: &str,
        scope: &Scope<'_>,
        step: StepId,
        len: usize,
    ) -> &mut Self {
        let ty = self.define_expression(&format!("{name}_value"), scope, step);
        let loads = scope.list_args(|a, _| format!("{}arg{a}(index)", scope.prefix));
        let loads = without_first_comma(&loads);
        splice!(self, "fn {name}(index: u32) -> {ty} {{ return {name}_value({loads}); }}");
        splice!(self, "fn {name}_4(index: u32) -> vec4<{ty}> {{ return {name}_value_4(index); }}");
        self.define_quads(name, ty, len)
    }

    /// Binds the arguments and the tables.
    pub fn read_scope(&mut self, scope: &Scope<'_>) -> Result<&mut Self> {
        for (a, arg) in scope.args.iter().enumerate() {
            self.read(&format!("{}arg{a}", scope.prefix), arg)?;
        }
        for (t, table) in scope.tables.iter().enumerate() {
            self.define_lookup(&format!("{}table{t}", scope.prefix), table)?;
        }
        Ok(self)
    }

    /// Defines `name_lookup(id, start)`. It loads whatever the id, so that nothing diverges.
    fn define_lookup(&mut self, name: &str, table: &Operand) -> Result<()> {
        let (ty, len) = (number(table.dtype), table.shape()[2..].iter().product::<usize>());
        self.read(name, table)?;
        let entries = self.declare(format_args!("{name}_ENTRIES"), "u32", table.shape()[1]);
        let len = self.declare(format_args!("{name}_ENTRY_LEN"), "u32", len);
        splice!(
            self,
            "fn {name}_lookup(id: i32, start: i32) -> {ty} {{
    let exists = u32(id) < {entries};
    return select({ty}(), {name}(u32(start) + select(0u, u32(id), exists) * {len}), exists);
}}"
        );
        Ok(())
    }

    /// Defines `name(results..., args...)`, `name_of_quads` with the same parameters as vectors, and
    /// `name_4(index, results...)`, which give the step `last`. Returns its type.
    pub fn define_expression(
        &mut self,
        name: &str,
        scope: &Scope<'_>,
        last: StepId,
    ) -> &'static str {
        let Scope { prefix, results, .. } = *scope;
        let types = scope.types();
        let statement = |step| self.statement(name, scope, &types, step);
        let body: String = (0..=last).map(statement).collect();
        let ty = types[usize::from(last)];
        let scalars = results.list(|r, ty| format!("r{r}: {ty}"))
            + &scope.list_args(|a, ty| format!("a{a}: {ty}"));
        let scalars = without_first_comma(&scalars);
        splice!(
            self,
            "fn {name}({scalars}) -> {ty} {{\n    @precise\n{body}    return s{last};\n}}"
        );

        let vectors = results.list(|r, ty| format!("r{r}: vec4<{ty}>"));
        let quads = vectors.clone() + &scope.list_args(|a, ty| format!("a{a}: vec4<{ty}>"));
        let quads = without_first_comma(&quads);
        let loaded = results.list(|r, _| format!("r{r}"))
            + &scope.list_args(|a, _| format!("{prefix}arg{a}_4(index)"));
        let loaded = without_first_comma(&loaded);
        let components =
            results.list(|r, _| format!("r{r}[k]")) + &scope.list_args(|a, _| format!("a{a}[k]"));
        let components = without_first_comma(&components);
        splice!(
            self,
            "fn {name}_of_quads({quads}) -> vec4<{ty}> {{
    var values: vec4<{ty}>;
    @unroll for (var k = 0u; k < 4u; k++) {{ values[k] = {name}({components}); }}
    return values;
}}
fn {name}_4(index: u32{vectors}) -> vec4<{ty}> {{ return {name}_of_quads({loaded}); }}"
        );
        ty
    }

    /// The line of the function `name` that declares step `s`.
    fn statement(&mut self, name: &str, scope: &Scope<'_>, types: &[&str], s: StepId) -> String {
        let is_int = |step: StepId| types[usize::from(step)] == "i32";
        let ty = types[usize::from(s)];
        let mut literal = |bits| self.declare(format_args!("{name}_LITERAL{s}"), ty, bits);
        let value = match *scope.expr.step(s) {
            Step::Result(r) => format!("r{r}"),
            Step::Arg(a) => format!("a{a}"),
            Step::Lookup { table, id, start } => {
                format!("{}table{table}_lookup(s{id}, s{start})", scope.prefix)
            }
            Step::Total { .. } => format!("total{s}"),
            Step::Store { destination, of } => {
                format!("s{of}; earlier{destination}_store(element, s{of})")
            }
            Step::Float(value) => format!("unfolded({})", literal(value.get().to_bits())),
            Step::Int(value) => literal(value.cast_unsigned()),
            Step::Cast(DType::I32, x) if is_int(x) => format!("s{x}"),
            Step::Cast(DType::I32, x) => format!("saturate_to_i32(s{x})"),
            Step::Cast(DType::F16, x) => format!("round_f16(f32(s{x}))"),
            Step::Cast(DType::BF16, x) => format!("round_bf16(f32(s{x}))"),
            Step::Cast(_, x) if is_int(x) => format!("unfolded(f32(s{x}))"),
            Step::Cast(_, x) => format!("s{x}"),
            Step::Apply(func, ref operands) => {
                let wgsl = match is_int(s) {
                    true => func.on_ints().map(|definition| definition.wgsl),
                    false => func.on_floats().map(|definition| definition.wgsl),
                };
                let wgsl = wgsl.expect("the steps' types were checked");
                if func.on_floats().is_none() {
                    self.include(wgsl!("common/int64"));
                }
                let names = ["x", "y", "z", "w"].iter().zip(operands.iter());
                let is_quotient = matches!(func, Func::Div | Func::FloorDiv);
                let bind = |(&name, x)| {
                    let may_fold = self.lowerer.limits.is_software || is_quotient && name == "x";
                    let wrapper = if may_fold && !is_int(s) { "opaque" } else { "" };
                    format!("let {name} = {wrapper}(s{x}); ")
                };
                let bound: String = names.map(bind).collect();
                return format!("    var s{s}: {ty}; {{ {bound}s{s} = {wgsl}; }}\n");
            }
        };
        format!("    let s{s} = {value};\n")
    }
}
