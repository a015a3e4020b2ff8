//! Reading by index, and writing state.

use rayon::slice::ParallelSliceMut;

use super::parallel;
use super::view::{Strides, View};
use crate::error::Result;
use crate::graph::ir::Operand;

pub(super) fn gather(table: &View<'_>, ids: &View<'_>, out: &mut [u32]) -> Result<()> {
    let (entries, per_batch) = (table.shape[1], ids.shape[1]);
    let entry_len: usize = table.shape[2..].iter().product();
    parallel::for_each(out.par_chunks_mut(entry_len), entry_len, 0, |i, out, _: &mut [u8]| {
        match ids.id(i, entries) {
            Some(id) => table.read_words((i / per_batch * entries + id) * entry_len, out),
            None => out.fill(0),
        }
        Ok(())
    })
}

/// Copies `values`, already in the state's type, to a view of `state` or to its entries `rows`.
pub(super) fn write(values: &[u8], rows: Option<View<'_>>, view: &Operand, state: &mut [u8]) {
    let (dtype, strides) = (view.dtype, Strides::new(view));
    let mut copy = |values: &[u8], start: usize, len: usize| {
        strides.pieces(start, len, |bytes, place| {
            state[bytes].copy_from_slice(&values[dtype.bytes(place.start)..dtype.bytes(place.end)]);
        });
    };
    let Some(rows) = rows else { return copy(values, 0, view.shape().elements()) };
    let (entries, entry_len) = (view.shape()[0], view.shape()[1..].iter().product());
    for (i, entry) in values.chunks(dtype.bytes(entry_len)).enumerate() {
        if let Some(id) = rows.id(i, entries) {
            copy(entry, id * entry_len, entry_len);
        }
    }
}
