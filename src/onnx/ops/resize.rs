//! `Resize`. The host lists, for each axis, the inputs that each output reads and their weights.

use super::shape::listed_axes;
use super::{Op, op};
use crate::onnx::array::{Array, Type, check_shape};
use crate::onnx::call::{Call, Outputs, to_shape};
use crate::onnx::value::{Value, held_as};
use crate::onnx::{ensure, refuse};
use crate::{DType, Result, Tensor};

/// The most taps of all outputs of one axis.
const MAX_TABLE_LEN: f64 = (1 << 26) as f64;

pub(super) const OPS: &[Op] = &[
    op(
        "Resize",
        4,
        "antialias=0 axes:ints coordinate_transformation_mode:text cubic_coeff_a=-0.75 \
         exclude_outside=0 extrapolation_value=0.0 keep_aspect_ratio_policy=stretch mode=nearest \
         nearest_mode:text",
        resize,
    )
    .on_host(&[1, 2, 3]),
    op("Upsample", 2, "mode=nearest scales:floats", resize).on_host(&[1]),
];

struct Axis {
    from: usize,
    to: usize,
    /// The scale, as outputs for so many inputs. A quotient would be rounded.
    ratio: [f64; 2],
    /// The part of the input that is used, from 0 to 1.
    region: [f64; 2],
}

fn resize<'g>(c: &Call<'_, 'g>) -> Outputs<'g> {
    let (mut x, mut shape) = (c.input(0)?, c.shape(0)?.to_vec());
    let mut cropped = Vec::new();
    for (at, axis) in axes(c)?.into_iter().rev() {
        shape[at] = axis.to;
        check_shape(&shape[..].into())?;
        ensure!(axis.from > 0 || axis.to == 0, "an empty axis cannot grow");
        ensure!(axis.to as f64 <= MAX_TABLE_LEN, "an axis of {} is too long", axis.to);
        let centers =
            (0..axis.to).map(|output| axis.center(c, output as f64)).collect::<Result<Vec<_>>>()?;
        ensure!(centers.iter().all(|center| center.abs() < 1e15), "its region is not finite");
        let constant = |kind, values: &[f64], taps: &[usize], inner: usize| {
            let shape = [&[axis.to], taps, &vec![1; inner][..]].concat();
            c.builder.tensor(&Value::known(Array::from_floats(kind, shape, values)))
        };
        let inner = shape.len() - at - 1;
        if transformation(c) == "tf_crop_and_resize" {
            let is_inside =
                |center: &f64| f64::from((0.0..=axis.from as f64 - 1.0).contains(center));
            cropped.push(constant(
                Type::Bool,
                &Vec::from_iter(centers.iter().map(is_inside)),
                &[],
                inner,
            )?);
        }
        if axis.from == axis.to
            && centers.iter().zip(0..).all(|(&center, at)| center == f64::from(at))
        {
            continue;
        }
        if c.text("mode")? == "nearest" {
            let places =
                centers.iter().map(|&it| axis.nearest(c, it)).collect::<Result<Vec<_>>>()?;
            x = x.take(at as isize, constant(Type::I32, &places, &[], 0)?);
        } else {
            let (taps, places, weights) = axis.taps(c, &centers)?;
            let samples =
                held_as(x, DType::F32).take(at as isize, constant(Type::I32, &places, &[taps], 0)?);
            let weighted = samples * constant(Type::F32, &weights, &[taps], inner)?;
            x = sum_of_taps(weighted, at as isize + 1, taps);
        }
    }
    for is_inside in cropped {
        x = is_inside.select(x, c.float("extrapolation_value")?);
    }
    match c.kind(0)?.small_range() {
        Some(range) if x.dtype().is_float() => {
            c.one(x.round_even().clamp(*range.start(), *range.end()))
        }
        _ => c.one(x),
    }
}

/// A few are added elementwise, which fuses with their weighting.
fn sum_of_taps(x: Tensor<'_>, axis: isize, taps: usize) -> Tensor<'_> {
    let parts = (0..taps).filter(|_| taps <= 4).map(|tap| x.slice(axis, tap..=tap));
    parts.reduce(|a, b| a + b).unwrap_or_else(|| x.sum(axis)).squeeze(axis)
}

/// Opset 10 has no choices, and differs from the later defaults.
fn transformation<'a>(c: &'a Call<'_, '_>) -> &'a str {
    let default = if c.opset < 11 { "asymmetric" } else { "half_pixel" };
    c.text("coordinate_transformation_mode").unwrap_or(default)
}

fn axes(c: &Call<'_, '_>) -> Result<Vec<(usize, Axis)>> {
    let given = |input| c.has(input).then(|| c.array(input).map(Array::floats)).transpose();
    let attribute = c.float_list("scales").ok().map(|it| it.iter().map(|&x| x.into()).collect());
    let [regions, scales, sizes] = match c.opset {
        ..11 => [None, given(1)?.or(attribute), None],
        _ => [given(1)?, given(2)?, given(3)?],
    }
    .map(Option::unwrap_or_default);
    ensure!(scales.is_empty() != sizes.is_empty(), "it needs either scales or sizes");
    let (shape, count) = (c.shape(0)?, scales.len().max(sizes.len()));
    let listed = listed_axes(c.int_list("axes").ok(), shape.len(), count)?;
    let is_cropped = transformation(c) == "tf_crop_and_resize";
    ensure!(!is_cropped || regions.len() == 2 * count, "its region does not suit its axes");
    to_shape(&Vec::from_iter(sizes.iter().map(|&size| size as i64)))?;
    ensure!(scales.iter().all(|scale| (1e-9..1e9).contains(scale)), "its scales are {scales:?}");

    let stretches = sizes.iter().zip(&listed).map(|(size, &at)| size / shape[at] as f64);
    let common = match c.text("keep_aspect_ratio_policy").unwrap_or("stretch") {
        "stretch" => None,
        "not_larger" => stretches.reduce(f64::min),
        "not_smaller" => stretches.reduce(f64::max),
        other => refuse!("the policy {other:?}"),
    };
    let axis = |(i, &at): (usize, &usize)| {
        let from = shape[at] as f64;
        let (to, ratio) = match (scales.get(i), common) {
            (Some(&scale), _) => (f64::from(from as f32 * scale as f32).floor(), [scale, 1.0]),
            (None, Some(scale)) => ((from * scale + 0.5).floor(), [scale, 1.0]),
            (None, None) => (sizes[i], [sizes[i], from]),
        };
        let region = if is_cropped { [regions[i], regions[count + i]] } else { [0.0, 1.0] };
        (at, Axis { from: shape[at], to: to as usize, ratio, region })
    };
    Ok(listed.iter().enumerate().map(axis).collect())
}

impl Axis {
    /// Where an output lies among the inputs.
    fn center(&self, c: &Call<'_, '_>, output: f64) -> Result<f64> {
        let (from, to, [start, end]) = (self.from as f64, self.to as f64, self.region);
        let unscaled = |place: f64| place * self.ratio[1] / self.ratio[0];
        // The output's length before it was rounded.
        let exact = from * self.ratio[0] / self.ratio[1];
        Ok(match transformation(c) {
            "asymmetric" => unscaled(output),
            "align_corners" | "pytorch_half_pixel" if self.to == 1 => 0.0,
            "half_pixel" | "pytorch_half_pixel" => unscaled(output + 0.5) - 0.5,
            "half_pixel_symmetric" => {
                from / 2.0 * (1.0 - to / exact) + unscaled(output + 0.5) - 0.5
            }
            "tf_half_pixel_for_nn" => unscaled(output + 0.5),
            "align_corners" => output * (from - 1.0) / (to - 1.0),
            "tf_crop_and_resize" if self.to == 1 => (start + end) / 2.0 * (from - 1.0),
            "tf_crop_and_resize" => (start + output * (end - start) / (to - 1.0)) * (from - 1.0),
            other => refuse!("the transformation {other:?}"),
        })
    }

    fn nearest(&self, c: &Call<'_, '_>, center: f64) -> Result<f64> {
        let old = if self.to < self.from { "ceil" } else { "floor" };
        let default = if c.opset < 11 { old } else { "round_prefer_floor" };
        // A scale in f32 is off by less than this rounding, so ties stay ties.
        let center = f64::from(center as f32);
        let place = match c.text("nearest_mode").unwrap_or(default) {
            "floor" => center.floor(),
            "ceil" => center.ceil(),
            "round_prefer_floor" => (center - 0.5).ceil(),
            "round_prefer_ceil" => (center + 0.5).floor(),
            other => refuse!("the nearest_mode {other:?}"),
        };
        Ok(place.clamp(0.0, self.from as f64 - 1.0))
    }

    /// The number of taps of an output, and all their positions and weights.
    fn taps(&self, c: &Call<'_, '_>, centers: &[f64]) -> Result<(usize, Vec<f64>, Vec<f64>)> {
        let is_set = |name| c.flag(name).unwrap_or(false);
        let stretch =
            if is_set("antialias") { (self.ratio[1] / self.ratio[0]).max(1.0) } else { 1.0 };
        let slope = match c.text("mode")? {
            "linear" | "bilinear" => None,
            "cubic" => Some(f64::from(c.float("cubic_coeff_a")?)),
            other => refuse!("the mode {other:?}"),
        };
        let reach = stretch * if slope.is_some() { 2.0 } else { 1.0 };
        let (taps, last) = ((2.0 * reach).ceil(), self.from as f64 - 1.0);
        ensure!(
            taps * (self.to.max(1) as f64) <= MAX_TABLE_LEN,
            "an axis of {} is too long",
            self.from
        );

        let (mut places, mut weights) = (Vec::new(), Vec::new());
        for center in centers {
            let own = (1..=taps as usize).map(|tap| (center - reach).floor() + tap as f64);
            let weight = |place: f64| match ((place - center).abs() / stretch, slope) {
                _ if is_set("exclude_outside") && !(0.0..=last).contains(&place) => 0.0,
                (distance, None) => (1.0 - distance).max(0.0),
                (d @ ..=1.0, Some(a)) => ((a + 2.0) * d - (a + 3.0)) * d * d + 1.0,
                (d @ ..2.0, Some(a)) => a * (d - 1.0) * (d - 2.0) * (d - 2.0),
                _ => 0.0,
            };
            let total: f64 = own.clone().map(weight).sum();
            weights.extend(own.clone().map(|place| weight(place) / total));
            // A tap that has no weight reads nothing, or an infinite sample would make it NaN.
            places.extend(own.map(|at| if weight(at) == 0.0 { -1.0 } else { at.clamp(0.0, last) }));
        }
        Ok((taps as usize, places, weights))
    }
}
