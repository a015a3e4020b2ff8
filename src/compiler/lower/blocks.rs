//! Between GGUF's blocks and the device's planes.

use super::formats::Codebook;
use super::kernel::{Kernel, threads_up_to};
use super::launch::Cost;
use super::lowerer::Lowerer;
use super::operand::device_bytes;
use super::recipe::wgsl;
use crate::compiler::fused::Node;
use crate::dtype::planar;
use crate::error::Result;
use crate::graph::ir::Role;
use crate::graph::prim::Blocks;

/// Enough work for each thread that filling the tables does not count.
const WORDS_EACH: usize = 16;

impl Lowerer<'_> {
    pub(super) fn blocks(&mut self, node: &Node, direction: Blocks) -> Result<()> {
        let (x, destination) = (&node[Role::X], &node[Role::Destination]);
        let (file, quantized) = match direction {
            Blocks::To => (wgsl!("formats/to_blocks"), x),
            Blocks::From(_) => (wgsl!("formats/from_blocks"), destination),
        };
        let (dtype, shape) = (quantized.dtype, quantized.shape());
        let planes = planar::planes(dtype);
        let mut sources = planes.concat();
        if direction == Blocks::To {
            let in_planes = sources.clone();
            (0..).zip(in_planes).for_each(|(bit, in_block)| sources[in_block] = bit);
        }
        let (moves, terms) = moves(&sources);

        let threads = threads_up_to(256, self.limits);
        let mut kernel = Kernel::new(self, file, threads);
        kernel.include(wgsl!("formats/moves"));
        kernel.use_codebook(&table("planes", plane_of_each_byte(&planes)));
        kernel.use_codebook(&table("moves", moves));
        kernel.size("TERMS", terms).size("BLOCK_BYTES", dtype.block_bytes());
        kernel.size("WORDS_EACH", WORDS_EACH);
        kernel.set("ROWS", shape.rows()).set("ROW_BLOCKS", shape.row_len() / dtype.block_len());
        match direction {
            Blocks::To => kernel.declare_buffer("x", x, false),
            Blocks::From(_) => _ = kernel.read("x", x)?,
        }
        kernel.write("destination", destination);

        let bytes = device_bytes(destination);
        let groups = (bytes as usize).div_ceil(4 * WORDS_EACH * threads as usize);
        let draft =
            kernel.finish(groups, Cost { flops: 32.0 * terms as f64 * bytes, bytes: 2.0 * bytes });
        self.launch(node, draft)
    }
}

fn table(name: &'static str, mut words: Vec<u32>) -> Codebook {
    words.resize(words.len().next_multiple_of(4), 0);
    Codebook::new(name, words)
}

/// The `planes` of `formats/moves.wgsl`.
fn plane_of_each_byte(planes: &[Vec<usize>]) -> Vec<u32> {
    let mut words = Vec::new();
    for len in planes.iter().map(|plane| plane.len() / 8) {
        let start = words.len();
        words.resize(start + len, (start | len << 8) as u32);
    }
    words
}

/// Its `moves` and `TERMS`, from the source of each bit of a block.
fn moves(sources: &[usize]) -> (Vec<u32>, usize) {
    let of_byte = |bits: &[usize]| {
        let mut terms = Vec::<u32>::new();
        for (bit, source) in bits.iter().enumerate() {
            let place = ((source / 8) << 4 | (8 + source % 8 - bit)) as u32;
            match terms.iter_mut().find(|term| **term >> 8 == place) {
                Some(term) => *term |= 1 << bit,
                None => terms.push(place << 8 | 1 << bit),
            }
        }
        terms
    };
    let mut bytes: Vec<_> = sources.chunks(8).map(of_byte).collect();
    let terms = bytes.iter().map(Vec::len).max().unwrap_or(1);
    bytes.iter_mut().for_each(|byte| byte.resize(terms, 0));
    (bytes.concat(), terms)
}
