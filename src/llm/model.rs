//! A GGUF file that has been checked to be a model that can be run.

use std::path::Path;
use std::sync::Arc;

use super::arch::{ARCHITECTURES, Architecture};
use super::blocks::{Builder, Findings};
use super::lora::{Adapter, Lora};
use super::options::SessionOptions;
use super::pooling::Pooling;
use super::quirks::is_surplus;
use super::settings::{Settings, Sizes};
use super::step::{Buckets, CacheShape, Inputs, Mtp, Output, Rows, StepShape, port};
use super::unread_keys;
use crate::gguf::Gguf;
use crate::{DType, Error, Graph, Result, Tensor, TensorInfo};

const CAUSAL: &str = "attention.causal";
/// The checkpoint had no output matrix, and the embedding table must not stand in for one.
const EMBEDDING_ONLY: &str = "embedding_only";

const DEFAULT_CONTEXT: usize = 8192;
const LEAST_CACHE: CacheShape = CacheShape {
    context: 1,
    sequences: 1,
    dtype: DType::F16,
    pages: None,
    window_pages: None,
    snapshots: 0,
    logit_rows: 1,
};

/// A language model in a GGUF file. It holds no device memory, and clones share the file.
#[derive(Clone, Debug)]
pub struct Model {
    file: Gguf,
    architecture: &'static Architecture,
    pub(super) adapter: Option<Adapter>,
    pub(super) sizes: Sizes,
    pub(super) findings: Arc<Findings>,
    pub(super) pooling: Arc<Pooling>,
    /// The tokens that must not be generated.
    pub(super) suppressed: Arc<[usize]>,
    /// If not, every token sees its whole text.
    pub(super) is_causal: bool,
    gives_logits: bool,
    pub(super) mtp: Mtp,
    /// Whether it is an MTP layer in its model's file, and so needs that model's weights too.
    pub(super) shares_weights: bool,
}

impl Model {
    /// Opens a GGUF file and checks it as [`Self::from_gguf`] does.
    ///
    /// # Errors
    /// Those of [`Gguf::open`] and [`Self::from_gguf`].
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::from_gguf(Gguf::open(path)?)
    }

    /// Checks that the architecture is known, that the tensors are those which the
    /// hyperparameters call for, and that no tensor or setting that matters would be ignored.
    ///
    /// # Errors
    /// If a check fails. The error names the architecture, the key or the tensor.
    pub fn from_gguf(file: Gguf) -> Result<Self> {
        if has_only_mtp_layers(&file) {
            let message = "this is no model, but only the MTP layer that drafts for one (--draft)";
            return Err(Error::format(file.path(), message));
        }
        let model = Self::read(file, Mtp::Unused)?;
        model.check_nothing_is_ignored()?;
        Ok(model)
    }

    /// The file's model, or with [`Mtp::Drafts`] its MTP layer.
    fn read(file: Gguf, mtp: Mtp) -> Result<Self> {
        let architecture = find_architecture(&file)?;
        if let Some(info) = file.tensors().iter().find(|info| info.shape.contains(&0)) {
            return Err(Error::format(file.path(), format!("tensor {info} is empty")));
        }
        let step = StepShape { mtp, ..StepShape::DECODE };
        let (_, findings) = build(&file, architecture, None, LEAST_CACHE, step)?;
        let settings = Settings::new(file.metadata(), architecture.name);
        let sizes = Sizes::read(&settings)?;
        let is_causal = settings.optional(CAUSAL)?.unwrap_or(!architecture.is_encoder);
        let has_head = !architecture.is_encoder && settings.optional(EMBEDDING_ONLY)? != Some(true);
        Ok(Self {
            pooling: Arc::new(Pooling::read(&file, &settings, sizes.width)?),
            suppressed: suppressed_tokens(&file, findings.vocabulary)?,
            findings: Arc::new(findings),
            gives_logits: is_causal && has_head,
            adapter: None,
            shares_weights: false,
            mtp,
            file,
            architecture,
            sizes,
            is_causal,
        })
    }

    /// The model with a LoRA adapter, a GGUF file as llama.cpp reads them, in place of any other.
    ///
    /// # Errors
    /// If the file is no such adapter, or one of its matrices fits no linear layer of the model.
    pub fn with_adapter(&self, path: impl AsRef<Path>) -> Result<Self> {
        let adapter = Adapter::open(path.as_ref(), self.architecture.name)?;
        let model = Self { adapter: Some(adapter), ..self.clone() };
        model.build(LEAST_CACHE, StepShape::DECODE)?;
        Ok(model)
    }

    /// Adds a pass over whole texts to the graph of `tokens`, for training: `I32` ids `(..., T)`
    /// give the logits `(..., T, vocabulary)`. There is no cache, but keys and values are rounded
    /// to `F16` as in a session's.
    ///
    /// Compile the graph with the weights of [`file`](Self::file).
    ///
    /// # Errors
    /// For an embedding model, recurrent layers, an adapter file, more tokens than the model has
    /// positions, or LoRA matrices that do not fit.
    pub fn forward<'g>(&self, tokens: Tensor<'g>, lora: &Lora<'g>) -> Result<Tensor<'g>> {
        self.check_gives_logits()?;
        if self.is_recurrent() || self.adapter.is_some() {
            let kind = if self.is_recurrent() { "recurrent layers" } else { "an adapter file" };
            return Err(Error::Unsupported(format!("a model with {kind} cannot be trained")));
        }
        let (graph, shape) = (tokens.graph(), tokens.shape());
        let len = tokens.extent(-1);
        let most = self.findings.max_context.unwrap_or(usize::MAX).min(i32::MAX as usize);
        if len > most {
            return Err(Error::Invalid(format!(
                "{len} tokens are more than the model's {most} positions"
            )));
        }
        let step = StepShape { tokens: shape.elements(), is_cached: false, ..StepShape::DECODE };
        let cache = CacheShape { context: len, ..LEAST_CACHE };
        let inputs = Inputs::of_texts(tokens, len as i32);
        let (logits, _) = pass(&self.file, self.architecture, inputs, lora, cache, step)?;
        let logits = logits.reshape([&shape[..], &[self.vocabulary()]].concat());
        graph.check().map(|()| logits)
    }

    /// The file, which also holds the tokenizer and the chat template.
    pub fn file(&self) -> &Gguf {
        &self.file
    }

    /// The number of tokens, and so the length of a row of logits.
    pub fn vocabulary(&self) -> usize {
        self.findings.vocabulary
    }

    /// The longest sequence that the model was trained for.
    pub fn trained_context(&self) -> usize {
        self.sizes.trained_context.min(self.findings.max_context.unwrap_or(usize::MAX))
    }

    /// Whether it only gives embeddings, and no logits.
    pub fn is_encoder(&self) -> bool {
        !self.gives_logits
    }

    /// The graph that a session on a Vulkan device runs to take in `tokens` tokens in one step
    /// and give the last one's logits.
    ///
    /// # Errors
    /// If an option is out of its range, or a step cannot have that many tokens.
    pub fn graph(&self, options: &SessionOptions, tokens: usize) -> Result<Graph> {
        let cache = self.cache_shape(options)?;
        let buckets = self.buckets(options.batch, cache, false);
        if !(1..=buckets.batch).contains(&tokens) {
            return Err(Error::Invalid(format!(
                "the model and the options allow steps of 1 to {} tokens, not {tokens}",
                buckets.batch
            )));
        }
        Ok(self.build(cache, self.prompt_shape(buckets, tokens))?.0)
    }

    pub(super) fn build(&self, cache: CacheShape, step: StepShape) -> Result<(Graph, Findings)> {
        build(&self.file, self.architecture, self.adapter.as_ref(), cache, step)
    }

    /// If the file has an MTP layer that can be run: this model as it feeds that layer, and the
    /// layer as a model, which has only the weights that this one lacks.
    pub(super) fn with_mtp(&self) -> Option<[Self; 2]> {
        if self.sizes.draft_layers == 0 || self.is_encoder() {
            return None;
        }
        let [feeder, mut layer] = (self.with_mtp_of(&self.file))
            .inspect_err(|error| tracing::debug!("the MTP layer is not used: {error}"))
            .ok()?;
        let weights = &mut Arc::get_mut(&mut layer.findings)?.weights;
        weights.retain(|name| !self.findings.weights.contains(name));
        layer.shares_weights = true;
        Some([feeder, layer])
    }

    /// The same for the MTP layer in `file`, which takes all its weights from there.
    pub(super) fn with_mtp_of(&self, file: &Gguf) -> Result<[Self; 2]> {
        let layer = Self::read(file.clone(), Mtp::Drafts)?;
        let kind = |Self { architecture, sizes, findings, .. }: &Self| {
            let width = findings.hidden_len;
            format!("{} with {} layers of width {width}", architecture.name, sizes.layers)
        };
        if kind(&layer) != kind(self) {
            let (wanted, path, found) = (kind(&layer), self.file.path().display(), kind(self));
            let message = format!("this MTP layer is for {wanted}, but {path} is {found}");
            return Err(Error::format(file.path(), message));
        }
        if layer.is_recurrent() {
            return Err(Error::format(file.path(), "a recurrent MTP layer is not supported"));
        }
        Ok([Self { mtp: Mtp::Feeds, ..self.clone() }, layer])
    }

    pub(super) fn is_recurrent(&self) -> bool {
        self.findings.largest_recurrent_state > 0
    }

    pub(super) fn settings(&self) -> Settings<'_> {
        Settings::new(self.file.metadata(), self.architecture.name)
    }

    /// Checks the options, and gives the cache that they ask for.
    pub(super) fn cache_shape(&self, options: &SessionOptions) -> Result<CacheShape> {
        let SessionOptions { context, expected_tokens, sequences, batch, cache_type: dtype } =
            *options;
        let default = DEFAULT_CONTEXT.max(expected_tokens).min(self.trained_context());
        let context = context.unwrap_or(default);
        let max_context = self.findings.max_context.unwrap_or(usize::MAX);
        let complaint = if context == 0 || sequences == 0 || batch == 0 {
            "the context, the batch size and the number of sequences must be at least 1".to_owned()
        } else if !matches!(dtype, DType::F32 | DType::F16 | DType::Q8_0 | DType::Q4_0) {
            format!("a KV cache can be F32, F16, Q8_0 or Q4_0, but not {dtype}")
        } else if context > max_context {
            format!(
                "a context of {context} tokens is more than the {max_context} positions that this model has"
            )
        } else if i32::try_from(context.saturating_mul(sequences)).is_err() {
            format!(
                "a context of {context} tokens for {sequences} sequence(s) is more than a cache can hold"
            )
        } else {
            return Ok(CacheShape {
                context,
                sequences,
                dtype,
                logit_rows: sequences,
                ..LEAST_CACHE
            });
        };
        Err(Error::Invalid(complaint))
    }

    pub(super) fn buckets(&self, batch: usize, cache: CacheShape, fine: bool) -> Buckets {
        // Where tokens see those after them, a text is one step, and nothing is kept of it.
        let batch = if self.is_causal { batch.min(cache.cells()) } else { cache.context };
        Buckets {
            batch,
            fine,
            has_experts: self.findings.has_experts,
            is_cached: self.is_causal,
            mtp: self.mtp,
            has_lengths: self.has_long_rope_at(cache.context),
        }
    }

    /// Whether a sequence of this length takes LongRoPE's long factors.
    pub(super) fn has_long_rope_at(&self, len: usize) -> bool {
        self.findings.short_rope_context.is_some_and(|short| len > short)
    }

    /// The shape of the step that takes in the last `tokens` tokens of a prompt.
    pub(super) fn prompt_shape(&self, buckets: Buckets, tokens: usize) -> StepShape {
        match self.is_encoder() {
            true => buckets.shape(tokens, tokens, Output::Hidden),
            false => buckets.shape(tokens, 1, Output::Logits),
        }
    }

    pub(super) fn check_gives_logits(&self) -> Result<()> {
        if self.is_encoder() {
            return Err(Error::Unsupported(format!(
                "{} is an embedding model, which gives no logits and generates no text",
                self.file.path().display()
            )));
        }
        Ok(())
    }

    pub(super) fn check_tokens(&self, tokens: impl IntoIterator<Item = u32>) -> Result<()> {
        let vocabulary = self.vocabulary();
        let unknown = tokens.into_iter().find(|&id| id as usize >= vocabulary);
        unknown.map_or(Ok(()), |id| Err(Error::UnknownToken { id, vocabulary }))
    }

    fn check_nothing_is_ignored(&self) -> Result<()> {
        let Findings { weights, folded, window, .. } = &*self.findings;
        let (settings, architecture) = (self.settings(), self.architecture.name);
        let drafts = self.sizes.layers..self.sizes.layers + self.sizes.draft_layers;
        let layer_of = |name: &str| name.strip_prefix("blk.")?.split('.').next()?.parse().ok();
        let has_place = |name: &String| {
            weights.contains(name)
                || folded.contains(name)
                || is_surplus(&self.file, architecture, name)
                || self.pooling.owns(name)
                || layer_of(name).is_some_and(|layer| drafts.contains(&layer))
        };
        let mut names = self.file.tensors().iter().map(|tensor| &tensor.name);
        if let Some(name) = names.find(|name| !has_place(name)) {
            return Err(Error::Unsupported(format!(
                "{}: tensor {name:?} has no place in a {architecture} model with these \
                 hyperparameters, and leaving it out could give wrong results",
                self.file.path().display()
            )));
        }
        if !self.is_causal && (window.is_some() || self.is_recurrent()) {
            let complaint = "is false, which sliding windows and recurrent layers do not support";
            return Err(settings.error(CAUSAL, complaint));
        }
        unread_keys::check(&settings, &self.findings, self.trained_context())
    }
}

/// Whether it is one of llama.cpp's `mtp-*.gguf` files: a model's settings and its two ends, with
/// none of its layers but those for MTP.
pub(super) fn has_only_mtp_layers(file: &Gguf) -> bool {
    let names = || file.tensors().iter().map(|info| &info.name);
    names().any(|name| name.contains(".nextn.")) && !names().any(|name| name.starts_with("blk.0."))
}

fn suppressed_tokens(file: &Gguf, vocabulary: usize) -> Result<Arc<[usize]>> {
    let ids: Option<Vec<i64>> = file.metadata().optional("tokenizer.ggml.suppress_tokens")?;
    let ids = ids.into_iter().flatten().filter_map(|id| usize::try_from(id).ok());
    Ok(ids.filter(|&id| id < vocabulary).collect())
}

fn find_architecture(file: &Gguf) -> Result<&'static Architecture> {
    let name = file.architecture()?;
    ARCHITECTURES.iter().find(|known| known.name == name).ok_or_else(|| {
        let known: Vec<_> = ARCHITECTURES.iter().map(|known| known.name).collect();
        Error::Unsupported(format!(
            "{}: the architecture {name:?} is not supported; these are: {}",
            file.path().display(),
            known.join(", ")
        ))
    })
}

fn build(
    file: &Gguf,
    architecture: &Architecture,
    adapter: Option<&Adapter>,
    cache: CacheShape,
    step: StepShape,
) -> Result<(Graph, Findings)> {
    let graph = Graph::new();
    let inputs = Inputs::of_step(&graph, cache, step);
    // Keys and values that last for one step are not worth rounding.
    let cache = if step.is_cached { cache } else { CacheShape { dtype: DType::F32, ..cache } };
    let lora = adapter.map(|adapter| adapter.declare(&graph)).transpose()?.unwrap_or_default();
    // A session checks its tokens itself, and every other index follows from them.
    let (output, mut findings) =
        graph.without_index_checks(|| pass(file, architecture, inputs, &lora, cache, step))?;
    // With no output, all that follows the last write to the cache is dead and is not computed.
    if cache.pages.is_some() && step.output == Output::Logits {
        let shape = [2 * cache.logit_rows, findings.vocabulary];
        let logits = graph.state(port::LOGITS, DType::F32, shape);
        logits.slice(0, ..step.output_rows()).assign(output);
        findings.state.push(TensorInfo::new(port::LOGITS, DType::F32, shape));
    } else if step.rows != Rows::None {
        graph.output(port::OUTPUT, output);
    }
    Ok((graph, findings))
}

/// Adds the model to the graph of its inputs.
fn pass<'g>(
    file: &Gguf,
    architecture: &Architecture,
    inputs: Inputs<'g>,
    lora: &Lora<'g>,
    cache: CacheShape,
    step: StepShape,
) -> Result<(Tensor<'g>, Findings)> {
    let graph = inputs.tokens.graph();
    let settings = Settings::new(file.metadata(), architecture.name);
    let builder = Builder::new(inputs, lora, file, settings, cache, step)?;
    let output = (architecture.build)(builder.root());
    // A failed op leaves shapeless tensors behind, so its error is the cause of any other.
    graph.check()?;
    // Joining one part copies nothing, and gives a handle that does not borrow the builder.
    let output = graph.concat(&[output?], 0);
    let findings = builder.finish()?;
    lora.check_all_are_used(&findings.adapted)?;
    Ok((output, findings))
}
