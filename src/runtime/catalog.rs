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
            return Err(Error::Invalid(message));
        }
        Ok(position)
    }

    /// Finds a tensor of a given type.
    fn find_typed(&self, name: &str, dtype: DType) -> Result<usize> {
        let position = self.find(name)?;
        let info = &self.tensors[position];
        if info.dtype != dtype {
            return Err(Error::Invalid(format!("{} {info} does not hold {dtype}", self.noun)));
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
            return Err(Error::Invalid(format!("{noun} {info} has {has} {unit}, not {given}")));
        }
        Ok(position)
    }
}

/// The error for a name that none of `known` has.
pub(super) fn missing<'a>(
    noun: &str,
    name: &str,
    known: impl IntoIterator<Item = &'a TensorInfo>,
) -> Error {
    const SHOWN: usize = 8;
    let known: Vec<_> = known.into_iter().collect();
    let shown: Vec<_> = known.iter().take(SHOWN).map(|info| format!("{:?}", info.name)).collect();
    let list = match known.len() {
        0 => "none".to_owned(),
        1..=SHOWN => shown.join(", "),
        len => format!("{} and {} more", shown.join(", "), len - SHOWN),
    };
    Error::Invalid(format!("there is no {noun} named {name:?} (found: {list})"))
}
