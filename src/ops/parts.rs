//! Small pieces that several composites are made of.

use crate::dtype::Shape;
use crate::graph::{Checked, Tensor, require};

/// `what` names the tensor in the error.
pub(super) fn require_shape(tensor: Tensor<'_>, what: &str, shape: &[usize]) -> Checked<()> {
    let has = tensor.checked_shape()?;
    require!(has[..] == *shape, "{what} must be {}, not {has}", Shape::from(shape));
    Ok(())
}

/// The sum of at least one term, from left to right. It fuses into one dispatch.
pub(super) fn add_up<'g>(terms: impl IntoIterator<Item = Tensor<'g>>) -> Tensor<'g> {
    terms.into_iter().reduce(|sum, term| sum + term).expect("a sum has a term")
}

impl Tensor<'_> {
    /// `len` positions along `axis`, of which this tensor's start at `before`. The rest are zeros.
    pub(super) fn zero_extended(self, axis: isize, before: usize, len: usize) -> Self {
        if before == 0 && len <= self.extent(axis) {
            return self.slice(axis, ..len);
        }
        self.take(axis, self.graph().arange(len) - before as i32)
    }
}
