//! Weights and state: tensors side by side in a few large buffers.

use std::slice;
use std::sync::{Arc, Mutex};

use ash::vk;

use super::commands::{BarrierScope, Commands};
use super::context::Context;
use super::instance::lock;
use super::memory::{Buffer, Mapped, Region};
use super::staging::{self, Source, Upload};
use super::transfers::{self, Contents, Transfer};
use crate::backend::memory_budget::size;
use crate::compiler::plan::{Shard, shards};
use crate::dtype::{TensorInfo, planar};
use crate::error::{Error, Result};
use crate::limits::Limits;

/// Every device can bind a buffer at multiples of this.
pub(crate) const ALIGNMENT: u64 = 256;

/// Tensors share buffers up to this size. Larger ones are hard to find room for.
const SHARED_BUFFER_BYTES: u64 = 1 << 30;

/// The device memory that a tensor takes.
pub(crate) fn footprint(info: &TensorInfo) -> u64 {
    planar::tensor_bytes(info).next_multiple_of(ALIGNMENT)
}

pub(crate) struct Tensors {
    context: Arc<Context>,
    /// Each tensor's shards.
    tensors: Vec<Vec<(Shard, Region)>>,
    /// For weights: whether some might decode to more than f16 can hold.
    pub has_large_scales: bool,
    staging: Mutex<Vec<Mapped>>,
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
        let reservation = Arc::new(context.reserve(purpose, total, limits)?);
        let mut sizes = Vec::new();
        let mut place = |shard: Shard| {
            let (bytes, most) = (footprint(&shard.info), limits.max_buffer_bytes);
            if bytes > most {
                let (info, most) = (shard.info, size(most));
                let message = format!("tensor {info} cannot be divided among buffers of {most}");
                return Err(Error::Unsupported(message));
            }
            if sizes.last().is_none_or(|used| used + bytes > most.min(SHARED_BUFFER_BYTES)) {
                sizes.push(0);
            }
            let buffer = sizes.len() - 1;
            sizes[buffer] += bytes;
            Ok((shard, buffer, sizes[buffer] - bytes))
        };
        let places =
            infos.iter().map(|info| shards(info, limits).into_iter().map(&mut place).collect());
        let places = places.collect::<Result<Vec<Vec<_>>>>()?;

        let buffers = sizes.iter().map(|&bytes| Buffer::new(context, bytes).map(Arc::new));
        let buffers = buffers.collect::<Result<Vec<_>>>()?;
        let with_region = |(shard, buffer, offset): (Shard, usize, u64)| {
            let (buffer, bytes) = (buffers[buffer].clone(), shard.bytes());
            (shard, Region { buffer, offset, bytes, _reservation: reservation.clone() })
        };
        let tensors =
            places.into_iter().map(|shards| shards.into_iter().map(with_region).collect());
        let (has_large_scales, staging) = Default::default();
        Ok(Self { context: context.clone(), tensors: tensors.collect(), has_large_scales, staging })
    }

    /// Adds a tensor that lies in an application's buffer.
    ///
    /// # Safety
    ///
    /// As for [`Buffer::adopt`], and the tensor fits from `offset` on, which is aligned for binding.
    pub unsafe fn import(&mut self, info: &TensorInfo, raw: vk::Buffer, offset: u64) -> Result<()> {
        let bytes = planar::tensor_bytes(info);
        // SAFETY: the caller's promise.
        let buffer = Arc::new(unsafe { Buffer::adopt(&self.context, raw, offset + bytes) });
        let _reservation = Arc::new(self.context.reserve("", 0, &Limits::default())?);
        self.has_large_scales |= info.dtype.is_quantized();
        self.place(info, Region { buffer, offset, bytes, _reservation });
        Ok(())
    }

    /// Adds a tensor that fills a region.
    pub fn place(&mut self, info: &TensorInfo, region: Region) {
        let shard = Shard { info: info.clone(), start: 0, gguf: 0..info.bytes() };
        self.tensors.push(vec![(shard, region)]);
    }

    /// Where a plan's shard of a tensor lies.
    pub fn region(&self, tensor: usize, wanted: &Shard) -> Result<Region> {
        let within = |(shard, region): &(Shard, Region)| {
            let (skipped, bytes) = (wanted.start.checked_sub(shard.start)?, wanted.bytes());
            let offset = region.offset + skipped;
            (skipped + bytes <= region.bytes).then(|| Region { offset, bytes, ..region.clone() })
        };
        self.tensors[tensor].iter().find_map(within).ok_or_else(|| {
            let name = &wanted.info.name;
            Error::Invalid(format!("{name:?} was allocated under another `max_buffer_bytes`"))
        })
    }

    pub fn zero(&self) -> Result<()> {
        if self.tensors.is_empty() {
            return Ok(());
        }
        let regions = self.tensors.iter().flatten();
        self.transfer(regions.map(|(_, region)| Transfer::to(region, Contents::Fill(0))))
    }

    /// Moves a tensor to memory of its own at a new first extent. New entries are zeros.
    pub fn resize(
        &mut self,
        tensor: usize,
        infos: [&TensorInfo; 2],
        limits: &Limits,
    ) -> Result<()> {
        let [old, new] = infos;
        if self.tensors[tensor].iter().any(|(_, region)| region.buffer.is_adopted()) {
            return Err(Error::Invalid(format!("cannot resize {old}: its buffer was imported")));
        }
        let mut moved = Self::allocate(&self.context, "the state", slice::from_ref(new), limits)?;
        moved.zero()?;
        let [old_end, new_end] = infos.map(|TensorInfo { dtype, shape, .. }| {
            (shape.rows() * planar::row_bytes(*dtype, shape.row_len())) as u64
        });
        let mut copies = Vec::new();
        for (old, from) in &self.tensors[tensor] {
            for (new, to) in &moved.tensors[0] {
                let start = old.start.max(new.start);
                let end =
                    (old.start + from.bytes).min(new.start + to.bytes).min(old_end.min(new_end));
                copies.extend((start < end).then(|| Transfer {
                    to: &to.buffer,
                    offset: to.offset + start - new.start,
                    bytes: end - start,
                    contents: Contents::Copy(&from.buffer, from.offset + start - old.start),
                }));
            }
        }
        if !copies.is_empty() {
            self.transfer(copies)?;
        }
        self.tensors[tensor] = moved.tensors.remove(0);
        Ok(())
    }

    /// Makes independent transfers, and waits for them.
    fn transfer<'a>(&self, all: impl IntoIterator<Item = Transfer<'a>>) -> Result<()> {
        let batches = transfers::batches(all);
        let mut commands = Commands::new(&self.context, batches.len())?;
        for (index, batch) in batches.iter().enumerate() {
            commands.record(index, "the filling of state".to_owned(), |recorder| {
                recorder.barrier(BarrierScope::device(), BarrierScope::COPIES);
                batch.iter().for_each(|transfer| transfer.record(recorder));
            })?;
            commands.submit(index)?;
        }
        commands.wait_for_all().map(drop)
    }

    /// Replaces tensors, given by position, with bytes in GGUF's layout.
    pub fn write<'a>(&self, tensors: impl IntoIterator<Item = (usize, &'a [u8])>) -> Result<()> {
        // No lock is held meanwhile, as this thread may take up a caller's other work while it waits.
        let mut staging = std::mem::take(&mut *lock(&self.staging));
        self.upload(tensors, Source::State(&mut staging))?;
        *lock(&self.staging) = staging;
        Ok(())
    }

    /// The same, calling `release` with each part of the bytes as soon as it has been read.
    pub fn write_releasing<'a>(
        &self,
        tensors: impl IntoIterator<Item = (usize, &'a [u8])>,
        release: &dyn Fn(&[u8]),
    ) -> Result<bool> {
        self.upload(tensors, Source::Weights(release))
    }

    fn upload<'a>(
        &self,
        tensors: impl IntoIterator<Item = (usize, &'a [u8])>,
        source: Source,
    ) -> Result<bool> {
        let uploads = tensors.into_iter().filter(|(_, bytes)| !bytes.is_empty()).flat_map(
            |(tensor, bytes)| {
                self.tensors[tensor].iter().map(move |(Shard { info, gguf, .. }, to)| {
                    let bytes = &bytes[gguf.clone()];
                    Upload { dtype: info.dtype, row_len: info.shape.row_len(), bytes, to }
                })
            },
        );
        staging::upload(&self.context, &uploads.collect::<Vec<_>>(), source)
    }

    /// Reads a tensor into GGUF's layout.
    pub fn read(&self, tensor: usize, bytes: &mut [u8]) -> Result<()> {
        self.tensors[tensor].iter().filter(|(shard, _)| !shard.gguf.is_empty()).try_for_each(
            |(Shard { info, gguf, .. }, from)| {
                let bytes = &mut bytes[gguf.clone()];
                staging::download(&self.context, info.dtype, info.shape.row_len(), from, bytes)
            },
        )
    }
}
