//! Tensors that keep their contents between runs.

use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::backend::StateMemory;
use super::catalog::Catalog;
use super::device::Device;
use crate::dtype::{Element, TensorInfo, check_storable, read_elements};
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
    /// Locked while work on the tensors is queued.
    condition: Mutex<Condition>,
}

struct Condition {
    /// The failure that left the contents undefined, if there was one.
    fault: Option<String>,
    /// For each tensor, whether it was written since it was filled with zeros.
    has_values: Vec<bool>,
}

/// What some work does with the tensors at these positions.
#[derive(Default)]
pub(super) struct Usage {
    /// Parameters, for which zeros would be a mistake.
    pub needs: Vec<usize>,
    pub writes: Vec<usize>,
}

impl Device {
    /// Allocates state tensors, filled with zeros.
    ///
    /// # Errors
    /// [`Error::Invalid`] if a name repeats or a shape does not suit its type, and
    /// [`Error::OutOfMemory`].
    pub fn state(&self, tensors: &[TensorInfo]) -> Result<State> {
        let catalog = Catalog::new("state tensor", tensors.to_vec())?;
        Ok(State::new(self, catalog, self.backend().state(tensors, self.limits())?, false))
    }
}

impl State {
    pub(super) fn new(
        device: &Device,
        catalog: Catalog,
        memory: Arc<dyn StateMemory>,
        has_values: bool,
    ) -> Self {
        let has_values = vec![has_values; catalog.tensors().len()];
        let condition = Mutex::new(Condition { fault: None, has_values });
        Self(Arc::new(Shared { device: device.clone(), catalog, memory, condition }))
    }

    /// Every tensor, in the order given to [`Device::state`].
    pub fn tensors(&self) -> &[TensorInfo] {
        self.0.catalog.tensors()
    }

    /// Whether a tensor has this name.
    pub fn contains(&self, name: &str) -> bool {
        self.0.catalog.position(name).is_some()
    }

    /// Fills every tensor with zeros, and makes the state valid. Parameters must be set again.
    ///
    /// # Errors
    /// [`Error::DeviceLost`], after which the state stays invalid.
    pub fn reset(&self) -> Result<()> {
        let mut condition = self.lock();
        let result = self.0.memory.zero();
        condition.has_values.fill(false);
        condition.fault = result.as_ref().err().map(Error::to_string);
        result
    }

    /// Changes the number of a tensor's entries, which is its first extent. Those that remain keep
    /// their values, and new ones are zeros. For a moment, the tensor takes memory at both sizes.
    ///
    /// Drop the state's programs first, and compile them again for the new shape. That builds no
    /// pipeline for `set_rows` or paged attention, as long as the tensor fits in one binding.
    ///
    /// ```
    /// # use vkgraph::{DType, Device, TensorInfo};
    /// let mut state = Device::best()?.state(&[TensorInfo::new("pool", DType::I32, [1, 2])])?;
    /// state.set("pool", &[1, 2])?;
    /// state.resize("pool", 2)?;
    /// assert_eq!(state.get::<i32>("pool")?, [1, 2, 0, 0]);
    /// # Ok::<(), vkgraph::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::NotFound`], [`Error::OutOfMemory`], and [`Error::Invalid`] if a program or a clone
    /// has the state, or an entry is not whole blocks and whole words of 4 bytes. The tensor is then
    /// as it was.
    pub fn resize(&mut self, name: &str, entries: usize) -> Result<()> {
        let position = self.0.catalog.find(name)?;
        let old = self.tensors()[position].clone();
        let refuse = |reason: &str| Error::Invalid(format!("cannot resize {old}: {reason}"));
        let entry = old.shape.get(1..).ok_or_else(|| refuse("it is a scalar"))?;
        let new = TensorInfo::new(name, old.dtype, [&[entries], entry].concat());
        check_storable(old.dtype, &new.shape).map_err(|reason| refuse(&reason))?;
        let is_whole = match old.dtype.is_quantized() {
            true => !entry.is_empty(),
            false => old.dtype.bytes(entry.iter().product()).is_multiple_of(4),
        };
        if !is_whole {
            return Err(refuse("its entries are not whole blocks and whole words of 4 bytes"));
        }
        let in_use = || refuse("a program or a clone of the state still has it");
        let Shared { device, catalog, memory, .. } =
            Arc::get_mut(&mut self.0).ok_or_else(in_use)?;
        Arc::get_mut(memory).ok_or_else(in_use)?.resize(position, [&old, &new], device.limits())?;
        catalog.replace(position, new);
        Ok(())
    }

    /// Replaces a tensor's elements.
    ///
    /// # Errors
    /// [`Error::NotFound`], [`Error::Mismatch`] for another type or length, and
    /// [`Error::InvalidState`].
    pub fn set<T: Element>(&self, name: &str, values: &[T]) -> Result<()> {
        self.0.catalog.find_elements(name, T::DTYPE, values.len())?;
        self.set_bytes(name, bytemuck::cast_slice(values))
    }

    /// Replaces a tensor of any type with bytes that are laid out as in GGUF.
    ///
    /// # Errors
    /// [`Error::NotFound`], [`Error::Mismatch`] for another length, and [`Error::InvalidState`].
    pub fn set_bytes(&self, name: &str, bytes: &[u8]) -> Result<()> {
        let position = self.0.catalog.find_bytes(name, bytes.len())?;
        self.take_turn(&Usage { needs: Vec::new(), writes: vec![position] }, || {
            self.0.memory.write(position, bytes)
        })
    }

    /// Reads a tensor's elements.
    ///
    /// # Errors
    /// [`Error::NotFound`], [`Error::Mismatch`] for another type, and [`Error::InvalidState`].
    pub fn get<T: Element>(&self, name: &str) -> Result<Vec<T>> {
        let position = self.0.catalog.find_readable(name, T::DTYPE)?;
        let TensorInfo { dtype, shape, .. } = &self.tensors()[position];
        let mut values = bytemuck::zeroed_vec(shape.elements());
        read_elements(*dtype, &mut values, |bytes| self.read(position, bytes))?;
        Ok(values)
    }

    /// Reads a tensor of any type, laid out as in GGUF.
    ///
    /// # Errors
    /// [`Error::NotFound`] and [`Error::InvalidState`].
    pub fn get_bytes(&self, name: &str) -> Result<Vec<u8>> {
        let position = self.0.catalog.find(name)?;
        let mut bytes = vec![0; self.tensors()[position].bytes()];
        self.read(position, &mut bytes)?;
        Ok(bytes)
    }

    fn read(&self, position: usize, bytes: &mut [u8]) -> Result<()> {
        self.take_turn(&Usage::default(), || self.0.memory.read(position, bytes))
    }

    /// Does `work` under the state's lock. If it writes and fails, the state is invalid.
    pub(super) fn take_turn(&self, usage: &Usage, work: impl FnOnce() -> Result<()>) -> Result<()> {
        let mut condition = self.lock();
        if let Some(cause) = &condition.fault {
            return Err(Error::InvalidState(cause.clone()));
        }
        if let Some(&unset) = usage.needs.iter().find(|&&at| !condition.has_values[at]) {
            let info = &self.tensors()[unset];
            let message = format!(
                "parameter {info} has no values: call `Module::initialize` or `load_checkpoint` first"
            );
            return Err(Error::NoValues { name: info.name.clone(), message });
        }
        usage.writes.iter().for_each(|&at| condition.has_values[at] = true);
        work().inspect_err(|error| {
            condition.fault = (!usage.writes.is_empty()).then(|| error.to_string());
        })
    }

    pub(super) fn invalidate(&self, cause: &Error) {
        self.lock().fault.get_or_insert_with(|| cause.to_string());
    }

    fn lock(&self) -> MutexGuard<'_, Condition> {
        self.0.condition.lock().unwrap_or_else(|poisoned| {
            self.0.condition.clear_poison();
            let mut condition = PoisonError::into_inner(poisoned);
            condition.fault = Some("a run panicked".to_owned());
            condition
        })
    }
}

impl fmt::Debug for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("State").field("tensors", &self.tensors().len()).finish_non_exhaustive()
    }
}
