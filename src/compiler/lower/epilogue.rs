//! The end of every kernel: the node's expression, then the store.
//!
//! A kernel hands over its results by their row-major index, and knows nothing of what follows.
//!
//! | Function | Does |
//! |---|---|
//! | `emit(index, results...)` | one element |
//! | `emit_quad(row, column, results...)` | four, as far as they lie within the row |
//! | `emit_inner_quad(row, column, results...)` | the same, where `column` is known to lie within it |
//! | `finish(fetch_args(index), results...)` | `emit` in two steps, so that loads can be early |
//! | `finish_quad(fetch_quad_args(row, column), results...)` | `emit_inner_quad` in two steps |

use super::expression::{Results, Scope, without_first_comma};
use super::kernel::{Kernel, splice};
use crate::compiler::fused::Node;
use crate::error::Result;
use crate::graph::ir::{Operand, Role};

/// The WGSL that emits four elements at once, where no quad crosses the end of a row.
struct WholeQuad {
    /// Those of `QuadArgs` after its `place`.
    fields: String,
    /// All that it holds for an `index`.
    values: String,
    finish: String,
}

impl Kernel<'_> {
    /// Defines the `emit` functions for output rows of `len` elements.
    pub fn emit(&mut self, node: &Node, results: Results, len: usize) -> Result<&mut Self> {
        let destination = &node[Role::Destination];
        let scope = Scope::epilogue(node, results);
        self.read_scope(&scope)?.define_expression("epilogue", &scope, node.op.epilogue.last());
        self.write("destination", destination);
        let entry_len = self.define_destination_index(node)?;
        if destination.dtype.is_quantized() {
            return Ok(self);
        }

        let fields = scope.list_args(|a, ty| format!("a{a}: {ty}"));
        let loads = scope.list_args(|a, _| format!("arg{a}(index)"));
        let uses = scope.list_args(|a, _| format!("args.a{a}"));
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

        let whole = WholeQuad {
            fields: scope.list_args(|a, ty| format!("a{a}: vec4<{ty}>")),
            values: "destination_index(index)".to_owned()
                + &scope.list_args(|a, _| format!("arg{a}_4(index)")),
            finish: format!(
                "let values = epilogue_of_quads({operands});
    if {is_kept} {{ destination_store_4(place, values); }}"
            ),
        };
        let has_whole_quads = len.is_multiple_of(4) && entry_len.is_multiple_of(4);
        self.define_emit_quad(results, len, has_whole_quads.then_some(whole));
        Ok(self)
    }

    /// Defines the same functions, to store each of two results as it is.
    pub fn emit_to_scratch(&mut self, scratch: &[Operand], len: usize) {
        let (mut one, mut four) = (String::new(), String::new());
        for (r, operand) in scratch.iter().enumerate() {
            self.write(&format!("scratch{r}"), operand);
            one += &format!("scratch{r}_store(index, r{r}); ");
            four += &format!("scratch{r}_store_4(place, r{r}); ");
        }
        splice!(
            self,
            "struct Args {{ index: u32 }}
fn fetch_args(index: u32) -> Args {{ return Args(index); }}
fn finish(args: Args, r0: f32, r1: f32) {{ emit(args.index, r0, r1); }}
fn emit(index: u32, r0: f32, r1: f32) {{ {one}}}"
        );
        let whole = WholeQuad { fields: String::new(), values: "index".to_owned(), finish: four };
        self.define_emit_quad(Results::floats(2), len, len.is_multiple_of(4).then_some(whole));
    }

    fn define_emit_quad(&mut self, results: Results, len: usize, whole: Option<WholeQuad>) {
        let vectors = results.list(|r, ty| format!("r{r}: vec4<{ty}>"));
        let components = results.list(|r, _| format!("r{r}[k]"));
        let passed = results.list(|r, _| format!("r{r}"));
        self.declare("EMIT_LEN", "u32", len);
        match whole {
            Some(WholeQuad { fields, values, finish }) => splice!(
                self,
                "struct QuadArgs {{ place: u32{fields} }}
fn fetch_quad_args(row: u32, column: u32) -> QuadArgs {{
    let index = row * EMIT_LEN + column;
    return QuadArgs({values});
}}
fn finish_quad(args: QuadArgs{vectors}) {{
    let place = args.place;
    {finish}
}}"
            ),
            None => splice!(
                self,
                "struct QuadArgs {{ column: u32, each: array<Args, 4> }}
fn fetch_quad_args(row: u32, column: u32) -> QuadArgs {{
    var each: array<Args, 4>;
    @unroll for (var k = 0u; k < 4u; k++) {{
        each[k] = fetch_args(row * EMIT_LEN + min(column + k, EMIT_LEN - 1u));
    }}
    return QuadArgs(column, each);
}}
fn finish_quad(args: QuadArgs{vectors}) {{
    @unroll for (var k = 0u; k < 4u; k++) {{
        if args.column + k < EMIT_LEN {{ finish(args.each[k]{components}); }}
    }}
}}"
            ),
        }
        splice!(
            self,
            "fn emit_inner_quad(row: u32, column: u32{vectors}) {{
    finish_quad(fetch_quad_args(row, column){passed});
}}
fn emit_quad(row: u32, column: u32{vectors}) {{
    if column < EMIT_LEN {{ emit_inner_quad(row, column{passed}); }}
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
        splice!(self, "@pushed override TABLE_ENTRIES: u32;");
        self.set("TABLE_ENTRIES", table[0]);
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
}
