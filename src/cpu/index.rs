//! Reading by index, and writing state.

use rayon::slice::ParallelSliceMut;

use super::view::{Strides, View};
use super::{Call, parallel};
use crate::error::Result;
use crate::graph::ir::{Operand, Role};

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

pub(super) fn segment_sum(call: &Call<'_>, out: &mut [f32]) -> Result<()> {
    let [x, ids, order] = [Role::X, Role::Ids, Role::Order].map(|role| call.view(role));
    let (count, rows) = (ids.shape[1], call.node.output().shape[1]);
    let len: usize = x.shape[2..].iter().product();
    let batches = out.par_chunks_mut(rows * len);
    parallel::for_each(batches, count * len, len, |batch, out, entry: &mut [f32]| {
        out.fill(0.0);
        for i in batch * count..(batch + 1) * count {
            if let (Some(row), Some(source)) = (ids.id(i, rows), order.id(i, count)) {
                x.read_row(batch * count + source, entry);
                out[row * len..].iter_mut().zip(&*entry).for_each(|(sum, x)| *sum += x);
            }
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
