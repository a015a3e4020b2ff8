//! Reads what the driver's compiler says about a pipeline.

use ash::{khr, vk};

use super::instance::failure;
use crate::error::Result;

pub(crate) struct Statistics {
    pub threads: u32,
    pub shared_bytes: u32,
    pub figures: Vec<(String, f64)>,
}

/// # Safety
///
/// `pipeline` is a compute pipeline of the extension's device, and captured its statistics.
pub(super) unsafe fn figures(
    extension: &khr::pipeline_executable_properties::Device,
    pipeline: vk::Pipeline,
) -> Result<Vec<(String, f64)>> {
    use vk::PipelineExecutableStatisticFormatKHR as Format;
    let failed = |result| failure("read a pipeline's statistics", result);
    let whole = vk::PipelineInfoKHR::default().pipeline(pipeline);
    // SAFETY: the caller's promise.
    if unsafe { extension.get_pipeline_executable_properties(&whole) }.map_err(failed)?.is_empty() {
        return Ok(Vec::new());
    }
    let first = vk::PipelineExecutableInfoKHR::default().pipeline(pipeline);
    // SAFETY: the caller's promise, and the pipeline has an executable.
    let all = unsafe { extension.get_pipeline_executable_statistics(&first) }.map_err(failed)?;
    let figure = |each: &vk::PipelineExecutableStatisticKHR| {
        // SAFETY: the format says which member of the union is set.
        let value = unsafe {
            match each.format {
                Format::BOOL32 => each.value.b32.into(),
                Format::INT64 => each.value.i64 as f64,
                Format::UINT64 => each.value.u64 as f64,
                _ => each.value.f64,
            }
        };
        (each.name_as_c_str().unwrap_or_default().to_string_lossy().into_owned(), value)
    };
    let is_hash = |(name, _): &(String, f64)| name.to_lowercase().contains("hash");
    Ok(all.iter().map(figure).filter(|it| !is_hash(it)).collect())
}
