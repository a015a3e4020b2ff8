//! Ops that read images between their pixels, at places that are data.

use super::conv::Conv;
use super::parts::{position, require_shape};
use crate::dtype::DType;
use crate::graph::{Checked, Tensor, require};

/// Samples may take as much memory as the image or the result does, or else this many elements.
const MIN_SAMPLE_BUDGET: usize = 1 << 18;
/// Beyond this, `f32` has no place between two pixels.
const MAX_SIDE: usize = 1 << 22;

/// The options of [`Tensor::grid_sample`]. The defaults are PyTorch's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct GridSample {
    align_corners: bool,
    border: bool,
}

impl GridSample {
    /// -1 and 1 are the outer edges of the image, and it is zero outside.
    pub fn new() -> Self {
        Self::default()
    }

    /// Whether -1 and 1 are the centres of the outermost pixels instead.
    pub fn align_corners(self, align_corners: bool) -> Self {
        Self { align_corners, ..self }
    }

    /// Whether a place outside reads the nearest edge instead: `padding_mode="border"`.
    pub fn border(self, border: bool) -> Self {
        Self { border, ..self }
    }
}

impl Tensor<'_> {
    /// Samples images `(N, C, H, W)` bilinearly at `grid (N, OH, OW, 2)`, giving `(N, C, OH, OW)`.
    ///
    /// The grid holds `(x, y)`, each from -1 to 1 across the image.
    #[track_caller]
    pub fn grid_sample(self, grid: Self, options: &GridSample) -> Self {
        self.graph().composite("grid_sample", || {
            let [samples, channels, height, width] = self.dims("the images")?;
            let [_, rows, columns, _] = grid.dims("the grid")?;
            require_shape(grid, "the grid", &[samples, rows, columns, 2])?;
            let (g, pixels) = (self.graph(), self.decoded().permute([0, 2, 3, 1]));
            let sides = g.constant(&checked_sides([width, height])?, [2]);
            let places = match (grid.to(DType::F32) + 1.0, options.align_corners) {
                (across, true) => across * (sides - 1.0) * 0.5,
                (across, false) => (across * sides - 1.0) * 0.5,
            };
            let places = if options.border { places.clamp(0.0, sides - 1.0) } else { places };
            let first = g.arange(samples).reshape([samples, 1, 1, 1]) * position(height * width)?;
            let taps = Taps::bilinear(places, Axes::XThenY, sides, first, 1)?;
            let sums = taps.sum(pixels, 1)?.reshape([samples, rows, columns, channels]);
            Ok(sums.permute([0, 3, 1, 2]))
        })
    }

    /// Multi-scale deformable attention, as in Deformable DETR and GroundingDINO.
    ///
    /// This tensor `(N, S, heads, D)` holds `L` maps end to end, whose `[height, width]` are
    /// `levels`. Each query and head samples each map bilinearly at
    /// `locations (N, Q, heads, L, P, 2)`, which are `(x, y)` from 0 to 1, with zeros outside. The
    /// sums with `weights (N, Q, heads, L, P)` are the result, `(N, Q, heads * D)`.
    #[track_caller]
    pub fn ms_deform_attn(self, levels: &[[usize; 2]], locations: Self, weights: Self) -> Self {
        self.graph().composite("ms_deform_attn", || {
            let [samples, cells, heads, depth] = self.dims("the values")?;
            let [_, queries, _, _, points] = weights.dims("the weights")?;
            let shape = [samples, queries, heads, levels.len(), points];
            require_shape(weights, "the weights", &shape)?;
            require_shape(locations, "the locations", &[&shape[..], &[2]].concat())?;
            position(samples * cells * heads)?;
            let (mut sides, mut starts, mut end) = (Vec::new(), Vec::new(), 0_usize);
            for &[height, width] in levels {
                sides.extend(checked_sides([width, height])?);
                starts.push(end as i32);
                end = end.saturating_add(height * width);
            }
            require!(end == cells, "the levels {levels:?} have {end} cells, not {cells}");

            let g = self.graph();
            let sides = g.constant(&sides, [levels.len(), 1, 2]);
            let rows = g.arange(samples * cells * heads).reshape([samples, cells, heads, 1, 1, 1]);
            let starts = g.constant(&starts, [levels.len(), 1, 1]);
            let first = rows.slice(1, ..1) + starts * heads as i32;
            let places = locations * sides - 0.5;
            let mut taps = Taps::bilinear(places, Axes::XThenY, sides, first, heads as i32)?;
            taps.weights = taps.weights * weights.unsqueeze(-1);
            let sums = taps.sum(self, levels.len() * points)?;
            Ok(sums.reshape([samples, queries, heads * depth]))
        })
    }

    /// A two-dimensional [`conv`](Self::conv) whose taps move, as torchvision's `deform_conv2d`.
    ///
    /// The channels form `G` groups. `offsets (N, G * taps * 2, OH, OW)` hold `(dy, dx)` for each
    /// tap of each, and what is sampled there is multiplied by `mask (N, G * taps, OH, OW)`. The
    /// samples are stored, which takes `taps` times the input's memory at stride 1.
    #[track_caller]
    pub fn deform_conv(
        self,
        filters: Self,
        offsets: Self,
        mask: Option<Self>,
        conv: &Conv,
    ) -> Self {
        self.graph().composite("deform_conv", || {
            let [samples, channels, height, width] = self.dims("the input")?;
            // The plain convolution checks the rest and gives the shape. It is never computed.
            let [_, count, rows, columns] = self.conv(filters, conv).dims("the result")?;
            let [_, group_channels, tap_rows, tap_columns] = filters.dims("the filters")?;
            let (taps, outputs) = (tap_rows * tap_columns, rows * columns);
            let parts = offsets.dims::<4>("the offsets")?[1].div_ceil(2 * taps);
            require_shape(offsets, "the offsets", &[samples, parts * taps * 2, rows, columns])?;
            require!(
                channels > 0 && channels.is_multiple_of(parts),
                "{channels} channels in {parts} offset groups"
            );

            // The taps of one output are consecutive: (N, outputs, taps, G, 2).
            let by_output = |x: Self, len| {
                x.reshape([samples, parts, taps, len, outputs]).permute([0, 4, 2, 1, 3])
            };
            let (g, [_, down, across]) =
                (self.graph(), conv.axes(&self.shape(), &filters.shape())?);
            let [down, across] = [(down, rows), (across, columns)].map(|(axis, len)| {
                let (sweep, starts) = (axis.sweep, g.arange(len).unsqueeze(-1));
                starts * sweep.stride as i32 + g.arange(axis.taps) * sweep.dilation as i32
                    - sweep.padding as i32
            });
            let usual = g.arange(2).select(
                across.reshape([columns, 1, tap_columns, 1]),
                down.reshape([rows, 1, tap_rows, 1, 1]),
            );
            let places = by_output(offsets, 2) + usual.reshape([outputs, taps, 1, 2]);
            let sides = g.constant(&checked_sides([height, width])?, [2]);
            let planes = g.arange(samples * parts).reshape([samples, 1, 1, parts, 1]);
            let first = planes * position(height * width)?;
            let mut sampled = Taps::bilinear(places, Axes::YThenX, sides, first, 1)?;
            if let Some(mask) = mask {
                require_shape(mask, "the mask", &[samples, parts * taps, rows, columns])?;
                sampled.weights = sampled.weights * by_output(mask, 1);
            }
            let pixels = self.reshape([samples * parts, channels / parts, height * width]);
            let matrix = sampled.sum(pixels.transpose(1, 2), 1)?;

            let (groups, depth) = (channels / group_channels, taps * group_channels);
            let matrix = matrix.reshape([samples * outputs, taps, groups, group_channels]);
            let matrix = matrix.permute([2, 0, 1, 3]).reshape([groups, samples * outputs, depth]);
            let filters = filters.permute([0, 2, 3, 1]).reshape([groups, count / groups, depth]);
            let y = matrix.linear(filters).reshape([groups, samples, outputs, count / groups]);
            Ok(y.permute([1, 0, 3, 2]).reshape([samples, count, rows, columns]))
        })
    }
}

fn checked_sides(sides: [usize; 2]) -> Checked<[f32; 2]> {
    let fits = sides.iter().all(|side| (1..=MAX_SIDE).contains(side));
    require!(fits, "an image's sides must be 1 to {MAX_SIDE}, not {sides:?}");
    Ok(sides.map(|side| side as f32))
}

/// The order of a pair of coordinates.
#[derive(Clone, Copy, PartialEq)]
enum Axes {
    XThenY,
    YThenX,
}

/// Pixels to look up and their weights, both `(..., 4)`. -1 is no pixel.
struct Taps<'g> {
    pixels: Tensor<'g>,
    weights: Tensor<'g>,
}

impl<'g> Taps<'g> {
    /// The four pixels around each of `places (..., 2)`.
    ///
    /// `sides (..., 2)` and the number of the `first (..., 1)` pixel describe each place's image,
    /// whose pixels are numbered `step` apart.
    fn bilinear(
        places: Tensor<'g>,
        axes: Axes,
        sides: Tensor<'g>,
        first: Tensor<'g>,
        step: i32,
    ) -> Checked<Self> {
        let (g, shape) = (places.graph(), places.checked_shape()?.with_row_len(4));
        // Operands at the shape of the result let all that follows fuse.
        let pair = |of: Tensor<'g>| {
            let [a, b] = [0, 1].map(|at| of.slice(-1, at..=at).broadcast_to(&shape));
            if axes == Axes::XThenY { [a, b] } else { [b, a] }
        };
        let [right, below] = [[0.0_f32, 1.0, 0.0, 1.0], [0.0, 0.0, 1.0, 1.0]]
            .map(|is_next| g.constant(&is_next, [4]));

        // Even an infinite place has only zeros around it, and NaN stays NaN.
        let places = places.maximum(-2.0).minimum(MAX_SIDE as f32 + 1.0);
        let ([x, y], [left, top], [width, height]) =
            (pair(places), pair(places.floor()), pair(sides));
        let weight = |past: Tensor<'g>, is_next: Tensor<'g>| is_next.select(past, 1.0 - past);
        let weights = weight(x - left, right) * weight(y - top, below);

        let [column, row, width, height] =
            [left + right, top + below, width, height].map(|x| x.cast(DType::I32));
        let is_inside = column.ge(0) * column.lt(width) * row.ge(0) * row.lt(height);
        Ok(Self { pixels: is_inside.select((row * width + column) * step + first, -1), weights })
    }

    /// Samples `image (pixels..., C)`, and adds up each `count` consecutive samples: `(sums, C)`.
    ///
    /// The four taps of a sample fuse. But all samples at once would take `count` times the
    /// result's memory, so that is made in parts.
    fn sum(self, image: Tensor<'g>, count: usize) -> Checked<Tensor<'g>> {
        require!(
            (1..=1 << 16).contains(&count),
            "{count} samples for each result are not 1 to 65536"
        );
        let (shape, sums) = (image.checked_shape()?, self.pixels.checked_shape()?.rows() / count);
        position(shape.rows())?;
        if sums == 0 || shape.row_len() == 0 {
            return Ok(image.graph().full([sums, shape.row_len()], 0.0));
        }
        let is_packed = image.operand()?.layout.is_contiguous();
        let image = if is_packed { image } else { image.contiguous() };
        let table = image.reshape([shape.rows(), shape.row_len()]);

        let room = shape.rows().max(sums).max(MIN_SAMPLE_BUDGET / shape.row_len());
        let at_once = sums.div_ceil((sums * count).div_ceil(room));
        let pixels = self.pixels.reshape([sums, count, 4]);
        let weights = self.weights.reshape([sums, count, 4, 1]);
        let part = |first: usize| {
            let own = first..sums.min(first + at_once);
            let taps = table.get_rows(pixels.slice(0, own.clone())) * weights.slice(0, own);
            if count > 1 { taps.sum(2).sum(1) } else { taps.sum(2) }
        };
        let parts: Vec<_> = (0..sums).step_by(at_once).map(part).collect();
        Ok(if let [whole] = parts[..] { whole } else { image.graph().concat(&parts, 0) })
    }
}
