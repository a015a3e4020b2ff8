//! What follows from a GPU's maker and driver, beyond what Vulkan states: pure functions of the
//! reported properties.

use std::ops::RangeInclusive;

use ash::vk::DriverId;

use crate::limits::{Core, DeviceKind};

/// The shape M×N×K of a cooperative matrix product.
pub(super) type Shape = [u32; 3];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Maker {
    Amd,
    Apple,
    Intel,
    Nvidia,
    Other,
}

impl Maker {
    pub fn of(vendor_id: u32, driver: DriverId) -> Self {
        // Mesa's driver for Apple's GPUs reports Mesa as their vendor.
        const HONEYKRISP: DriverId = DriverId::from_raw(26);
        match vendor_id {
            0x1002 => Self::Amd,
            0x106b => Self::Apple,
            0x8086 => Self::Intel,
            0x10de => Self::Nvidia,
            _ if driver == HONEYKRISP => Self::Apple,
            _ => Self::Other,
        }
    }
}

#[derive(Clone, Debug)]
pub(super) struct Reported {
    pub kind: DeviceKind,
    pub maker: Maker,
    pub driver: DriverId,
    pub subgroup_sizes: RangeInclusive<u32>,
    /// The size that a pipeline gets unless it requires another.
    pub default_subgroup_size: u32,
    pub can_require_subgroup_size: bool,
    /// Whether dot products of signed with unsigned bytes are accelerated.
    pub has_mixed_dot: bool,
    /// AMD's `vgprsPerSimd`, or 0.
    pub simd_registers: u32,
    /// Those with f16 factors and f32 sums.
    pub matrix_shapes: Vec<Shape>,
}

impl Reported {
    /// The size that all kernels use, if the device can keep to one.
    pub fn subgroup_size(&self) -> Option<u32> {
        let sizes = &self.subgroup_sizes;
        // Metal cannot require a size. Apple's GPUs always run compute shaders at the default one,
        // whereas Intel's and AMD's choose for each pipeline.
        let is_fixed = sizes.start() == sizes.end() || self.maker == Maker::Apple;
        let order = match self.maker {
            // A subgroup has the same registers at every size, so the narrowest has most for a lane.
            Maker::Intel => [8, 16, 32, 64, 128, 4],
            _ => [32, 16, 64, 8, 128, 4],
        };
        order.into_iter().find(|&size| match self.can_require_subgroup_size {
            true => sizes.contains(&size),
            false => is_fixed && size == self.default_subgroup_size,
        })
    }

    /// The side of the square matrices that kernels use, and the device's own shape if they must be
    /// composed of that.
    pub fn matrices(&self) -> Option<(u32, Option<Shape>)> {
        let lanes = self.subgroup_size()?;
        // AMD's drivers emulate matrices on older GPUs, which is slower than not using them. Matrix
        // units and the mixed dot product both came with RDNA 3.
        if self.maker == Maker::Amd && !self.has_mixed_dot {
            return None;
        }
        let offers = |shape: &Shape| self.matrix_shapes.contains(shape);
        if self.kind == DeviceKind::Software {
            // Lavapipe offers its matrices with wider subgroups too, and then crashes on them.
            return (offers(&[lanes; 3]) && matches!(lanes, 8 | 16)).then_some((lanes, None));
        }
        let cube = [16, 8].into_iter().find(|&side| offers(&[side; 3]));
        let blocks = self.matrix_shapes.iter().copied();
        let blocks = blocks.filter(|shape| shape.iter().all(|side| matches!(side, 8 | 16)));
        match cube {
            Some(side) => Some((side, None)),
            None => Some((16, Some(blocks.max_by_key(|shape| shape.iter().product::<u32>())?))),
        }
    }

    /// Whether a device-wide memory barrier can be relied on. Metal has one only from version 3.2,
    /// below which MoltenVK drops it without a word, and MoltenVK does not report that version.
    pub fn has_device_fences(&self) -> bool {
        self.driver != DriverId::MOLTENVK
    }

    /// Whether a subgroup's reductions of integers can be relied on. In a large kernel, NVIDIA's
    /// driver 580 may put their instruction under the wrong condition.
    pub fn has_int_reductions(&self) -> bool {
        self.maker != Maker::Nvidia
    }

    pub fn core(&self) -> Option<Core> {
        let core = |thread_registers, kibi_registers: u32, shared_kib: u32, busy_threads| Core {
            thread_registers,
            registers: kibi_registers << 10,
            shared_bytes: shared_kib << 10,
            busy_threads,
        };
        Some(match self.maker {
            // GCN issues from each of its four SIMDs in turn, and hides latency only by other waves.
            Maker::Amd if *self.subgroup_sizes.start() == 64 => core(256, 64, 64, 768),
            // The larger RDNA 3 and 4 chips have half as many again. Drivers count them in waves of
            // 32 or of 64.
            Maker::Amd if matches!(self.simd_registers, 768 | 1536) => core(256, 96, 64, 512),
            Maker::Amd => core(256, 64, 64, 512),
            Maker::Intel => {
                // A subgroup has 128 registers, each as wide as the narrowest subgroup.
                let widths = self.subgroup_size().map_or(1, |it| it / self.subgroup_sizes.start());
                core(128 / widths.max(1), 128, 128, 512)
            }
            Maker::Apple => core(128, 52, 60, 512),
            Maker::Nvidia | Maker::Other => return None,
        })
    }
}

/// Among the drivers of one GPU, the lowest rank is the best.
pub(super) fn driver_rank(driver: DriverId) -> u8 {
    match driver {
        // It translates to Direct3D, and has few features.
        DriverId::MESA_DOZEN => 2,
        // RADV and NVIDIA's own driver have the better compilers.
        DriverId::AMD_OPEN_SOURCE | DriverId::AMD_PROPRIETARY | DriverId::MESA_NVK => 1,
        _ => 0,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn gpu(maker: Maker, subgroup_sizes: RangeInclusive<u32>, shapes: &[Shape]) -> Reported {
        Reported {
            kind: DeviceKind::Discrete,
            maker,
            driver: DriverId::default(),
            default_subgroup_size: *subgroup_sizes.end(),
            can_require_subgroup_size: subgroup_sizes.start() != subgroup_sizes.end(),
            subgroup_sizes,
            has_mixed_dot: true,
            simd_registers: 0,
            matrix_shapes: shapes.to_vec(),
        }
    }

    #[test]
    fn subgroups_are_as_near_to_32_as_offered_but_narrow_on_intel() {
        let size = |maker, sizes| gpu(maker, sizes, &[]).subgroup_size();
        let sizes =
            [32..=64, 8..=32, 64..=64, 8..=16, 4..=4, 1..=1].map(|it| size(Maker::Other, it));
        assert_eq!(sizes, [Some(32), Some(32), Some(64), Some(16), Some(4), None]);
        assert_eq!([8..=32, 16..=32].map(|it| size(Maker::Intel, it)), [Some(8), Some(16)]);
    }

    #[test]
    fn under_metal_only_apples_gpus_use_subgroups_and_none_uses_fences() {
        let under_metal = |maker, sizes| Reported {
            driver: DriverId::MOLTENVK,
            can_require_subgroup_size: false,
            ..gpu(maker, sizes, &[])
        };
        assert_eq!(under_metal(Maker::Apple, 4..=32).subgroup_size(), Some(32));
        assert_eq!(under_metal(Maker::Intel, 8..=32).subgroup_size(), None);
        assert_eq!(under_metal(Maker::Amd, 32..=64).subgroup_size(), None);
        assert!(!under_metal(Maker::Apple, 4..=32).has_device_fences());
        assert!(gpu(Maker::Apple, 32..=32, &[]).has_device_fences());
    }

    #[test]
    fn a_cube_is_used_as_it_is_and_other_shapes_are_composed() {
        let matrices = |maker, sizes, shapes: &[Shape]| gpu(maker, sizes, shapes).matrices();
        let nvidia = [[16, 16, 16], [16, 8, 16], [16, 8, 8]];
        assert_eq!(matrices(Maker::Nvidia, 32..=32, &nvidia), Some((16, None)));
        assert_eq!(matrices(Maker::Intel, 8..=32, &[[8, 8, 16]]), Some((16, Some([8, 8, 16]))));
        let xe2 = [[1, 16, 16], [8, 16, 16], [8, 8, 16]];
        assert_eq!(matrices(Maker::Intel, 16..=32, &xe2), Some((16, Some([8, 16, 16]))));
        assert_eq!(matrices(Maker::Other, 64..=128, &[[64, 64, 16]]), None);
    }

    #[test]
    fn emulated_matrices_are_not_used() {
        let rdna3 = gpu(Maker::Amd, 32..=64, &[[16; 3]]);
        assert_eq!(rdna3.matrices(), Some((16, None)));
        assert_eq!(Reported { has_mixed_dot: false, ..rdna3 }.matrices(), None);
    }

    #[test]
    fn lavapipe_uses_matrices_only_with_subgroups_as_wide() {
        let lavapipe = |lanes| Reported {
            kind: DeviceKind::Software,
            ..gpu(Maker::Other, lanes..=lanes, &[[8; 3]])
        };
        assert_eq!([4, 8, 16].map(|it| lavapipe(it).matrices()), [None, Some((8, None)), None]);
    }

    #[test]
    fn a_workgroups_registers_follow_from_the_maker() {
        let registers =
            |gpu: Reported| gpu.core().map(|it| [256, 1024].map(|n| it.registers_of(n)));
        assert_eq!(registers(gpu(Maker::Nvidia, 32..=32, &[])), None);
        assert_eq!(registers(gpu(Maker::Amd, 64..=64, &[])), Some([85, 64]));
        assert_eq!(registers(gpu(Maker::Amd, 32..=64, &[])), Some([128, 64]));
        let navi31 = Reported { simd_registers: 768, ..gpu(Maker::Amd, 32..=64, &[]) };
        assert_eq!(registers(navi31), Some([192, 96]));
        assert_eq!(registers(gpu(Maker::Intel, 8..=32, &[])), Some([128, 128]));
    }
}
