//! Shapes, and the type and shape of a tensor together.

use std::fmt;
use std::ops::Deref;

use serde::{Deserialize, Serialize, Serializer};

use super::short_vec::ShortVec;
use super::types::DType;

/// One number for each axis.
pub(crate) type Axes = ShortVec<usize, 4>;

/// A tensor's extents, outermost first as in NumPy. It dereferences to `[usize]`.
#[derive(Clone, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(from = "Vec<usize>")]
pub struct Shape(pub(crate) Axes);

impl Shape {
    /// The most axes that a tensor can have.
    pub const MAX_RANK: usize = 8;

    /// In [`reshape`](crate::Tensor::reshape), the one extent that follows from the others:
    /// PyTorch's -1.
    // Not `usize::MAX`, which is what an extent that overflowed becomes.
    pub const INFER: usize = usize::MAX - 1;

    /// With the extent in place of [`INFER`](Self::INFER) that gives as many elements as `source`.
    pub(crate) fn inferred(mut self, source: &Self) -> Result<Self, String> {
        let Some(axis) = self.iter().position(|&it| it == Self::INFER) else { return Ok(self) };
        self.0[axis] = 1;
        if self.contains(&Self::INFER) {
            return Err("only one extent can be inferred".to_owned());
        }
        let (others, count) = (self.elements(), source.elements());
        if others == 0 || !count.is_multiple_of(others) {
            return Err(format!("cannot view {source} as {self} with axis {axis} inferred"));
        }
        self.0[axis] = count / others;
        Ok(self)
    }

    /// The number of elements, or `usize::MAX` if that overflows.
    pub fn elements(&self) -> usize {
        self.iter().fold(1, |count, &extent| count.saturating_mul(extent))
    }

    /// Whether it has no elements.
    #[inline]
    #[allow(clippy::manual_contains, reason = "`contains` is tuned for long slices")]
    pub(crate) fn is_void(&self) -> bool {
        self.iter().any(|&extent| extent == 0)
    }

    /// The extent of the last axis: 1 for a scalar.
    pub(crate) fn row_len(&self) -> usize {
        self.last().copied().unwrap_or(1)
    }

    /// The product of all extents but the last.
    pub(crate) fn rows(&self) -> usize {
        self.iter().rev().skip(1).product()
    }

    /// This shape with another extent on the last axis.
    pub(crate) fn with_row_len(&self, len: usize) -> Self {
        self.iter().take(self.len().saturating_sub(1)).copied().chain([len]).collect()
    }

    /// The innermost extents, with 1 for axes that it lacks.
    pub(crate) fn last_axes<const COUNT: usize>(&self) -> [usize; COUNT] {
        std::array::from_fn(|i| (self.len() + i).checked_sub(COUNT).map_or(1, |axis| self[axis]))
    }

    /// What all but the last `own` axes of each shape broadcast to, if each has that many.
    pub(crate) fn common_batch(shapes: &[&Self], own: usize) -> Option<Self> {
        shapes.iter().try_fold(Self::default(), |batch, shape| {
            batch.broadcast(&shape[..shape.len().checked_sub(own)?].into())
        })
    }

    /// The shape that both broadcast to under NumPy's rules.
    pub(crate) fn broadcast(&self, other: &Self) -> Option<Self> {
        let (longer, shorter) =
            if self.len() < other.len() { (other, self) } else { (self, other) };
        let mut common = longer.clone();
        for (extent, &other) in common.0.iter_mut().rev().zip(shorter.iter().rev()) {
            match *extent {
                1 => *extent = other,
                _ if other == 1 || other == *extent => {}
                _ => return None,
            }
        }
        Some(common)
    }
}

impl Serialize for Shape {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self[..].serialize(serializer)
    }
}

impl Deref for Shape {
    type Target = [usize];

    #[inline]
    fn deref(&self) -> &[usize] {
        &self.0
    }
}

impl FromIterator<usize> for Shape {
    fn from_iter<I: IntoIterator<Item = usize>>(extents: I) -> Self {
        Self(extents.into_iter().collect())
    }
}

impl<const RANK: usize> From<[usize; RANK]> for Shape {
    fn from(extents: [usize; RANK]) -> Self {
        extents.into_iter().collect()
    }
}

impl From<&[usize]> for Shape {
    fn from(extents: &[usize]) -> Self {
        extents.iter().copied().collect()
    }
}

impl From<Vec<usize>> for Shape {
    fn from(extents: Vec<usize>) -> Self {
        extents.into_iter().collect()
    }
}

impl From<&Shape> for Shape {
    fn from(shape: &Shape) -> Self {
        shape.clone()
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let extents: Vec<String> = self.iter().map(usize::to_string).collect();
        f.pad(&format!("({})", extents.join(", ")))
    }
}

impl fmt::Debug for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// A named tensor's type and shape, without its data.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TensorInfo {
    /// The name by which graphs and files refer to it.
    pub name: String,
    /// How its elements are stored.
    pub dtype: DType,
    /// Its extents.
    pub shape: Shape,
}

impl TensorInfo {
    /// Describes a tensor.
    pub fn new(name: impl Into<String>, dtype: DType, shape: impl Into<Shape>) -> Self {
        Self { name: name.into(), dtype, shape: shape.into() }
    }

    /// Its size as GGUF stores it, or `usize::MAX` if that overflows.
    pub fn bytes(&self) -> usize {
        match self.shape.elements() {
            usize::MAX => usize::MAX,
            count => (count / self.dtype.block_len()).saturating_mul(self.dtype.block_bytes()),
        }
    }
}

impl fmt::Display for TensorInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} {} {}", self.name, self.dtype, self.shape)
    }
}

/// Why no tensor can have this type and shape, if none can.
#[inline]
pub(crate) fn check_storable(dtype: DType, shape: &Shape) -> Result<(), String> {
    // Far above any memory, and low enough that sizes and offsets never overflow.
    const MAX_ELEMENTS: u64 = 1 << 48;
    if shape.len() > Shape::MAX_RANK {
        Err(format!("{shape} has more than {} axes", Shape::MAX_RANK))
    } else if shape.iter().fold(1, |all, &n| u64::saturating_mul(all, n.max(1) as u64))
        > MAX_ELEMENTS
    {
        Err(format!("{shape} has too many elements"))
    } else if dtype.is_quantized() && !shape.row_len().is_multiple_of(dtype.block_len()) {
        Err(format!("rows of {dtype} {shape} are not whole blocks of {}", dtype.block_len()))
    } else {
        Ok(())
    }
}
