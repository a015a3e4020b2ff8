//! Rearranging images, and pooling and attending over them.

use super::parts::{
    first_listed_axis, position, require_finite, require_nonempty, require_shape, vector_shape,
};
use crate::dtype::DType;
use crate::graph::{Attention, Checked, Tensor, require};

/// How many tiles of `size` each side has.
fn tiles(sides: [usize; 2], size: usize) -> Checked<[usize; 2]> {
    let divides = size > 0 && sides.iter().all(|side| side.is_multiple_of(size));
    require!(divides, "{size} does not divide the sides {sides:?}");
    Ok(sides.map(|side| side / size))
}

impl Tensor<'_> {
    /// Cuts `(N, C, H, W)` into square windows `(N * windows, C, size, size)`, in row-major order.
    #[track_caller]
    pub fn window_partition(self, size: usize) -> Self {
        self.graph().composite("window_partition", || {
            let [samples, channels, height, width] = self.dims("the images")?;
            let [rows, columns] = tiles([height, width], size)?;
            let x = self.reshape([samples, channels, rows, size, columns, size]);
            Ok(x.permute([0, 2, 4, 1, 3, 5]).reshape([
                samples * rows * columns,
                channels,
                size,
                size,
            ]))
        })
    }

    /// The inverse of [`window_partition`](Self::window_partition), for images of these sides.
    #[track_caller]
    pub fn window_reverse(self, height: usize, width: usize) -> Self {
        self.graph().composite("window_reverse", || {
            let [count, channels, size, _] = self.dims("the windows")?;
            require_shape(self, "the windows", &[count, channels, size, size])?;
            let [rows, columns] = tiles([height, width], size)?;
            require_nonempty("the images", &[height, width])?;
            let each = rows.saturating_mul(columns);
            require!(count.is_multiple_of(each), "{count} windows are not whole images of {each}");
            let x = self.reshape([count / each, rows, columns, channels, size, size]);
            Ok(x.permute([0, 3, 1, 4, 2, 5]).reshape([count / each, channels, height, width]))
        })
    }

    /// Spreads channels over space: `(N, C * factor², H, W)` gives
    /// `(N, C, H * factor, W * factor)`.
    #[track_caller]
    pub fn pixel_shuffle(self, factor: usize) -> Self {
        self.graph().composite("pixel_shuffle", || {
            let [samples, channels, height, width] = self.dims("the images")?;
            let block = factor.saturating_mul(factor);
            require!(
                block > 0 && channels.is_multiple_of(block),
                "{block} does not divide {channels} channels"
            );
            let x = self.reshape([samples, channels / block, factor, factor, height, width]);
            let shape = [samples, channels / block, height * factor, width * factor];
            Ok(x.permute([0, 1, 4, 2, 5, 3]).reshape(shape))
        })
    }

    /// The inverse of [`pixel_shuffle`](Self::pixel_shuffle).
    #[track_caller]
    pub fn pixel_unshuffle(self, factor: usize) -> Self {
        self.graph().composite("pixel_unshuffle", || {
            let [samples, channels, height, width] = self.dims("the images")?;
            let [rows, columns] = tiles([height, width], factor)?;
            let x = self.reshape([samples, channels, rows, factor, columns, factor]);
            let shape = [samples, channels * factor * factor, rows, columns];
            Ok(x.permute([0, 1, 3, 5, 2, 4]).reshape(shape))
        })
    }

    /// Averages the last axes down, or up, to `size`. Of `m` outputs for `n` inputs, output `o`
    /// is the mean of those from `floor(o * n / m)` to just before `ceil((o + 1) * n / m)`.
    #[track_caller]
    pub fn adaptive_avg_pool(self, size: impl AsRef<[usize]>) -> Self {
        self.graph().composite("adaptive_avg_pool", || {
            let (g, shape, size) = (self.graph(), self.checked_shape()?, size.as_ref());
            let first = first_listed_axis(&shape, size.len())?;
            require!(!size.contains(&0), "an extent of {size:?} is 0");
            require_nonempty("the pooled axes", &shape[first..])?;
            let mut pooled = self.floating();
            if !size.is_empty() && size.iter().all(|&to| to == 1) {
                let rows = pooled.flatten(first as isize, -1);
                return Ok(rows.mean(-1).reshape([&shape[..first], size].concat()));
            }
            for (axis, (&from, &to)) in (first as isize..).zip(shape[first..].iter().zip(size)) {
                if from.is_multiple_of(to) {
                    let len = from / to;
                    pooled = pooled.windows(axis, len, len, 1).sum_away(-1) / len as f32;
                    continue;
                }
                position(from.saturating_mul(to).saturating_add(to))?;
                let (outputs, taps) = (g.arange(to).unsqueeze(-1), from.div_ceil(to) + 1);
                let start = (outputs * from as i32).floor_div(to as i32);
                let end = ((outputs + 1) * from as i32 + (to - 1) as i32).floor_div(to as i32);
                let places = start + g.arange(taps);
                let sums = pooled.take(axis, places.lt(end).select(places, -1)).sum_away(axis + 1);
                pooled =
                    sums / (end - start).reshape(vector_shape(to, shape.len() - axis as usize));
            }
            Ok(pooled.to(DType::F32))
        })
    }

    /// Self-attention over grids with the decomposed relative positions of SAM and ViTDet.
    /// Queries, keys and values are `(N, rows, columns, heads, D)`, and so is the result.
    ///
    /// The score is `scale * q·k + q·vertical[dy + rows - 1] + q·horizontal[dx + columns - 1]`,
    /// where `(dy, dx)` is the query's place less the key's. No matrix of scores is stored.
    #[track_caller]
    pub fn decomposed_rel_pos_attention(
        self,
        keys: Self,
        values: Self,
        vertical: Self,
        horizontal: Self,
        scale: f32,
    ) -> Self {
        self.graph().composite("decomposed_rel_pos_attention", || {
            let (g, shape) = (self.graph(), self.dims("the queries")?);
            let [samples, rows, columns, heads, depth] = shape;
            require_nonempty("the grid", &[rows, columns])?;
            require_shape(keys, "the keys", &shape)?;
            require_shape(values, "the values", &shape)?;
            require_finite("the scale", scale)?;

            // A query is extended by its position term for every row and column, and a key by a
            // one-hot code of its own. The codes run backwards, so that the terms are a view of
            // the products with the table.
            let mut parts = [vec![self.to(DType::F32) * scale], vec![keys.to(DType::F32)]];
            for (axis, table) in [(1, vertical), (2, horizontal)] {
                let (len, offsets) = (shape[axis], 2 * shape[axis] - 1);
                require_shape(table, "a table of positions", &[offsets, depth])?;
                let widened = [samples, rows, columns, heads, len];
                let mut strides =
                    [rows * columns * heads, columns * heads, heads, 1, 0].map(|n| n * offsets);
                (strides[axis], strides[4]) = (strides[axis] + 1, 1);
                parts[0].push(self.linear(table).as_strided(widened, strides, 0));
                let mut along = [1; 5];
                along[axis] = len;
                let is_own = (g.arange(len).reshape(along) + g.arange(len)).equals(len as i32 - 1);
                parts[1].push(is_own.cast(DType::F32).broadcast_to(widened));
            }
            let [queries, keys] = parts.map(|parts| g.concat(&parts, -1));
            let [queries, keys, values] = [queries, keys, values]
                .map(|x| x.reshape([samples, rows * columns, heads, x.extent(-1)]));
            Ok(queries.attention(keys, values, Attention::new().scale(1.0)).reshape(shape))
        })
    }
}
