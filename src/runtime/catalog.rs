//! Finds tensors by name, and says what is wrong with a request for one.

use std::collections::HashMap;

use crate::dtype::{DType, TensorInfo, check_storable};
use crate::error::{Error, Result};

/// Valid tensors with distinct names.
#[derive(Debug)]
pub(super) struct Catalog {
    /// What messages call one of them.
    noun: &'static str,
    tensors: Vec<TensorInfo>,
    positions: HashMap<String, usize>,
}

impl Catalog {
    pub fn new(noun: &'static str, tensors: Vec<TensorInfo>) -> Result<Self> {
        let mut positions = HashMap::with_capacity(tensors.len());
        for (position, TensorInfo { name, dtype, shape }) in tensors.iter().enumerate() {
            check_storable(*dtype, shape)
                .map_err(|reason| Error::Invalid(format!("{noun} {name:?}: {reason}")))?;
            if positions.insert(name.clone(), position).is_some() {
                return Err(Error::Invalid(format!("two {noun}s are named {name:?}")));
            }
        }
        Ok(Self { noun, tensors, positions })
    }

    pub fn tensors(&self) -> &[TensorInfo] {
        &self.tensors
    }

    /// Replaces a tensor with a valid one of the same name.
    pub fn replace(&mut self, position: usize, info: TensorInfo) {
        self.tensors[position] = info;
    }

    pub fn position(&self, name: &str) -> Option<usize> {
        self.positions.get(name).copied()
    }

    pub fn find(&self, name: &str) -> Result<usize> {
        self.position(name).ok_or_else(|| missing(self.noun, name, &self.tensors))
    }

    /// Finds a tensor that a graph declares.
    pub fn find_declared(&self, declared: &TensorInfo) -> Result<usize> {
        let position = self.find(&declared.name)?;
        let held @ TensorInfo { dtype, shape, .. } = &self.tensors[position];
        if held != declared {
            let noun = self.noun;
            let message =
                format!("the graph declares {noun} {declared}, but it is {dtype} {shape}");
            return Err(Error::Mismatch { name: declared.name.clone(), message });
        }
        Ok(position)
    }

    /// Finds a tensor of a given type.
    fn find_typed(&self, name: &str, dtype: DType) -> Result<usize> {
        let position = self.find(name)?;
        let info = &self.tensors[position];
        if info.dtype != dtype {
            let message = format!("{} {info} does not hold {dtype}", self.noun);
            return Err(Error::Mismatch { name: name.to_owned(), message });
        }
        Ok(position)
    }

    /// Finds a tensor that can be read as a given type: `Bool` can be read as any.
    pub fn find_readable(&self, name: &str, dtype: DType) -> Result<usize> {
        let position = self.find(name)?;
        if self.tensors[position].dtype == DType::Bool {
            Ok(position)
        } else {
            self.find_typed(name, dtype)
        }
    }

    /// Finds a tensor of `len` elements of a given type.
    pub fn find_elements(&self, name: &str, dtype: DType, len: usize) -> Result<usize> {
        let position = self.find_typed(name, dtype)?;
        self.check_len(position, self.tensors[position].shape.elements(), len, "elements")
    }

    /// Finds a tensor of `len` bytes.
    pub fn find_bytes(&self, name: &str, len: usize) -> Result<usize> {
        let position = self.find(name)?;
        self.check_len(position, self.tensors[position].bytes(), len, "bytes")
    }

    pub fn check_len(
        &self,
        position: usize,
        has: usize,
        given: usize,
        unit: &str,
    ) -> Result<usize> {
        if has != given {
            let (noun, info) = (self.noun, &self.tensors[position]);
            let message = format!("{noun} {info} has {has} {unit}, not {given}");
            return Err(Error::Mismatch { name: info.name.clone(), message });
        }
        Ok(position)
    }
}

/// The error for a name that none of `known` has.
pub(super) fn missing<'a>(
    noun: &'static str,
    name: &str,
    known: impl IntoIterator<Item = &'a TensorInfo>,
) -> Error {
    Error::not_found(noun, name, known.into_iter().map(|info| info.name.as_str()))
}
