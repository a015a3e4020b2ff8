//! Composite ops: each is a few lines of primitives, which fusion turns back into one dispatch.

mod activation;
mod attention;
mod audio;
mod batch_norm;
mod columns;
mod conv;
mod deform;
mod elementwise;
mod fft;
mod glu;
mod index;
mod loss;
mod lstm;
mod matmul;
mod norm;
mod parts;
mod pool;
mod random;
mod recurrent;
mod resample;
mod rope;
mod sampling;
mod select;
mod shape;
mod spectral;
mod synthesis;
mod timestep;
mod vision;

pub use conv::Conv;
pub use deform::GridSample;
pub use pool::Pool;
pub use resample::Interpolation;
pub use rope::{Rope, Yarn};
pub use sampling::Unmasking;
pub use shape::Padding;
pub use spectral::Stft;
pub use synthesis::UpFirDn;

use crate::dtype::{DType, Shape};
use crate::graph::{Checked, IntoTensor, Tensor, require};

/// Where a list of `count` entries starts, which describes the last axes of `shape`.
fn first_listed_axis(shape: &Shape, count: usize) -> Checked<usize> {
    shape.len().checked_sub(count).ok_or_else(|| format!("{shape} has fewer than {count} axes"))
}

/// An extent along which positions are computed in `I32`.
fn position(extent: usize) -> Checked<i32> {
    i32::try_from(extent).map_err(|_| format!("{extent} positions do not fit in I32"))
}

fn require_finite(name: &str, value: f32) -> Checked<()> {
    require!(value.is_finite(), "{name} is {value}");
    Ok(())
}

impl<'g> Tensor<'g> {
    /// A view with a new axis of extent 1 at position `axis` of the result.
    #[track_caller]
    pub fn unsqueeze(self, axis: isize) -> Self {
        let mut shape = self.shape();
        shape.0.push(1);
        let Some(axis) = self.reshape(&shape).resolve_axis("unsqueeze", axis) else { return self };
        shape.0[axis..].rotate_right(1);
        self.reshape(shape)
    }

    /// `min(max(x, low), high)`.
    #[track_caller]
    pub fn clamp(self, low: impl IntoTensor<'g>, high: impl IntoTensor<'g>) -> Self {
        self.maximum(low).minimum(high)
    }

    /// The `F32` mean along `axis`, which stays with extent 1.
    #[track_caller]
    pub fn mean(self, axis: isize) -> Self {
        self.floating().sum(axis) / self.extent(axis) as f32
    }

    /// The `I32` position of each row's largest value, the first on ties: `(..., 1)`.
    #[track_caller]
    pub fn argmax(self) -> Self {
        self.top_k(1).1
    }

    /// Back in the type of `original`, if that is a float type.
    fn to_float_type_of(self, original: Self) -> Self {
        if original.stored_dtype().is_float() { self.to(original.stored_dtype()) } else { self }
    }

    /// As `F32` if it is quantized or `I8`, so that any view of it is possible.
    fn decoded(self) -> Self {
        if self.stored_dtype().is_encoded() { self.cast(DType::F32) } else { self }
    }

    /// As `F32` unless it is of a float type, so that no sum of it wraps.
    #[track_caller]
    fn floating(self) -> Self {
        if self.stored_dtype().is_float() { self } else { self.to(DType::F32) }
    }

    /// The sum along `axis`, which goes.
    fn sum_away(self, axis: isize) -> Self {
        let Some(at) = self.resolve_axis("sum", axis) else { return self };
        let mut shape = self.shape();
        shape.0.remove(at);
        self.sum(axis).reshape(shape)
    }
}
