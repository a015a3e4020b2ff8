//! The Rust types in which the host sees tensors.

use half::{bf16, f16};

use super::types::DType;
use crate::error::Result;

/// A Rust type that tensors can be filled from and read into.
pub trait Element: bytemuck::NoUninit + bytemuck::Zeroable + Send + Sync + sealed::Sealed {
    /// The matching tensor type.
    const DTYPE: DType;
}

mod sealed {
    pub trait Sealed: Sized {
        fn from_bool(flag: bool) -> Self;

        /// `None` if not all bytes are valid elements.
        fn as_bytes_mut(elements: &mut [Self]) -> Option<&mut [u8]>;
    }
}

macro_rules! numbers {
    ($($rust:ty => $dtype:ident),*) => {$(
        impl Element for $rust {
            const DTYPE: DType = DType::$dtype;
        }

        impl sealed::Sealed for $rust {
            fn from_bool(flag: bool) -> Self {
                Self::try_from(u8::from(flag)).unwrap_or_default()
            }

            fn as_bytes_mut(elements: &mut [Self]) -> Option<&mut [u8]> {
                Some(bytemuck::cast_slice_mut(elements))
            }
        }
    )*};
}

numbers!(f32 => F32, f16 => F16, bf16 => BF16, i8 => I8, u8 => U8, i32 => I32, i64 => I64);

impl Element for bool {
    const DTYPE: DType = DType::Bool;
}

impl sealed::Sealed for bool {
    fn from_bool(flag: bool) -> Self {
        flag
    }

    fn as_bytes_mut(_: &mut [Self]) -> Option<&mut [u8]> {
        None
    }
}

/// Fills `out` from a tensor of `T`'s type or of `Bool`, whose bytes `read` gives.
pub(crate) fn read_elements<T: Element>(
    dtype: DType,
    out: &mut [T],
    read: impl FnOnce(&mut [u8]) -> Result<()>,
) -> Result<()> {
    if let Some(bytes) = T::as_bytes_mut(out).filter(|_| dtype != DType::Bool) {
        return read(bytes);
    }
    let mut flags = vec![0; out.len()];
    read(&mut flags)?;
    out.iter_mut().zip(flags).for_each(|(element, flag)| *element = T::from_bool(flag != 0));
    Ok(())
}
