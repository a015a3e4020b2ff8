//! Reading and writing buffers.

use std::fmt;
use std::ops::Range;

use super::buffer::{Buffer, Placed};
use super::device::Device;
use crate::backend::vulkan::{Mover, STAGING_BYTES};
use crate::dtype::{TensorInfo, blocks, planar};
use crate::error::{Error, Result};

/// Reads and writes of [`Buffer`]s, which take effect in the order of the calls.
///
/// Writes return without waiting, and are sent to the device together. So a program sees them only
/// after [`submit`](Self::submit), [`wait`](Self::wait) or a read. It keeps 16 MiB of the
/// host's memory.
///
/// Every call fails with [`Error::Invalid`] for a range outside its buffer or a buffer of another
/// device, and may fail with [`Error::DeviceLost`].
pub struct Transfers {
    device: Device,
    mover: Mover,
}

impl Device {
    /// A queue of transfers.
    ///
    /// # Errors
    /// [`Error::OutOfMemory`], and [`Error::Unsupported`] unless this is a single Vulkan device.
    pub fn transfers(&self) -> Result<Transfers> {
        let mover = Mover::new(&self.as_gpu("use buffers")?.context)?;
        Ok(Transfers { device: self.clone(), mover })
    }
}

impl Transfers {
    /// Writes bytes from `offset` on.
    pub fn write(&mut self, to: &Buffer, offset: u64, bytes: &[u8]) -> Result<()> {
        self.check(to, offset, bytes.len() as u64)?;
        for (offset, part) in (offset..).step_by(STAGING_BYTES).zip(bytes.chunks(STAGING_BYTES)) {
            self.mover
                .write(&to.region, offset, part.len() as u64, |to| to.copy_from_slice(part))?;
        }
        Ok(())
    }

    /// Reads bytes from `offset` on, after all earlier transfers and runs.
    pub fn read(&mut self, from: &Buffer, offset: u64, bytes: &mut [u8]) -> Result<()> {
        self.check(from, offset, bytes.len() as u64)?;
        for (offset, part) in (offset..).step_by(STAGING_BYTES).zip(bytes.chunks_mut(STAGING_BYTES))
        {
            self.mover
                .read(&from.region, offset, part.len() as u64, |from| part.copy_from_slice(from))?;
        }
        Ok(())
    }

    /// Gives each byte of a range one value.
    pub fn fill(&mut self, to: &Buffer, range: Range<u64>, byte: u8) -> Result<()> {
        let Range { start, end } = range;
        self.check(to, start, end.wrapping_sub(start))?;
        // A device fills whole words.
        let first = start.next_multiple_of(4).min(end);
        let last = first + (end - first) / 4 * 4;
        self.write(to, start, &[byte; 3][..(first - start) as usize])?;
        self.mover.fill(&to.region, first, last - first, byte)?;
        self.write(to, last, &[byte; 3][..(end - last) as usize])
    }

    /// Copies a range to `offset` in a buffer, where it must not overlap itself.
    pub fn copy(
        &mut self,
        from: &Buffer,
        range: Range<u64>,
        to: &Buffer,
        offset: u64,
    ) -> Result<()> {
        let bytes = range.end.wrapping_sub(range.start);
        self.check(from, range.start, bytes)?;
        self.check(to, offset, bytes)?;
        if from == to && range.start.abs_diff(offset) < bytes {
            return Err(Error::Invalid(format!(
                "the bytes {range:?} overlap their copy at {offset}"
            )));
        }
        self.mover.copy((&from.region, range.start), (&to.region, offset), bytes)
    }

    /// Writes a tensor of any type from bytes that are laid out as in GGUF. A quantized one gets
    /// the device's own layout, which takes its [`extent`](Buffer::extent).
    pub fn write_tensor(
        &mut self,
        to: &Buffer,
        offset: u64,
        info: TensorInfo,
        bytes: &[u8],
    ) -> Result<Placed> {
        self.check(to, offset, 0)?;
        let mut placed = to.place_any(offset, info)?;
        let TensorInfo { dtype, ref shape, .. } = placed.info;
        if bytes.len() != placed.info.bytes() {
            return Err(Error::Invalid(format!("{} is not {} bytes", placed.info, bytes.len())));
        }
        let (len, pitch) = (shape.row_len(), planar::row_bytes(dtype, shape.row_len()).max(1));
        let (row_bytes, rows) = (dtype.bytes(len).max(1), (STAGING_BYTES / pitch).max(1));
        for (offset, part) in (offset..).step_by(rows * pitch).zip(bytes.chunks(rows * row_bytes)) {
            let size = (part.len() / row_bytes * pitch) as u64;
            self.mover.write(&to.region, offset, size, |to| planar::pack(dtype, len, part, to))?;
        }
        placed.has_large_scales = blocks::has_large_scales(dtype, bytes);
        Ok(placed)
    }

    /// Reads a tensor as GGUF lays it out, from the byte `start` of that layout on.
    pub fn read_tensor(&mut self, from: &Placed, start: usize, mut bytes: &mut [u8]) -> Result<()> {
        let Placed { info: info @ TensorInfo { dtype, shape, .. }, buffer, offset, .. } = from;
        self.check(buffer, *offset, 0)?;
        let (mut at, end) = (start, start.saturating_add(bytes.len()));
        if end > info.bytes() {
            return Err(Error::Invalid(format!("the bytes {start}..{end} are outside {info}")));
        }
        let len = shape.row_len();
        let (row_bytes, pitch) = (dtype.bytes(len), planar::row_bytes(*dtype, len));
        while at < end {
            let first = at / row_bytes;
            let count = (end.div_ceil(row_bytes) - first).min((STAGING_BYTES / pitch).max(1));
            let mut rows = vec![0; count * row_bytes];
            let (offset, size) = (offset + (first * pitch) as u64, (count * pitch) as u64);
            self.mover.read(&buffer.region, offset, size, |from| {
                planar::unpack(*dtype, len, from, &mut rows)
            })?;
            let part = &rows[at % row_bytes..rows.len().min(end - first * row_bytes)];
            bytes[..part.len()].copy_from_slice(part);
            (at, bytes) = (at + part.len(), &mut bytes[part.len()..]);
        }
        Ok(())
    }

    /// Sends the transfers so far to the device, ahead of any later run.
    pub fn submit(&mut self) -> Result<()> {
        self.mover.submit()
    }

    /// Waits for the transfers so far, which then no longer keep their buffers alive.
    pub fn wait(&mut self) -> Result<()> {
        self.mover.wait()
    }

    fn check(&self, buffer: &Buffer, offset: u64, bytes: u64) -> Result<()> {
        self.device.check_owns(&buffer.device, format_args!("the buffer"))?;
        let (end, size) = (offset.saturating_add(bytes), buffer.bytes());
        let outside = || format!("the bytes {offset}..{end} are outside a buffer of {size}");
        (end <= size).then_some(()).ok_or_else(|| Error::Invalid(outside()))
    }
}

impl Drop for Transfers {
    fn drop(&mut self) {
        // Writes that were never submitted still take effect. Only a lost device can fail that.
        self.mover.submit().ok();
    }
}

impl fmt::Debug for Transfers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transfers").field("device", &self.device).finish_non_exhaustive()
    }
}
