//! What a device is and can do, as plain data.

use std::fmt;

use crate::error::{Error, Result};

/// What a device is made of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DeviceKind {
    /// A GPU with memory of its own.
    Discrete,
    /// A GPU that shares the host's memory.
    Integrated,
    /// A GPU as a virtual machine sees it.
    Virtual,
    /// A Vulkan driver that runs on the CPU, such as lavapipe. It is for testing.
    Software,
    /// The CPU executor.
    Cpu,
}

impl fmt::Display for DeviceKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Discrete => "discrete GPU",
            Self::Integrated => "integrated GPU",
            Self::Virtual => "virtual GPU",
            Self::Software => "software driver",
            Self::Cpu => "CPU",
        })
    }
}

/// What one core of a GPU holds: a compute unit, an Xe core, or a core of Apple's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Core {
    /// The 32-bit registers of one invocation. A kernel that needs more spills.
    pub thread_registers: u32,
    /// Those of all its invocations together.
    pub registers: u32,
    /// The shared memory of all its workgroups together.
    pub shared_bytes: u32,
    /// How many invocations it must hold at once to stay busy.
    pub busy_threads: u32,
}

impl Core {
    /// The registers that each invocation of a workgroup may use, if the core is to stay busy.
    pub(crate) fn registers_of(self, threads: u32) -> u32 {
        self.thread_registers.min(self.registers / self.busy_threads.max(threads))
    }
}

/// What plans may rely on. A device reports its own; lowering them by hand tests a small GPU's
/// plans on any device.
///
/// The default is the baseline that every supported device meets, with `device_fences`.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Limits {
    /// The most that one descriptor can cover. Larger operands are split.
    pub max_binding_bytes: u64,
    /// The most that one buffer can hold. Larger tensors are spread over several.
    pub max_buffer_bytes: u64,
    /// Storage buffers in one dispatch.
    pub max_bindings: u32,
    /// Workgroups along each axis of a grid.
    pub max_workgroups: u32,
    /// Invocations in a workgroup.
    pub max_workgroup_size: u32,
    /// Shared memory in a workgroup.
    pub max_shared_bytes: u32,
    /// Device memory that may be allocated.
    pub memory_bytes: u64,
    /// What a descriptor's offset is a multiple of: a power of two from 16 to 256.
    pub binding_alignment: u32,
    /// The size of the full subgroups that kernels can demand, with shuffles, if they can.
    pub subgroup_size: Option<u32>,
    /// Whether a subgroup's own reductions of integers can be trusted. Otherwise they are shuffled.
    pub int_reductions: bool,
    /// Whether kernels can compute in f16.
    pub f16: bool,
    /// Whether packed 8-bit dot products are accelerated.
    pub int_dot: bool,
    /// The side of the square cooperative matrices with f16 factors and f32 sums: 16 or 8.
    pub coopmat: Option<u32>,
    /// The M×N×K of the device's own matrix product, if the square ones are composed of those.
    pub matrix_block: Option<[u32; 3]>,
    /// Whether 16 × 16 cooperative matrices spread over 32 lanes as on NVIDIA's tensor cores.
    /// Vulkan leaves that open, so a device that is opened confirms it by a trial.
    pub known_matrix_layout: bool,
    /// Whether a workgroup can read what another wrote in the same dispatch, after a fence.
    pub device_fences: bool,
    /// What bounds the tiles of kernels. Without it they are those that suit NVIDIA's GPUs.
    pub core: Option<Core>,
    /// Whether the driver runs on the CPU, as lavapipe does. It is slow to compile large tables.
    pub is_software: bool,
    /// How many workgroups it takes to give each core one: streaming multiprocessors, compute
    /// units or Xe cores.
    pub compute_units: u32,
    /// A low estimate of the rate of arithmetic, from which segments' times are estimated.
    pub flops_per_second: f64,
    /// The same for memory traffic.
    pub bytes_per_second: f64,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            max_binding_bytes: 1 << 27,
            max_buffer_bytes: 1 << 30,
            max_bindings: 8,
            max_workgroups: 65_535,
            max_workgroup_size: 128,
            max_shared_bytes: 16_384,
            memory_bytes: u64::MAX,
            binding_alignment: 256,
            subgroup_size: None,
            int_reductions: false,
            f16: false,
            int_dot: false,
            coopmat: None,
            matrix_block: None,
            known_matrix_layout: false,
            device_fences: true,
            core: None,
            is_software: false,
            compute_units: 8,
            flops_per_second: 1e11,
            bytes_per_second: 1e10,
        }
    }
}

impl Limits {
    /// Lowers the limits by a comma-separated list; a number above the present one has no effect.
    ///
    /// The items are `max_binding_bytes=N`, `max_buffer_bytes=N`, `max_bindings=N`,
    /// `max_workgroups=N`, `max_workgroup_size=N`, `max_shared_bytes=N`, `memory_bytes=N`,
    /// `max_registers=N`, `no_subgroups`, `no_f16`, `no_int_dot`, `no_int_reductions`, `no_coopmat`,
    /// `no_matrix_layout` and `no_device_fences`. `max_registers` also gives a [`core`](Self::core)
    /// to a device that has none. With `composed_matrices`, lavapipe and NVIDIA's GPUs compose their
    /// matrices of smaller blocks, as Intel's do.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] for an unknown item, or a number below the least that works.
    pub fn lowered(&self, list: &str) -> Result<Self> {
        let mut limits = self.clone();
        for item in list.split(',').map(str::trim).filter(|item| !item.is_empty()) {
            limits.lower(item).map_err(|why| Error::Invalid(format!("limit {item:?}: {why}")))?;
        }
        limits.known_matrix_layout &= limits.coopmat.is_some();
        limits.matrix_block = limits.coopmat.and(limits.matrix_block);
        Ok(limits)
    }

    /// The tiers above the baseline, in words.
    pub fn tiers(&self) -> Vec<String> {
        let matrices = self.coopmat.map(|side| {
            let [m, n, k] = self.matrix_block.unwrap_or([side; 3]);
            format!("{m}×{n}×{k} cooperative matrices")
        });
        let tiers = [
            self.subgroup_size.map(|size| format!("subgroups of {size}")),
            self.f16.then(|| "f16".to_owned()),
            self.int_dot.then(|| "integer dot products".to_owned()),
            matrices,
            self.known_matrix_layout.then(|| "NVIDIA's matrix layout".to_owned()),
        ];
        tiers.into_iter().flatten().collect()
    }

    fn lower(&mut self, item: &str) -> Result<(), String> {
        fn cap<T: Copy + Into<u64> + TryFrom<u64>>(
            limit: &mut T,
            number: &str,
            least: T,
        ) -> Result<(), String> {
            let number: u64 = number.parse().map_err(|_| "the value is not a whole number")?;
            if number < least.into() {
                return Err(format!("the least that works is {}", least.into()));
            }
            *limit = T::try_from(number.min((*limit).into())).unwrap_or(*limit);
            Ok(())
        }

        let least = Self::default();
        match item.split_once('=') {
            Some(("max_binding_bytes", n)) => cap(&mut self.max_binding_bytes, n, 1024)?,
            Some(("max_buffer_bytes", n)) => cap(&mut self.max_buffer_bytes, n, 1024)?,
            Some(("max_bindings", n)) => cap(&mut self.max_bindings, n, least.max_bindings)?,
            Some(("max_workgroups", n)) => cap(&mut self.max_workgroups, n, 1)?,
            Some(("max_workgroup_size", n)) => {
                cap(&mut self.max_workgroup_size, n, least.max_workgroup_size)?;
            }
            Some(("max_shared_bytes", n)) => {
                cap(&mut self.max_shared_bytes, n, least.max_shared_bytes)?;
            }
            Some(("memory_bytes", n)) => cap(&mut self.memory_bytes, n, 1)?,
            Some(("max_registers", n)) => {
                let unbounded = Core {
                    thread_registers: 256,
                    registers: 1 << 16,
                    shared_bytes: self.max_shared_bytes.max(1 << 16),
                    busy_threads: 256,
                };
                cap(&mut self.core.get_or_insert(unbounded).thread_registers, n, 32)?;
            }
            None if item == "no_subgroups" => (self.subgroup_size, self.coopmat) = (None, None),
            None if item == "no_f16" => (self.f16, self.coopmat) = (false, None),
            None if item == "no_int_dot" => self.int_dot = false,
            None if item == "no_int_reductions" => self.int_reductions = false,
            None if item == "no_matrix_layout" => self.known_matrix_layout = false,
            None if item == "no_coopmat" => self.coopmat = None,
            None if item == "no_device_fences" => self.device_fences = false,
            None if item == "composed_matrices" && self.coopmat == Some(8) => {
                (self.coopmat, self.matrix_block) = (Some(16), Some([8; 3]));
            }
            // NVIDIA's tensor cores all offer this shape too.
            None if item == "composed_matrices" && self.known_matrix_layout => {
                (self.known_matrix_layout, self.matrix_block) = (false, Some([16, 8, 16]));
            }
            None if item == "composed_matrices" => {}
            _ => {
                return Err("expected max_binding_bytes=N, max_buffer_bytes=N, max_bindings=N, \
                            max_workgroups=N, max_workgroup_size=N, max_shared_bytes=N, \
                            memory_bytes=N, max_registers=N, no_subgroups, no_f16, no_int_dot, \
                            no_int_reductions, no_coopmat, no_matrix_layout, no_device_fences or \
                            composed_matrices"
                    .to_owned());
            }
        }
        Ok(())
    }

    /// Refuses limits that were set by hand to something no device has.
    pub(crate) fn check(&self) -> Result<()> {
        let least = Self::default();
        let power_in = |n: u32, low, high| n.is_power_of_two() && (low..=high).contains(&n);
        let is_sound = self.max_binding_bytes >= 1024
            && self.max_buffer_bytes >= 256
            && self.max_bindings >= least.max_bindings
            && self.max_workgroups >= 1
            && self.max_workgroup_size >= least.max_workgroup_size
            && self.max_shared_bytes >= least.max_shared_bytes
            && power_in(self.binding_alignment, 16, 256)
            && self.subgroup_size.is_none_or(|size| power_in(size, 4, 128))
            && self.coopmat.is_none_or(|side| power_in(side, 8, 16))
            && (self.coopmat.is_none() || self.f16 && self.subgroup_size.is_some())
            && self.matrix_block.is_none_or(|block| {
                block.iter().all(|&side| power_in(side, 8, self.coopmat.unwrap_or(0)))
            })
            && (!self.known_matrix_layout
                || (self.coopmat, self.matrix_block, self.subgroup_size)
                    == (Some(16), None, Some(32)))
            && self.core.is_none_or(|core| {
                core.thread_registers.min(core.registers).min(core.shared_bytes) >= 32
                    && core.busy_threads >= 1
            })
            && self.compute_units >= 1
            && self.flops_per_second > 0.0
            && self.bytes_per_second > 0.0;
        is_sound.then_some(()).ok_or_else(|| Error::Invalid(format!("no device has {self:?}")))
    }
}
