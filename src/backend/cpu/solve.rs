//! Forward substitution, with sums in `f64`.

use rayon::slice::ParallelSliceMut;

use super::memory::zeroed;
use super::parallel;
use super::view::View;
use crate::error::Result;

pub(super) fn solve_tri(matrices: &View<'_>, rhs: &View<'_>, out: &mut [f32]) -> Result<()> {
    let [rows, columns] = rhs.shape.last_axes();
    let (len, cost) = (rows * columns, rows * rows * columns);
    parallel::for_each(out.par_chunks_mut(len), cost, len, |system, out, solved: &mut [f64]| {
        let mut factors = zeroed(rows)?;
        rhs.read(system * len, out);
        for (row, out) in out.chunks_mut(columns).enumerate() {
            matrices.read_row(system * rows + row, &mut factors);
            for (column, out) in out.iter_mut().enumerate() {
                let known = (0..row).map(|j| f64::from(factors[j]) * solved[j * columns + column]);
                let unknown = (f64::from(*out) - known.sum::<f64>()) / f64::from(factors[row]);
                (solved[row * columns + column], *out) = (unknown, unknown as f32);
            }
        }
        Ok(())
    })
}
