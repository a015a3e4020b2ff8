//! Device memory for the values that outlive their stage: one state tensor for each type.
//!
//! All of a session's programs run on this one `State`, so they share their scratch memory too.

use std::ops::Range;

use crate::onnx::array::Type;
use crate::onnx::value::{Value, held_as};
use crate::{DType, Device, Graph, Result, Shape, State, Tensor, TensorInfo};

const DTYPES: [DType; 3] = [DType::F32, DType::I32, DType::I64];

/// Values start at multiples of this many elements, so that kernels can use wide loads.
const ALIGNMENT: usize = 64;

/// The length of each of the tensors.
pub(super) type Lengths = [usize; DTYPES.len()];

/// A value in the heap.
#[derive(Clone)]
pub(super) struct Parked {
    kind: Type,
    shape: Shape,
    tensor: usize,
    range: Range<usize>,
}

pub(super) fn allocate(device: &Device) -> Result<State> {
    device.state(&DTYPES.map(|dtype| TensorInfo::new(dtype.to_string(), dtype, [ALIGNMENT])))
}

pub(super) fn lengths(state: &State) -> Lengths {
    std::array::from_fn(|at| state.tensors()[at].shape[0])
}

/// No program of the state may exist.
pub(super) fn grow(state: &mut State, needed: Lengths) -> Result<()> {
    for ((dtype, len), needed) in DTYPES.into_iter().zip(lengths(state)).zip(needed) {
        if needed > len {
            // With room to spare, since growing costs every plan.
            state.resize(&dtype.to_string(), (2 * needed).next_power_of_two())?;
        }
    }
    Ok(())
}

/// The heap as one stage uses it.
pub(super) struct Heap<'g> {
    g: &'g Graph,
    lengths: Lengths,
    /// In each tensor, the ranges that the stage reads or writes.
    taken: [Vec<Range<usize>>; DTYPES.len()],
    /// Where this exceeds the lengths, the stage must be built again once the heap has grown.
    pub needed: Lengths,
    pub is_written: bool,
}

impl<'g> Heap<'g> {
    pub fn new(g: &'g Graph, lengths: Lengths) -> Self {
        Self { g, lengths, taken: Default::default(), needed: lengths, is_written: false }
    }

    /// Every value is loaded before any is parked.
    pub fn load(&mut self, parked: &Parked) -> Value<'g> {
        self.taken[parked.tensor].push(parked.range.clone());
        Value::traced(self.view(parked), parked.kind)
    }

    pub fn park(&mut self, value: Tensor<'g>, kind: Type) -> Parked {
        let tensor = if kind.is_float() { 0 } else { 1 + usize::from(value.dtype() == DType::I64) };
        let (shape, taken) = (value.shape(), &mut self.taken[tensor]);
        taken.sort_by_key(|range| range.start);
        let mut start = 0;
        for range in &*taken {
            if start + shape.elements() > range.start {
                start = start.max(range.end.next_multiple_of(ALIGNMENT));
            }
        }
        let range = start..start + shape.elements();
        taken.push(range.clone());
        self.needed[tensor] = self.needed[tensor].max(range.end);

        let parked = Parked { kind, shape, tensor, range };
        if parked.range.end <= self.lengths[tensor] && !parked.range.is_empty() {
            self.view(&parked).assign(held_as(value, DTYPES[tensor]));
            self.is_written = true;
        }
        parked
    }

    fn view(&self, Parked { shape, tensor, range, .. }: &Parked) -> Tensor<'g> {
        let dtype = DTYPES[*tensor];
        let whole = self.g.state(&dtype.to_string(), dtype, [self.lengths[*tensor]]);
        whole.slice(0, range.clone()).reshape(shape)
    }
}
