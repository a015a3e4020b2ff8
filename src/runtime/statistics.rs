//! What a driver's compiler says about the kernels of a graph.

use std::fmt;

use super::device::Device;
use super::vulkan::Gpu;
use crate::backend::vulkan::Statistics;
use crate::compiler::plan::Plan;
use crate::error::{Error, Result};
use crate::graph::Graph;

/// The driver's figures for one pipeline.
#[derive(Clone, Debug, serde::Serialize)]
#[non_exhaustive]
pub struct KernelStatistics {
    /// The kernel's name.
    pub kernel: String,
    /// That of its first dispatch: the op, its shapes and the user's line.
    pub label: String,
    /// Invocations in a workgroup.
    pub threads: u32,
    /// Shared memory in a workgroup.
    pub shared_bytes: u32,
    /// Under the driver's own names, such as `VGPRs`.
    pub figures: Vec<(String, f64)>,
}

impl KernelStatistics {
    /// The figures that say that values did not fit in registers.
    pub fn spills(&self) -> impl Iterator<Item = &(String, f64)> {
        self.figures.iter().filter(|(name, value)| {
            let name = name.to_lowercase();
            *value > 0.0 && ["spill", "scratch"].iter().any(|word| name.contains(word))
        })
    }
}

impl fmt::Display for KernelStatistics {
    /// The workgroup, and the figures that are not zero.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} threads, {} shared bytes", self.threads, self.shared_bytes)?;
        let mut figures = self.figures.iter().filter(|(_, value)| *value != 0.0);
        figures.try_for_each(|(name, value)| write!(f, ", {name}: {value}"))
    }
}

impl Device {
    /// Builds a graph's pipelines, and returns the driver's figures for each. It needs no weights.
    ///
    /// # Errors
    ///
    /// [`Error::Unsupported`] unless this is a Vulkan device that was opened with
    /// [`statistics`](crate::DeviceOptions::statistics) and has
    /// `VK_KHR_pipeline_executable_properties`. Otherwise as for [`prepare`](Self::prepare).
    pub fn statistics(&self, graph: &Graph) -> Result<Vec<KernelStatistics>> {
        let no_gpu = || Error::Unsupported("only a Vulkan device has statistics".to_owned());
        let gpu = self.backend_as::<Gpu>().ok_or_else(no_gpu)?;
        let plan = Plan::new(graph, self.limits(), self.options())?;
        let all = gpu.pipelines.statistics(&plan, self.limits())?.into_iter().enumerate();
        let describe = |(index, found): (usize, Statistics)| {
            let first = plan.dispatches.iter().find(|dispatch| dispatch.pipeline == index)?;
            Some(KernelStatistics {
                kernel: plan.modules[plan.pipelines[index].module].name.to_owned(),
                label: first.label.to_string(),
                threads: found.threads,
                shared_bytes: found.shared_bytes,
                figures: found.figures,
            })
        };
        Ok(all.filter_map(describe).collect())
    }
}
