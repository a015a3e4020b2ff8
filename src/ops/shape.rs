//! Copies that move elements: padding, rolling, flipping, tiling, diagonals and triangles.
//!
//! A list with an entry for each axis may be short. It then describes the last axes.

use super::parts::{first_listed_axis, position, require_nonempty, vector_shape};
use crate::dtype::{DType, Shape};
use crate::graph::{Checked, Tensor, require};

/// What [`Tensor::pad`] adds, shown for two elements on each side of `1 2 3`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Padding {
    /// `c c 1 2 3 c c`
    Constant(f32),
    /// `3 2 1 2 3 2 1`. Each amount must be less than the extent.
    Reflect,
    /// `1 1 1 2 3 3 3`
    Replicate,
    /// `2 3 1 2 3 1 2`
    Circular,
}

/// Brings positions into `0..len` by whole turns.
fn wrapped(positions: Tensor<'_>, len: i32) -> Tensor<'_> {
    positions - positions.floor_div(len) * len
}

impl Tensor<'_> {
    /// Adds `[before, after]` elements to each of the last axes.
    ///
    /// The amounts are in the order of the axes, where PyTorch lists the last axis first.
    ///
    /// ```
    /// use vkgraph::Padding;
    /// # let g = vkgraph::Graph::new();
    /// let padded = g.arange(3).pad([[2, 1]], Padding::Reflect);
    /// assert_eq!(padded.evaluate::<i32>()?, [2, 1, 0, 1, 2, 1]);
    /// # Ok::<(), vkgraph::Error>(())
    /// ```
    #[track_caller]
    pub fn pad(self, amounts: impl AsRef<[[usize; 2]]>, padding: Padding) -> Self {
        self.graph().composite("pad", || {
            let (shape, amounts) = (self.checked_shape()?, amounts.as_ref());
            let first = first_listed_axis(&shape, amounts.len())?;
            let (mut sources, mut insides) = (Vec::new(), Vec::new());
            for (axis, &[before, after]) in (first..).zip(amounts) {
                if before == 0 && after == 0 {
                    sources.push(None);
                    continue;
                }
                if !matches!(padding, Padding::Constant(_)) {
                    require_nonempty("an axis that pads itself", &shape[axis..=axis])?;
                }
                let padded = shape[axis].saturating_add(before).saturating_add(after);
                position(padded)?;
                let (places, start, len) =
                    (self.graph().arange(padded), before as i32, shape[axis] as i32);
                let source = places - start;
                sources.push(Some(match padding {
                    Padding::Constant(_) => {
                        let places = places.reshape(vector_shape(padded, shape.len() - axis));
                        insides.push(places.ge(start) * places.lt(start + len));
                        source
                    }
                    Padding::Reflect => {
                        require!(
                            before.max(after) < shape[axis],
                            "cannot reflect {before} and {after} elements of axis {axis} of {shape}"
                        );
                        -(source.abs() - (len - 1)).abs() + (len - 1)
                    }
                    Padding::Replicate => source.clamp(0, len - 1),
                    Padding::Circular => wrapped(source, len),
                }));
            }
            let mut padded = self.remap(&sources)?;
            if let Padding::Constant(value) = padding {
                let is_integer = self.stored_dtype().is_integer();
                require!(
                    !is_integer || f64::from(value) == f64::from(value as i32),
                    "cannot pad {} with {value}",
                    self.stored_dtype()
                );
                for inside in insides {
                    padded = match is_integer {
                        true => inside.select(padded, value as i32),
                        false => inside.select(padded, value),
                    };
                }
            }
            Ok(padded)
        })
    }

    /// Moves the elements of each of the last axes forward by its shift, around the end.
    ///
    /// ```
    /// # let g = vkgraph::Graph::new();
    /// assert_eq!(g.arange(4).roll([1]).evaluate::<i32>()?, [3, 0, 1, 2]);
    /// # Ok::<(), vkgraph::Error>(())
    /// ```
    #[track_caller]
    pub fn roll(self, shifts: impl AsRef<[isize]>) -> Self {
        self.graph().composite("roll", || {
            let (shape, shifts) = (self.checked_shape()?, shifts.as_ref());
            let first = first_listed_axis(&shape, shifts.len())?;
            let source = |(&extent, shift): (&usize, &isize)| {
                let (len, shift) =
                    (position(extent)?, shift.rem_euclid(extent.max(1) as isize) as i32);
                let behind = self.graph().arange(extent) - shift;
                Ok((shift != 0).then(|| behind.lt(0).select(behind + len, behind)))
            };
            self.remap(&shape[first..].iter().zip(shifts).map(source).collect::<Checked<Vec<_>>>()?)
        })
    }

    /// Reverses the order of the elements along each of `axes`.
    ///
    /// ```
    /// # let g = vkgraph::Graph::new();
    /// assert_eq!(g.arange(4).reshape([2, 2]).flip([-1]).evaluate::<i32>()?, [1, 0, 3, 2]);
    /// # Ok::<(), vkgraph::Error>(())
    /// ```
    #[track_caller]
    pub fn flip(self, axes: impl AsRef<[isize]>) -> Self {
        self.graph().composite("flip", || {
            let mut sources = vec![None; self.shape().len()];
            for &axis in axes.as_ref() {
                let (shape, at) = self.shape_and_axis(axis)?;
                let reversed = -self.graph().arange(shape[at]) + (position(shape[at])? - 1);
                require!(sources[at].replace(reversed).is_none(), "axis {at} is listed twice");
            }
            self.remap(&sources)
        })
    }

    /// Tiles each of the last axes so many times. More counts than axes add axes in front.
    ///
    /// ```
    /// # let g = vkgraph::Graph::new();
    /// assert_eq!(g.arange(2).repeat([3]).evaluate::<i32>()?, [0, 1, 0, 1, 0, 1]);
    /// # Ok::<(), vkgraph::Error>(())
    /// ```
    #[track_caller]
    pub fn repeat(self, counts: impl AsRef<[usize]>) -> Self {
        self.graph().composite("repeat", || {
            let (shape, counts) = (self.checked_shape()?, counts.as_ref());
            let mut shape =
                [&vec![1; counts.len().saturating_sub(shape.len())], &shape[..]].concat();
            let mut tiled = self;
            for (axis, &count) in (0..shape.len()).rev().zip(counts.iter().rev()) {
                if count != 1 {
                    let (outer, inner) = (Shape::from(&shape[..axis]), Shape::from(&shape[axis..]));
                    let (outer, inner) = (outer.elements(), inner.elements());
                    let tiles = tiled.decoded().reshape([outer, 1, inner]);
                    tiled = tiles.broadcast_to([outer, count, inner]);
                    shape[axis] = shape[axis].saturating_mul(count);
                }
            }
            Ok(tiled.reshape(shape))
        })
    }

    /// Puts each row on the diagonal of a matrix of zeros: `(..., n)` gives `(..., n, n)`.
    #[track_caller]
    pub fn diag_embed(self) -> Self {
        self.graph().composite("diag_embed", || {
            let places = self.graph().arange(self.extent(-1));
            Ok(places.unsqueeze(-1).equals(places).select(self.unsqueeze(-2), 0))
        })
    }

    /// Keeps the elements of each matrix where `column - row >= diagonal`, and zeroes the rest.
    #[track_caller]
    pub fn triu(self, diagonal: i32) -> Self {
        self.graph().composite("triu", || Ok(self.diagonals().ge(diagonal).select(self, 0)))
    }

    /// Keeps the elements of each matrix where `column - row <= diagonal`, and zeroes the rest.
    ///
    /// ```
    /// # let g = vkgraph::Graph::new();
    /// assert_eq!(g.full([2, 2], 7.0).tril(0).evaluate::<f32>()?, [7.0, 0.0, 7.0, 7.0]);
    /// # Ok::<(), vkgraph::Error>(())
    /// ```
    #[track_caller]
    pub fn tril(self, diagonal: i32) -> Self {
        self.graph().composite("tril", || Ok(self.diagonals().le(diagonal).select(self, 0)))
    }

    /// `column - row` for a matrix of this tensor.
    fn diagonals(self) -> Self {
        let [rows, columns] = [-2, -1].map(|axis| self.graph().arange(self.extent(axis)));
        columns - rows.unsqueeze(-1)
    }

    /// Rounds blocks of 32 values to 8 bits as ggml's Q8_1 does, and gives the `I32` quants
    /// `(..., n)`, then the `F16` scales and the `F16` scaled sums of quants, both `(..., n / 32)`.
    ///
    /// Products with quantized weights round their activations themselves, and do not need this.
    #[track_caller]
    pub fn quantize_q8_1(self) -> (Self, Self, Self) {
        const BLOCK: usize = 32;
        self.graph().composite("quantize_q8_1", || {
            let shape = self.checked_shape()?;
            require!(
                shape.row_len().is_multiple_of(BLOCK),
                "rows of {shape} are not whole blocks of {BLOCK}"
            );
            let blocks = self.to(DType::F32).reshape([shape.elements() / BLOCK, BLOCK]);
            let scales = blocks.abs().max(-1) / 127;
            let quants = scales.equals(0).select(0, blocks / scales).round().cast(DType::I32);
            let per_block =
                |x: Self| x.cast(DType::F16).reshape(shape.with_row_len(shape.row_len() / BLOCK));
            Ok((quants.reshape(&shape), per_block(scales), per_block(quants.sum(-1) * scales)))
        })
    }

    /// Along each of the last axes that has `I32 (n)` positions, reads the elements at those. It is
    /// one lookup however many axes there are, and keeps the type.
    pub(crate) fn remap(self, sources: &[Option<Self>]) -> Checked<Self> {
        let shape = self.checked_shape()?;
        let listed = (first_listed_axis(&shape, sources.len())?..).zip(sources);
        let moved: Vec<(usize, Self)> =
            listed.filter_map(|(axis, at)| Some((axis, (*at)?))).collect();
        let (Some(&(first, _)), Some(&(last, _))) = (moved.first(), moved.last()) else {
            return Ok(self);
        };
        let elements = |axes: &[usize]| axes.iter().product::<usize>();
        let entries = elements(&shape[first..=last]);
        position(entries)?;

        let (mut result, mut ids) = (shape.clone(), None);
        for axis in first..=last {
            let source = moved.iter().find(|(has, _)| *has == axis).map(|(_, source)| *source);
            let source = source.unwrap_or_else(|| self.graph().arange(shape[axis]));
            result.0[axis] = source.extent(0);
            let before = ids.map(|ids: Self| ids.unsqueeze(-1) * shape[axis] as i32);
            ids = Some(before.map_or(source, |before| before + source));
        }
        let table = [elements(&shape[..first]), entries, elements(&shape[last + 1..])];
        let ids = ids.ok_or("there is no axis")?;
        let ids = ids.reshape([ids.shape().elements()]);
        Ok(self.decoded().reshape(table).take(1, ids).reshape(result).to_float_type_of(self))
    }
}
