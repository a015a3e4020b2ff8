//! The tiers of a device: its own kernels, and those that lesser devices would get.

use clap::ValueEnum;
use vkgraph::{Device, Precision, Result};

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum Tier {
    /// The device's own limits
    Native,
    /// Without relying on the layout of cooperative matrices
    NoMatrixLayout,
    /// Without cooperative matrices
    NoCoopmat,
    /// Without integer dot products and reductions
    NoIntDot,
    /// What every supported device can do
    Baseline,
    /// Its own limits, with no factor rounded
    Exact,
}

impl Tier {
    pub fn name(self) -> String {
        self.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
    }

    pub fn of(self, device: &Device) -> Result<Device> {
        let limits = match self {
            Self::Native | Self::Exact => "",
            Self::NoMatrixLayout => "no_matrix_layout",
            Self::NoCoopmat => "no_coopmat",
            Self::NoIntDot => "no_int_dot,no_int_reductions",
            Self::Baseline => {
                "no_subgroups,no_f16,no_int_dot,no_coopmat,max_shared_bytes=16384,max_bindings=8,\
                 max_workgroup_size=128,no_device_fences"
            }
        };
        let mut options = device.options().clone();
        if self == Self::Exact {
            options.precision = Precision::Exact;
        }
        Ok(device.with_limits(limits)?.with_options(options))
    }
}
