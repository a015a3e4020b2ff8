//! Sorting and ranking along any axis. The lower position wins a tie.

use crate::dtype::DType;
use crate::graph::{Tensor, require};

impl Tensor<'_> {
    /// The values in ascending order along `axis`, and their `I32` positions. The sort is stable,
    /// and NaN counts as the largest value.
    ///
    /// ```
    /// # let g = vkgraph::Graph::new();
    /// let (values, positions) = g.constant(&[30, 10, 20], [3]).sort(0);
    /// assert_eq!(values.evaluate::<i32>()?, [10, 20, 30]);
    /// assert_eq!(positions.evaluate::<i32>()?, [1, 2, 0]);
    /// # Ok::<(), vkgraph::Error>(())
    /// ```
    #[track_caller]
    pub fn sort(self, axis: isize) -> (Self, Self) {
        self.graph().composite("sort", || Ok(self.sorted_by(axis, Self::argsort)))
    }

    /// Like [`sort`](Self::sort), with the largest value first.
    ///
    /// ```
    /// # let g = vkgraph::Graph::new();
    /// let (values, _) = g.constant(&[30, 10, 20], [3]).sort_descending(0);
    /// assert_eq!(values.evaluate::<i32>()?, [30, 20, 10]);
    /// # Ok::<(), vkgraph::Error>(())
    /// ```
    #[track_caller]
    pub fn sort_descending(self, axis: isize) -> (Self, Self) {
        self.graph()
            .composite("sort_descending", || Ok(self.sorted_by(axis, Self::argsort_descending)))
    }

    /// [`argsort`](Self::argsort) along any axis. For the other order, take the positions of
    /// [`sort_descending`](Self::sort_descending).
    ///
    /// ```
    /// # let g = vkgraph::Graph::new();
    /// let x = g.constant(&[9, 1, 2, 8], [2, 2]);
    /// assert_eq!(x.argsort_along(0).evaluate::<i32>()?, [1, 0, 0, 1]);
    /// # Ok::<(), vkgraph::Error>(())
    /// ```
    #[track_caller]
    pub fn argsort_along(self, axis: isize) -> Self {
        self.graph().composite("argsort_along", || Ok(self.along(axis, Self::argsort)))
    }

    /// [`top_k`](Self::top_k) along any axis.
    ///
    /// ```
    /// # let g = vkgraph::Graph::new();
    /// let (values, _) = g.constant(&[2.0_f32, 9.0, 5.0], [3, 1]).top_k_along(0, 2);
    /// assert_eq!(values.evaluate::<f32>()?, [9.0, 5.0]);
    /// # Ok::<(), vkgraph::Error>(())
    /// ```
    #[track_caller]
    pub fn top_k_along(self, axis: isize, k: usize) -> (Self, Self) {
        self.graph().composite("top_k_along", || {
            let (values, positions) = self.transpose(axis, -1).top_k(k);
            Ok((values.transpose(axis, -1), positions.transpose(axis, -1)))
        })
    }

    /// The `I32` position of each row's largest value, or of its first NaN: `(..., 1)`.
    ///
    /// ```
    /// # let g = vkgraph::Graph::new();
    /// assert_eq!(g.constant(&[2.0_f32, 9.0, 9.0], [3]).argmax().evaluate::<i32>()?, [1]);
    /// # Ok::<(), vkgraph::Error>(())
    /// ```
    #[track_caller]
    pub fn argmax(self) -> Self {
        self.graph().composite("argmax", || {
            require!(self.shape().row_len() > 0, "the rows of {} are empty", self.shape());
            Ok(match self.stored_dtype() {
                DType::I64 | DType::U8 => self.equals(self.max(-1)).to(DType::F32).argmax(),
                dtype if dtype.is_integer() => self.argsort_descending().slice(-1, ..1),
                _ => self.top_k(1).1,
            })
        })
    }

    /// The `I32` position of each row's smallest value, or of its first NaN: `(..., 1)`.
    ///
    /// ```
    /// # let g = vkgraph::Graph::new();
    /// assert_eq!(g.constant(&[2.0_f32, -9.0, 5.0], [3]).argmin().evaluate::<i32>()?, [1]);
    /// # Ok::<(), vkgraph::Error>(())
    /// ```
    #[track_caller]
    pub fn argmin(self) -> Self {
        self.graph().composite("argmin", || Ok(self.reversed_order().argmax()))
    }

    /// [`argmax`](Self::argmax) along any axis, which stays with extent 1.
    ///
    /// ```
    /// # let g = vkgraph::Graph::new();
    /// assert_eq!(g.constant(&[9, 1, 2, 8], [2, 2]).argmax_along(0).evaluate::<i32>()?, [0, 1]);
    /// # Ok::<(), vkgraph::Error>(())
    /// ```
    #[track_caller]
    pub fn argmax_along(self, axis: isize) -> Self {
        self.graph().composite("argmax_along", || Ok(self.along(axis, Self::argmax)))
    }

    /// [`argmin`](Self::argmin) along any axis, which stays with extent 1.
    ///
    /// ```
    /// # let g = vkgraph::Graph::new();
    /// assert_eq!(g.constant(&[9, 1, 2, 8], [2, 2]).argmin_along(0).evaluate::<i32>()?, [1, 0]);
    /// # Ok::<(), vkgraph::Error>(())
    /// ```
    #[track_caller]
    pub fn argmin_along(self, axis: isize) -> Self {
        self.graph().composite("argmin_along", || Ok(self.along(axis, Self::argmin)))
    }

    fn sorted_by(self, axis: isize, argsort: fn(Self) -> Self) -> (Self, Self) {
        let rows = self.transpose(axis, -1);
        let positions = argsort(rows);
        (rows.take_along_rows(positions).transpose(axis, -1), positions.transpose(axis, -1))
    }
}
