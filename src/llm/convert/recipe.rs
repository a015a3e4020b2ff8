//! How a GGUF tensor is made from a checkpoint's tensors, a row at a time.

use half::f16;
use rayon::prelude::*;

use crate::files::Safetensors;
use crate::{DType, Error, Result, Shape};

/// How many elements are encoded between two writes.
const BATCH_LEN: usize = 1 << 22;

/// How a tensor differs from its source.
#[derive(Clone, Copy, Debug)]
pub(super) enum Change {
    None,
    /// Gemma's norms store their weights less one.
    AddOne,
    /// The matrix, or each expert's, is stored as (inputs, outputs).
    Transpose,
    /// transformers rotates element `i` of a head with element `i + head_len / 2`. GGUF's `llama`
    /// rotates neighbours, so the rows of each head are reordered to make them that.
    InterleaveHalves {
        head_len: usize,
    },
    /// Each expert's gate and up matrices are stored as one. This takes the first or the second.
    Half(usize),
    /// The same, where that one is stored as (inputs, outputs).
    TransposedHalf(usize),
    /// This many of the first rows are left out.
    SkipRows(usize),
}

impl Change {
    /// The shape that the source of a tensor of this shape has.
    pub(super) fn source_shape(self, shape: &[usize]) -> Shape {
        match (self, shape) {
            (Self::Transpose, &[rows, columns]) => [columns, rows].into(),
            (Self::Transpose, &[experts, rows, columns]) => [experts, columns, rows].into(),
            (Self::TransposedHalf(_), &[experts, rows, columns]) => {
                [experts, columns, 2 * rows].into()
            }
            (Self::Half(_), &[experts, rows, columns]) => [experts, 2 * rows, columns].into(),
            (Self::SkipRows(count), &[rows, columns]) => [count + rows, columns].into(),
            _ => shape.into(),
        }
    }
}

pub(super) enum Source {
    /// Tensors of the checkpoint, one after another. Their shapes have been checked.
    Tensors(Vec<String>, Change),
    /// One of its tensors, and where each row and each column is in that.
    Reordered(String, [Vec<usize>; 2]),
    /// Numbers that come from the settings, or from small tensors that have been read already.
    Values(Vec<f32>),
}

pub(super) struct Recipe {
    pub(super) name: String,
    pub(super) shape: Shape,
    pub(super) source: Source,
}

impl Recipe {
    /// Hands `write` the tensor's bytes as `dtype`, in pieces.
    pub(super) fn encode(
        &self,
        weights: &Safetensors,
        dtype: DType,
        mut write: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        let encode = |name: &str, values: &[f32]| {
            check_range(values, dtype).map_err(|reason| {
                Error::format(weights.path(), format!("tensor {name:?} {reason}"))
            })?;
            dtype.encode(values)
        };
        let (names, change, order) = match &self.source {
            Source::Values(values) => return write(&encode(&self.name, values)?),
            Source::Tensors(names, change) => (&names[..], *change, None),
            Source::Reordered(name, order) => {
                (std::slice::from_ref(name), Change::None, Some(order))
            }
        };
        // A bias goes with its matrix's rows, so a vector is taken as a column.
        let row_len = if self.shape.len() == 1 { 1 } else { self.shape.row_len() };
        let rows = self.shape.elements() / row_len / names.len();
        let matrix_rows = self.shape.iter().rev().nth(1).copied().unwrap_or(1);
        let batch_rows = BATCH_LEN.div_ceil(row_len);

        for name in names {
            let (info, data) = (weights.info(name)?, weights.data(name)?);
            let source = Rows { dtype: info.dtype, data, change, matrix_rows, row_len };
            let encode_row = |index: usize| {
                let values = match order {
                    None => source.read(index)?,
                    Some([rows, columns]) => {
                        let row = source.read(rows[index])?;
                        columns.iter().map(|&column| row[column]).collect()
                    }
                };
                encode(name, &values)
            };
            for first in (0..rows).step_by(batch_rows) {
                let batch = (first..rows.min(first + batch_rows)).into_par_iter().map(encode_row);
                write(&batch.collect::<Result<Vec<_>>>()?.concat())?;
            }
        }
        Ok(())
    }
}

/// A tensor of the checkpoint, seen through a change.
struct Rows<'a> {
    dtype: DType,
    data: &'a [u8],
    change: Change,
    /// The extents of one matrix after the change.
    matrix_rows: usize,
    row_len: usize,
}

impl Rows<'_> {
    fn read(&self, index: usize) -> Result<Vec<f32>> {
        let (matrix, row) = (index / self.matrix_rows, index % self.matrix_rows);
        let stored_index = match self.change {
            Change::None | Change::AddOne => index,
            Change::InterleaveHalves { head_len } => {
                let within = index % head_len;
                index - within + within / 2 + within % 2 * (head_len / 2)
            }
            Change::SkipRows(count) => count + index,
            Change::Half(half) => (2 * matrix + half) * self.matrix_rows + row,
            Change::Transpose => return self.column(matrix, row, self.matrix_rows),
            Change::TransposedHalf(half) => {
                return self.column(matrix, half * self.matrix_rows + row, 2 * self.matrix_rows);
            }
        };
        let size = self.dtype.bytes(self.row_len);
        let mut row = self.dtype.decode(&self.data[stored_index * size..][..size])?;
        if let Change::AddOne = self.change {
            row.iter_mut().for_each(|value| *value += 1.0);
        }
        Ok(row)
    }

    /// A column of one of the stored matrices, each of which has `columns`.
    fn column(&self, matrix: usize, column: usize, columns: usize) -> Result<Vec<f32>> {
        let elements = self.data.chunks_exact(self.dtype.block_bytes());
        let first = matrix * self.row_len * columns + column;
        let column = elements.skip(first).step_by(columns).take(self.row_len);
        self.dtype.decode(&column.collect::<Vec<_>>().concat())
    }
}

/// Quantized types keep their scales in f16, and are held to its range too.
fn check_range(values: &[f32], dtype: DType) -> Result<(), String> {
    let limit = if matches!(dtype, DType::F32 | DType::BF16) { f32::MAX } else { f16::MAX.into() };
    match values.iter().find(|value| value.is_nan() || value.abs() > limit) {
        None => Ok(()),
        Some(value) if value.is_finite() => {
            Err(format!("holds {value:e}, which is too large for {dtype}; convert to BF16"))
        }
        Some(value) => Err(format!("holds {value}, so the checkpoint is damaged")),
    }
}
