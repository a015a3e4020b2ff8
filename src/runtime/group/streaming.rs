//! Experts that stay on the host, but go to the first member for a run with many tokens.
//!
//! They are copied into slots there, a layer at a time. The slots are state tensors, which the
//! stage reads in place of its weights.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::backend::cpu::wake_threads;
use crate::compiler::passes::partition::{Sparse, weight_leaf};
use crate::dtype::TensorInfo;
use crate::error::Result;
use crate::graph::ir::Ir;
use crate::graph::prim::Leaf;
use crate::runtime::cpu::HostWeight;
use crate::runtime::device::Device;
use crate::runtime::state::State;

/// Rough rates: of one thread's work on a layer's experts, and of packing and sending weights.
const THREAD_FLOPS: f64 = 6e10;
const UPLOAD_BYTES_PER_SECOND: f64 = 2e10;

pub(super) fn is_faster_streamed(Sparse { weights, flops }: &Sparse) -> bool {
    let bytes: usize = weights.iter().map(TensorInfo::bytes).sum();
    bytes as f64 / UPLOAD_BYTES_PER_SECOND
        < flops / (THREAD_FLOPS * rayon::current_num_threads() as f64)
}

/// The slot of each of one layer's weights. Layers share slots of the same type and shape.
pub(super) fn slots_of(weights: &[TensorInfo]) -> impl Iterator<Item = TensorInfo> {
    weights.iter().enumerate().map(|(at, TensorInfo { dtype, shape, .. })| {
        let earlier = weights[..at].iter().filter(|it| (&it.dtype, &it.shape) == (dtype, shape));
        TensorInfo::new(format!("{dtype} {shape} {}", earlier.count()), *dtype, shape)
    })
}

/// Makes a stage read these weights from their slots. Returns the name of each that it reads, and
/// of its slot.
pub(super) fn read_from_slots(stage: &mut Ir, weights: &[TensorInfo]) -> Vec<[String; 2]> {
    let mut names = Vec::new();
    for (weight, slot) in weights.iter().zip(slots_of(weights)) {
        let leaf = weight_leaf(weight);
        let Some((id, _)) = stage.nodes().find(|(_, node)| node.leaf() == Some(&leaf)) else {
            continue;
        };
        stage.edit(id, |node| node.op = Leaf::State(slot.name.as_str().into()).into());
        names.push([weight.name.clone(), slot.name]);
    }
    names
}

/// The slots of a placed group, which get their memory when a program first needs them.
#[derive(Clone, Default)]
pub(super) struct Slots {
    pub tensors: Vec<TensorInfo>,
    state: Arc<Mutex<Option<State>>>,
}

impl Slots {
    /// Whether all of these weights have one.
    pub fn take(&self, weights: &[TensorInfo]) -> bool {
        slots_of(weights).all(|slot| self.tensors.contains(&slot))
    }

    pub fn state(&self, device: &Device) -> Result<State> {
        let mut state = self.lock();
        match &*state {
            Some(state) => Ok(state.clone()),
            None => Ok(state.insert(device.state(&self.tensors)?).clone()),
        }
    }

    /// No other program fills them until the result is dropped.
    pub fn lock(&self) -> MutexGuard<'_, Option<State>> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub(super) struct Upload {
    pub slots: Slots,
    /// Each with the name of its slot.
    pub weights: Vec<(HostWeight, String)>,
}

impl Upload {
    /// Fills the slots, which the caller has locked.
    pub fn run(&self, slots: Option<&State>) -> Result<()> {
        let state = slots.expect("it was allocated for the stage");
        wake_threads();
        self.weights.iter().try_for_each(|(weight, slot)| state.set_bytes(slot, weight.bytes()?))
    }
}
