//! The few operations on vectors that the kernels need, and their portable form.

use std::array::from_fn;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

/// An instruction set's 256-bit vectors. Holding a value of it proves that the processor has it.
pub(super) trait Simd: Copy {
    /// 8 of `f32`.
    type Floats: Copy;
    /// 32 of 8 bits.
    type Bytes: Copy;

    /// Hints that the memory `ahead` bytes after the start of `bytes` will be read, if it exists.
    fn prefetch(self, bytes: &[u8], ahead: usize);

    fn splat(self, value: f32) -> Self::Floats;
    fn splat_f16(self, bits: [u8; 2]) -> Self::Floats;
    /// The first four lanes of `low` and the last four of `high`.
    fn halves(self, low: Self::Floats, high: Self::Floats) -> Self::Floats;
    fn load_f32(self, bytes: &[u8; 32]) -> Self::Floats;
    fn load_f16(self, bytes: &[u8; 16]) -> Self::Floats;
    fn load_bf16(self, bytes: &[u8; 16]) -> Self::Floats;
    fn load_i8(self, bytes: [u8; 8]) -> Self::Floats;
    fn lanes(self, x: Self::Floats) -> [f32; 8];
    fn add(self, x: Self::Floats, y: Self::Floats) -> Self::Floats;
    fn mul(self, x: Self::Floats, y: Self::Floats) -> Self::Floats;
    /// `x * y + z`
    fn mul_add(self, x: Self::Floats, y: Self::Floats, z: Self::Floats) -> Self::Floats;
    fn sum(self, x: Self::Floats) -> f32;

    fn load_bytes(self, bytes: &[u8; 32]) -> Self::Bytes;
    /// The low halves of the bytes, then the high ones.
    fn load_nibbles(self, bytes: &[u8; 16]) -> Self::Bytes;
    /// One bit in each byte, the lowest first.
    fn load_bits(self, bytes: [u8; 4]) -> Self::Bytes;
    /// `x >> shift & mask`, where the mask lies within what is left of the byte.
    fn field(self, x: Self::Bytes, shift: usize, mask: u8) -> Self::Bytes;
    /// `low | high << 4`, where both are below 16.
    fn join(self, low: Self::Bytes, high: Self::Bytes) -> Self::Bytes;
    /// Each byte is below 16.
    fn look_up(self, table: [u8; 16], x: Self::Bytes) -> Self::Bytes;
    /// Lane `i` sums the products of bytes `4i..4i + 4`. Both are signed, and `y` is never -128.
    fn dot(self, x: Self::Bytes, y: Self::Bytes) -> Self::Floats;
    /// The same where no `x` is negative, which is faster.
    fn dot_unsigned(self, x: Self::Bytes, y: Self::Bytes) -> Self::Floats;

    #[inline(always)]
    fn load(self, values: &[f32; 8]) -> Self::Floats {
        self.load_f32(bytemuck::cast_ref(values))
    }
}

/// The most lanes of a [`Wide::Vector`].
pub(super) const MAX_LANES: usize = 16;

/// An instruction set's widest vectors, in which each lane of 32 bits belongs to a row of a matrix.
pub(super) trait Wide: Copy {
    type Simd: Simd;
    /// An `f32` or four bytes in each lane.
    type Vector: Copy;

    const LANES: usize;

    fn simd(self) -> Self::Simd;
    /// Vector `i` has word `i` of each of the first `LANES` rows.
    fn transpose(self, rows: &[<Self::Simd as Simd>::Bytes; MAX_LANES]) -> [Self::Vector; 8];
    fn fill(self, value: f32) -> Self::Vector;
    fn times(self, x: Self::Vector, y: Self::Vector) -> Self::Vector;
    /// `x * y + z`
    fn times_plus(self, x: Self::Vector, y: Self::Vector, z: Self::Vector) -> Self::Vector;
    /// The first `LANES` are the vector's.
    fn floats(self, x: Self::Vector) -> [f32; MAX_LANES];
    /// For each lane, the dot product of its bytes in all `words` with the signed bytes `y`, which
    /// are never -128. The former have `bits` bits, and a sign only if those are 8.
    fn dots(self, bits: u32, words: &[Self::Vector], y: &[[u8; 4]]) -> Self::Vector;
}

/// Plain arrays, which the compiler vectorizes with whatever the target has.
#[derive(Clone, Copy)]
pub(super) struct Portable;

/// Implements methods of [`Simd`], all inlined.
macro_rules! inlined {
    ($(fn $name:ident $parameters:tt $(-> $result:ty)? $body:block)*) => {
        $(#[inline(always)] fn $name $parameters $(-> $result)? $body)*
    };
}

impl Simd for Portable {
    type Floats = [f32; 8];
    type Bytes = [u8; 32];

    inlined! {
        fn prefetch(self, _: &[u8], _: usize) {}
        fn splat(self, value: f32) -> [f32; 8] { [value; 8] }
        fn splat_f16(self, bits: [u8; 2]) -> [f32; 8] { [f16::from_le_bytes(bits).to_f32(); 8] }
        fn halves(self, low: [f32; 8], high: [f32; 8]) -> [f32; 8] {
            from_fn(|i| if i < 4 { low[i] } else { high[i] })
        }
        fn load_f32(self, bytes: &[u8; 32]) -> [f32; 8] { bytemuck::cast(*bytes) }
        fn load_f16(self, bytes: &[u8; 16]) -> [f32; 8] {
            let mut values = [0.0; 8];
            bytemuck::cast::<_, [f16; 8]>(*bytes).convert_to_f32_slice(&mut values);
            values
        }
        fn load_bf16(self, bytes: &[u8; 16]) -> [f32; 8] {
            bytemuck::cast::<_, [bf16; 8]>(*bytes).map(bf16::to_f32)
        }
        fn load_i8(self, bytes: [u8; 8]) -> [f32; 8] { from_fn(|i| bytes[i].cast_signed().into()) }
        fn lanes(self, x: [f32; 8]) -> [f32; 8] { x }
        fn add(self, x: [f32; 8], y: [f32; 8]) -> [f32; 8] { from_fn(|i| x[i] + y[i]) }
        fn mul(self, x: [f32; 8], y: [f32; 8]) -> [f32; 8] { from_fn(|i| x[i] * y[i]) }
        fn mul_add(self, x: [f32; 8], y: [f32; 8], z: [f32; 8]) -> [f32; 8] {
            from_fn(|i| x[i] * y[i] + z[i])
        }
        fn sum(self, x: [f32; 8]) -> f32 {
            ((x[0] + x[4]) + (x[2] + x[6])) + ((x[1] + x[5]) + (x[3] + x[7]))
        }

        fn load_bytes(self, bytes: &[u8; 32]) -> [u8; 32] { *bytes }
        fn load_nibbles(self, bytes: &[u8; 16]) -> [u8; 32] {
            bytemuck::cast([bytes.map(|byte| byte & 15), bytes.map(|byte| byte >> 4)])
        }
        fn load_bits(self, bytes: [u8; 4]) -> [u8; 32] { from_fn(|i| bytes[i / 8] >> (i % 8) & 1) }
        fn field(self, x: [u8; 32], shift: usize, mask: u8) -> [u8; 32] {
            from_fn(|i| x[i] >> shift & mask)
        }
        fn join(self, low: [u8; 32], high: [u8; 32]) -> [u8; 32] {
            from_fn(|i| low[i] | high[i] << 4)
        }
        fn look_up(self, table: [u8; 16], x: [u8; 32]) -> [u8; 32] {
            x.map(|byte| table[usize::from(byte & 15)])
        }
        fn dot(self, x: [u8; 32], y: [u8; 32]) -> [f32; 8] {
            let times = |i: usize| i16::from(x[i].cast_signed()) * i16::from(y[i].cast_signed());
            let pairs: [i16; 16] = from_fn(|i| times(2 * i) + times(2 * i + 1));
            from_fn(|i| (i32::from(pairs[2 * i]) + i32::from(pairs[2 * i + 1])) as f32)
        }
        fn dot_unsigned(self, x: [u8; 32], y: [u8; 32]) -> [f32; 8] { self.dot(x, y) }
    }
}

impl Wide for Portable {
    type Simd = Self;
    type Vector = [f32; 8];

    const LANES: usize = 8;

    inlined! {
        fn simd(self) -> Self { self }
        fn transpose(self, rows: &[[u8; 32]; MAX_LANES]) -> [[f32; 8]; 8] {
            from_fn(|i| from_fn(|row| f32::from_le_bytes(rows[row].as_chunks().0[i])))
        }
        fn fill(self, value: f32) -> [f32; 8] { self.splat(value) }
        fn times(self, x: [f32; 8], y: [f32; 8]) -> [f32; 8] { self.mul(x, y) }
        fn times_plus(self, x: [f32; 8], y: [f32; 8], z: [f32; 8]) -> [f32; 8] {
            self.mul_add(x, y, z)
        }
        fn floats(self, x: [f32; 8]) -> [f32; MAX_LANES] { bytemuck::cast([x; 2]) }
    }

    #[inline(always)]
    fn dots(self, _: u32, words: &[[f32; 8]], y: &[[u8; 4]]) -> [f32; 8] {
        let dot = |(&x, &y)| self.dot(bytemuck::cast(x), bytemuck::cast([y; 8]));
        words.iter().zip(y).map(dot).fold([0.0; 8], |sum, dot| self.add(sum, dot))
    }
}

/// Work that is compiled once for each instruction set.
pub(super) trait Job {
    /// It and all that it calls must be `#[inline(always)]`, to take on the caller's instructions.
    fn run<W: Wide>(self, wide: W);
}
