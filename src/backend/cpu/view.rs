//! Reading strided views of any type.

use std::ops::Range;

use half::f16;
use half::slice::HalfFloatSliceExt;

use super::fast::Panel;
use crate::dtype::{DType, Shape, ShortVec, blocks};
use crate::graph::ir::Operand;
use crate::graph::layout::{Layout, Run};

/// Finds the elements of a view in memory. They are numbered in row-major order.
pub(super) struct Strides {
    dtype: DType,
    offset: usize,
    outer: ShortVec<Run, 4>,
    inner: Run,
}

impl Strides {
    pub fn new(operand: &Operand) -> Self {
        let mut outer = operand.layout.runs();
        let inner = outer.pop().unwrap_or(Run { extent: 1, stride: 1 });
        Self { dtype: operand.dtype, offset: operand.layout.offset, outer, inner }
    }

    /// The position in memory of element `index`, and how many elements from it on are evenly
    /// spaced.
    fn locate(&self, index: usize) -> (usize, usize) {
        let (mut rest, within) = (index / self.inner.extent, index % self.inner.extent);
        let mut at = self.offset + within * self.inner.stride;
        for run in self.outer.iter().rev() {
            at += rest % run.extent * run.stride;
            rest /= run.extent;
        }
        (at, self.inner.extent - within)
    }

    /// Cuts `len` elements from `start` on into runs that are evenly spaced in memory. Gives the
    /// position of each run there, and its place among the `len`.
    fn runs(&self, start: usize, len: usize) -> impl Iterator<Item = (usize, Range<usize>)> {
        let mut done = 0;
        std::iter::from_fn(move || {
            let (at, spaced) = (done < len).then(|| self.locate(start + done))?;
            let place = done..len.min(done + spaced);
            done = place.end;
            Some((at, place))
        })
    }

    /// The same for pieces that are unbroken in memory, of which `visit` gets the bytes.
    pub fn pieces(
        &self,
        start: usize,
        len: usize,
        mut visit: impl FnMut(Range<usize>, Range<usize>),
    ) {
        let (stride, size) = (self.inner.stride, self.dtype.block_bytes());
        for (at, place) in self.runs(start, len) {
            if stride == 1 {
                visit(self.dtype.bytes(at)..self.dtype.bytes(at + place.len()), place);
            } else {
                for (i, index) in place.enumerate() {
                    let first = (at + i * stride) * size;
                    visit(first..first + size, index..index + 1);
                }
            }
        }
    }
}

/// An operand with its data. Quantized data must be read in whole blocks.
pub(super) struct View<'a> {
    pub dtype: DType,
    pub shape: &'a Shape,
    layout: &'a Layout,
    strides: Strides,
    bytes: &'a [u8],
}

impl<'a> View<'a> {
    pub fn new(operand: &'a Operand, bytes: &'a [u8]) -> Self {
        let Operand { dtype, layout, .. } = operand;
        Self { dtype: *dtype, shape: &layout.shape, layout, strides: Strides::new(operand), bytes }
    }

    /// Fills `out` with the elements from `start` on.
    pub fn read(&self, start: usize, out: &mut [f32]) {
        // Broadcasts and transposes are common, and a piece for each element is slow.
        match (self.dtype, self.strides.inner.stride) {
            (_, 1) => {}
            (DType::F32, 0) => {
                return self.strides.runs(start, out.len()).for_each(|(at, place)| {
                    out[place].fill(f32::from_le_bytes(self.bytes.as_chunks().0[at]));
                });
            }
            (DType::F32, _) => return self.read_spaced(start, out, f32::from_le_bytes),
            (DType::F16, _) => {
                return self.read_spaced(start, out, |bytes| f16::from_le_bytes(bytes).to_f32());
            }
            _ => {}
        }
        self.strides.pieces(start, out.len(), |bytes, place| {
            decode(self.dtype, &self.bytes[bytes], &mut out[place]);
        });
    }

    fn read_spaced<const SIZE: usize>(
        &self,
        start: usize,
        out: &mut [f32],
        decode: impl Fn([u8; SIZE]) -> f32,
    ) {
        let (elements, stride) = (self.bytes.as_chunks().0, self.strides.inner.stride);
        for (at, place) in self.strides.runs(start, out.len()) {
            let run = out[place].iter_mut().enumerate();
            run.for_each(|(i, x)| *x = decode(elements[at + i * stride]));
        }
    }

    /// Fills `out` with a whole row.
    pub fn read_row(&self, row: usize, out: &mut [f32]) {
        self.read(row * out.len(), out);
    }

    /// Like `read`, but integers and `Bool` become the bits of an `i32`.
    pub fn read_words(&self, start: usize, out: &mut [u32]) {
        match self.dtype {
            DType::I32 => self.read_bytes(start, bytemuck::cast_slice_mut(out)),
            DType::U8 | DType::Bool => self.strides.pieces(start, out.len(), |bytes, place| {
                let most = if self.dtype == DType::Bool { 1 } else { u8::MAX };
                let words = out[place].iter_mut().zip(&self.bytes[bytes]);
                words.for_each(|(word, &byte)| *word = byte.min(most).into());
            }),
            _ => self.read(start, bytemuck::cast_slice_mut(out)),
        }
    }

    /// What `read_words` would give, if memory holds just that.
    pub fn words_in_place(&self, start: usize, len: usize) -> Option<&'a [u32]> {
        let (at, spaced) = self.strides.locate(start);
        let is_plain =
            matches!(self.dtype, DType::F32 | DType::I32) && self.strides.inner.stride == 1;
        let bytes = (is_plain && spaced >= len).then(|| &self.bytes[4 * at..][..4 * len])?;
        bytemuck::try_cast_slice(bytes).ok()
    }

    /// Like `read`, without conversion.
    pub fn read_bytes(&self, start: usize, out: &mut [u8]) {
        let dtype = self.dtype;
        let len = out.len() / dtype.block_bytes() * dtype.block_len();
        self.strides.pieces(start, len, |bytes, place| {
            out[dtype.bytes(place.start)..dtype.bytes(place.end)]
                .copy_from_slice(&self.bytes[bytes]);
        });
    }

    /// Whether each row is unbroken in memory.
    pub fn has_whole_rows(&self) -> bool {
        self.shape.row_len() == 1 || self.layout.strides.last() == Some(&1)
    }

    /// Whole rows where they lie: row `first`, and those that follow it along `axis`.
    pub fn panel(&self, first: usize, axis: usize, rows: usize) -> Panel<'a> {
        let (dtype, row_len) = (self.dtype, self.shape.row_len());
        let bytes = &self.bytes[dtype.bytes(self.strides.locate(first * row_len).0)..];
        Panel { dtype, bytes, stride: dtype.bytes(self.layout.strides[axis]), rows, row_len }
    }

    /// The scratch memory that `float_panel` needs for each row.
    pub fn float_panel_scratch(&self) -> usize {
        if self.dtype.is_float() && self.has_whole_rows() { 0 } else { self.shape.row_len() }
    }

    /// Like `panel`, but rows that are quantized or broken are decoded into `scratch`.
    pub fn float_panel<'b>(
        &'b self,
        first: usize,
        axis: usize,
        rows: usize,
        scratch: &'b mut [f32],
    ) -> Panel<'b> {
        let row_len = self.float_panel_scratch();
        if row_len == 0 {
            return self.panel(first, axis, rows);
        }
        let step: usize = self.shape[axis + 1..self.shape.len() - 1].iter().product();
        for (i, out) in scratch.chunks_mut(row_len).take(rows).enumerate() {
            self.read_row(first + i * step, out);
        }
        let (dtype, bytes) = (DType::F32, bytemuck::cast_slice(scratch));
        Panel { dtype, bytes, stride: dtype.bytes(row_len), rows, row_len }
    }

    /// One element of an `I32` view.
    pub fn int(&self, index: usize) -> i32 {
        i32::from_le_bytes(self.bytes.as_chunks().0[self.strides.locate(index).0])
    }

    /// One element of an `I32` view, if it is in `0..count`.
    pub fn id(&self, index: usize, count: usize) -> Option<usize> {
        usize::try_from(self.int(index)).ok().filter(|&id| id < count)
    }
}

fn decode(dtype: DType, bytes: &[u8], out: &mut [f32]) {
    match (dtype, bytemuck::try_cast_slice::<u8, f16>(bytes)) {
        (DType::F32, _) => bytemuck::cast_slice_mut(out).copy_from_slice(bytes),
        (DType::F16, Ok(halves)) => halves.convert_to_f32_slice(out),
        _ => blocks::decode(dtype, bytes, out),
    }
}
