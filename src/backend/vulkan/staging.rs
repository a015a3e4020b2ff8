//! Moves tensors to and from the device through a little staging memory, changing their layout on
//! the way. Each transfer follows all earlier work on the queue, and is done on return.

use std::sync::Arc;
use std::time::Instant;

use rayon::prelude::*;

use super::choice::Usage;
use super::commands::{BarrierScope, Commands};
use super::context::Context;
use super::memory::{Mapped, Region};
use crate::dtype::{DType, blocks, planar};
use crate::error::Result;

/// Pinning host memory is slow, so the ring is small. In tests, small tensors wrap around it.
const SLOT_BYTES: usize = if cfg!(test) { 64 << 10 } else { 16 << 20 };
const SLOTS: usize = 3;

pub(super) struct Upload<'a> {
    pub dtype: DType,
    pub row_len: usize,
    /// In GGUF's layout.
    pub bytes: &'a [u8],
    pub to: &'a Region,
}

/// The sizes, in GGUF and on the device, of the smallest part of a tensor that can be moved alone.
fn unit(dtype: DType, row_len: usize) -> (usize, usize) {
    if dtype.is_quantized() {
        (dtype.bytes(row_len), planar::row_bytes(dtype, row_len))
    } else {
        (16, 16)
    }
}

/// The part of an upload that goes through one slot.
struct Chunk<'a> {
    upload: &'a Upload<'a>,
    bytes: &'a [u8],
    /// From the start of the tensor on the device.
    offset: u64,
    device_bytes: usize,
}

/// Groups uploads into batches that each fill a slot. A row that is larger than a slot gets a larger slot.
fn batches<'a>(uploads: &'a [Upload<'a>]) -> Vec<Vec<Chunk<'a>>> {
    let (mut batches, mut room) = (Vec::<Vec<Chunk>>::new(), 0);
    for upload in uploads {
        let (from, to) = unit(upload.dtype, upload.row_len);
        let (mut rest, mut offset) = (upload.bytes, 0);
        while !rest.is_empty() {
            if room < to {
                batches.push(Vec::new());
                room = SLOT_BYTES.max(to);
            }
            let units = rest.len().div_ceil(from).min(room / to);
            let (bytes, device_bytes) = (&rest[..rest.len().min(units * from)], units * to);
            let last = batches.len() - 1;
            batches[last].push(Chunk { upload, bytes, offset, device_bytes });
            (rest, offset) = (&rest[bytes.len()..], offset + device_bytes as u64);
            room -= device_bytes;
        }
    }
    batches
}

/// What an upload's bytes are.
pub(super) enum Source<'a> {
    /// They are uploaded once. The function is told of each part that is no longer needed.
    Weights(&'a dyn Fn(&[u8])),
    /// More may follow, so staging memory of the full size is kept here, as it is slow to allocate.
    State(&'a mut Vec<Mapped>),
}

/// Tells whether any weight has [large scales](blocks::has_large_scales).
pub(super) fn upload(
    context: &Arc<Context>,
    uploads: &[Upload],
    mut source: Source,
) -> Result<bool> {
    let batches = batches(uploads);
    let len = |batch: &Vec<Chunk>| batch.iter().map(|chunk| chunk.device_bytes as u64).sum::<u64>();
    let Some(slot_bytes) = batches.iter().map(len).max() else { return Ok(false) };
    let allocate = |count: usize, bytes| -> Result<Vec<_>> {
        (0..count).map(|_| Mapped::new(context, bytes, Usage::Host)).collect()
    };
    let (mut own, mut release) = (Vec::new(), None);
    let ring = match &mut source {
        Source::State(kept) if batches.len() >= SLOTS && slot_bytes <= SLOT_BYTES as u64 => {
            if kept.is_empty() {
                **kept = allocate(SLOTS, SLOT_BYTES as u64)?;
            }
            kept
        }
        source => {
            release = if let Source::Weights(release) = source { Some(*release) } else { None };
            own.extend(allocate(SLOTS.min(batches.len()), slot_bytes)?);
            &mut own
        }
    };
    let mut commands = Commands::new(context, ring.len())?;
    let mut has_large_scales = false;
    for (slot, batch) in (0..ring.len()).cycle().zip(&batches) {
        commands.wait(slot, Instant::now())?;
        ring[slot].write(0..len(batch), |staging| pack(batch, staging))?;
        commands.record(slot, "an upload".to_owned(), |recorder| {
            recorder.barrier(BarrierScope::device(), BarrierScope::COPIES);
            let mut start = 0;
            for Chunk { upload: Upload { to, .. }, offset, device_bytes, .. } in batch {
                let bytes = *device_bytes as u64;
                recorder.copy(&ring[slot].buffer, start, &to.buffer, to.offset + offset, bytes);
                start += bytes;
            }
        })?;
        commands.submit(slot)?;
        let Some(release) = release else { continue };
        has_large_scales |=
            batch.par_iter().any(|it| blocks::has_large_scales(it.upload.dtype, it.bytes));
        batch.iter().for_each(|chunk| release(chunk.bytes));
    }
    // Reading a mapped page maps its neighbours too, and some of those were released before.
    if let Some(release) = release {
        uploads.iter().for_each(|upload| release(upload.bytes));
    }
    commands.wait_for_all().map(|_| has_large_scales)
}

fn pack(batch: &[Chunk], mut staging: &mut [u8]) {
    let mut tasks = Vec::with_capacity(batch.len());
    for chunk in batch {
        let part;
        (part, staging) = staging.split_at_mut(chunk.device_bytes);
        tasks.push((chunk, part));
    }
    tasks.into_par_iter().for_each(|(chunk, part)| {
        // The padding after a tensor is read by kernels that load 16 bytes at a time.
        part[chunk.device_bytes - 16..].fill(0);
        planar::pack(chunk.upload.dtype, chunk.upload.row_len, chunk.bytes, part);
    });
}

pub(super) fn download(
    context: &Arc<Context>,
    dtype: DType,
    row_len: usize,
    from: &Region,
    bytes: &mut [u8],
) -> Result<()> {
    let (in_gguf, on_device) = unit(dtype, row_len);
    let units = (SLOT_BYTES / on_device).min(bytes.len().div_ceil(in_gguf)).max(1);
    let slot_bytes = (units * on_device) as u64;
    let staging = Mapped::new(context, slot_bytes, Usage::Host)?;
    let mut commands = Commands::new(context, 1)?;
    for (index, part) in (0..).zip(bytes.chunks_mut(units * in_gguf)) {
        let len = (part.len().div_ceil(in_gguf) * on_device) as u64;
        commands.record(0, "a download".to_owned(), |recorder| {
            recorder.barrier(BarrierScope::device(), BarrierScope::COPIES);
            recorder.copy(&from.buffer, from.offset + index * slot_bytes, &staging.buffer, 0, len);
            recorder.barrier(BarrierScope::COPIES, BarrierScope::HOST);
        })?;
        commands.submit(0)?;
        commands.wait_for_all()?;
        planar::unpack(dtype, row_len, staging.read(0..len)?, part);
    }
    Ok(())
}
