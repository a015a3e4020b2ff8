//! Checks and small pieces that several composites share.

use crate::dtype::{DType, Shape};
use crate::graph::{Checked, Tensor, require};

/// Where a list of `count` entries starts, which describes the last axes of `shape`.
pub(super) fn first_listed_axis(shape: &Shape, count: usize) -> Checked<usize> {
    shape.len().checked_sub(count).ok_or_else(|| format!("{shape} has fewer than {count} axes"))
}

/// The entry for `axis` of a list that has one for each of `rank` axes, or one for all.
pub(super) fn entry_for(name: &str, list: &[usize], axis: usize, rank: usize) -> Checked<usize> {
    require!([1, rank].contains(&list.len()), "{name} {list:?} for {rank} axes");
    require!(list.iter().all(|&n| n < 1 << 30), "{name} {list:?} is too large");
    Ok(list[axis % list.len()])
}

/// An extent along which positions are computed in `I32`.
pub(super) fn position(extent: usize) -> Checked<i32> {
    i32::try_from(extent).map_err(|_| format!("{extent} positions do not fit in I32"))
}

pub(super) fn require_finite(name: &str, value: f32) -> Checked<()> {
    require!(value.is_finite(), "{name} is {value}");
    Ok(())
}

pub(super) fn require_nonnegative(name: &str, value: f32) -> Checked<()> {
    require!(value.is_finite() && value >= 0.0, "{name} is {value}");
    Ok(())
}

/// `what` names the tensor in the error.
pub(super) fn require_shape(tensor: Tensor<'_>, what: &str, shape: &[usize]) -> Checked<()> {
    let has = tensor.checked_shape()?;
    require!(has[..] == *shape, "{what} must be {}, not {has}", Shape::from(shape));
    Ok(())
}

/// For the axes along which an op needs at least one element.
pub(super) fn require_nonempty(what: &str, extents: &[usize]) -> Checked<()> {
    require!(!extents.contains(&0), "{what} cannot be empty, as {} is", Shape::from(extents));
    Ok(())
}

/// The shape of a vector that lies along the `axes`th axis from the end.
pub(super) fn vector_shape(len: usize, axes: usize) -> Shape {
    std::iter::once(len).chain(std::iter::repeat_n(1, axes - 1)).collect()
}

/// The sum of at least one term, from left to right. It fuses into one dispatch.
pub(super) fn add_up<'g>(terms: impl IntoIterator<Item = Tensor<'g>>) -> Tensor<'g> {
    terms.into_iter().reduce(|sum, term| sum + term).expect("a sum has a term")
}

impl Tensor<'_> {
    /// Back in the type of `original`, if that is a float type.
    pub(super) fn to_float_type_of(self, original: Self) -> Self {
        if original.stored_dtype().is_float() { self.to(original.stored_dtype()) } else { self }
    }

    /// As `F32` if it is quantized or `I8`, so that any view of it is possible.
    pub(super) fn decoded(self) -> Self {
        if self.stored_dtype().is_encoded() { self.cast(DType::F32) } else { self }
    }

    /// As `F32` unless it is of a float type, so that no sum of it wraps.
    #[track_caller]
    pub(super) fn floating(self) -> Self {
        if self.stored_dtype().is_float() { self } else { self.to(DType::F32) }
    }

    /// For `(N, C, ...)`, the shape `(C, 1, ...)` in which a vector broadcasts along the channels.
    pub(crate) fn channel_shape(self) -> Checked<Shape> {
        let shape = self.checked_shape()?;
        require!(shape.len() >= 2, "{shape} does not fit (N, C, ...)");
        Ok(vector_shape(shape[1], shape.len() - 1))
    }

    pub(super) fn integer_shape(self, what: &str) -> Checked<Shape> {
        let operand = self.operand()?;
        require!(operand.dtype == DType::I32, "the {what} must be I32, not {}", operand.describe());
        Ok(operand.layout.shape)
    }

    /// `len` positions along `axis`, of which this tensor's start at `before`. The rest are zeros.
    pub(super) fn zero_extended(self, axis: isize, before: usize, len: usize) -> Self {
        if before == 0 && len <= self.extent(axis) {
            return self.slice(axis, ..len);
        }
        self.take(axis, self.graph().arange(len) - before as i32)
    }
}
