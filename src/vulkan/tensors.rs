//! Weights and state: tensors side by side in a few large buffers.

use std::sync::Arc;

use super::commands::{Commands, Party};
use super::context::Context;
use super::memory::Buffer;
use super::transfer::{self, Upload};
use crate::dtype::{TensorInfo, planar};
use crate::error::{Error, Result};
use crate::ledger::{Charge, size};
use crate::limits::Limits;

/// Every device can bind a buffer at multiples of this.
const ALIGNMENT: u64 = 256;

/// Tensors share buffers up to this size. Larger ones are hard to find room for.
const SHARED_BUFFER_BYTES: u64 = 1 << 30;

/// The device memory that a tensor takes.
pub(crate) fn footprint(info: &TensorInfo) -> u64 {
    planar::tensor_bytes(info).next_multiple_of(ALIGNMENT)
}

/// A part of a buffer, which it keeps alive.
#[derive(Clone)]
pub(crate) struct Region {
    pub(super) buffer: Arc<Buffer>,
    pub(super) offset: u64,
    pub(super) bytes: u64,
    /// Counts the memory as used for as long as it is.
    pub(super) _charge: Arc<Charge>,
}

pub(crate) struct Tensors {
    context: Arc<Context>,
    buffers: Vec<Arc<Buffer>>,
    tensors: Vec<(TensorInfo, Region)>,
}

impl Tensors {
    /// Makes room for tensors, with undefined contents. `purpose` names them in errors.
    pub fn allocate(
        context: &Arc<Context>,
        purpose: &str,
        infos: &[TensorInfo],
        limits: &Limits,
    ) -> Result<Self> {
        let total = infos.iter().map(footprint).fold(0, u64::saturating_add);
        let charge = Arc::new(context.reserve(purpose, total, limits)?);
        let (mut sizes, mut places) = (Vec::new(), Vec::new());
        for info in infos {
            let (bytes, most) = (footprint(info), limits.max_buffer_bytes);
            if bytes > most {
                let [bytes, most] = [bytes, most].map(size);
                let message = format!(
                    "tensor {info} takes {bytes}, but a buffer on this device holds at most {most}"
                );
                return Err(Error::Unsupported(message));
            }
            if sizes.last().is_none_or(|used| used + bytes > most.min(SHARED_BUFFER_BYTES)) {
                sizes.push(0);
            }
            let buffer = sizes.len() - 1;
            places.push((buffer, sizes[buffer]));
            sizes[buffer] += bytes;
        }
        let buffers = sizes.iter().map(|&bytes| Buffer::new(context, bytes).map(Arc::new));
        let buffers = buffers.collect::<Result<Vec<_>>>()?;
        let tensors = infos.iter().zip(places).map(|(info, (buffer, offset))| {
            let (buffer, bytes) = (buffers[buffer].clone(), planar::tensor_bytes(info));
            (info.clone(), Region { buffer, offset, bytes, _charge: charge.clone() })
        });
        Ok(Self { context: context.clone(), tensors: tensors.collect(), buffers })
    }

    pub fn region(&self, tensor: usize) -> Region {
        self.tensors[tensor].1.clone()
    }

    pub fn zero(&self) -> Result<()> {
        if self.buffers.is_empty() {
            return Ok(());
        }
        let mut commands = Commands::new(&self.context, 1)?;
        commands.record(0, "the zeroing of state".to_owned(), |recorder| {
            recorder.barrier(Party::device(), Party::COPIES);
            self.buffers.iter().for_each(|buffer| recorder.fill(buffer, buffer.bytes, 0));
        })?;
        commands.submit(0)?;
        commands.wait_for_all()
    }

    /// Replaces tensors, given by position, with bytes in GGUF's layout.
    pub fn write<'a>(&self, tensors: impl IntoIterator<Item = (usize, &'a [u8])>) -> Result<()> {
        self.write_releasing(tensors, &|_| ())
    }

    /// The same, calling `release` with each run of the bytes as soon as it has been read.
    pub fn write_releasing<'a>(
        &self,
        tensors: impl IntoIterator<Item = (usize, &'a [u8])>,
        release: &dyn Fn(&[u8]),
    ) -> Result<()> {
        let uploads = tensors.into_iter().map(|(tensor, bytes)| {
            let (info, to) = &self.tensors[tensor];
            Upload { dtype: info.dtype, row_len: info.shape.row_len(), bytes, to }
        });
        transfer::upload(&self.context, &uploads.collect::<Vec<_>>(), release)
    }

    /// Reads a tensor into GGUF's layout.
    pub fn read(&self, tensor: usize, bytes: &mut [u8]) -> Result<()> {
        let (info, from) = &self.tensors[tensor];
        transfer::download(&self.context, info.dtype, info.shape.row_len(), from, bytes)
    }
}
