//! The size of an engine's cache, and the programs that it compiles.

use super::options::EngineOptions;
use crate::llm::model::Model;
use crate::llm::options::SessionOptions;
use crate::llm::placement::Placement;
use crate::llm::step::{CacheShape, Output, PAGE, Rows, StepShape};
use crate::{Device, DeviceId, DeviceKind, Error, Result, TensorInfo};

/// Two turns, each with a snapshot of its prompt and one of its answer.
const LEAST_SNAPSHOTS: usize = 4;
/// The smallest step of embeddings.
const LEAST_TEXT: usize = 32;

/// Finds the largest pool that the options and the device allow.
pub(super) fn place(model: &Model, device: &Device, options: &EngineOptions) -> Result<Placement> {
    let EngineOptions {
        context, expected_tokens, parallel, batch, cache_type, cache_memory, ..
    } = *options;
    let session =
        SessionOptions { context, expected_tokens, sequences: parallel, batch, cache_type };
    if !model.is_causal {
        return Placement::new(model, device, &session);
    }
    Placement::warn_of_context(model, context.unwrap_or(0));
    let usual_pages = model.cache_shape(&session)?.context.div_ceil(PAGE);
    let wanted = model.cache_shape(&SessionOptions { expected_tokens: usize::MAX, ..session })?;
    let (free, context_pages) = (device.free_memory(), wanted.context.div_ceil(PAGE));
    let snapshots = if model.is_recurrent() { parallel.max(LEAST_SNAPSHOTS) } else { 0 };
    let sized = |pages: usize| {
        let context = wanted.context.min(pages * PAGE);
        Placement::measure(
            model,
            device,
            CacheShape { context, pages: Some(pages), snapshots, ..wanted },
            batch,
            free,
        )
    };
    let is_allowed = |pages: usize| -> Result<bool> {
        let placement = sized(pages)?;
        let memory = placement.memory();
        let spare = free.saturating_sub(memory.allocated_weights() + memory.scratch);
        let limit = match cache_memory {
            Some(bytes) => bytes.min(spare),
            None if pages <= usual_pages => spare,
            // A larger cache would push layers onto the later, slower members.
            None if device.info().id == DeviceId::Group => 0,
            None if device.info().kind == DeviceKind::Discrete => spare / 10 * 9,
            // This memory is also that of every other program.
            None => spare / 4,
        };
        let is_bindable = |info: &TensorInfo| {
            model.findings.recurrent_states.contains(&info.name)
                || info.dtype.bytes(info.shape.elements()) as u64
                    <= device.limits().max_binding_bytes
        };
        Ok(placement.fits
            && memory.cache <= limit
            && (pages <= context_pages || placement.state.iter().all(is_bindable)))
    };

    // Pages beyond those of the running requests only keep prefixes. Where those need snapshots,
    // more would be of no use, and a model without attention would never reach the limit.
    let keeps_more = cache_memory.is_some() && !model.is_recurrent();
    let most = if keeps_more { usize::MAX } else { parallel * context_pages };
    let (mut pages, mut too_many) = (0, most.min(i32::MAX as usize / PAGE) + 1);
    while too_many - pages > 1 {
        let middle = pages.midpoint(too_many);
        *if is_allowed(middle)? { &mut pages } else { &mut too_many } = middle;
    }
    let least = if context.is_some() { context_pages } else { 1 };
    if pages >= least {
        return sized(pages);
    }
    let remedy = match pages {
        0 => "no context would fit".to_owned(),
        _ => format!("a context of {} would fit", pages * PAGE),
    };
    let limit = cache_memory.map(|bytes| format!(", with at most {bytes} bytes for the cache"));
    let needed = sized(least)?;
    Err(Error::OutOfMemory(format!(
        "for a context of {} and {parallel} parallel request(s) on {}{}: {}; {remedy}",
        needed.context(),
        device.info().name,
        limit.unwrap_or_default(),
        needed.memory()
    )))
}

/// Every step that an engine runs, the smaller first.
pub(super) fn shapes(placement: &Placement) -> Vec<StepShape> {
    let Placement { model, buckets, cache, .. } = placement;
    let batch = buckets.batch;
    let sizes =
        (0..usize::BITS).map(|bit| 1 << bit).take_while(|&size| size < batch).chain([batch]);
    let shape = |tokens, rows, output| StepShape {
        tokens,
        rows,
        output,
        masks_experts: buckets.has_experts && tokens > 1,
        is_cached: buckets.is_cached,
        has_lengths: buckets.has_lengths,
    };
    let answers = sizes.clone().filter(|_| !model.is_encoder()).map(|tokens| {
        let rows =
            if tokens <= cache.sequences { Rows::All } else { Rows::Picked(cache.sequences) };
        shape(tokens, rows, Output::Logits)
    });
    // A model that generates is seldom asked for embeddings, so it has only two such programs.
    let embeds = |&size: &usize| {
        size == batch || size == LEAST_TEXT || size > LEAST_TEXT && model.is_encoder()
    };
    answers.chain(sizes.filter(embeds).map(|size| shape(size, Rows::All, Output::Hidden))).collect()
}
