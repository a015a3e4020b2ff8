//! The sizes of an engine's cache and of its steps.

use super::options::EngineOptions;
use super::scheduler::{step_sizes, window_pages_of_one};
use crate::llm::model::Model;
use crate::llm::options::SessionOptions;
use crate::llm::placement::Placement;
use crate::llm::step::{CacheShape, Output, PAGE, Rows, StepShape, port};
use crate::{DType, Device, DeviceId, DeviceKind, Error, Result, TensorInfo};

/// Two turns, each with a snapshot of its prompt and one of its answer.
const LEAST_SNAPSHOTS: usize = 4;
/// The smallest step of embeddings.
const LEAST_TEXT: usize = 32;
/// The pool starts with room for this many whole steps, or one for each parallel request.
const LEAST_STEPS: usize = 8;

/// Finds the largest pool that the options and the device allow.
pub(super) fn place(model: &Model, device: &Device, options: &EngineOptions) -> Result<Placement> {
    let EngineOptions { context, expected_tokens, batch, cache_type, cache_memory, .. } = *options;
    let parallel = seats(model, device, options);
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
        // Each request has room for a window, and for another that is kept. Where memory is short,
        // a long context comes before that.
        let window_pages = model.findings.window.filter(|&len| len < context).map(|len| {
            let each = 2 * window_pages_of_one(len, batch);
            let share = each.max(pages / 4) + pages.saturating_sub(context_pages);
            share.min(each.saturating_mul(parallel)).min(pages)
        });
        let cache = CacheShape { context, pages: Some(pages), window_pages, snapshots, ..wanted };
        Placement::measure(model, device, cache, batch, free)
    };
    let is_allowed = |pages: usize| -> Result<bool> {
        let placement = sized(pages)?;
        let memory = placement.memory();
        let is_paged = |info: &&TensorInfo| {
            !model.findings.recurrent_states.contains(&info.name) && info.name != port::LOGITS
        };
        let pools = placement.state.iter().filter(is_paged);
        let largest = pools.map(|info| device.footprint(info)).max().unwrap_or(0);
        // While a tensor doubles, it has both sizes.
        let moving = if pool_sizes(&placement).len() > 1 { largest / 2 } else { 0 };
        let spare = free.saturating_sub(memory.allocated_weights() + memory.scratch + moving);
        let limit = match cache_memory {
            Some(bytes) => bytes.min(spare),
            None if pages <= usual_pages => spare,
            // A larger cache would push layers onto the later, slower members.
            None if device.info().id == DeviceId::Group => 0,
            None if device.info().kind == DeviceKind::Discrete || pages <= context_pages => {
                spare / 10 * 9
            }
            // This memory is also that of every other program.
            None => spare / 4,
        };
        let is_bindable = largest <= device.limits().max_binding_bytes;
        Ok(placement.fits && memory.cache <= limit && (pages <= context_pages || is_bindable))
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

/// How many requests run at once. Each has a recurrent state and a snapshot from the start, and
/// those may take no more than half of the memory for the cache.
fn seats(model: &Model, device: &Device, options: &EngineOptions) -> usize {
    let is_recurrent = |info: &&TensorInfo| model.findings.recurrent_states.contains(&info.name);
    let one: usize = model.findings.state.iter().filter(is_recurrent).map(TensorInfo::bytes).sum();
    let weights = if device.pages_weights() { &[] } else { model.file().tensors() };
    let spare =
        device.free_memory().saturating_sub(weights.iter().map(|it| device.footprint(it)).sum());
    let room = spare.min(options.cache_memory.unwrap_or(u64::MAX)) / 2;
    let most = room.checked_div(2 * one as u64).unwrap_or(u64::MAX).max(LEAST_SNAPSHOTS as u64);
    options.parallel.min(most.try_into().unwrap_or(usize::MAX))
}

/// The sizes that the cache takes as it grows, each about twice the one before.
pub(super) fn pool_sizes(Placement { cache, buckets, .. }: &Placement) -> Vec<CacheShape> {
    let least = (LEAST_STEPS.max(cache.sequences) * buckets.batch).div_ceil(PAGE);
    let half = |larger: &CacheShape| {
        let pages = larger.pages.filter(|&pages| pages > 1 && pages / 2 >= least)?.div_ceil(2);
        let window_pages = larger.window_pages.map(|most| most.min(pages));
        Some(CacheShape { pages: Some(pages), window_pages, ..*larger })
    };
    let mut sizes: Vec<_> = std::iter::successors(Some(*cache), half).collect();
    sizes.reverse();
    sizes
}

/// Every step that an engine runs, the smaller first.
pub(super) fn shapes(placement: &Placement) -> Vec<StepShape> {
    let Placement { model, buckets, cache, .. } = placement;
    let batch = buckets.batch;
    let sizes = step_sizes(batch);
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
    let embeddings = sizes.filter(embeds).map(|size| shape(size, Rows::All, Output::Hidden));
    // This one is for a text whose keys or values overflow the cache's type.
    let unrounded = (buckets.is_cached && cache.dtype != DType::F32)
        .then_some(StepShape { is_cached: false, ..shape(batch, Rows::All, Output::Hidden) });
    answers.chain(embeddings).chain(unrounded).collect()
}
