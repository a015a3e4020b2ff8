//! The programs that an engine has of a model, and their graphs.

use super::draw::Draw;
use super::scheduler::step_sizes;
use crate::llm::placement::Placement;
use crate::llm::step::{CacheShape, Output, Rows, StepShape, port};
use crate::{DType, Graph, Result, TensorInfo};

/// The inputs of the programs that move one row of state.
pub(super) const FROM: &str = "from";
pub(super) const TO: &str = "to";

/// The smallest step of embeddings, and the smaller of the two with images.
const LEAST_TEXT: usize = 32;
const LEAST_IMAGE: usize = 128;

/// What a program does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Task {
    Step(StepShape),
    Draw(Draw),
    /// Gives the row `FROM` of the logits to the host.
    ReadLogits,
    /// Copies each recurrent state from the row `FROM` to the row `TO`.
    CopyState,
}

/// What a step is for. Each has programs of its own.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Purpose {
    Text,
    Images,
    Embedding,
    /// An embedding whose keys or values overflow the cache's type.
    UncachedEmbedding,
}

/// Of each kind, the smaller first.
pub(super) struct Tasks(pub Vec<(Option<Purpose>, Task)>);

impl Tasks {
    /// A drafter has only text to step through, and draws plainly.
    pub fn new(placement: &Placement, purposes: &[Purpose], is_drafter: bool) -> Self {
        let Placement { model, cache, .. } = placement;
        let steps = |&purpose: &Purpose| {
            shapes(placement, purpose).map(move |shape| (Some(purpose), Task::Step(shape)))
        };
        let mut others = Vec::from_iter(model.is_recurrent().then_some(Task::CopyState));
        if !model.is_encoder() {
            let (most, vocabulary) = (cache.logit_rows, model.vocabulary());
            let powers = (0..usize::BITS).map(|bit| 1 << bit).take_while(|&rows| rows < most);
            for rows in powers.chain([most]) {
                let kinds = [false, true].into_iter().filter(|&is_full| !(is_full && is_drafter));
                others.extend(kinds.map(|is_full| Task::Draw(Draw { rows, vocabulary, is_full })));
            }
            others.extend((!is_drafter).then_some(Task::ReadLogits));
        }
        Self(
            purposes
                .iter()
                .flat_map(steps)
                .chain(others.into_iter().map(|it| (None, it)))
                .collect(),
        )
    }

    pub fn all(&self) -> Vec<Task> {
        self.0.iter().map(|&(_, task)| task).collect()
    }

    /// The smallest shape that takes this many tokens, if one does.
    pub fn shape(&self, tokens: usize, purpose: Purpose) -> Option<StepShape> {
        self.0.iter().find_map(|it| match *it {
            (Some(own), Task::Step(shape)) if own == purpose && shape.tokens >= tokens => {
                Some(shape)
            }
            _ => None,
        })
    }

    /// What a first prompt of `len` tokens will need, for the most part, and its answer, in steps
    /// of up to `decoded` tokens.
    pub fn first(&self, len: usize, batch: usize, decoded: usize) -> Vec<Task> {
        let Some(last) = len.checked_sub(1).map(|it| it % batch + 1) else { return Vec::new() };
        let prompt = [len.min(batch), last].map(|len| self.shape(len, Purpose::Text));
        let is_first = |task: &Task| match *task {
            Task::Step(shape) => prompt.contains(&Some(shape)) || shape.tokens <= decoded,
            Task::Draw(draw) => draw.rows <= decoded && !draw.is_full,
            Task::ReadLogits | Task::CopyState => false,
        };
        self.all().into_iter().filter(is_first).collect()
    }
}

fn shapes(placement: &Placement, purpose: Purpose) -> impl Iterator<Item = StepShape> {
    let Placement { model, buckets, cache, .. } = placement;
    let is_needed = move |&size: &usize| {
        let is_whole = size == buckets.batch;
        match purpose {
            Purpose::Text => !model.is_encoder(),
            Purpose::Images => !model.is_encoder() && (is_whole || size == LEAST_IMAGE),
            // A model that generates is seldom asked for embeddings, so it has only two.
            Purpose::Embedding if !model.is_encoder() => is_whole || size == LEAST_TEXT,
            Purpose::Embedding => is_whole || size >= LEAST_TEXT,
            Purpose::UncachedEmbedding => {
                is_whole && buckets.is_cached && cache.dtype != DType::F32
            }
        }
    };
    step_sizes(buckets.batch).filter(is_needed).map(move |tokens| {
        let embeds = matches!(purpose, Purpose::Embedding | Purpose::UncachedEmbedding);
        let has_all = embeds || tokens <= cache.logit_rows;
        StepShape {
            tokens,
            rows: if has_all { Rows::All } else { Rows::Picked(cache.sequences) },
            output: if embeds { Output::Hidden } else { Output::Logits },
            masks_experts: buckets.has_experts && tokens > 1,
            is_cached: buckets.is_cached && purpose != Purpose::UncachedEmbedding,
            has_images: purpose == Purpose::Images,
            ..buckets.shape(1, 1, Output::Logits)
        }
    })
}

pub(super) fn graph(
    Placement { model, state, .. }: &Placement,
    task: Task,
    cache: CacheShape,
) -> Result<Graph> {
    let logits = || state.iter().find(|info| info.name == port::LOGITS).expect("it generates");
    let graph = Graph::new();
    let row = |name| graph.input(name, DType::I32, [1]);
    let declare = |info: &TensorInfo| graph.state(&info.name, info.dtype, &info.shape);
    match task {
        Task::Step(shape) => return Ok(model.build(cache, shape)?.0),
        Task::Draw(draw) => return Ok(draw.graph(logits())),
        Task::ReadLogits => graph.output(port::OUTPUT, declare(logits()).get_rows(row(FROM))),
        Task::CopyState => {
            let [from, to] = [FROM, TO].map(row);
            let is_recurrent =
                |info: &&TensorInfo| model.findings.recurrent_states.contains(&info.name);
            for states in state.iter().filter(is_recurrent).map(declare) {
                states.set_rows(to, states.get_rows(from));
            }
        }
    }
    Ok(graph)
}
