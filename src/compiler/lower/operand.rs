//! How kernels reach their operands.
//!
//! A kernel sees an operand `x` of any type and layout as rows of numbers in row-major order:
//!
//! | Function | Gives |
//! |---|---|
//! | `x(index)` | one element |
//! | `x_4(index)` | four, from a multiple of 4 on |
//! | `x_quad(row, column)` | the same within a row, with zeros past its end |
//!
//! Each is generated for the layout at hand, with one wide load where alignment allows.

use std::ops::Range;

use super::kernel::{Kernel, splice};
use super::launch::Access;
use super::recipe::wgsl;
use super::shards;
use crate::dtype::DType;
use crate::error::Result;
use crate::graph::ir::Operand;
use crate::graph::layout::{Layout, Run};
use crate::limits::Limits;

/// Kernels index with 32 bits, and need headroom for rounding up.
const MAX_ELEMENTS: u64 = 1 << 31;

/// The elements, and the bytes, of the smallest piece of an operand that has an address.
pub(super) fn unit(operand: &Operand) -> (usize, usize) {
    shards::unit(operand.dtype, operand.shape())
}

/// The size of the elements that an operand shows.
pub(super) fn device_bytes(operand: &Operand) -> f64 {
    let (len, bytes) = unit(operand);
    (operand.shape().elements() / len) as f64 * bytes as f64
}

/// What a descriptor of the operand covers.
fn byte_range(operand: &Operand, limits: &Limits) -> Range<u64> {
    let (len, bytes) = unit(operand);
    let Range { start, end } = operand.layout.span();
    let [start, end] = [start, end].map(|element| (element / len) as u64 * bytes as u64);
    start - start % u64::from(limits.binding_alignment)..end.next_multiple_of(16)
}

/// How many pieces it takes at least, for one descriptor to cover each and 32 bits to index it.
pub(super) fn least_pieces(operand: &Operand, limits: &Limits) -> u64 {
    pieces_of(operand, byte_range(operand, limits), limits)
}

fn pieces_of(operand: &Operand, Range { start, end }: Range<u64>, limits: &Limits) -> u64 {
    let elements = operand.shape().elements().max(operand.layout.span().len());
    (end - start).div_ceil(limits.max_binding_bytes).max(elements as u64 / MAX_ELEMENTS + 1)
}

pub(super) fn has_too_many_elements(operand: &Operand) -> bool {
    operand.shape().elements() as u64 >= MAX_ELEMENTS
}

/// Whether the operand can be bound in one piece, whichever tensor it is a view of.
pub(super) fn fits(operand: &Operand, limits: &Limits) -> bool {
    let bytes = byte_range(operand, limits);
    bytes.end <= shards::least_shard_bytes(limits) && pieces_of(operand, bytes, limits) == 1
}

/// Whether each `count` consecutive elements are neighbours in memory, from a multiple of `count`.
pub(super) fn is_aligned(layout: &Layout, count: usize) -> bool {
    let runs = layout.runs();
    let Some((Run { extent, stride: 1 }, outer)) = runs.split_last() else { return false };
    let steps = outer.iter().map(|run| run.stride);
    steps.chain([*extent, layout.offset]).all(|step| step.is_multiple_of(count))
}

/// The WGSL type in which an operand's elements are computed on.
pub(super) fn number(dtype: DType) -> &'static str {
    if dtype.is_integer() { "i32" } else { "f32" }
}

/// The suffix of `pack_*` and `unpack_*` for a 16-bit type.
fn half_name(dtype: DType) -> Option<&'static str> {
    match dtype {
        DType::F16 => Some("f16"),
        DType::BF16 => Some("bf16"),
        _ => None,
    }
}

/// The same for an 8-bit type.
fn byte_name(dtype: DType) -> Option<&'static str> {
    match dtype {
        DType::I8 => Some("i8"),
        DType::U8 => Some("u8"),
        DType::Bool => Some("bools"),
        _ => None,
    }
}

impl Kernel<'_> {
    /// Gives the operand a binding. Returns its number, and where in its value it starts.
    fn bind(&mut self, operand: &Operand, writes: bool) -> (usize, usize) {
        let bytes = byte_range(operand, self.lowerer.limits);
        let start = bytes.start as usize;
        self.draft.accesses.push(Access { value: operand.value, bytes, writes });
        (self.draft.accesses.len() - 1, start)
    }

    /// Binds a whole scratch value that the kernel's file declares at the `const` named here.
    pub fn bind_scratch(&mut self, binding_name: &str, operand: &Operand) -> &mut Self {
        let (binding, _) = self.bind(operand, true);
        self.size(binding_name, binding)
    }

    /// Declares the binding as `name_words`, `name_pairs` and `name_quads`. Defines `name_at`,
    /// the place of an element, or for quantized data `name_start`, that of a row in 16-byte units.
    pub fn declare_buffer(&mut self, name: &str, operand: &Operand, writes: bool) {
        let (binding, start) = self.bind(operand, writes);
        let (len, bytes) = unit(operand);
        let access = if writes || self.pins_loads { "read_write" } else { "read" };
        let shares_words = writes && bytes != 4;
        let word = if shares_words { "atomic<u32>" } else { "u32" };
        for (view, ty) in [("words", word), ("pairs", "vec2<u32>"), ("quads", "vec4<u32>")] {
            splice!(
                self,
                "@group(0) @binding({binding}) var<storage, {access}> {name}_{view}: array<{ty}>;"
            );
        }
        if shares_words {
            self.instantiate(wgsl!("common/store_bits"), name);
        }
        if operand.dtype.is_quantized() {
            let mut rows = operand.layout.row_starts();
            rows.strides.iter_mut().for_each(|stride| *stride = *stride / len * bytes / 16);
            rows.offset = (rows.offset / len * bytes - start) / 16;
            self.define_place(&format!("{name}_start"), &rows);
        } else {
            let offset = operand.layout.offset - start / bytes;
            self.define_place(&format!("{name}_at"), &Layout { offset, ..operand.layout.clone() });
        }
    }

    /// Defines the function from a row-major index to a place in `layout`.
    fn define_place(&mut self, function: &str, layout: &Layout) {
        let mut sum = self.declare(format_args!("{function}_OFFSET"), "u32", layout.offset);
        let mut position = "index".to_owned();
        for (axis, run) in layout.runs().iter().enumerate().rev() {
            let stride = self.declare(format_args!("{function}_STRIDE{axis}"), "u32", run.stride);
            if axis == 0 {
                sum += &format!(" + {position} * {stride}");
            } else {
                let extent =
                    self.declare(format_args!("{function}_EXTENT{axis}"), "u32", run.extent);
                sum += &format!(" + {position} % {extent} * {stride}");
                position += &format!(" / {extent}");
            }
        }
        splice!(self, "fn {function}(index: u32) -> u32 {{ return {sum}; }}");
    }

    /// Defines `name` and `name_4`.
    pub fn read(&mut self, name: &str, operand: &Operand) -> Result<&mut Self> {
        let (dtype, ty) = (operand.dtype, number(operand.dtype));
        if dtype.is_quantized() {
            self.declare_buffer(name, operand, false);
            return Ok(self.decode(name, operand));
        }

        let (one, four) = if self.lowerer.is_iota(operand) {
            self.define_place(&format!("{name}_at"), &operand.layout);
            ("i32(at)".to_owned(), "vec4(i32(at)) + vec4(0, 1, 2, 3)".to_owned())
        } else if let Some(half) = half_name(dtype) {
            self.declare_buffer(name, operand, false);
            splice!(
                self,
                "fn {name}_unpack(word: u32) -> vec2<f32> {{ return unpack_{half}(word); }}"
            );
            splice!(
                self,
                "fn {name}_unpack_4(pair: vec2<u32>) -> vec4<f32> {{ return vec4(unpack_{half}(pair.x), unpack_{half}(pair.y)); }}"
            );
            let one = format!("unpack_{half}({name}_words[at / 2u] >> (at % 2u * 16u)).x");
            (one, format!("{name}_unpack_4({name}_pairs[at / 4u])"))
        } else if let Some(byte) = byte_name(dtype) {
            self.declare_buffer(name, operand, false);
            (
                format!("unpack_{byte}({name}_words[at / 4u] >> (at % 4u * 8u)).x"),
                format!("unpack_{byte}({name}_words[at / 4u])"),
            )
        } else {
            self.declare_buffer(name, operand, false);
            (
                format!("bitcast<{ty}>({name}_words[at])"),
                format!("bitcast<vec4<{ty}>>({name}_quads[at / 4u])"),
            )
        };
        let repeats = match operand.layout.runs().last() {
            Some(run) => run.stride == 0 && run.extent.is_multiple_of(4),
            None => false,
        };
        let four = if is_aligned(&operand.layout, 4) {
            four
        } else if repeats {
            format!("vec4({one})")
        } else {
            format!("vec4({one}, {name}(index + 1u), {name}(index + 2u), {name}(index + 3u))")
        };
        splice!(
            self,
            "fn {name}(index: u32) -> {ty} {{ let at = {name}_at(index); return {one}; }}"
        );
        splice!(
            self,
            "fn {name}_4(index: u32) -> vec4<{ty}> {{ let at = {name}_at(index); return {four}; }}"
        );
        Ok(self)
    }

    /// Also defines `name_quad`, for rows of `len` elements.
    pub fn read_rows(&mut self, name: &str, operand: &Operand, len: usize) -> Result<&mut Self> {
        Ok(self.read(name, operand)?.define_quads(name, number(operand.dtype), len))
    }

    /// Defines `name_quad` by `name` and `name_4`.
    pub fn define_quads(&mut self, name: &str, ty: &str, len: usize) -> &mut Self {
        splice!(self, "alias {name}_Number = {ty};");
        let file = match len % 4 {
            0 if !self.reads_singly => wgsl!("common/read_whole_quads"),
            _ => wgsl!("common/read_ragged_quads"),
        };
        self.set(format!("{name}_ROW"), len).instantiate(file, name)
    }

    /// Reads an operand that may be absent. Then its elements are `otherwise`, which is WGSL and
    /// may use `index`.
    pub fn read_or(
        &mut self,
        name: &str,
        operand: Option<&Operand>,
        len: usize,
        (ty, otherwise): (&str, &str),
    ) -> Result<&mut Self> {
        if let Some(operand) = operand {
            return self.read_rows(name, operand, len);
        }
        splice!(self, "fn {name}(index: u32) -> {ty} {{ return {otherwise}; }}");
        splice!(self, "fn {name}_4(index: u32) -> vec4<{ty}> {{ return vec4({name}(0u)); }}");
        splice!(
            self,
            "fn {name}_quad(row: u32, column: u32) -> vec4<{ty}> {{ return vec4({name}(0u)); }}"
        );
        Ok(self)
    }

    /// Reads matrices in runs that can be in flight: defines `RUN`, `Packed`, `start`, `fetch`,
    /// `octet` and, for floats, `halves`, for each name. All must have one type, and get one `Packed`.
    pub fn read_matrices(&mut self, matrices: &[(&str, &Operand)]) -> Result<&mut Self> {
        let has_wide_runs = matrices.iter().all(|(_, matrix)| has_wide_runs(matrix));
        for &(name, matrix) in matrices {
            let len = matrix.shape().row_len();
            if matrix.dtype.is_quantized() {
                self.read(name, matrix)?;
            } else if has_wide_runs {
                self.read(name, matrix)?.instantiate(wgsl!("formats/dense_16_bit"), name);
                self.declare(format_args!("{name}_LEN"), "u32", len);
            } else {
                self.read_rows(name, matrix, len)?.instantiate(wgsl!("formats/dense"), name);
            }
        }
        Ok(self)
    }

    /// Defines `name_store(index, value)` and `name_store_4`, which round to the operand's type.
    /// For quantized data there is only `name_start`.
    pub fn write(&mut self, name: &str, operand: &Operand) -> &mut Self {
        self.declare_buffer(name, operand, true);
        if operand.dtype.is_quantized() {
            return self;
        }
        let ty = number(operand.dtype);
        let (one, four) = match (half_name(operand.dtype), byte_name(operand.dtype)) {
            (Some(half), _) => (
                format!("{name}_store_bits(at, 16u, pack_{half}(vec2(value, 0.0)));"),
                format!(
                    "{name}_pairs[at / 4u] = vec2(pack_{half}(values.xy), pack_{half}(values.zw));"
                ),
            ),
            (_, Some(byte)) => (
                format!("{name}_store_bits(at, 8u, pack_{byte}(vec4(value, 0, 0, 0)));"),
                format!("atomicStore(&{name}_words[at / 4u], pack_{byte}(values));"),
            ),
            _ => (
                format!("{name}_words[at] = bitcast<u32>(value);"),
                format!("{name}_quads[at / 4u] = bitcast<vec4<u32>>(values);"),
            ),
        };
        let four = if is_aligned(&operand.layout, 4) {
            format!("let at = {name}_at(index); {four}")
        } else {
            format!(
                "@unroll for (var k = 0u; k < 4u; k++) {{ {name}_store(index + k, values[k]); }}"
            )
        };
        splice!(
            self,
            "fn {name}_store(index: u32, value: {ty}) {{ let at = {name}_at(index); {one} }}"
        );
        splice!(self, "fn {name}_store_4(index: u32, values: vec4<{ty}>) {{\n{four}\n}}");
        self
    }
}

/// Whether 8 elements of a row are one 16-byte load.
fn has_wide_runs(matrix: &Operand) -> bool {
    half_name(matrix.dtype).is_some()
        && matrix.shape().row_len().is_multiple_of(8)
        && matrix.layout.strides.last() == Some(&1)
        && is_aligned(&matrix.layout, 8)
}

/// The elements that a kernel loads of a matrix at a time.
pub(super) fn run_len(dtype: DType) -> usize {
    if dtype.is_quantized() { 32 } else { 8 }
}
