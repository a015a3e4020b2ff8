//! ONNX's element types, and tensors on the host.

use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicU64, Ordering};

use bytes::Bytes;

use super::{ensure, refuse};
use crate::{DType, Element, Result, Shape, bf16, f16};

/// An element type as the file states it. Tensors may hold it in a wider [`DType`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Type {
    F16,
    BF16,
    F32,
    F64,
    Bool,
    U4,
    I4,
    U8,
    I8,
    U16,
    I16,
    I32,
    I64,
}

impl Type {
    /// From a `TensorProto.DataType`.
    pub fn numbered(number: i64) -> Result<Self> {
        Ok(match number {
            1 => Self::F32,
            2 => Self::U8,
            3 => Self::I8,
            4 => Self::U16,
            5 => Self::I16,
            6 => Self::I32,
            7 => Self::I64,
            9 => Self::Bool,
            10 => Self::F16,
            11 => Self::F64,
            16 => Self::BF16,
            21 => Self::U4,
            22 => Self::I4,
            8 => refuse!("the type STRING"),
            12 | 13 => refuse!("the type UINT{}", 32 * (number - 11)),
            14 | 15 => refuse!("a complex type"),
            17..=20 | 23 | 24 | 27 | 28 => refuse!("a float type of at most 8 bits"),
            _ => refuse!("type number {number}"),
        })
    }

    /// The type in which the host holds it.
    pub fn dtype(self) -> DType {
        match self {
            Self::F16 => DType::F16,
            Self::BF16 => DType::BF16,
            Self::F32 => DType::F32,
            Self::F64 => DType::F64,
            Self::Bool => DType::Bool,
            Self::U4 | Self::U8 => DType::U8,
            Self::I4 | Self::I8 => DType::I8,
            Self::U16 | Self::I16 | Self::I32 => DType::I32,
            Self::I64 => DType::I64,
        }
    }

    pub fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::BF16 | Self::F32 | Self::F64)
    }

    /// The values of an integer type of fewer than 32 bits.
    pub fn small_range(self) -> Option<RangeInclusive<i32>> {
        match self {
            Self::U4 => Some(0..=15),
            Self::I4 => Some(-8..=7),
            Self::U8 => Some(0..=255),
            Self::I8 => Some(-128..=127),
            Self::U16 => Some(0..=65535),
            Self::I16 => Some(-32768..=32767),
            _ => None,
        }
    }
}

/// Refuses a shape so large that products of its extents might overflow.
pub(super) fn check_shape(shape: &Shape) -> Result<()> {
    const MAX_ELEMENTS: usize = 1 << 40;
    ensure!(shape.len() <= Shape::MAX_RANK, "{shape} has more than {} axes", Shape::MAX_RANK);
    let filled = Shape::from_iter(shape.iter().map(|&extent| extent.max(1)));
    ensure!(filled.elements() <= MAX_ELEMENTS, "{shape} has more than 2^40 elements");
    Ok(())
}

/// A tensor on the host. Clones share its bytes.
#[derive(Clone, Debug)]
pub(super) struct Array {
    pub kind: Type,
    /// How the bytes hold it: as [`Type::dtype`] says, or for integers also as `I32`.
    pub dtype: DType,
    pub shape: Shape,
    pub bytes: Bytes,
    /// Only clones share it.
    pub id: u64,
    /// Whether it follows from the file alone, and so is the same in every plan.
    pub is_constant: bool,
}

impl Array {
    pub fn new(kind: Type, dtype: DType, shape: impl Into<Shape>, bytes: impl Into<Bytes>) -> Self {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        let id = COUNT.fetch_add(1, Ordering::Relaxed);
        Self { kind, dtype, shape: shape.into(), bytes: bytes.into(), id, is_constant: false }
    }

    /// Integers wrap to the type, as they do in a cast.
    pub fn from_ints(kind: Type, shape: impl Into<Shape>, values: &[i64]) -> Self {
        let values = values.iter().map(|&x| match kind.small_range().map(|it| it.into_inner()) {
            Some((low, high)) => {
                x.wrapping_sub(low.into()).rem_euclid((high - low + 1).into()) + i64::from(low)
            }
            None => x,
        });
        let bytes = match kind.dtype() {
            DType::I64 => pack(values),
            DType::I32 => pack(values.map(|x| x as i32)),
            DType::I8 | DType::U8 => pack(values.map(|x| x as u8)),
            DType::Bool => pack(values.map(|x| x != 0)),
            _ => return Self::from_floats(kind, shape, &Vec::from_iter(values.map(|x| x as f64))),
        };
        Self::new(kind, kind.dtype(), shape, bytes)
    }

    pub fn from_floats(kind: Type, shape: impl Into<Shape>, values: &[f64]) -> Self {
        let values = values.iter().copied();
        let bytes = match kind {
            Type::F16 => pack(values.map(f16::from_f64)),
            Type::BF16 => pack(values.map(bf16::from_f64)),
            Type::F32 => pack(values.map(|x| x as f32)),
            Type::F64 => pack(values),
            Type::Bool => pack(values.map(|x| x != 0.0)),
            _ => return Self::from_ints(kind, shape, &Vec::from_iter(values.map(|x| x as i64))),
        };
        Self::new(kind, kind.dtype(), shape, bytes)
    }

    /// An `I64` vector.
    pub fn list(values: impl IntoIterator<Item = usize>) -> Self {
        let values = Vec::from_iter(values.into_iter().map(|x| x as i64));
        Self::from_ints(Type::I64, [values.len()], &values)
    }

    pub fn len(&self) -> usize {
        self.shape.elements()
    }

    /// Floats are rounded towards zero.
    pub fn ints(&self) -> Vec<i64> {
        match self.dtype {
            DType::I64 => self.each(i64::from_le_bytes),
            DType::I32 => self.each(|bytes| i32::from_le_bytes(bytes).into()),
            DType::I8 => self.each(|bytes| i8::from_le_bytes(bytes).into()),
            DType::U8 => self.each(|[byte]| byte.into()),
            DType::Bool => self.each(|[byte]| (byte != 0).into()),
            _ => self.floats().into_iter().map(|x| x as i64).collect(),
        }
    }

    pub fn floats(&self) -> Vec<f64> {
        match self.dtype {
            DType::F16 => self.each(|bytes| f16::from_le_bytes(bytes).into()),
            DType::BF16 => self.each(|bytes| bf16::from_le_bytes(bytes).into()),
            DType::F32 => self.each(|bytes| f32::from_le_bytes(bytes).into()),
            DType::F64 => self.each(f64::from_le_bytes),
            _ => self.ints().into_iter().map(|x| x as f64).collect(),
        }
    }

    /// `T` is its `dtype`, or `Bool` is read as any number.
    pub fn elements<T: Element>(&self) -> Result<Vec<T>> {
        let mut values = bytemuck::zeroed_vec(self.len());
        crate::dtype::read_elements(self.dtype, &mut values, |bytes| {
            bytes.copy_from_slice(&self.bytes);
            Ok(())
        })?;
        Ok(values)
    }

    pub fn cast(&self, kind: Type) -> Self {
        match self.kind.is_float() {
            _ if (self.kind, self.dtype) == (kind, kind.dtype()) => self.clone(),
            true => Self::from_floats(kind, &self.shape, &self.floats()),
            false => Self::from_ints(kind, &self.shape, &self.ints()),
        }
    }

    /// Held as `I32` if it is `I64` and every element fits, since a device is faster on that.
    pub fn narrowed(&self) -> Self {
        let narrow = |x: i64| i32::try_from(x).ok();
        let values = (self.dtype == DType::I64).then(|| self.ints().into_iter().map(narrow));
        match values.and_then(Iterator::collect::<Option<Vec<_>>>) {
            Some(values) => Self { dtype: DType::I32, bytes: pack(values), ..self.clone() },
            None => self.clone(),
        }
    }

    /// The same bytes under a shape with as many elements.
    pub fn reshaped(&self, shape: impl Into<Shape>) -> Self {
        Self::new(self.kind, self.dtype, shape, self.bytes.clone())
    }

    fn each<T, const SIZE: usize>(&self, read: impl Fn([u8; SIZE]) -> T) -> Vec<T> {
        self.bytes.as_chunks().0.iter().map(|&bytes| read(bytes)).collect()
    }
}

fn pack<T: bytemuck::NoUninit>(values: impl IntoIterator<Item = T>) -> Bytes {
    Bytes::copy_from_slice(bytemuck::cast_slice(&Vec::from_iter(values)))
}
