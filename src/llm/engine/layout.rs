//! Which models an engine runs, and the size of their cache.

use super::options::EngineOptions;
use super::scheduler::{Rules, window_pages_of_one};
use crate::llm::model::Model;
use crate::llm::options::SessionOptions;
use crate::llm::placement::{Memory, Placement, largest_below};
use crate::llm::step::{CacheShape, PAGE, port};
use crate::{Device, DeviceId, DeviceKind, Error, Result, TensorInfo};

/// Two turns, each with a snapshot of its prompt and one of its answer.
const LEAST_SNAPSHOTS: usize = 4;
/// The pool starts with room for this many whole steps, or one for each parallel request.
const LEAST_STEPS: usize = 8;

/// A step with drafts has at most this many tokens. Beyond that, each costs nearly a step's share.
const DRAFTING_BATCH: usize = 32;
/// Models of one family pad their vocabularies differently, and add a few special tokens.
const MAX_VOCABULARY_DIFFERENCE: usize = 256;

pub(super) struct Layout {
    /// Its memory includes the drafter's.
    pub target: Placement,
    /// A draft model or an MTP layer. Its cache has the same pages as the target's.
    pub drafter: Option<Placement>,
    pub rules: Rules,
}

pub(super) fn place(model: &Model, device: &Device, options: &EngineOptions) -> Result<Layout> {
    let drafts = options.max_drafts > 0 && !model.is_encoder();
    if let Some(draft) = options.draft_model.as_ref().filter(|_| drafts) {
        check_draft_model(model, draft)?;
        return place_with(model, Some(draft), device, options);
    }
    if let Some(file) = options.mtp_file.as_ref().filter(|_| drafts) {
        let [feeder, layer] = model.with_mtp_of(file)?;
        check_draft_model(model, &layer)?;
        return place_with(&feeder, Some(&layer), device, options);
    }
    if let Some([feeder, layer]) = (drafts && options.uses_mtp).then(|| model.with_mtp()).flatten()
    {
        match place_with(&feeder, Some(&layer), device, options) {
            Err(Error::OutOfMemory(_)) => {}
            layout => return layout,
        }
    }
    place_with(model, None, device, options)
}

fn check_draft_model(model: &Model, draft: &Model) -> Result<()> {
    draft.check_gives_logits()?;
    let tokens = |model: &Model| model.file().metadata().optional("tokenizer.ggml.tokens");
    let [ours, theirs]: [Vec<String>; 2] =
        [tokens(model)?, tokens(draft)?].map(Option::unwrap_or_default);
    let others = ours.iter().zip(&theirs).filter(|(a, b)| a != b).count();
    let (own, drafts) = (model.vocabulary(), draft.vocabulary());
    if others + own.abs_diff(drafts) > MAX_VOCABULARY_DIFFERENCE.min(own / 4) {
        return Err(Error::Invalid(format!(
            "{} cannot draft for {}: their vocabularies have {drafts} and {own} tokens, and \
             {others} ids stand for different ones",
            draft.file().path().display(),
            model.file().path().display()
        )));
    }
    Ok(())
}

/// Finds the largest pool that the options and the device allow.
fn place_with(
    model: &Model,
    drafter: Option<&Model>,
    device: &Device,
    options: &EngineOptions,
) -> Result<Layout> {
    let EngineOptions { context, expected_tokens, batch, cache_type, cache_memory, .. } = *options;
    let parallel = seats(model, device, options);
    let session =
        SessionOptions { context, expected_tokens, sequences: parallel, batch, cache_type };
    if !model.is_causal {
        let target = Placement::new(model, device, &session)?;
        return Ok(Layout { rules: rules(&target, 0, 0), target, drafter: None });
    }
    Placement::warn_of_context(model, context.unwrap_or(0));
    let usual_pages = model.cache_shape(&session)?.context.div_ceil(PAGE);
    let wanted = model.cache_shape(&SessionOptions { expected_tokens: usize::MAX, ..session })?;
    let (free, context_pages) = (device.free_memory(), wanted.context.div_ceil(PAGE));
    let is_recurrent = model.is_recurrent() || drafter.is_some_and(Model::is_recurrent);
    let snapshots = if is_recurrent { parallel.max(LEAST_SNAPSHOTS) } else { 0 };
    let drafts = !model.is_encoder() && (drafter.is_some() || options.uses_lookup);
    let max_drafts = if drafts { options.max_drafts.min(DRAFTING_BATCH - 1) } else { 0 };
    // Beside its drafts, a recurrent model may have as many tokens to compute again.
    let drafted = parallel * (1 + max_drafts) * (1 + usize::from(is_recurrent));
    let logit_rows = match max_drafts {
        0 => parallel,
        _ => drafted.next_power_of_two().min(DRAFTING_BATCH).max(parallel),
    };
    let backups = if is_recurrent && max_drafts > 0 { parallel.min(logit_rows / 2) } else { 0 };
    let sized = |pages: usize| {
        let context = wanted.context.min(pages * PAGE);
        // Each request has room for a window, and for another that is kept. Where memory is short,
        // a long context comes before that.
        let window_pages = model.findings.window.filter(|&len| len < context).map(|len| {
            let each = 2 * window_pages_of_one(len, batch);
            let share = each.max(pages / 4) + pages.saturating_sub(context_pages);
            share.min(each.saturating_mul(parallel)).min(pages)
        });
        let cache =
            CacheShape { context, pages: Some(pages), snapshots: snapshots + backups, ..wanted };
        let measure =
            |model, cache, beside| Placement::measure(model, device, cache, batch, beside);
        let mut drafter =
            drafter.map(|it| measure(it, cache, Memory::nothing(free))).transpose()?;
        let beside = drafter.as_ref().map_or(Memory::nothing(free), Placement::memory);
        let target = measure(model, CacheShape { window_pages, logit_rows, ..cache }, beside)?;
        if let Some(layer) = drafter.as_mut().filter(|it| it.model.shares_weights) {
            // It uses the target's tables, wherever a group has put those.
            layer.device = target.device.clone();
        }
        Ok::<_, Error>(Layout { rules: rules(&target, snapshots, max_drafts), target, drafter })
    };
    let is_allowed = |pages: usize| -> Result<bool> {
        let placement = sized(pages)?.target;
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
    let keeps_more = cache_memory.is_some() && !is_recurrent;
    let most = if keeps_more { usize::MAX } else { parallel * context_pages };
    let pages = largest_below(most.min(i32::MAX as usize / PAGE) + 1, is_allowed)?;
    let least = if context.is_some() { context_pages } else { 1 };
    if pages >= least {
        return sized(pages);
    }
    let remedy = match pages {
        0 => "no context would fit".to_owned(),
        _ => format!("a context of {} would fit", pages * PAGE),
    };
    let limit = cache_memory.map(|bytes| format!(", with at most {bytes} bytes for the cache"));
    let needed = sized(least)?.target;
    Err(Error::OutOfMemory(format!(
        "for a context of {} and {parallel} parallel request(s) on {}{}: {}; {remedy}",
        needed.context(),
        device.info().name,
        limit.unwrap_or_default(),
        needed.memory()
    )))
}

fn rules(target: &Placement, snapshots: usize, max_drafts: usize) -> Rules {
    let Placement { model, cache, buckets, .. } = target;
    Rules {
        parallel: cache.sequences,
        batch: buckets.batch,
        pages: cache.pages,
        window: model.findings.window.zip(cache.window_pages),
        snapshots,
        short_rope_context: model.findings.short_rope_context,
        context: cache.context,
        avoids_padding: buckets.fine && cache.pages.is_some(),
        has_grid: model.findings.has_grid,
        sees_whole_images: model.findings.sees_whole_images,
        max_drafts,
        drafting_batch: cache.logit_rows.min(buckets.batch).min(DRAFTING_BATCH),
    }
}

/// How many requests run at once. Each has up to three recurrent states from the start, and
/// those may take no more than half of the memory for the cache.
fn seats(model: &Model, device: &Device, options: &EngineOptions) -> usize {
    let is_recurrent = |info: &&TensorInfo| model.findings.recurrent_states.contains(&info.name);
    let one: usize = model.findings.state.iter().filter(is_recurrent).map(TensorInfo::bytes).sum();
    let weights = if device.pages_weights() { &[] } else { model.file().tensors() };
    let spare =
        device.free_memory().saturating_sub(weights.iter().map(|it| device.footprint(it)).sum());
    let room = spare.min(options.cache_memory.unwrap_or(u64::MAX)) / 2;
    let most = room.checked_div(3 * one as u64).unwrap_or(u64::MAX).max(LEAST_SNAPSHOTS as u64);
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
