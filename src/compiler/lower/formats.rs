//! The decoder of each quantized type, and the codebooks that some of them read.
//!
//! A codebook is a constant in the kernel's text, which each workgroup copies to shared memory
//! before it starts. That takes no binding, and at most 4 KiB.

use std::sync::LazyLock;

use super::kernel::{Kernel, splice};
use super::recipe::{File, wgsl};
use crate::compiler::fused::Node;
use crate::dtype::DType;
use crate::dtype::blocks::codebooks;
use crate::graph::ir::Operand;
use crate::limits::Limits;

/// What `matmul/rows_scaled.wgsl` takes in the largest tile.
const ROW_FACTOR_BYTES: u32 = 1024;

fn decoder(dtype: DType) -> File {
    match dtype {
        DType::Q1_0 => wgsl!("formats/q1_0"),
        DType::Q2_0 => wgsl!("formats/q2_0"),
        DType::Q4_0 => wgsl!("formats/q4_0"),
        DType::Q4_1 => wgsl!("formats/q4_1"),
        DType::Q5_0 => wgsl!("formats/q5_0"),
        DType::Q5_1 => wgsl!("formats/q5_1"),
        DType::Q8_0 => wgsl!("formats/q8_0"),
        DType::Q2_K => wgsl!("formats/q2_k"),
        DType::Q3_K => wgsl!("formats/q3_k"),
        DType::Q4_K => wgsl!("formats/q4_k"),
        DType::Q5_K => wgsl!("formats/q5_k"),
        DType::Q6_K => wgsl!("formats/q6_k"),
        DType::IQ1_S => wgsl!("formats/iq1_s"),
        DType::IQ1_M => wgsl!("formats/iq1_m"),
        DType::IQ2_XXS => wgsl!("formats/iq2_xxs"),
        DType::IQ2_XS => wgsl!("formats/iq2_xs"),
        DType::IQ2_S => wgsl!("formats/iq2_s"),
        DType::IQ3_XXS => wgsl!("formats/iq3_xxs"),
        DType::IQ3_S => wgsl!("formats/iq3_s"),
        DType::IQ4_NL => wgsl!("formats/iq4_nl"),
        DType::IQ4_XS => wgsl!("formats/iq4_xs"),
        DType::TQ1_0 => wgsl!("formats/tq1_0"),
        DType::TQ2_0 => wgsl!("formats/tq2_0"),
        DType::MXFP4 => wgsl!("formats/mxfp4"),
        DType::NVFP4 => wgsl!("formats/nvfp4"),
        DType::F32 | DType::F16 | DType::BF16 | DType::F64 => panic!("{dtype} has no blocks"),
        DType::I8 | DType::I16 | DType::I32 | DType::I64 | DType::U8 | DType::Bool => {
            panic!("{dtype} has no blocks")
        }
    }
}

/// What the decoders of a family share.
fn family(dtype: DType) -> Option<File> {
    match dtype {
        DType::IQ1_S | DType::IQ1_M | DType::IQ3_XXS | DType::IQ3_S => Some(wgsl!("formats/grids")),
        DType::IQ2_XXS | DType::IQ2_XS | DType::IQ2_S => Some(wgsl!("formats/grids")),
        DType::IQ4_NL | DType::IQ4_XS => Some(wgsl!("formats/iq4")),
        DType::MXFP4 | DType::NVFP4 => Some(wgsl!("formats/fp4")),
        _ => None,
    }
}

/// Whether a type's scales reach far beyond f16's range, in both directions.
pub(super) fn has_wide_range(dtype: DType) -> bool {
    dtype == DType::MXFP4
}

/// Whether both halves of every chunk have the same scale and bias.
pub(super) fn has_one_scale(dtype: DType) -> bool {
    use DType::{IQ4_NL, IQ4_XS, MXFP4, Q4_0, Q4_1, Q4_K, Q5_0, Q5_1, Q5_K, Q8_0};
    matches!(dtype, Q4_0 | Q4_1 | Q5_0 | Q5_1 | Q8_0 | Q4_K | Q5_K | IQ4_NL | IQ4_XS | MXFP4)
}

/// An array of words in shared memory.
pub(super) struct Codebook {
    /// Of the array.
    name: &'static str,
    bytes: u32,
    /// Its contents, for `codebook_from_table.wgsl` and for `codebook_from_choices.wgsl`.
    table: String,
    choices: String,
}

impl Codebook {
    /// The number of words is a multiple of 4.
    pub fn new(name: &'static str, words: impl IntoIterator<Item = u32>) -> Self {
        let words: Vec<u32> = words.into_iter().collect();
        let mut table = format!("const {name}_QUADS = array(\n");
        let mut choices = format!("fn {name}_choose(i: u32) -> vec4<u32> {{\nvar q: vec4<u32>;\n");
        for (i, [x, y, z, w]) in words.as_chunks().0.iter().enumerate() {
            let quad = format!("vec4({x}u, {y}u, {z}u, {w}u)");
            table += &format!("{quad},\n");
            choices += &format!("q = select(q, {quad}, i == {i}u);\n");
        }
        let (table, choices) = (table + ");", choices + "return q;\n}");
        Self { name, bytes: 4 * words.len() as u32, table, choices }
    }

    fn of(dtype: DType) -> Option<&'static Self> {
        macro_rules! once {
            ($name:literal, $words:expr) => {{
                static CODEBOOK: LazyLock<Codebook> =
                    LazyLock::new(|| Codebook::new($name, $words));
                Some(&*CODEBOOK)
            }};
        }
        match dtype {
            DType::IQ1_S | DType::IQ1_M => once!("iq1_grid", (0..1024).map(iq1_word)),
            DType::IQ2_XXS => once!("iq2_xxs_grid", codebooks::IQ2_XXS.map(iq2_word)),
            DType::IQ2_XS => once!("iq2_xs_grid", codebooks::IQ2_XS.map(iq2_word)),
            DType::IQ2_S => once!("iq2_s_grid", codebooks::IQ2_S.map(iq2_word)),
            DType::IQ3_XXS => once!("iq3_xxs_grid", codebooks::IQ3_XXS.map(|x| word(&x, 0))),
            DType::IQ3_S => once!("iq3_s_grid", codebooks::IQ3_S.map(|x| word(&x, 0))),
            DType::IQ4_NL | DType::IQ4_XS => {
                once!("iq4_levels", codebooks::IQ4.map(|level| u32::from(level as u8)))
            }
            _ => None,
        }
    }
}

/// The first four elements, each plus `offset`, as the bytes of a word.
fn word(elements: &[i8], offset: i8) -> u32 {
    u32::from_le_bytes(std::array::from_fn(|i| (elements[i] + offset) as u8))
}

/// Less 8, the levels of IQ2 use only the bits 0x33 of a byte. So two fit in one.
fn iq2_word(entry: [i8; 8]) -> u32 {
    word(&entry, -8) | word(&entry[4..], -8) << 2
}

/// Entry `index` in the low nibbles, and entry `index + 1024` in the high ones.
fn iq1_word(index: usize) -> u32 {
    let nibbles = |entry: [i8; 8]| word(&entry, 1) | word(&entry[4..], 1) << 2;
    nibbles(codebooks::IQ1[index]) | nibbles(codebooks::IQ1[index + 1024]) << 4
}

/// The shared memory that reading a type may take.
pub(super) fn shared_bytes(dtype: DType) -> u32 {
    let row_factors = if has_wide_range(dtype) { ROW_FACTOR_BYTES } else { 0 };
    row_factors + Codebook::of(dtype).map_or(0, |codebook| codebook.bytes)
}

/// The limits that the decoders of a node's operands leave to the rest of its kernel.
pub(super) fn limits_left(node: &Node, limits: &Limits) -> Limits {
    let mut is_counted = [false; DType::ALL.len()];
    let dtypes = node.inputs.iter().map(|(_, input)| input.dtype);
    let distinct =
        dtypes.filter(|&dtype| !std::mem::replace(&mut is_counted[dtype as usize], true));
    let taken = distinct.map(shared_bytes).sum();
    Limits { max_shared_bytes: limits.max_shared_bytes.saturating_sub(taken), ..limits.clone() }
}

impl Kernel<'_> {
    /// Defines the codebook's array, and has each workgroup fill it.
    pub fn use_codebook(&mut self, Codebook { name, bytes, table, choices }: &Codebook) {
        if self.prepare_with(format!("{name}_fill")) {
            let (filler, contents) = match self.lowerer.limits.is_software {
                true => (wgsl!("formats/codebook_from_choices"), choices),
                false => (wgsl!("formats/codebook_from_table"), table),
            };
            self.instantiate(wgsl!("formats/codebook"), name).instantiate(filler, name);
            splice!(self.size(&format!("{name}_WORDS"), bytes / 4), "{contents}");
        }
    }

    /// Defines what `formats/blocks.wgsl` does, for an operand that has its buffer.
    pub fn decode(&mut self, name: &str, operand: &Operand) -> &mut Self {
        let dtype = operand.dtype;
        if self.draft.decoders.iter().all(|(known, _)| *known != dtype) {
            self.draft.decoders.push((dtype, shared_bytes(dtype)));
        }
        self.include(wgsl!("formats/chunk")).instantiate(decoder(dtype), name);
        self.instantiate(wgsl!("formats/blocks"), name);
        if let Some(family) = family(dtype) {
            self.include(family);
        }
        if let Some(codebook) = Codebook::of(dtype) {
            self.use_codebook(codebook);
        }
        self.set(format!("{name}_LEN"), operand.shape().row_len());
        self.size(&format!("{name}_BLOCK"), dtype.block_len());
        let decode = format!("decode_{dtype}").to_lowercase();
        splice!(self, "alias {name}_Packed = {dtype};");
        splice!(
            self,
            "fn {name}_decode(packed: {dtype}, chunk: u32) -> Chunk {{ return {decode}(packed, chunk); }}"
        );
        self
    }

    /// Includes `matmul/chunk_halves.wgsl`, for weights of this type. Without `has_factors`, the
    /// kernel decodes them with a factor of 1.
    pub fn decode_to_halves(&mut self, dtype: DType, has_factors: bool) -> &mut Self {
        // NVIDIA's cores, which the layout shows, keep subnormal f16.
        let stays_in_f16 = self.lowerer.limits.known_matrix_layout && !has_factors;
        self.include(wgsl!("matmul/chunk_halves"));
        if dtype == DType::Q6_K && stays_in_f16 {
            return self.include(wgsl!("matmul/eighths_from_q6_k"));
        }
        self.include(match dtype {
            DType::Q4_0 | DType::Q4_1 | DType::Q4_K => wgsl!("matmul/eighths_from_nibbles"),
            _ => wgsl!("matmul/eighths_from_bytes"),
        });
        self.include(match dtype {
            DType::Q4_K | DType::Q5_K if stays_in_f16 => wgsl!("matmul/line_from_header"),
            _ => wgsl!("matmul/line_from_floats"),
        })
    }

    /// Keeps the weights of a cooperative tile within f16's range, where their type does not.
    pub fn scale_rows(&mut self, dtype: DType, matrices: usize) -> &mut Self {
        if !has_wide_range(dtype) {
            return self.include(wgsl!("matmul/rows_unscaled"));
        }
        splice!(self, "fn largest_scale(which: u32, start: u32) -> f32 {{");
        if matrices == 2 {
            splice!(self, "if which == 1u {{ return second_weight_largest_scale(start); }}");
        }
        splice!(self, "return weight_largest_scale(start); }}");
        self.include(wgsl!("matmul/rows_scaled"))
    }
}
