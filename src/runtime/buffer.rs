//! Device memory that the caller divides into tensors.

use std::fmt;
use std::ptr::NonNull;
use std::sync::Arc;

use super::catalog::Catalog;
use super::device::Device;
use super::state::State;
use super::vulkan::GpuState;
use super::weights::Weights;
use crate::backend::memory_budget::size;
use crate::backend::vulkan::{ALIGNMENT, Region, Tensors};
use crate::dtype::{TensorInfo, check_storable, planar};
use crate::error::{Error, Result};

/// Bytes on a Vulkan device, which [`Transfers`](super::Transfers) read and write. Clones refer to
/// the same ones, and they are freed with the last clone, tensor or program that has them.
#[derive(Clone)]
pub struct Buffer {
    pub(super) device: Device,
    pub(super) region: Region,
    bytes: u64,
}

/// A tensor in a [`Buffer`]. Several may overlap, unless a graph writes one and also has another.
/// A program that was compiled for one suits any that is equal to it.
#[derive(Clone, Debug, PartialEq)]
pub struct Placed {
    pub(super) info: TensorInfo,
    pub(super) buffer: Buffer,
    pub(super) offset: u64,
    pub(super) has_large_scales: bool,
}

impl Device {
    /// Allocates a buffer, with undefined contents.
    ///
    /// # Errors
    /// [`Error::OutOfMemory`], and [`Error::Unsupported`] for more than
    /// [`max_buffer_bytes`](crate::Limits::max_buffer_bytes) or unless this is a single Vulkan
    /// device.
    pub fn buffer(&self, bytes: u64) -> Result<Buffer> {
        let context = &self.as_gpu("allocate buffers")?.context;
        let region = Region::new(context, "a buffer", self.padded(bytes)?, self.limits())?;
        Ok(Buffer { device: self.clone(), region, bytes })
    }

    /// Allocates a buffer in the host's memory, and gives its first byte. Copies between it and
    /// another buffer need no staging, so they are faster than reads and writes.
    ///
    /// The pointer is valid as long as the buffer is. Use it only while no copy of the same bytes
    /// is under way: see [`Transfers::wait`](super::Transfers::wait).
    ///
    /// # Errors
    /// Those of [`buffer`](Self::buffer), and [`Error::Unsupported`] if the device cannot reach
    /// memory that the host caches.
    pub fn host_buffer(&self, bytes: u64) -> Result<(Buffer, NonNull<u8>)> {
        let context = &self.as_gpu("allocate buffers")?.context;
        let (region, start) = Region::on_host(context, self.padded(bytes)?, self.limits())?;
        Ok((Buffer { device: self.clone(), region, bytes }, start))
    }

    /// What is allocated for a buffer of this size.
    fn padded(&self, bytes: u64) -> Result<u64> {
        let most = self.limits().max_buffer_bytes;
        if bytes > most {
            let (bytes, most) = (size(bytes), size(most));
            return Err(Error::Unsupported(format!("a buffer holds at most {most}, not {bytes}")));
        }
        Ok(bytes.max(1).next_multiple_of(ALIGNMENT))
    }

    /// [`Weights`] that graphs read where they lie. They may be changed between runs.
    ///
    /// # Errors
    /// [`Error::Invalid`] if a name repeats, or a tensor is on another device.
    pub fn placed_weights(&self, tensors: &[Placed]) -> Result<Weights> {
        let (catalog, tensors) = self.collect("weight", tensors)?;
        Ok(Weights::new(self, catalog, Arc::new(tensors)))
    }

    fn collect(&self, noun: &'static str, placed: &[Placed]) -> Result<(Catalog, Tensors)> {
        let catalog = Catalog::new(noun, placed.iter().map(|it| it.info.clone()).collect())?;
        let mut tensors =
            Tensors::allocate(&self.as_gpu("use buffers")?.context, "", &[], self.limits())?;
        for Placed { info, buffer, offset, has_large_scales } in placed {
            self.check_owns(&buffer.device, format_args!("the buffer of {info}"))?;
            tensors.place(info, buffer.region.part(*offset, planar::tensor_bytes(info)));
            tensors.has_large_scales |= has_large_scales;
        }
        Ok((catalog, tensors))
    }
}

impl State {
    /// Another state, whose tensors graphs read and write where they lie. The programs of both
    /// share their scratch memory.
    ///
    /// # Errors
    /// [`Error::Invalid`] if a name repeats or a tensor is on another device, and
    /// [`Error::Unsupported`] unless this state is on a single Vulkan device.
    pub fn beside(&self, tensors: &[Placed]) -> Result<Self> {
        let device = &self.0.device;
        let (catalog, tensors) = device.collect("state tensor", tensors)?;
        let memory: &dyn std::any::Any = &*self.0.memory;
        let arena = memory.downcast_ref::<GpuState>().map(|own| own.arena.clone());
        Ok(Self::new(
            device,
            catalog,
            Arc::new(GpuState::beside(tensors, arena.unwrap_or_default())),
            true,
        ))
    }
}

impl Buffer {
    /// A tensor starts on a multiple of this.
    pub const ALIGNMENT: u64 = ALIGNMENT;

    /// The bytes that a tensor takes from its start. Quantized rows are padded to 16 bytes.
    pub fn extent(info: &TensorInfo) -> u64 {
        planar::tensor_bytes(info)
    }

    /// Its size.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// The tensor whose elements lie side by side from `offset` on, in row-major order.
    ///
    /// # Errors
    /// [`Error::Invalid`] if it is misaligned, does not fit, or is quantized. Only
    /// [`Transfers::write_tensor`](super::Transfers::write_tensor) makes the layout of such a one.
    pub fn place(&self, offset: u64, info: TensorInfo) -> Result<Placed> {
        if info.dtype.is_quantized() {
            return Err(Error::Invalid(format!("{info} cannot be placed: it is quantized")));
        }
        self.place_any(offset, info)
    }

    pub(super) fn place_any(&self, offset: u64, info: TensorInfo) -> Result<Placed> {
        let refuse = |reason: String| Error::Invalid(format!("{info} cannot be placed: {reason}"));
        check_storable(info.dtype, &info.shape).map_err(refuse)?;
        if !offset.is_multiple_of(ALIGNMENT) {
            return Err(refuse(format!("its offset {offset} is not a multiple of {ALIGNMENT}")));
        }
        if offset.saturating_add(Self::extent(&info)) > self.bytes.next_multiple_of(ALIGNMENT) {
            return Err(refuse(format!(
                "from {offset} on, it does not fit in {} bytes",
                self.bytes
            )));
        }
        Ok(Placed { info, buffer: self.clone(), offset, has_large_scales: false })
    }
}

impl PartialEq for Buffer {
    fn eq(&self, other: &Self) -> bool {
        self.region.place() == other.region.place()
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buffer").field("bytes", &self.bytes).finish_non_exhaustive()
    }
}

impl Placed {
    /// Its name, type and shape.
    pub fn info(&self) -> &TensorInfo {
        &self.info
    }

    /// The same tensor under another name.
    #[must_use]
    pub fn named(mut self, name: &str) -> Self {
        name.clone_into(&mut self.info.name);
        self
    }
}
