//! Deciding, before anything is loaded, whether and how a model fits on a device.

use std::{fmt, thread};

use super::model::Model;
use super::options::SessionOptions;
use super::step::{Buckets, CacheShape, Output, port};
use crate::{Device, DeviceKind, Error, Options, Result, Specialization, TensorInfo, Weights};

/// A default context is not cut below this: a failure says more than a uselessly short one.
const LEAST_DEFAULT_CONTEXT: usize = 256;

/// What a model takes on a device, in bytes. It displays as one line for people.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Memory {
    /// The weights.
    pub weights: u64,
    /// Whether the weights stay in their file, and so [need no memory](Device::pages_weights).
    pub paged: bool,
    /// The KV cache, and any recurrent state.
    pub cache: u64,
    /// A generous estimate for the intermediate results of the largest step. Logits for all of a
    /// step's tokens come on top.
    pub scratch: u64,
    /// What the device had free.
    pub free: u64,
}

impl Memory {
    /// The sum of the cache, the scratch memory and, unless they are paged, the weights.
    pub fn needed(&self) -> u64 {
        self.allocated_weights().saturating_add(self.cache).saturating_add(self.scratch)
    }

    pub(super) fn nothing(free: u64) -> Self {
        Self { weights: 0, paged: false, cache: 0, scratch: 0, free }
    }

    pub(super) fn allocated_weights(&self) -> u64 {
        if self.paged { 0 } else { self.weights }
    }
}

impl fmt::Display for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [needed, weights, cache, scratch, free] =
            [self.needed(), self.weights, self.cache, self.scratch, self.free].map(binary_units);
        let rest = format!("cache {cache}, scratch {scratch}");
        match self.paged {
            true => write!(f, "{needed} needed ({rest}), {free} free, weights {weights} mapped"),
            false => write!(f, "{needed} needed (weights {weights}, {rest}), {free} free"),
        }
    }
}

fn binary_units(bytes: u64) -> String {
    match bytes {
        ..0x10_0000 => format!("{:.1} KiB", bytes as f64 / 1024.0),
        0x10_0000..0x4000_0000 => format!("{:.1} MiB", bytes as f64 / 1024_f64.powi(2)),
        _ => format!("{:.2} GiB", bytes as f64 / 1024_f64.powi(3)),
    }
}

/// A model and a context that are known to fit on a device. Nothing is allocated until
/// [`load`](Self::load).
#[derive(Clone)]
pub struct Placement {
    pub(super) model: Model,
    pub(super) device: Device,
    pub(super) cache: CacheShape,
    pub(super) buckets: Buckets,
    pub(super) state: Vec<TensorInfo>,
    memory: Memory,
    pub(super) fits: bool,
}

impl Placement {
    /// Works out what the model needs.
    ///
    /// # Errors
    /// [`Error::OutOfMemory`] if that is more than the device has free. It says how much, and names
    /// a context that would fit. [`Error::Invalid`] if an option is out of its range.
    pub fn new(model: &Model, device: &Device, options: &SessionOptions) -> Result<Self> {
        Self::within(model, device, options, device.free_memory())
    }

    /// Whether the model fits with the whole context that the options ask for.
    ///
    /// # Errors
    /// [`Error::Invalid`] if an option is out of its range.
    pub fn fits(model: &Model, device: &Device, options: &SessionOptions) -> Result<bool> {
        let (cache, free) = (model.cache_shape(options)?, Memory::nothing(device.free_memory()));
        Ok(Self::measure(model, device, cache, options.batch, free)?.fits)
    }

    pub(super) fn within(
        model: &Model,
        device: &Device,
        options: &SessionOptions,
        free: u64,
    ) -> Result<Self> {
        let wanted = model.cache_shape(options)?;
        let sized = |context| {
            Self::measure(
                model,
                device,
                CacheShape { context, ..wanted },
                options.batch,
                Memory::nothing(free),
            )
        };
        let placement = sized(wanted.context)?;
        if placement.fits {
            Self::warn_of_context(model, wanted.context);
            return Ok(placement);
        }

        let mut fitting = largest_below(wanted.context, |context| Ok(sized(context)?.fits))?;
        // Rounded down, because what is free changes a little from one run to the next.
        if fitting >= LEAST_DEFAULT_CONTEXT {
            fitting -= fitting % LEAST_DEFAULT_CONTEXT;
            if options.context.is_none() {
                return sized(fitting);
            }
        }
        let remedy = match fitting {
            0 => "no context would fit, so use a smaller model or another device".to_owned(),
            _ => format!("a context of {fitting} would fit"),
        };
        Err(Error::OutOfMemory(format!(
            "for a context of {} on {}: {}; {remedy}",
            wanted.context,
            device.info().name,
            placement.memory
        )))
    }

    pub(super) fn warn_of_context(model: &Model, context: usize) {
        let trained = model.trained_context();
        if context > trained {
            tracing::warn!("a context of {context} is more than the model's own {trained}");
        }
    }

    /// The result's memory includes `beside`, which is that of a model that drafts for this one.
    pub(super) fn measure(
        model: &Model,
        device: &Device,
        cache: CacheShape,
        batch: usize,
        beside: Memory,
    ) -> Result<Self> {
        // A session rounds its steps to a few sizes, so each is worth pipelines of its own.
        let specialization = Specialization::Always;
        let options = Options { specialization, direct_outputs: true, ..device.options().clone() };
        let device = &device.with_options(options);
        let buckets = model.buckets(batch, cache, device.info().kind == DeviceKind::Cpu);
        let (graph, findings) = model.build(cache, buckets.shape(1, 1, Output::Logits))?;
        let weights = model.file().tensors().iter().filter(|t| findings.weights.contains(&t.name));
        let weights = weights.chain(model.adapter.iter().flat_map(|it| it.file.tensors()));
        // Planning the largest step would give the exact figure, but delay every start.
        let per_token = 4 * (findings.widest + model.sizes.width);
        let values = buckets.batch * per_token
            + 2 * cache.logit_rows * model.vocabulary()
            + 2 * cache.sequences.min(buckets.batch) * findings.largest_recurrent_state;
        // An engine keeps a program of every size, and together they take about three of the largest.
        let values = if cache.pages.is_some() { 3 * values } else { values };
        let cached = findings.state.iter().filter(|info| info.name != port::LOGITS);
        let memory = Memory {
            weights: beside.weights + weights.map(|info| device.footprint(info)).sum::<u64>(),
            paged: device.pages_weights(),
            cache: beside.cache + cached.map(|info| device.footprint(info)).sum::<u64>(),
            scratch: beside.scratch + (values * size_of::<f32>()) as u64,
            free: beside.free,
        };
        let reserve = memory.scratch + beside.weights + beside.cache;
        let (device, fits) = match device.placed_for(&graph, reserve) {
            Err(Error::OutOfMemory(_)) => (device.clone(), false),
            placed => (placed?, memory.needed() <= memory.free),
        };
        let model = model.clone();
        Ok(Self { model, device, cache, buckets, state: findings.state, memory, fits })
    }

    /// The most tokens in each sequence.
    pub fn context(&self) -> usize {
        self.cache.context
    }

    /// The device. Of a group, it tells each member's [share](Device::shares).
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// What is needed, and what was free.
    pub fn memory(&self) -> Memory {
        self.memory
    }

    /// Builds the pipelines for a prompt of this length and for decoding. Steps build what they
    /// lack anyway; call this on another thread to have it done while [`load`](Self::load) runs.
    ///
    /// # Errors
    /// Those of [`Device::prepare`].
    pub fn prepare(&self, prompt_len: usize) -> Result<()> {
        let Self { model, buckets, .. } = self;
        let last_step = prompt_len.saturating_sub(1) % buckets.batch + 1;
        let mut shapes = vec![model.prompt_shape(*buckets, last_step)];
        if !model.is_encoder() {
            shapes.extend((last_step > 1).then_some(buckets.shape(1, 1, Output::Logits)));
            let earlier_step = buckets.shape(buckets.batch, 0, Output::Logits);
            shapes.extend((prompt_len > last_step).then_some(earlier_step));
        }
        on_threads(&shapes, |&shape| self.device.prepare(&model.build(self.cache, shape)?.0))
            .map(drop)
    }

    /// The model's weights, and its adapter's.
    pub(super) fn load_weights(&self) -> Result<[Weights; 2]> {
        let is_used = |info: &TensorInfo| self.model.findings.weights.contains(&info.name);
        let weights = self.device.load_from_gguf(self.model.file(), is_used)?;
        let adapter = match &self.model.adapter {
            Some(adapter) => self.device.load_from_gguf(&adapter.file, |_| true)?,
            None => Weights::default(),
        };
        Ok([weights, adapter])
    }
}

/// The largest size below `end` that fits, or 0. Every size below one that fits must fit too.
pub(super) fn largest_below(mut end: usize, fits: impl Fn(usize) -> Result<bool>) -> Result<usize> {
    let mut fitting = 0;
    while end - fitting > 1 {
        let middle = fitting.midpoint(end);
        *if fits(middle)? { &mut fitting } else { &mut end } = middle;
    }
    Ok(fitting)
}

/// Gives each item a thread. Rayon's would not do: compiling waits for work that it gives to them.
pub(super) fn on_threads<T: Sync, U: Send>(
    items: &[T],
    work: impl Fn(&T) -> Result<U> + Sync,
) -> Result<Vec<U>> {
    thread::scope(|scope| {
        let threads: Vec<_> = items.iter().map(|item| scope.spawn(|| work(item))).collect();
        let joined = threads.into_iter().map(|thread| thread.join());
        joined.map(|it| it.unwrap_or_else(|panic| std::panic::resume_unwind(panic))).collect()
    })
}

impl fmt::Debug for Placement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Placement")
            .field("device", &self.device.info().name)
            .field("cache", &self.cache)
            .field("memory", &self.memory)
            .finish_non_exhaustive()
    }
}
