//! Seeded data, the same on every machine.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use vkgraph::{DType, TensorInfo};

/// SplitMix64.
#[derive(Clone)]
pub struct Rng(u64);

impl Rng {
    pub fn new(seed: &str) -> Self {
        Self(seed.bytes().fold(0, |state, byte| Self(state ^ u64::from(byte)).next()))
    }

    /// One of many unrelated sequences.
    pub fn at(index: u64) -> Self {
        Self(index)
    }

    fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9E37_79B9_7F4A_7C15);
        let z = (self.0 ^ self.0 >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        let z = (z ^ z >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
        z ^ z >> 31
    }

    pub fn below(&mut self, bound: usize) -> usize {
        (self.next() % bound as u64) as usize
    }

    pub fn one_in(&mut self, chances: usize) -> bool {
        self.below(chances) == 0
    }

    pub fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())].clone()
    }

    pub fn uniform(&mut self, range: Range<f64>) -> f64 {
        range.start + (range.end - range.start) * (self.next() >> 11) as f64 / (1u64 << 53) as f64
    }

    /// A bell curve with variance 1, between -3 and 3: the sum of three uniform numbers.
    pub fn bell(&mut self) -> f64 {
        const MASK: u64 = (1 << 21) - 1;
        let bits = self.next();
        ((bits & MASK) + (bits >> 21 & MASK) + (bits >> 42 & MASK)) as f64 / (MASK / 2) as f64 - 3.0
    }

    /// `0..len` in a random order.
    pub fn shuffled(&mut self, len: usize) -> Vec<usize> {
        let mut order: Vec<usize> = (0..len).collect();
        for end in (1..len).rev() {
            order.swap(end, self.below(end + 1));
        }
        order
    }
}

const PERIOD: usize = 1_000_003;

type Element = dyn Fn(usize, &mut Rng) -> f64 + Send + Sync;

/// A recipe for a tensor's contents.
#[derive(Clone)]
pub enum Fill {
    /// Values of about 1: a bell curve, small integers, or random blocks of a quantized type.
    Typical,
    /// Each element from its index, then converted or quantized.
    Each(Arc<Element>),
    /// Typical blocks of a quantized type, each edited by its index.
    Blocks(fn(usize, &mut [u8])),
    /// `I64` from a recipe for its words, as `I32`.
    Words(Box<Fill>),
}

impl Fill {
    pub fn each(element: impl Fn(usize, &mut Rng) -> f64 + Send + Sync + 'static) -> Self {
        Self::Each(Arc::new(element))
    }

    pub fn bell(deviation: f64) -> Self {
        Self::each(move |_, rng| rng.bell() * deviation)
    }

    pub fn uniform(range: Range<f64>) -> Self {
        Self::each(move |_, rng| rng.uniform(range.clone()))
    }

    /// These values, over and over.
    pub fn cycle(values: &[f64]) -> Self {
        let values = values.to_vec();
        Self::each(move |index, _| values[index % values.len()])
    }

    /// Integers in `0..count`.
    pub fn ids(count: usize) -> Self {
        Self::each(move |_, rng| rng.below(count) as f64)
    }

    /// Rows of `len` different integers in `0..count`.
    pub fn distinct_ids(len: usize, count: usize) -> Self {
        let order = Rng::new("distinct").shuffled(count);
        Self::each(move |index, _| {
            order[(Rng((index / len) as u64).below(count) + index % len) % count] as f64
        })
    }

    /// Rows of `len` values in `-3..3`, too far apart for rounding to change their order.
    pub fn spaced(len: usize) -> Self {
        let ranks = Self::distinct_ids(len, len);
        Self::each(move |index, rng| {
            (ranks.element(index, rng) + rng.uniform(0.0..0.5)) / len as f64 * 6.0 - 3.0
        })
    }

    /// Replaces the elements whose index passes the test.
    pub fn with(self, value: f64, at: impl Fn(usize) -> bool + Send + Sync + 'static) -> Self {
        Self::each(move |index, rng| if at(index) { value } else { self.element(index, rng) })
    }

    fn element(&self, index: usize, rng: &mut Rng) -> f64 {
        match self {
            Self::Typical | Self::Blocks(_) | Self::Words(_) => rng.bell(),
            Self::Each(element) => element(index, rng),
        }
    }

    pub fn bytes(&self, info: &TensorInfo, rng: &mut Rng) -> vkgraph::Result<Vec<u8>> {
        let (dtype, indices) = (info.dtype, 0..info.shape.elements());
        match self {
            Self::Typical if dtype.is_quantized() => {
                let mut bytes = Vec::with_capacity(info.bytes());
                let blocks = random_blocks(dtype);
                while bytes.len() < info.bytes() {
                    bytes.extend_from_slice(&blocks[rng.below(blocks.len())]);
                }
                Ok(bytes)
            }
            // Large tensors repeat a prime number of values, which is quicker than drawing all.
            Self::Typical if indices.len() > 4 * PERIOD => {
                let period = self.bytes(&TensorInfo::new("", dtype, [PERIOD]), rng)?;
                let mut bytes = period.repeat(indices.len().div_ceil(PERIOD));
                bytes.truncate(info.bytes());
                Ok(bytes)
            }
            Self::Blocks(edit) => {
                let mut bytes = Self::Typical.bytes(info, rng)?;
                let blocks = bytes.chunks_mut(dtype.block_bytes());
                blocks.enumerate().for_each(|(index, block)| edit(index, block));
                Ok(bytes)
            }
            Self::Words(words) => {
                words.bytes(&TensorInfo::new("", DType::I32, [2 * indices.len()]), rng)
            }
            Self::Typical if dtype == DType::I64 => {
                Self::Words(Box::new(Self::uniform(i32::MIN.into()..i32::MAX.into())))
                    .bytes(info, rng)
            }
            Self::Typical if dtype == DType::U8 => Self::ids(256).bytes(info, rng),
            _ if dtype == DType::U8 => Ok(indices.map(|i| self.element(i, rng) as u8).collect()),
            Self::Typical if dtype == DType::I32 => Self::bell(20.0).bytes(info, rng),
            Self::Typical if dtype == DType::I8 => Self::bell(42.0).bytes(info, rng),
            _ if dtype == DType::I64 => {
                Ok(indices.flat_map(|i| (self.element(i, rng) as i64).to_le_bytes()).collect())
            }
            _ if dtype == DType::Bool => {
                Ok(indices.map(|i| u8::from(self.element(i, rng) > 0.0)).collect())
            }
            _ if dtype == DType::I8 => {
                Ok(indices.map(|i| (self.element(i, rng) as i8).cast_unsigned()).collect())
            }
            _ if dtype == DType::I32 => {
                Ok(indices.flat_map(|i| (self.element(i, rng) as i32).to_le_bytes()).collect())
            }
            _ => dtype.encode(&indices.map(|i| self.element(i, rng) as f32).collect::<Vec<_>>()),
        }
    }
}

/// Blocks of random bits whose values happen to have a size of about 1. They reach codes that no
/// encoder emits, and exist for types that have none.
fn random_blocks(dtype: DType) -> &'static [Vec<u8>] {
    static BLOCKS: [OnceLock<Vec<Vec<u8>>>; DType::ALL.len()] = [const { OnceLock::new() }; _];
    let slot = DType::ALL.iter().take_while(|&&other| other != dtype).count();
    BLOCKS[slot].get_or_init(|| {
        let mut rng = Rng::new(&dtype.to_string());
        let block = || (0..dtype.block_bytes()).map(|_| rng.next() as u8).collect::<Vec<_>>();
        let is_typical = |values: Vec<f32>| {
            let power = values.iter().map(|x| x * x).sum::<f32>() / values.len() as f32;
            // A bias that dwarfed the quants would hide mistakes in them.
            let mean = values.iter().sum::<f32>() / values.len() as f32;
            (0.6..1.5).contains(&power) && mean.abs() < 0.5
        };
        let blocks = std::iter::repeat_with(block);
        blocks.filter(|block| dtype.decode(block).is_ok_and(is_typical)).take(251).collect()
    })
}
