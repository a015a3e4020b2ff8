//! Composite ops: each is a few lines of primitives, which fusion turns back into one dispatch.

mod conv;
mod rope;

pub use conv::Conv;
pub use rope::Rope;

use crate::graph::{IntoTensor, Tensor};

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

    /// `max(x, 0)`.
    #[track_caller]
    pub fn relu(self) -> Self {
        self.maximum(0)
    }

    /// `min(max(x, low), high)`.
    #[track_caller]
    pub fn clamp(self, low: impl IntoTensor<'g>, high: impl IntoTensor<'g>) -> Self {
        self.maximum(low).minimum(high)
    }

    /// The mean along `axis`, which stays with extent 1.
    #[track_caller]
    pub fn mean(self, axis: isize) -> Self {
        self.sum(axis) / self.extent(axis) as f32
    }

    /// The `I32` position of each row's largest value, the first on ties: `(..., 1)`.
    #[track_caller]
    pub fn argmax(self) -> Self {
        self.top_k(1).1
    }
}
