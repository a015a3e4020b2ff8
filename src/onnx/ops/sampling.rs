//! Sampling images at places that a tensor gives.

use super::conv::spatial;
use super::{Op, op};
use crate::onnx::call::{Call, Outputs, to_shape};
use crate::onnx::{ensure, refuse};
use crate::{DType, GridSample, Result, Tensor};

pub(super) const OPS: &[Op] = &[
    op("GridSample", 2, "align_corners=0 mode=linear padding_mode=zeros", grid_sample),
    op("AffineGrid", 2, "align_corners=0", affine_grid).on_host(&[1]),
    op(
        "RoiAlign",
        3,
        "coordinate_transformation_mode:text mode=avg output_height=1 output_width=1 \
         sampling_ratio=0 spatial_scale=1.0",
        roi_align,
    )
    .refuses("`sampling_ratio` 0, and `mode` max"),
];

/// An `I32` position, which is -1 outside the image, and its weight.
type Tap<'g> = [Tensor<'g>; 2];

/// The sum over every choice of one tap on each axis. `lookup` reads row-major positions.
fn blend<'g>(
    axes: &[(usize, Vec<Tap<'g>>)],
    lookup: impl Fn(Tensor<'g>) -> Tensor<'g>,
) -> Result<Tensor<'g>> {
    let Some(((_, first), rest)) = axes.split_first() else { refuse!("an image without axes") };
    let mut corners = first.clone();
    for (len, taps) in rest {
        let both = corners.iter().flat_map(|outer| taps.iter().map(move |inner| (*outer, *inner)));
        let corner = |([a, u], [b, v]): (Tap<'g>, Tap<'g>)| {
            [(a.ge(0) & b.ge(0)).select(a * *len as i32 + b, -1), u * v]
        };
        corners = both.map(corner).collect();
    }
    let terms = corners.into_iter().map(|[place, weight]| lookup(place) * weight);
    Ok(terms.reduce(|a, b| a + b).expect("each axis has a tap"))
}

fn grid_sample<'g>(c: &Call<'_, 'g>) -> Outputs<'g> {
    let (x, grid, extents, shape) = (c.floats(0)?, c.floats(1)?, spatial(c, 0)?, c.shape(0)?);
    let (mode, padding, aligns) =
        (c.text("mode")?, c.text("padding_mode")?, c.flag("align_corners")?);
    let rank = extents.len();
    let suits =
        c.shape(1)?.len() == rank + 2 && c.shape(1)?[rank + 1] == rank && (1..=3).contains(&rank);
    ensure!(suits && !extents.contains(&0), "its grid does not suit its image");
    if rank == 2 && mode.ends_with("linear") && matches!(padding, "zeros" | "border") {
        return c.one(x.grid_sample(
            grid,
            &GridSample::new().align_corners(aligns).border(padding == "border"),
        ));
    }

    let places = &c.shape(1)?[1..=rank];
    let count = places.iter().product();
    let mut axes = Vec::new();
    for (at, &len) in extents.iter().enumerate() {
        let last = len as f32 - 1.0;
        let (low, width) = if aligns { (0.0, last) } else { (-0.5, last + 1.0) };
        let given = grid.slice(-1, rank - 1 - at..rank - at).reshape([shape[0], 1, count]);
        let inside = |u: Tensor<'g>| match padding {
            "reflection" if width > 0.0 => {
                (low + width - ((u - low).remainder(2.0 * width) - width).abs()).clamp(0.0, last)
            }
            "zeros" => u,
            _ => u.clamp(0.0, last),
        };
        let tap = |u: Tensor<'g>, weight| {
            [(u.ge(0.0) & u.le(last)).select(u, -1.0).cast(DType::I32), weight]
        };
        let u = (given + 1.0) * (0.5 * width) + low;
        let taps = match mode {
            _ if !matches!(padding, "zeros" | "border" | "reflection") => {
                refuse!("the padding {padding:?}")
            }
            "nearest" => vec![tap(inside(u).round_even(), c.g.full([], 1.0))],
            "linear" | "bilinear" => {
                let (u, below) = (inside(u), inside(u).floor());
                vec![tap(below, 1.0 - (u - below)), tap(below + 1.0, u - below)]
            }
            "cubic" | "bicubic" => Vec::from_iter([-1.0_f32, 0.0, 1.0, 2.0].map(|offset| {
                let d = (u - u.floor() - offset).abs();
                let weight = match offset {
                    0.0 | 1.0 => (1.25 * d - 2.25) * d * d + 1.0,
                    _ => -0.75 * (d - 1.0) * (d - 2.0) * (d - 2.0),
                };
                tap(inside(u.floor() + offset), weight)
            })),
            other => refuse!("the mode {other:?}"),
        };
        axes.push((len, taps));
    }
    let y = blend(&axes, |ids| {
        x.flatten(2, -1).take_along_rows(ids.broadcast_to([shape[0], shape[1], count]))
    })?;
    c.one(y.reshape([&shape[..2], places].concat()))
}

fn affine_grid<'g>(c: &Call<'_, 'g>) -> Outputs<'g> {
    let (size, [batch, rank, _]) = (to_shape(&c.array(1)?.ints())?, c.dims(0)?);
    ensure!(size.len() == rank + 2, "its size {size} does not suit its matrices");
    let (theta, aligns) = (c.floats(0)?, c.flag("align_corners")?);
    let column = |at: usize| {
        theta.slice(2, at..=at).reshape([&[batch], &vec![1; rank][..], &[rank]].concat())
    };
    let mut grid = column(rank);
    for (at, &len) in size[2..].iter().rev().enumerate() {
        let steps = c.g.arange(len).reshape([&[len], &vec![1; at + 1][..]].concat());
        let places = if aligns {
            steps * (2.0 / (len.max(2) - 1) as f32)
        } else {
            (steps * 2 + 1) / len as f32
        };
        grid = grid + (places - 1.0) * column(at);
    }
    c.one(grid)
}

fn roi_align<'g>(c: &Call<'_, 'g>) -> Outputs<'g> {
    if c.int("sampling_ratio")? == 0 || c.text("mode")? != "avg" {
        refuse!("sampling_ratio = 0 or a mode but avg");
    }
    let ([batch, channels, height, width], [boxes, _]) = (c.dims(0)?, c.dims(1)?);
    let (ratio, sizes) =
        (c.count("sampling_ratio")?, [c.count("output_height")?, c.count("output_width")?]);
    let default = if c.opset < 16 { "output_half_pixel" } else { "half_pixel" };
    let is_centered = c.text("coordinate_transformation_mode").unwrap_or(default) == "half_pixel";
    let corners = c.floats(1)? * c.float("spatial_scale")? - if is_centered { 0.5 } else { 0.0 };

    // Samples are `(boxes, rows, columns, 1)`.
    let images = c.input(2)?.reshape([boxes, 1, 1, 1]).cast(DType::I32);
    let mut axes = vec![(batch, vec![[images, c.g.full([], 1.0)]])];
    for (at, len) in [height, width].into_iter().enumerate() {
        let [start, end] = [1 - at, 3 - at].map(|column| corners.slice(1, column..=column));
        let extent = if is_centered { end - start } else { (end - start).maximum(1.0) };
        let count = sizes[at] * ratio;
        let u = start + extent * ((c.g.arange(count) + 0.5) / count as f32);
        let u = u.reshape(if at == 0 { [boxes, count, 1, 1] } else { [boxes, 1, count, 1] });
        let (is_near, last) = (u.ge(-1.0) & u.le(len as f32), len as f32 - 1.0);
        let (u, below) = (u.clamp(0.0, last), u.clamp(0.0, last).floor());
        let tap = |place: Tensor<'g>, weight| {
            [is_near.select(place.minimum(last), -1.0).cast(DType::I32), weight]
        };
        axes.push((len, vec![tap(below, 1.0 - (u - below)), tap(below + 1.0, u - below)]));
    }
    let pixels = c.floats(0)?.permute([0, 2, 3, 1]).reshape([batch * height * width, channels]);
    let samples = blend(&axes, |ids| pixels.get_rows(ids.squeeze(-1)))?;
    let bins = samples.reshape([boxes, sizes[0], ratio, sizes[1], ratio, channels]).mean(4).mean(2);
    c.one(bins.reshape([boxes, sizes[0], sizes[1], channels]).permute([0, 3, 1, 2]))
}
