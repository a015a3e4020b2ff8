//! Tensors that keep their contents between runs.

use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::backend::StateMemory;
use super::catalog::Catalog;
use super::device::Device;
use crate::dtype::{Element, TensorInfo};
use crate::error::{Error, Result};

/// Tensors that programs share and change, such as a KV cache. Clones refer to the same ones.
///
/// Runs, reads and writes on one `State` happen one at a time, in the order of the calls. Its
/// programs therefore share their scratch memory too. A run that fails or is cancelled leaves the
/// state invalid until [`reset`](Self::reset).
#[derive(Clone)]
pub struct State(pub(super) Arc<Shared>);

pub(super) struct Shared {
    pub device: Device,
    pub catalog: Catalog,
    pub memory: Arc<dyn StateMemory>,
    /// Why the contents mean nothing, if so. It is locked while work on them is queued.
    fault: Mutex<Option<String>>,
}

impl Device {
    /// Allocates state tensors, filled with zeros.
    pub fn state(&self, tensors: &[TensorInfo]) -> Result<State> {
        let catalog = Catalog::new("state tensor", tensors.to_vec())?;
        Ok(State::new(self, catalog, self.backend().state(tensors, self.limits())?))
    }
}

impl State {
    pub(super) fn new(device: &Device, catalog: Catalog, memory: Arc<dyn StateMemory>) -> Self {
        Self(Arc::new(Shared { device: device.clone(), catalog, memory, fault: Mutex::default() }))
    }

    /// Every tensor, in the order given to [`Device::state`].
    pub fn tensors(&self) -> &[TensorInfo] {
        self.0.catalog.tensors()
    }

    /// Fills every tensor with zeros, and makes the state valid.
    pub fn reset(&self) -> Result<()> {
        let mut fault = self.lock();
        let result = self.0.memory.zero();
        *fault = result.as_ref().err().map(Error::to_string);
        result
    }

    /// Replaces a tensor's elements.
    pub fn set<T: Element>(&self, name: &str, values: &[T]) -> Result<()> {
        self.0.catalog.find_elements(name, T::DTYPE, values.len())?;
        self.set_bytes(name, bytemuck::cast_slice(values))
    }

    /// Replaces a tensor of any type with bytes that are laid out as in GGUF.
    pub fn set_bytes(&self, name: &str, bytes: &[u8]) -> Result<()> {
        let position = self.0.catalog.find_bytes(name, bytes.len())?;
        self.take_turn(true, || self.0.memory.write(position, bytes))
    }

    /// Reads a tensor's elements.
    pub fn get<T: Element>(&self, name: &str) -> Result<Vec<T>> {
        self.read(self.0.catalog.find_typed(name, T::DTYPE)?)
    }

    /// Reads a tensor of any type, laid out as in GGUF.
    pub fn get_bytes(&self, name: &str) -> Result<Vec<u8>> {
        self.read(self.0.catalog.find(name)?)
    }

    fn read<T: bytemuck::Pod>(&self, position: usize) -> Result<Vec<T>> {
        let mut values = bytemuck::zeroed_vec(self.tensors()[position].bytes() / size_of::<T>());
        let bytes = bytemuck::cast_slice_mut(&mut values);
        self.take_turn(false, || self.0.memory.read(position, bytes))?;
        Ok(values)
    }

    /// Does `work` while nobody else does any. If it `writes` and fails, the state is invalid.
    pub(super) fn take_turn<T>(&self, writes: bool, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let mut fault = self.lock();
        if let Some(cause) = &*fault {
            let message = format!("the state is invalid until it is reset, after this: {cause}");
            return Err(Error::Invalid(message));
        }
        work().inspect_err(|error| *fault = writes.then(|| error.to_string()))
    }

    pub(super) fn invalidate(&self, cause: &Error) {
        self.lock().get_or_insert_with(|| cause.to_string());
    }

    fn lock(&self) -> MutexGuard<'_, Option<String>> {
        self.0.fault.lock().unwrap_or_else(|poisoned| {
            self.0.fault.clear_poison();
            let mut fault = PoisonError::into_inner(poisoned);
            *fault = Some("a run panicked".to_owned());
            fault
        })
    }
}

impl fmt::Debug for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("State").field("tensors", &self.tensors().len()).finish_non_exhaustive()
    }
}
