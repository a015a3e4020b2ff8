//! Safe readers of ggml's tensors and graphs. Axes are given outermost first, as in vkgraph.

use std::ffi::CStr;
use std::slice;
use std::sync::LazyLock;

use foldhash::HashMap;
use vkgraph::{DType, Error, Result};

use super::buffer::BASE;
use super::host::{host, text};
use super::layout::{self, Cgraph, Tensor, TensorSet};
use super::registry::entry_of;
use crate::gpu::Gpu;
use crate::memory::{Address, Location, Usage};

impl Tensor<'_> {
    pub fn name(&self) -> std::borrow::Cow<'_, str> {
        CStr::from_bytes_until_nul(&self.name).unwrap_or_default().to_string_lossy()
    }

    /// The name of its op, or of the function for a unary op or a GLU. Their numbers change.
    pub fn op(&self) -> &'static str {
        // SAFETY: ggml has made the string.
        unsafe { text((host().op_desc)(self)) }
    }

    pub fn dtype(&self) -> Result<DType> {
        static TYPES: LazyLock<HashMap<String, DType>> = LazyLock::new(|| {
            let name = |dtype: &DType| dtype.to_string().to_lowercase().replace("_k", "_K");
            DType::ALL.iter().map(|dtype| (name(dtype), *dtype)).collect()
        });
        // SAFETY: ggml has made the string.
        let name = unsafe { text((host().type_name)(self.dtype)) };
        TYPES
            .get(name)
            .copied()
            .ok_or_else(|| Error::Unsupported(format!("there is no type {name}")))
    }

    pub fn shape(&self) -> [usize; 4] {
        [3, 2, 1, 0].map(|axis| self.ne[axis].max(0) as usize)
    }

    /// In bytes. The last is from block to block.
    pub fn strides(&self) -> [usize; 4] {
        [3, 2, 1, 0].map(|axis| self.nb[axis])
    }

    /// From its first byte to its last.
    pub fn bytes(&self) -> usize {
        (host().nbytes)(self)
    }

    /// The tensor that owns its memory, and the byte at which it starts there.
    pub fn root(&self) -> (&Self, usize) {
        self.view_src.map_or((self, 0), |root| (root, self.view_offs))
    }

    /// A graph may hold alternatives, of which only one is chosen.
    pub fn is_chosen(&self) -> bool {
        self.flags & layout::FLAG_COMPUTE != 0
    }

    /// Whether it is an output, a loss or a parameter.
    pub fn is_flagged(&self) -> bool {
        self.flags & !(layout::FLAG_INPUT | layout::FLAG_COMPUTE) != 0
    }

    pub fn locate(&self, gpu: &Gpu) -> Result<Location> {
        // SAFETY: a tensor's buffer, and that buffer's type, outlive the tensor's use.
        let buffer = unsafe { self.root().0.buffer.as_ref() };
        let own = buffer
            .filter(|it| entry_of(it.buft).is_some_and(|entry| std::ptr::eq(&entry.gpu, gpu)));
        let (Some(buffer), Some(offset)) = (own, self.data.checked_sub(BASE)) else {
            return Err(Error::Invalid(format!(
                "the tensor {:?} is not on {}",
                self.name(),
                gpu.name
            )));
        };
        let usage = match buffer.usage {
            layout::USAGE_WEIGHTS => Usage::Weights,
            layout::USAGE_COMPUTE => Usage::Compute,
            _ => Usage::Unknown,
        };
        Ok(Location { address: Address { buffer: buffer.context, offset: offset as u64 }, usage })
    }
}

impl<'a> Cgraph<'a> {
    pub fn nodes(&self) -> Vec<&'a Tensor<'a>> {
        let Ok(count @ 1..) = usize::try_from(self.n_nodes) else { return Vec::new() };
        // SAFETY: the graph has so many nodes.
        unsafe { slice::from_raw_parts(self.nodes, count) }.iter().flatten().copied().collect()
    }

    /// What is equal for two calls with the same split of ggml's scheduler. A graph of a program's
    /// own, which has a size, keeps its number even when it is built anew.
    pub fn uid(&self) -> Option<u64> {
        (self.uid != 0 && self.size == 0).then_some(self.uid)
    }

    /// How often a node is a source in the whole graph, of which this may be a part. It is 0 if
    /// that is not known.
    pub fn uses(&self, node: &Tensor<'_>) -> usize {
        let TensorSet { size, used, keys } = self.visited_hash_set;
        if size == 0 || self.use_counts.is_null() {
            return 0;
        }
        let key = std::ptr::from_ref(node).addr();
        let home = (key >> 4) % size;
        // SAFETY: the arrays have `size` slots, and those that are marked as used are initialized.
        unsafe {
            let is_used = |slot: &usize| *used.add(slot / 32) >> (slot % 32) & 1 == 1;
            let mut slots = (home..size).chain(0..home).take_while(is_used);
            let found = slots.find(|&slot| *keys.add(slot) == key);
            found.map_or(0, |slot| (*self.use_counts.add(slot)).max(0) as usize)
        }
    }
}
