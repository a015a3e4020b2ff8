//! Choosing elements by tensors of positions, and finding the positions of elements.

use super::parts::position;
use crate::dtype::{DType, Shape};
use crate::graph::{Tensor, require};

impl Tensor<'_> {
    /// Looks up one element for each of the integer ids, as PyTorch's `gather` does: along axis 1,
    /// `y[i, j, k] = x[i, ids[i, j, k], k]`. A negative id gives 0, and one past the end fails the run.
    ///
    /// The result has the shape of the ids, which along no other axis may exceed this tensor's.
    ///
    /// ```
    /// # let g = vkgraph::Graph::new();
    /// let x = g.constant(&[10, 11, 20, 21], [2, 2]);
    /// assert_eq!(x.gather(1, g.constant(&[1, 0], [2, 1])).evaluate::<i32>()?, [11, 20]);
    /// # Ok::<(), vkgraph::Error>(())
    /// ```
    #[track_caller]
    pub fn gather(self, axis: isize, ids: Self) -> Self {
        let gathered = self.graph().composite("gather", || {
            let ids = ids.to_ids();
            let ((shape, axis), wanted) = (self.shape_and_axis(axis)?, ids.integer_shape("ids")?);
            let others = || (0..shape.len()).filter(|&other| other != axis);
            require!(
                wanted.len() == shape.len() && others().all(|i| wanted[i] <= shape[i]),
                "the ids {wanted} do not fit {shape} outside axis {axis}"
            );
            let x = others().fold(self.decoded(), |x, i| x.slice(i as isize, ..wanted[i]));
            if axis + 1 == shape.len() {
                return Ok(x.take_along_rows(ids));
            }
            let (outer, inner) =
                (wanted[..axis].iter().product(), Shape::from(&wanted[axis + 1..]));
            let (len, step) = (shape[axis], inner.elements());
            position((len + 1).saturating_mul(step))?;
            let within = self.graph().arange(step).reshape(inner);
            let places = ids.clamp(-1, len as i32) * step as i32 + within;
            let places = places.reshape([outer, wanted[axis] * step]);
            Ok(x.reshape([outer, len * step]).take_along_rows(places).reshape(wanted))
        });
        ids.check_below("gather", self.extent(axis));
        gathered
    }

    /// NumPy's `x[i, j, ...]`, with integer ids for the first axes. They broadcast together, and
    /// give `(ids..., the other axes...)`.
    ///
    /// A negative id counts from the end, and gives zeros if it is still negative. An id past the
    /// end fails the run.
    ///
    /// ```
    /// # let g = vkgraph::Graph::new();
    /// let x = g.constant(&[10, 11, 20, 21], [2, 2]);
    /// let diagonal = x.index(&[g.arange(2), g.arange(2)]);
    /// assert_eq!(diagonal.evaluate::<i32>()?, [10, 21]);
    /// # Ok::<(), vkgraph::Error>(())
    /// ```
    #[track_caller]
    pub fn index(self, ids: &[Self]) -> Self {
        let found = self.graph().composite("index", || {
            let shape = self.checked_shape()?;
            let ids: Vec<_> = ids.iter().map(|ids| ids.to_ids()).collect();
            require!((1..=shape.len()).contains(&ids.len()), "{} indices for {shape}", ids.len());
            let common = ids.iter().try_fold(Shape::default(), |common, ids| {
                let own = ids.integer_shape("ids")?;
                common.broadcast(&own).ok_or_else(|| format!("{common} and {own} do not broadcast"))
            })?;
            let (indexed, inner) = shape.split_at(ids.len());
            let rows = position(indexed.iter().product())?;
            let mut row: Option<Self> = None;
            for (ids, len) in ids.iter().zip(indexed.iter().map(|&len| len as i32)) {
                let ids = ids.broadcast_to(&common);
                let at = ids.lt(0).select(ids + len, ids);
                let is_inside = at.ge(0) * at.lt(len);
                // A stray id leaves the row at -1, which keeps it negative along the later axes.
                let next = row.map_or(at, |row| row * len + at);
                row = Some(is_inside.select(next.maximum(-1), -1));
            }
            let table = if inner.is_empty() { self.decoded() } else { self };
            let table = table.reshape([&[rows as usize], inner].concat());
            Ok(table.get_rows(row.ok_or("there are no ids")?))
        });
        for (ids, &len) in ids.iter().zip(self.shape().iter()) {
            ids.check_below("index", len);
        }
        found
    }

    /// The `I32` coordinates `(capacity, rank)` of the first elements that are not 0, in row-major
    /// order and then rows of -1, and the scalar count of all such elements.
    ///
    /// The shapes do not depend on the data, so the host need not wait for the count. One above
    /// `capacity` tells that some were left out.
    ///
    /// ```
    /// # let g = vkgraph::Graph::new();
    /// let (places, count) = g.constant(&[0, 5, 0, 7], [4]).nonzero(3);
    /// assert_eq!(places.evaluate::<i32>()?, [1, 3, -1]);
    /// assert_eq!(count.evaluate::<i32>()?, [2]);
    /// # Ok::<(), vkgraph::Error>(())
    /// ```
    #[track_caller]
    pub fn nonzero(self, capacity: usize) -> (Self, Self) {
        self.graph().composite("nonzero", || {
            let (g, shape) = (self.graph(), self.checked_shape()?);
            require!(!shape.is_empty(), "a scalar has no coordinates");
            require!(capacity > 0, "the capacity is 0");
            let len = position(shape.elements())?;
            let is_zero = self.decoded().equals(0).to(DType::I32).reshape([len as usize]);
            let count = (-is_zero.sum(0) + len).reshape([]);
            // The sort is stable, so it moves the zeros to the end and keeps the others in order.
            let places = is_zero.argsort().zero_extended(0, 0, capacity);

            let per_axis = |of: &dyn Fn(usize) -> usize| {
                let values: Vec<i32> = (0..shape.len()).map(|axis| of(axis) as i32).collect();
                g.constant(&values, [shape.len()])
            };
            let extents = per_axis(&|axis| shape[axis]);
            let steps =
                places.unsqueeze(-1).floor_div(per_axis(&|i| shape[i + 1..].iter().product()));
            let slots = g.arange(capacity).unsqueeze(-1).broadcast_to([capacity, shape.len()]);
            Ok((slots.lt(count).select(steps - steps.floor_div(extents) * extents, -1), count))
        })
    }
}
