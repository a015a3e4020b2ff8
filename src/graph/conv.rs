//! The one convolution primitive. `ops/conv.rs` brings all others into its form.

use super::ir::{Node, Op, Role, Sweep, ValueType};
use super::{Checked, Tensor, require};
use crate::dtype::DType;

/// Kernels compute coordinates in 32 bits.
const MAX_COORDINATE: usize = 1 << 30;

impl Sweep {
    pub const PLAIN: Self = Self { stride: 1, dilation: 1, padding: 0 };

    /// The extent of the padded input that `outputs` positions of `taps` taps read.
    pub fn reach(self, outputs: usize, taps: usize) -> usize {
        let steps = (outputs - 1).saturating_mul(self.stride);
        steps.saturating_add((taps - 1).saturating_mul(self.dilation)).saturating_add(1)
    }

    pub(super) fn check(self, outputs: usize, taps: usize) -> Checked<()> {
        let Self { stride, dilation, padding } = self;
        require!(outputs.min(stride).min(dilation) > 0, "a stride or dilation is 0");
        let largest = self.reach(outputs, taps).max(stride).max(dilation).max(padding);
        require!(largest < MAX_COORDINATE, "a coordinate reaches {largest}, above 2^30");
        Ok(())
    }
}

impl Tensor<'_> {
    /// [`Op::Conv`], with `extents` outputs along the three spatial axes.
    #[track_caller]
    pub(crate) fn grouped_conv(
        self,
        filters: Self,
        sweeps: [Sweep; 3],
        extents: [usize; 3],
    ) -> Self {
        self.graph.build("conv", |at| {
            let x = self.operand()?.floats("the input")?;
            let filters = self.graph.operand(filters)?.floats_or_blocks("the filters")?;
            require!(!filters.dtype.is_quantized(), "cast {} to F16 first", filters.describe());
            let [samples, groups, channels, ..] = x.extents::<6>("the input")?;
            let [filter_groups, count, filter_channels, taps @ ..] =
                filters.extents::<6>("the filters")?;
            require!(
                (filter_groups, filter_channels) == (groups, channels),
                "the filters {} do not fit the input {}",
                filters.shape(),
                x.shape()
            );
            for ((sweep, outputs), taps) in sweeps.into_iter().zip(extents).zip(taps) {
                sweep.check(outputs, taps)?;
            }
            let shape = [samples, groups, count].into_iter().chain(extents).collect();
            let inputs = vec![(Role::X, x), (Role::Weight, filters)];
            let output = ValueType { dtype: DType::F32, shape };
            self.graph.push(Node::new(Op::Conv(Box::new(sweeps)), inputs, output, at))
        })
    }
}
