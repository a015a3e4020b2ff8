//! The one convolution. `ops/conv.rs` brings all others into its form.

use super::cut::{Cut, Cutter, Join};
use super::operands::{Kind, Operands};
use super::primitive::{Fusion, Primitive, Results, gives};
use crate::dtype::DType;
use crate::graph::grad::Backward;
use crate::graph::ir::{Role, ValueType};
use crate::graph::{Checked, Tensor, require};

/// Kernels compute coordinates in 32 bits.
const MAX_COORDINATE: usize = 1 << 30;

/// How a filter moves along one axis: output `o` meets, at tap `k`, the input's element
/// `o × stride + k × dilation - padding`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Sweep {
    pub stride: usize,
    pub dilation: usize,
    pub padding: usize,
}

impl Sweep {
    pub const PLAIN: Self = Self { stride: 1, dilation: 1, padding: 0 };

    /// The extent of the padded input that `outputs` positions of `taps` taps read.
    pub fn reach(self, outputs: usize, taps: usize) -> usize {
        let steps = outputs.saturating_sub(1).saturating_mul(self.stride);
        steps.saturating_add(taps.saturating_sub(1).saturating_mul(self.dilation)).saturating_add(1)
    }

    fn check(self, outputs: usize, taps: usize) -> Checked<()> {
        let Self { stride, dilation, padding } = self;
        require!(stride.min(dilation) > 0, "a stride or dilation is 0");
        let largest = self.reach(outputs, taps).max(stride).max(dilation).max(padding);
        require!(largest < MAX_COORDINATE, "a coordinate reaches {largest}, above 2^30");
        Ok(())
    }
}

/// `X (N, G, C, D, H, W)` and `Weight (G, M, C, KD, KH, KW)` give `(N, G, M, OD, OH, OW)`, of any
/// extents. Outside itself, `X` is zero.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Conv(pub Box<[Sweep; 3]>);

impl Primitive for Conv {
    fn name(&self) -> &'static str {
        "conv"
    }

    fn results(&self, operands: &mut Operands<'_>) -> Checked<Results> {
        let [samples, groups, channels, ..] = operands.extents::<6>(Role::X, Kind::Floats)?;
        let filters = operands.take(Role::Weight, Kind::Encoded)?;
        require!(!filters.dtype.is_quantized(), "cast {} to F16 first", filters.describe());
        let [filter_groups, count, filter_channels, taps @ ..] =
            filters.extents::<6>("the filters")?;
        require!(
            (filter_groups, filter_channels) == (groups, channels),
            "the filters {} do not fit {groups} groups of {channels} channels",
            filters.shape()
        );
        let extents = operands.declared()?.shape.last_axes::<3>();
        for ((sweep, outputs), taps) in self.0.iter().zip(extents).zip(taps) {
            sweep.check(outputs, taps)?;
        }
        operands.allow_empty();
        gives(DType::F32, [[samples, groups, count], extents].concat())
    }

    fn cuts(&self, node: Cutter<'_>) -> Vec<Cut> {
        use Role::{Destination, Weight, X};
        vec![
            node.all_but(&[Weight], 0),
            Cut::along([(Weight, 0), (X, 1), (Destination, 1)]),
            Cut::along([(Weight, 1), (Destination, 2)]),
            Cut::along([(Weight, 2), (X, 2)]).joined_by(Join::Sum),
        ]
    }

    fn fusion(&self) -> Fusion {
        Fusion::Epilogue
    }

    fn gradient(&self, step: &mut Backward<'_, '_>) -> Checked<()> {
        let sweeps = *self.0;
        let spatial = |role: Role| [3, 4, 5].map(|axis| step.node[role].shape()[axis]);
        let (extents, taps) = (spatial(Role::X), spatial(Role::Weight));
        step.give(Role::X, |step| {
            step.dy().grouped_conv_transpose(step.input(Role::Weight), sweeps, extents)
        })?;
        // The samples become the channels that are summed, and the outputs the taps.
        step.give(Role::Weight, |step| {
            let exchange = |it: Sweep| Sweep { stride: it.dilation, dilation: it.stride, ..it };
            let (x, dy) =
                (step.input(Role::X).transpose(0, 2), step.dy().permute([1, 2, 0, 3, 4, 5]));
            Ok(x.grouped_conv(dy, sweeps.map(exchange), taps).permute([1, 2, 0, 3, 4, 5]))
        })
    }
}

impl Tensor<'_> {
    /// The primitive, with `extents` outputs along the three spatial axes.
    #[track_caller]
    pub(crate) fn grouped_conv(
        self,
        filters: Self,
        sweeps: [Sweep; 3],
        extents: [usize; 3],
    ) -> Self {
        self.graph.build("conv", |at| {
            let inputs = self.graph.operands(&[(Role::X, self), (Role::Weight, filters)])?;
            let declared = ValueType::new(DType::F32, extents);
            self.graph.add_as(Conv(Box::new(sweeps)), inputs, declared, at)
        })
    }
}
