//! ggml's buffers on a GPU, and which of their ranges hold a matrix in the device's layout.
//!
//! To ggml, every byte is in its own layout. A packed matrix is read back as it was written, and is
//! unpacked as soon as anything else writes or binds a part of its range.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;

use foldhash::HashMap;
use vkgraph::memory::{Buffer, Placed, Transfers};
use vkgraph::{Device, Error, Result, TensorInfo};

use crate::split::{Form, Split};

/// A cache line, which is enough for the CPU's widest loads.
pub const HOST_ALIGNMENT: usize = 64;

/// Staging fewer bytes takes less time than waiting for a copy.
const LEAST_PINNED_BYTES: usize = 128 << 10;

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Address {
    pub buffer: usize,
    pub offset: u64,
}

impl Address {
    pub fn plus(self, bytes: usize) -> Self {
        Self { offset: self.offset.saturating_add(bytes as u64), ..self }
    }

    pub fn range(self, bytes: usize) -> Range<u64> {
        self.offset..self.plus(bytes).offset
    }
}

/// What ggml says that a buffer is for.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Usage {
    #[default]
    Unknown,
    Weights,
    Compute,
}

#[derive(Default)]
pub struct Location {
    pub address: Address,
    pub usage: Usage,
}

pub struct Memory {
    device: Device,
    pub transfers: Transfers,
    buffers: HashMap<usize, Buffer>,
    last_buffer: usize,
    /// For the buffers in the host's memory, by their first address there: their end, and that
    /// first byte.
    pinned: BTreeMap<usize, (usize, Address)>,
    /// They do not overlap.
    packed: BTreeMap<Address, Packed>,
    /// The matrices to which ggml has given the room that `get_alloc_size` asks for.
    padded: BTreeMap<Address, TensorInfo>,
    /// The matrices that some graph writes or cuts the rows of, which are not packed again.
    kept_plain: BTreeSet<Address>,
    /// It rises whenever a range is packed or unpacked, or a buffer is freed.
    pub epoch: u64,
    /// The time of ggml's reads and writes, since a stream last took it.
    pub busy: Duration,
}

struct Packed {
    tensor: Placed,
    home: (Buffer, u64),
    /// Of ggml's buffer.
    bytes: usize,
    epoch: u64,
}

impl Memory {
    pub fn new(device: &Device) -> Result<Self> {
        Ok(Self {
            device: device.clone(),
            transfers: device.transfers()?,
            buffers: HashMap::default(),
            last_buffer: 0,
            pinned: BTreeMap::new(),
            packed: BTreeMap::new(),
            padded: BTreeMap::new(),
            kept_plain: BTreeSet::new(),
            epoch: 0,
            busy: Duration::ZERO,
        })
    }

    /// Gives the number of the new buffer, which is never used again.
    pub fn allocate(&mut self, bytes: u64) -> Result<usize> {
        Ok(self.keep(self.device.buffer(bytes)?))
    }

    fn keep(&mut self, buffer: Buffer) -> usize {
        self.last_buffer += 1;
        self.buffers.insert(self.last_buffer, buffer);
        self.last_buffer
    }

    /// Allocates memory of the host that copies reach, and gives its address there.
    pub fn pin(&mut self, bytes: usize) -> Result<usize> {
        let (buffer, pointer) =
            self.device.host_buffer(bytes.saturating_add(HOST_ALIGNMENT) as u64)?;
        let mapped = pointer.expose_provenance().get();
        let start = mapped.next_multiple_of(HOST_ALIGNMENT);
        let first = Address { buffer: self.keep(buffer), offset: (start - mapped) as u64 };
        self.pinned.insert(start, (start + bytes, first));
        Ok(start)
    }

    pub fn unpin(&mut self, start: usize) -> Result<()> {
        self.pinned.remove(&start).map_or(Ok(()), |(_, first)| self.free(first.buffer))
    }

    /// Where some bytes of the host lie, if they are pinned and worth a copy of their own.
    pub fn pinned_at(&self, address: usize, bytes: usize) -> Option<Address> {
        let (start, (end, first)) = self.pinned.range(..=address).next_back()?;
        (bytes >= LEAST_PINNED_BYTES && address + bytes <= *end)
            .then(|| first.plus(address - start))
    }

    pub fn free(&mut self, buffer: usize) -> Result<()> {
        self.buffers.remove(&buffer);
        self.packed.retain(|address, _| address.buffer != buffer);
        self.padded.retain(|address, _| address.buffer != buffer);
        self.kept_plain.retain(|address| address.buffer != buffer);
        self.epoch += 1;
        self.transfers.wait()
    }

    pub fn buffer(&self, address: Address) -> Result<Buffer> {
        let missing = || Error::Invalid("a tensor's buffer has been freed".to_owned());
        self.buffers.get(&address.buffer).cloned().ok_or_else(missing)
    }

    pub fn note_padding(&mut self, address: Address, matrix: TensorInfo) {
        self.padded.insert(address, matrix);
    }

    pub fn packed(&self, address: Address) -> Option<&Placed> {
        self.packed.get(&address).map(|packed| &packed.tensor)
    }

    pub fn write(&mut self, address: Address, bytes: &[u8]) -> Result<()> {
        self.unpack(address, bytes.len(), true)?;
        self.transfers.write(&self.buffer(address)?, address.offset, bytes)
    }

    pub fn fill(&mut self, address: Address, bytes: usize, byte: u8) -> Result<()> {
        self.unpack(address, bytes, true)?;
        self.transfers.fill(&self.buffer(address)?, address.range(bytes), byte)
    }

    /// Writes all of a quantized matrix.
    pub fn write_matrix(
        &mut self,
        address: Address,
        matrix: &TensorInfo,
        bytes: &[u8],
    ) -> Result<()> {
        if self.kept_plain.contains(&address) || !address.offset.is_multiple_of(Buffer::ALIGNMENT) {
            return self.write(address, bytes);
        }
        if let Some(old) = self.packed.get_mut(&address).filter(|it| it.tensor.info() == matrix) {
            // Its programs stay right, unless the new values need other kernels.
            let new =
                self.transfers.write_tensor(&old.home.0, old.home.1, matrix.clone(), bytes)?;
            if new != old.tensor {
                self.epoch += 1;
                (old.tensor, old.epoch) = (new, self.epoch);
            }
            return Ok(());
        }
        let extent = Buffer::extent(matrix) as usize;
        // An RPC client does not always ask for the padding. Then the matrix lies elsewhere.
        let has_room = extent == bytes.len() || self.padded.get(&address) == Some(matrix);
        let (home, taken) = match has_room {
            true => ((self.buffer(address)?, address.offset), extent),
            false => ((self.device.buffer(extent as u64)?, 0), bytes.len()),
        };
        self.unpack(address, taken, true)?;
        self.epoch += 1;
        let tensor = self.transfers.write_tensor(&home.0, home.1, matrix.clone(), bytes)?;
        self.packed.insert(address, Packed { tensor, home, bytes: taken, epoch: self.epoch });
        Ok(())
    }

    pub fn read(&mut self, address: Address, bytes: &mut [u8]) -> Result<()> {
        let (buffer, mut done) = (self.buffer(address)?, 0);
        for start in self.packed_within(address, bytes.len()) {
            let tensor = &self.packed[&start].tensor;
            let position =
                |at: Address| (at.offset.saturating_sub(address.offset) as usize).min(bytes.len());
            let (from, to) = (position(start), position(start.plus(tensor.info().bytes())));
            self.transfers.read(&buffer, address.plus(done).offset, &mut bytes[done..from])?;
            if from < to {
                let skipped = (address.plus(from).offset - start.offset) as usize;
                self.transfers.read_tensor(tensor, skipped, &mut bytes[from..to])?;
            }
            done = to;
        }
        self.transfers.read(&buffer, address.plus(done).offset, &mut bytes[done..])
    }

    /// Copies on the device, unless that would move packed bytes or overwrite its own source.
    pub fn copy(&mut self, from: Address, to: Address, len: usize) -> Result<bool> {
        if !self.packed_within(from, len).is_empty() || from < to.plus(len) && to < from.plus(len) {
            return Ok(false);
        }
        self.unpack(to, len, true)?;
        self.transfers.copy(&self.buffer(from)?, from.range(len), &self.buffer(to)?, to.offset)?;
        Ok(true)
    }

    /// The same, and waits for it.
    pub fn copy_now(&mut self, from: Address, to: Address, len: usize) -> Result<bool> {
        let is_copied = self.copy(from, to, len)?;
        if is_copied {
            self.transfers.wait()?;
        }
        Ok(is_copied)
    }

    /// Gives each root the layout that the split can use, and marks those that are packed.
    pub fn prepare(&mut self, split: &mut Split) -> Result<()> {
        let Split { roots, nodes } = split;
        let mut is_cut = vec![false; roots.len()];
        for view in
            nodes.iter().flat_map(|node| node.views()).filter(|view| view.dtype.is_quantized())
        {
            is_cut[view.root] |= view.elements() > 0 && !view.keeps_rows_of(&roots[view.root]);
        }
        let mut matrices = Vec::new();
        for (root, is_cut) in roots.iter_mut().zip(is_cut).filter(|(root, _)| root.is_bound()) {
            match root.whole.matrix() {
                Some(matrix) if !is_cut && !root.is_written() => matrices.push((root, matrix)),
                matrix => {
                    self.kept_plain.extend(matrix.map(|_| root.address));
                    self.unpack(root.address, root.bytes, false)?;
                }
            }
        }
        for (root, matrix) in &mut matrices {
            if self.packed_as(root.address, matrix).is_some() {
                continue;
            }
            self.unpack(root.address, root.bytes, false)?;
            // It was written in parts.
            if root.is_weight && !self.kept_plain.contains(&root.address) {
                let mut bytes = vec![0; root.bytes];
                self.read(root.address, &mut bytes)?;
                self.write_matrix(root.address, matrix, &bytes)?;
            }
        }
        for (root, matrix) in matrices {
            root.form = self.packed_as(root.address, &matrix).map_or(root.form, Form::Packed);
        }
        Ok(())
    }

    /// The epoch in which this very matrix was packed there.
    fn packed_as(&self, address: Address, matrix: &TensorInfo) -> Option<u64> {
        let Packed { tensor, epoch, .. } = self.packed.get(&address)?;
        (tensor.info() == matrix).then_some(*epoch)
    }

    /// Where the packed matrices start that reach into a range, in ascending order.
    fn packed_within(&self, address: Address, bytes: usize) -> Vec<Address> {
        let before_end = self.packed.range(..address.plus(bytes)).rev();
        let within = before_end.take_while(|(start, packed)| start.plus(packed.bytes) > address);
        let mut starts: Vec<_> = within.map(|(start, _)| *start).collect();
        starts.reverse();
        starts
    }

    /// Brings a range into ggml's layout, but for the matrices that a write of it replaces whole.
    fn unpack(&mut self, address: Address, bytes: usize, is_replaced: bool) -> Result<()> {
        for start in self.packed_within(address, bytes) {
            let Some(Packed { tensor, .. }) = self.packed.remove(&start) else { continue };
            self.epoch += 1;
            let len = tensor.info().bytes();
            if !is_replaced || start < address || start.plus(len) > address.plus(bytes) {
                let mut plain = vec![0; len];
                self.transfers.read_tensor(&tensor, 0, &mut plain)?;
                self.transfers.write(&self.buffer(start)?, start.offset, &plain)?;
            }
        }
        Ok(())
    }
}
