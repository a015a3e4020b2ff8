//! Reading by index, and writing state.

use rayon::slice::ParallelSliceMut;

use super::call::Call;
use super::memory::zeroed;
use super::parallel;
use super::view::{Strides, View};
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
    parallel::for_each(batches, count * len, len, |batch, out, sums: &mut [f64]| {
        out.fill(0.0);
        sums.fill(0.0);
        let (mut entry, end) = (zeroed(len)?, (batch + 1) * count);
        for i in batch * count..end {
            let Some(row) = ids.id(i, rows) else { continue };
            if let Some(source) = order.id(i, count) {
                x.read_row(batch * count + source, &mut entry);
                sums.iter_mut().zip(&entry).for_each(|(sum, &x)| *sum += f64::from(x));
            }
            if i + 1 == end || ids.id(i + 1, rows) != Some(row) {
                let outputs = out[row * len..].iter_mut().zip(&mut *sums);
                outputs.for_each(|(out, sum)| *out = std::mem::take(sum) as f32);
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
