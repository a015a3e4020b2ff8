//! Joining tensors along an axis, and words into `I64`.

use rayon::slice::ParallelSliceMut;

use super::call::Call;
use super::parallel;
use super::view::View;
use crate::dtype::Shape;
use crate::error::Result;

pub(super) fn concat(call: &Call<'_>, axis: usize, out: &mut [u8]) -> Result<()> {
    let view = |operand| View::new(operand, call.bytes(operand));
    let parts: Vec<View<'_>> = call.node.inputs.iter().map(|(_, part)| view(part)).collect();
    let output = call.node.output();
    let slab_len = |shape: &Shape| shape[axis..].iter().product::<usize>();
    let joined_len = slab_len(&output.shape);
    let slabs = out.par_chunks_mut(output.dtype.bytes(joined_len));
    parallel::for_each(slabs, joined_len, 0, |slab, mut out, _: &mut [u8]| {
        for part in &parts {
            let len = slab_len(part.shape);
            let (head, tail) = out.split_at_mut(output.dtype.bytes(len));
            part.read_bytes(slab * len, head);
            out = tail;
        }
        Ok(())
    })
}

pub(super) fn join_words(low: &View<'_>, high: &View<'_>, out: &mut [[i32; 2]]) -> Result<()> {
    out.iter_mut().enumerate().for_each(|(i, words)| *words = [low.int(i), high.int(i)]);
    Ok(())
}
