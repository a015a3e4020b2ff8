//! Convolutions in one, two and three dimensions, and their transposes.

use std::collections::BTreeMap;

use super::parts::{entry_for, require_nonempty};
use crate::dtype::{DType, Shape};
use crate::graph::prim::Sweep;
use crate::graph::{Checked, Tensor, require};

/// How [`Tensor::conv`] and [`Tensor::conv_transpose`] move their filters.
///
/// Each list has one entry for all spatial axes, or one for each. The defaults are PyTorch's.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Conv {
    stride: Vec<usize>,
    dilation: Vec<usize>,
    padding: Vec<usize>,
    padding_after: Option<Vec<usize>>,
    output_padding: Vec<usize>,
    pub(crate) groups: usize,
}

impl Default for Conv {
    fn default() -> Self {
        let (stride, dilation, padding, output_padding) = (vec![1], vec![1], vec![0], vec![0]);
        Self { stride, dilation, padding, padding_after: None, output_padding, groups: 1 }
    }
}

impl Conv {
    /// Stride 1, no padding, one group.
    pub fn new() -> Self {
        Self::default()
    }

    /// The step between neighbouring windows.
    pub fn stride(self, stride: impl AsRef<[usize]>) -> Self {
        Self { stride: stride.as_ref().into(), ..self }
    }

    /// The step between neighbouring taps of a filter.
    pub fn dilation(self, dilation: impl AsRef<[usize]>) -> Self {
        Self { dilation: dilation.as_ref().into(), ..self }
    }

    /// Zeros before and after the input. A transposed convolution crops its output by as much.
    pub fn padding(self, padding: impl AsRef<[usize]>) -> Self {
        Self { padding: padding.as_ref().into(), ..self }
    }

    /// A different padding at the end of each axis, as in a causal convolution.
    pub fn padding_after(self, padding: impl AsRef<[usize]>) -> Self {
        Self { padding_after: Some(padding.as_ref().into()), ..self }
    }

    /// More outputs at the end of each axis of a transposed convolution.
    pub fn output_padding(self, padding: impl AsRef<[usize]>) -> Self {
        Self { output_padding: padding.as_ref().into(), ..self }
    }

    /// Cuts the channels into groups that do not mix. With one channel in each, it is depthwise.
    pub fn groups(self, groups: usize) -> Self {
        Self { groups, ..self }
    }

    /// The three spatial axes of the primitive. Those that the input lacks come first.
    pub(super) fn axes(&self, x: &Shape, filters: &Shape) -> Checked<[Axis; 3]> {
        require!(
            (3..=5).contains(&x.len()) && filters.len() == x.len(),
            "the input {x} and the filters {filters} must both have 3, 4 or 5 axes"
        );
        require_nonempty("the spatial axes", &x[2..])?;
        require_nonempty("the taps", &filters[2..])?;
        let rank = x.len() - 2;
        let mut axes = [Axis { sweep: Sweep::PLAIN, len: 1, taps: 1, after: 0, extra: 0 }; 3];
        for (i, axis) in axes[3 - rank..].iter_mut().enumerate() {
            let entry = |name: &str, list: &[usize]| entry_for(name, list, i, rank);
            let sweep = Sweep {
                stride: entry("the stride", &self.stride)?,
                dilation: entry("the dilation", &self.dilation)?,
                padding: entry("the padding", &self.padding)?,
            };
            require!(sweep.stride > 0 && sweep.dilation > 0, "a stride or dilation is 0");
            let after = entry("the padding", self.padding_after.as_ref().unwrap_or(&self.padding))?;
            let extra = entry("the output padding", &self.output_padding)?;
            *axis = Axis { sweep, len: x[2 + i], taps: filters[2 + i], after, extra };
        }
        Ok(axes)
    }
}

#[derive(Clone, Copy)]
pub(super) struct Axis {
    pub sweep: Sweep,
    len: usize,
    pub taps: usize,
    /// Padding at the end.
    pub after: usize,
    /// Output padding.
    pub extra: usize,
}

fn joined(outer: &[usize], inner: &[usize]) -> Shape {
    outer.iter().chain(inner).copied().collect()
}

impl Tensor<'_> {
    /// The cross-correlation of `(N, C, spatial...)` with `filters (M, C / groups, taps...)`,
    /// giving `(N, M, outputs...)`, for one to three spatial axes.
    ///
    /// Filters are floats or `I8`. A following bias, scale or activation runs in the same kernel.
    ///
    /// ```
    /// use vkgraph::Conv;
    /// # let g = vkgraph::Graph::new();
    /// let (images, filters) = (g.full([1, 3, 224, 224], 0.0), g.full([64, 3, 7, 7], 0.0));
    /// let features = images.conv(filters, &Conv::new().stride([2]).padding([3]));
    /// assert_eq!(features.shape()[..], [1, 64, 112, 112]);
    /// ```
    #[track_caller]
    pub fn conv(self, filters: Self, conv: &Conv) -> Self {
        self.graph().composite("conv", || {
            let (x, w, groups) = (self.checked_shape()?, filters.checked_shape()?, conv.groups);
            let axes = conv.axes(&x, &w)?;
            require!(
                groups > 0 && w[1].checked_mul(groups) == Some(x[1]) && w[0].is_multiple_of(groups),
                "the input {x} and the filters {w} do not fit (N, C, ...) and (M, C / groups, ...) \
                 in {groups} groups"
            );
            let mut extents = [1; 3];
            for (extent, Axis { sweep, len, taps, after, extra }) in extents.iter_mut().zip(axes) {
                require!(extra == 0, "only a transposed convolution has an output padding");
                let room = (sweep.padding + len + after).checked_sub(sweep.reach(1, taps));
                let room = room.ok_or(format!("the filters {w} reach past the padded {x}"))?;
                *extent = room / sweep.stride + 1;
            }
            let grouped = self.reshape(joined(&[x[0], groups, w[1]], &axes.map(|axis| axis.len)));
            let filters =
                filters.reshape(joined(&[groups, w[0] / groups, w[1]], &axes.map(|it| it.taps)));
            let y = grouped.grouped_conv(filters, axes.map(|axis| axis.sweep), extents);
            Ok(y.reshape(joined(&[x[0], w[0]], &extents[5 - x.len()..])))
        })
    }

    /// The adjoint of [`conv`](Self::conv): `(N, C, spatial...)` and
    /// `filters (C, M / groups, taps...)` give `(N, M, outputs...)`.
    ///
    /// ```
    /// use vkgraph::Conv;
    /// # let g = vkgraph::Graph::new();
    /// let (frames, filters) = (g.full([1, 8, 50], 0.0), g.full([8, 2, 4], 0.0));
    /// let samples = frames.conv_transpose(filters, &Conv::new().stride([2]).padding([1]));
    /// assert_eq!(samples.shape()[..], [1, 2, 100]);
    /// ```
    #[track_caller]
    pub fn conv_transpose(self, filters: Self, conv: &Conv) -> Self {
        self.graph().composite("conv_transpose", || {
            let (x, w, groups) = (self.checked_shape()?, filters.checked_shape()?, conv.groups);
            let axes = conv.axes(&x, &w)?;
            require!(
                w[0] == x[1] && groups > 0 && x[1].is_multiple_of(groups),
                "the input {x} and the filters {w} do not fit (N, C, ...) and (C, M / groups, ...) \
                 in {groups} groups"
            );
            let mut extents = [1; 3];
            for (extent, Axis { sweep, len, taps, after, extra }) in extents.iter_mut().zip(axes) {
                let uncropped = sweep.reach(len, taps).saturating_add(extra);
                *extent = uncropped.saturating_sub(sweep.padding + after);
                require!((1..1 << 30).contains(extent), "an axis would have {extent} outputs");
            }
            let channels = x[1] / groups;
            let grouped = self.reshape(joined(&[x[0], groups, channels], &axes.map(|it| it.len)));
            let filters =
                filters.reshape(joined(&[groups, channels, w[1]], &axes.map(|axis| axis.taps)));
            let y = grouped.grouped_conv_transpose(filters, axes.map(|it| it.sweep), extents)?;
            Ok(y.reshape(joined(&[x[0], groups * w[1]], &extents[5 - x.len()..])))
        })
    }

    /// The adjoint of [`grouped_conv`](Self::grouped_conv) with the same `filters (G, C, M, ...)`
    /// and sweeps, for an input of `extents`.
    ///
    /// Outputs that are a stride apart meet the same taps. So each phase of the stride is a plain
    /// convolution with a part of the filter. Phases whose parts have one shape share a convolution.
    /// No part is padded: a product with an inserted zero would turn Inf into NaN.
    pub(crate) fn grouped_conv_transpose(
        self,
        filters: Self,
        sweeps: [Sweep; 3],
        extents: [usize; 3],
    ) -> Checked<Self> {
        let [samples, ..] = self.dims::<6>("the input")?;
        let [groups, channels, count, taps @ ..] = filters.dims::<6>("the filters")?;
        let strides = sweeps.map(|sweep| sweep.stride);
        let [phases, all_taps] = [strides, taps].map(|axes| Shape::from(axes).elements());
        require!(
            phases.max(all_taps) <= 1 << 24,
            "the strides {strides:?} or the taps {taps:?} are too large"
        );
        let axes: [Phases; 3] =
            std::array::from_fn(|i| Phases::new(sweeps[i], taps[i], extents[i]));
        let lens = axes.each_ref().map(|axis| axis.outputs);
        let kinds = axes.each_ref().map(|axis| axis.parts.len());
        require!(
            kinds.iter().product::<usize>() <= MAX_PARTS,
            "the dilations cut the filters into too many parts"
        );

        let graph = self.graph();
        let narrow = if filters.dtype() == DType::I8 { DType::F16 } else { filters.stored_dtype() };
        let filters = filters.reshape([groups, channels, count, all_taps]);
        // Where each phase is among the results, or -1 if it has no taps.
        let (mut results, mut places, mut next) = (Vec::new(), vec![-1; phases], 0..);
        for kind in grid(kinds) {
            let parts = [0, 1, 2].map(|i| &axes[i].parts[kind[i]]);
            let (members, part_taps) = (parts.map(|it| it.phases.len()), parts.map(|it| it.taps));
            let mut ids = Vec::new();
            for (member, place) in grid(members).zip(&mut next) {
                let phase = [0, 1, 2].map(|i| parts[i].phases[member[i]]);
                places[flat_index(phase.map(|it| it.number), strides)] = place;
                let source =
                    |tap: [usize; 3]| [0, 1, 2].map(|i| phase[i].last_tap - tap[i] * axes[i].step);
                ids.extend(grid(part_taps).map(|tap| flat_index(source(tap), taps) as i32));
            }
            let members: usize = members.iter().product();
            let own = filters.take(-1, graph.constant(&ids, [members, ids.len() / members]));
            let own = own.cast(narrow).permute([0, 2, 3, 1, 4]);
            let own = own.reshape(joined(&[groups, count * members, channels], &part_taps));
            let y = self.grouped_conv(own, parts.map(|part| part.sweep), lens);
            results.push(y.reshape(joined(&[samples * groups * count, members], &lens)));
        }
        let mut y = if let [only] = results[..] { only } else { graph.concat(&results, 1) };
        if !places.iter().copied().eq(0..phases as i32) {
            y = y.take(1, graph.constant(&places, [phases]));
        }

        let y = y.reshape(joined(&[samples * groups * count], &[strides, lens].concat()));
        let woven = [0, 1, 2].map(|i| lens[i] * strides[i]);
        let y = y.permute([0, 4, 1, 5, 2, 6, 3]).reshape(joined(&[samples, groups, count], &woven));
        let crop =
            |y: Self, i: usize| y.slice(3 + i as isize, axes[i].crop..axes[i].crop + extents[i]);
        Ok((0..3).fold(y, crop))
    }
}

/// The most plain convolutions that one transposed convolution becomes.
const MAX_PARTS: usize = 1 << 12;

fn grid([depth, height, width]: [usize; 3]) -> impl Iterator<Item = [usize; 3]> {
    (0..depth * height * width).map(move |i| [i / width / height, i / width % height, i % width])
}

fn flat_index([z, y, x]: [usize; 3], [_, height, width]: [usize; 3]) -> usize {
    (z * height + y) * width + x
}

/// One axis of a transposed convolution, as the plain convolutions that give its phases.
struct Phases {
    parts: Vec<Part>,
    /// Between the taps of the whole filter that belong to one phase.
    step: usize,
    /// Of each phase.
    outputs: usize,
    /// What the interleaved phases have before the first wanted output.
    crop: usize,
}

/// The phases that have equally many taps, which meet the same inputs.
struct Part {
    sweep: Sweep,
    taps: usize,
    phases: Vec<Phase>,
}

#[derive(Clone, Copy)]
struct Phase {
    number: usize,
    /// Of the whole filter. The plain convolution takes the taps from this one backwards.
    last_tap: usize,
}

impl Phases {
    fn new(Sweep { stride, dilation, padding }: Sweep, taps: usize, extent: usize) -> Self {
        // Tap `k` moves an input `k × dilation` outputs on: whole strides, and then a phase.
        let step = (1..stride).find(|k| (k * dilation).is_multiple_of(stride)).unwrap_or(stride);
        let mut kinds: BTreeMap<(usize, usize), Vec<Phase>> = BTreeMap::new();
        for last_tap in taps.saturating_sub(step)..taps {
            let (reach, number) = (last_tap * dilation / stride, last_tap * dilation % stride);
            kinds.entry((reach, last_tap / step + 1)).or_default().push(Phase { number, last_tap });
        }
        let first = kinds.keys().fold(padding / stride, |first, &(reach, _)| first.min(reach));
        let part = |((reach, taps), phases)| {
            let sweep =
                Sweep { stride: 1, dilation: step * dilation / stride, padding: reach - first };
            Part { sweep, taps, phases }
        };
        // From the furthest reach down, undilated phases come in their own order.
        let parts = kinds.into_iter().rev().map(part).collect();
        let outputs = (padding + extent).div_ceil(stride) - first;
        Self { parts, step, outputs, crop: padding - first * stride }
    }
}
