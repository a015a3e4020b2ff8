//! The end of every kernel: the node's expression, then the store.
//!
//! A kernel hands over its results by their row-major index, and knows nothing of what follows.
//!
//! | Function | Does |
//! |---|---|
//! | `emit(index, results...)` | one element |
//! | `emit_quad(row, column, results...)` | four, as far as they lie within the row |
//! | `finish(fetch_args(index), results...)` | `emit` in two steps, so that loads can be early |

use super::kernel::{Kernel, splice};
use super::operand::number;
use crate::dtype::DType;
use crate::error::Result;
use crate::graph::expr::Step;
use crate::graph::ir::{Node, Operand, Role};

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
    fn list(self, item: impl Fn(usize, &str) -> String) -> String {
        (0..self.count).map(|r| format!(", {}", item(r, number(self.dtype)))).collect()
    }
}

fn without_first_comma(list: &str) -> &str {
    list.trim_start_matches(", ")
}

impl Kernel<'_> {
    /// Defines the `emit` functions for output rows of `len` elements.
    pub fn emit(&mut self, node: &Node, results: Results, len: usize) -> Result<&mut Self> {
        let destination = &node[Role::Destination];
        let is_arg = |(role, _): &&(Role, Operand)| matches!(role, Role::Arg(_));
        let args: Vec<&Operand> = (0..node.inputs.iter().filter(is_arg).count() as u8)
            .map(|arg| &node[Role::Arg(arg)])
            .collect();
        for (a, arg) in args.iter().enumerate() {
            self.read(&format!("arg{a}"), arg)?;
        }
        for (role, table) in &node.inputs {
            if let Role::Table(number) = role {
                self.define_lookup(&format!("table{number}"), table)?;
            }
        }
        self.define_epilogue(node, &args, results);
        self.write("destination", destination);
        let entry_len = self.define_destination_index(node)?;
        if destination.dtype.is_quantized() {
            return Ok(self);
        }

        let each_arg =
            |item: &dyn Fn(usize) -> String| (0..args.len()).map(item).collect::<String>();
        let fields = each_arg(&|a| format!(", a{a}: {}", number(args[a].dtype)));
        let (loads, uses) =
            (each_arg(&|a| format!(", arg{a}(index)")), each_arg(&|a| format!(", args.a{a}")));
        let scalars = results.list(|r, ty| format!("r{r}: {ty}"));
        let passed = results.list(|r, _| format!("r{r}"));
        let operands = format!("{passed}{uses}");
        let operands = without_first_comma(&operands);
        let is_kept = if node.has(Role::Rows) { "place != NOWHERE" } else { "true" };
        splice!(
            self,
            "struct Args {{ place: u32{fields} }}
fn fetch_args(index: u32) -> Args {{ return Args(destination_index(index){loads}); }}
fn finish(args: Args{scalars}) {{
    let place = args.place;
    if {is_kept} {{ destination_store(place, epilogue({operands})); }}
}}
fn emit(index: u32{scalars}) {{ finish(fetch_args(index){passed}); }}"
        );

        let whole_quad = format!(
            "let place = destination_index(index);
    if {is_kept} {{ destination_store_4(place, epilogue_4(index{passed})); }}"
        );
        let has_whole_quads = len.is_multiple_of(4) && entry_len.is_multiple_of(4);
        self.define_emit_quad(results, len, has_whole_quads.then_some(&whole_quad));
        Ok(self)
    }

    /// Defines `emit` and `emit_quad` to store each of two results as it is.
    pub fn emit_to_scratch(&mut self, scratch: &[Operand], len: usize) {
        let (mut one, mut four) = (String::new(), String::new());
        for (r, operand) in scratch.iter().enumerate() {
            self.write(&format!("scratch{r}"), operand);
            one += &format!("scratch{r}_store(index, r{r}); ");
            four += &format!("scratch{r}_store_4(index, r{r}); ");
        }
        splice!(self, "fn emit(index: u32, r0: f32, r1: f32) {{ {one}}}");
        self.define_emit_quad(Results::floats(2), len, len.is_multiple_of(4).then_some(&four));
    }

    fn define_emit_quad(&mut self, results: Results, len: usize, whole_quad: Option<&String>) {
        let vectors = results.list(|r, ty| format!("r{r}: vec4<{ty}>"));
        let components = results.list(|r, _| format!("r{r}[k]"));
        let by_element = || {
            format!(
                "@unroll for (var k = 0u; k < 4u; k++) {{
        if column + k < EMIT_LEN {{ emit(index + k{components}); }}
    }}"
            )
        };
        let body = whole_quad.cloned().unwrap_or_else(by_element);
        self.declare("EMIT_LEN", "u32", len);
        splice!(
            self,
            "fn emit_quad(row: u32, column: u32{vectors}) {{
    if column >= EMIT_LEN {{ return; }}
    let index = row * EMIT_LEN + column;
    {body}
}}"
        );
    }

    /// Defines `destination_index`. Returns the length of the runs that it keeps together, or 0.
    fn define_destination_index(&mut self, node: &Node) -> Result<usize> {
        let Some(rows) = node.input(Role::Rows) else {
            splice!(self, "fn destination_index(index: u32) -> u32 {{ return index; }}");
            return Ok(0);
        };
        let table = node[Role::Destination].shape();
        let entry_len = table.elements() / table[0];
        self.read("rows", rows)?;
        self.declare("TABLE_ENTRIES", "u32", table[0]);
        self.declare("ENTRY_LEN", "u32", entry_len);
        splice!(
            self,
            "fn destination_index(index: u32) -> u32 {{
    let entry = u32(rows(index / ENTRY_LEN));
    return select(NOWHERE, entry * ENTRY_LEN + index % ENTRY_LEN, entry < TABLE_ENTRIES);
}}"
        );
        Ok(entry_len)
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

    /// Defines `epilogue(results..., args...)`, and `epilogue_4(index, results...)`.
    fn define_epilogue(&mut self, node: &Node, args: &[&Operand], results: Results) {
        let is_int = node.expr.integer_steps(|leaf| match *leaf {
            Step::Arg(a) => args[usize::from(a)].dtype.is_integer(),
            Step::Lookup { table, .. } => node[Role::Table(table)].dtype.is_integer(),
            _ => results.dtype == DType::I32,
        });
        let mut body = String::new();
        for (s, step) in node.expr.steps.iter().enumerate() {
            let ty = if is_int[s] { "i32" } else { "f32" };
            let value = match *step {
                Step::Result(r) => format!("r{r}"),
                Step::Arg(a) => format!("a{a}"),
                Step::Lookup { table, id, start } => {
                    format!("table{table}_lookup(s{id}, s{start})")
                }
                Step::Float(value) => self.declare(format_args!("LITERAL{s}"), ty, value.get()),
                Step::Int(value) => {
                    self.declare(format_args!("LITERAL{s}"), ty, value.cast_unsigned())
                }
                Step::Cast(DType::I32, x) if is_int[usize::from(x)] => format!("s{x}"),
                Step::Cast(DType::I32, x) => format!("saturate_to_i32(s{x})"),
                Step::Cast(DType::F16, x) => format!("round_f16(f32(s{x}))"),
                Step::Cast(DType::BF16, x) => format!("round_bf16(f32(s{x}))"),
                Step::Cast(_, x) => format!("f32(s{x})"),
                Step::Apply(func, ref operands) => {
                    let on_ints = func.on_ints().filter(|_| is_int[s]);
                    let wgsl = on_ints.map_or(func.on_floats().wgsl, |definition| definition.wgsl);
                    let names = ["x", "y", "z"].iter().zip(operands);
                    let bound: String =
                        names.map(|(name, x)| format!("let {name} = s{x}; ")).collect();
                    body += &format!("    var s{s}: {ty}; {{ {bound}s{s} = {wgsl}; }}\n");
                    continue;
                }
            };
            body += &format!("    let s{s} = {value};\n");
        }

        let last = node.expr.last();
        let ty = number(node[Role::Destination].dtype);
        let each_arg =
            |item: &dyn Fn(usize) -> String| (0..args.len()).map(item).collect::<String>();
        let scalars = results.list(|r, ty| format!("r{r}: {ty}"))
            + &each_arg(&|a| format!(", a{a}: {}", number(args[a].dtype)));
        let scalars = without_first_comma(&scalars);
        splice!(self, "fn epilogue({scalars}) -> {ty} {{\n{body}    return s{last};\n}}");

        let vectors = results.list(|r, ty| format!("r{r}: vec4<{ty}>"));
        let loads = each_arg(&|a| format!("let a{a} = arg{a}_4(index); "));
        let components =
            results.list(|r, _| format!("r{r}[k]")) + &each_arg(&|a| format!(", a{a}[k]"));
        let components = without_first_comma(&components);
        splice!(
            self,
            "fn epilogue_4(index: u32{vectors}) -> vec4<{ty}> {{
    {loads}var values: vec4<{ty}>;
    @unroll for (var k = 0u; k < 4u; k++) {{ values[k] = epilogue({components}); }}
    return values;
}}"
        );
    }
}
