//! One pass through the model: the shapes that programs are compiled for, and their inputs.

use crate::{DType, Graph, Program, Result, Tensor};

/// The names of a step's inputs and output.
pub(super) mod port {
    /// `(T)`: token ids.
    pub const TOKENS: &str = "tokens";
    /// `(T)`: each token's position in its sequence. On a grid, an image's tokens share one.
    pub const POSITIONS: &str = "positions";
    /// `(T)`: the sequence that each token belongs to.
    pub const SEQUENCES: &str = "sequences";
    /// `(T)`: the cache cell that each token's keys and values go to.
    pub const CELLS: &str = "cells";
    /// `(T, 2)`: the cells that each token attends to.
    pub const RANGES: &str = "ranges";
    /// `(T)`: the length of each token's sequence. Only a step that needs it has it.
    pub const LENGTHS: &str = "lengths";
    /// `(V)`: with a paged cache, the pages of the step's sequences, end to end. Ranges count cells
    /// along this table.
    pub const PAGES: &str = "pages";
    /// `(T)` and `(V)`: [`CELLS`] and [`PAGES`] for the layers with a sliding window, if those have
    /// a pool of their own.
    pub const WINDOW_CELLS: &str = "window_cells";
    pub const WINDOW_PAGES: &str = "window_pages";
    /// `(1)`: how many of the first tokens are each the only one of its sequence. Only a step that
    /// [may be mixed](super::CacheShape::may_mix) has it.
    pub const DECODING: &str = "decoding";
    /// `(T, 3)`: each token's row and column in its image, and how many of the image's tokens come
    /// after it. For text these are -1, -1 and 0. Only a step with images has it.
    pub const IMAGE_PLACES: &str = "image_places";
    /// `(T, width)`: a part of the vectors of such a step's image tokens, and zeros for text.
    pub fn image_vectors(part: usize) -> String {
        format!("image_vectors.{part}")
    }
    /// `(T, ..)`: for an MTP layer, the model's last hidden vector of the token before each.
    pub const PREVIOUS: &str = "previous";
    /// Those vectors as an output: `(T, ..)` from the model, and `(R, ..)` from the layer.
    pub const HIDDEN: &str = "hidden";
    /// `(R)`: the tokens whose results are wanted, if not all are.
    pub const ROWS: &str = "rows";
    /// `(R, vocabulary)` logits, or `(R, width)` hidden vectors.
    pub const OUTPUT: &str = "output";
    /// With a paged cache, logits go to the first rows of this state tensor instead, and stay on
    /// the device. It has twice [`logit_rows`](super::CacheShape::logit_rows) rows.
    pub const LOGITS: &str = "logits";
}

/// What a pass knows of its tokens. See [`port`].
#[derive(Clone, Copy)]
pub(super) struct Inputs<'g> {
    pub tokens: Tensor<'g>,
    pub positions: Tensor<'g>,
    pub sequences: Tensor<'g>,
    pub cells: Tensor<'g>,
    pub ranges: Tensor<'g>,
    /// See [`port::LENGTHS`].
    pub lengths: Option<Tensor<'g>>,
    /// See [`port::PAGES`].
    pub pages: Option<Tensor<'g>>,
    /// [`port::WINDOW_CELLS`] and [`port::WINDOW_PAGES`].
    pub window: Option<[Tensor<'g>; 2]>,
    /// See [`port::DECODING`].
    pub decoding: Option<Tensor<'g>>,
}

impl<'g> Inputs<'g> {
    pub fn of_step(graph: &'g Graph, cache: CacheShape, step: StepShape) -> Self {
        let tokens = step.tokens;
        let [ids, positions, sequences, cells] =
            [port::TOKENS, port::POSITIONS, port::SEQUENCES, port::CELLS]
                .map(|name| graph.input(name, DType::I32, [tokens]));
        let ranges = graph.input(port::RANGES, DType::I32, [tokens, 2]);
        let lengths = step.has_lengths.then(|| graph.input(port::LENGTHS, DType::I32, [tokens]));
        let input = |name, len| graph.input(name, DType::I32, [len]);
        let table_len = cache.table_len(&step);
        let pages = table_len.map(|len| input(port::PAGES, len));
        let window = (cache.window_pages.and(table_len))
            .map(|len| [input(port::WINDOW_CELLS, tokens), input(port::WINDOW_PAGES, len)]);
        let decoding = cache.may_mix(&step).then(|| input(port::DECODING, 1));
        Self { tokens: ids, positions, sequences, cells, ranges, lengths, pages, window, decoding }
    }

    /// Whole texts of `len` tokens, one after the other.
    pub fn of_texts(tokens: Tensor<'g>, len: i32) -> Self {
        let (graph, count) = (tokens.graph(), tokens.shape().elements());
        let cells = graph.arange(count);
        let sequences = cells.floor_div(len);
        let starts = sequences * len;
        let ranges = graph.arange(2).select((cells + 1).unsqueeze(1), starts.unsqueeze(1));
        let (tokens, positions) = (tokens.reshape([count]), cells - starts);
        let (lengths, pages, window, decoding) = Default::default();
        Self { tokens, positions, sequences, cells, ranges, lengths, pages, window, decoding }
    }
}

/// As a token, a sequence, a cell or a row, this reads zeros and writes nothing.
pub(super) const PADDING: i32 = -1;

/// The cells in a page of a paged cache.
pub(super) const PAGE: usize = 64;

/// Attention takes up to this many queries one by one, and more in tiles.
const FEW_TOKENS: usize = 64;

/// The KV cache: `sequences` regions of `context` cells, one after the other, or a pool of pages.
#[derive(Clone, Copy, Debug)]
pub(super) struct CacheShape {
    pub context: usize,
    pub sequences: usize,
    pub dtype: DType,
    /// The size of the pool, if the cache is paged.
    pub pages: Option<usize>,
    /// The size of the pool of the layers with a sliding window, if they have their own.
    pub window_pages: Option<usize>,
    /// How many recurrent states are kept after those of the sequences.
    pub snapshots: usize,
    /// With a paged cache, the most logits of a step: one for each sequence, or more for drafts.
    pub logit_rows: usize,
}

impl CacheShape {
    pub fn cells(&self) -> usize {
        self.pages.map_or(self.context * self.sequences, |pages| pages * PAGE)
    }

    /// The length of [`port::PAGES`] in a step, if it has that.
    pub fn table_len(&self, step: &StepShape) -> Option<usize> {
        (self.pages.is_some() && step.is_cached)
            .then(|| self.sequences.min(step.tokens) * self.context.div_ceil(PAGE))
    }

    /// Whether a step may hold tokens that decode beside enough others for tiles.
    pub fn may_mix(&self, step: &StepShape) -> bool {
        self.table_len(step).is_some()
            && self.sequences > 1
            && step.tokens > FEW_TOKENS
            && step.output == Output::Logits
    }
}

/// Which tokens of a step go on past the last attention layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Rows {
    None,
    Picked(usize),
    All,
}

/// What a step gives for each row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Output {
    Logits,
    Hidden,
}

/// A step's part in multi-token prediction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Mtp {
    Unused,
    /// It also gives [`port::HIDDEN`].
    Feeds,
    /// It runs the MTP layer in place of the model's own.
    Drafts,
}

/// All that a step's program depends on. How full the cache is, is only an input.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct StepShape {
    pub tokens: usize,
    pub rows: Rows,
    pub output: Output,
    /// Whether padding is kept away from the experts, which costs a dispatch in each layer.
    pub masks_experts: bool,
    /// If not, the cells are the step's own keys and values, in the cache's type.
    pub is_cached: bool,
    /// Whether sequences may differ in their rotation: see [`port::LENGTHS`].
    pub has_lengths: bool,
    pub has_images: bool,
    pub mtp: Mtp,
}

impl StepShape {
    /// One token's logits, from a model that needs no lengths.
    pub const DECODE: Self = Self {
        tokens: 1,
        rows: Rows::All,
        output: Output::Logits,
        masks_experts: false,
        is_cached: true,
        has_lengths: false,
        has_images: false,
        mtp: Mtp::Unused,
    };

    pub fn output_rows(&self) -> usize {
        match self.rows {
            Rows::None => 0,
            Rows::Picked(rows) => rows,
            Rows::All => self.tokens,
        }
    }
}

/// Rounds steps up to a few sizes, so that few programs are compiled.
#[derive(Clone, Copy, Debug)]
pub(super) struct Buckets {
    /// The most tokens in a step.
    pub batch: usize,
    /// On the CPU a program is cheap and a padding token is not.
    pub fine: bool,
    pub has_experts: bool,
    /// As in [`StepShape`].
    pub is_cached: bool,
    pub has_lengths: bool,
    pub mtp: Mtp,
}

impl Buckets {
    fn round(&self, count: usize) -> usize {
        let rounded = match count {
            ..=4 => count,
            _ if self.fine => count.next_multiple_of(4),
            5..=128 => count.next_power_of_two(),
            _ => count.next_multiple_of(128),
        };
        rounded.min(self.batch)
    }

    /// The shape for `tokens` tokens, of which `wanted` give an output.
    pub fn shape(&self, tokens: usize, wanted: usize, output: Output) -> StepShape {
        let rows = match wanted {
            0 => Rows::None,
            _ if wanted == tokens => Rows::All,
            _ => Rows::Picked(self.round(wanted)),
        };
        let is_padded = self.round(tokens) > tokens || self.round(wanted) > wanted;
        let masks_experts = self.has_experts && is_padded;
        let Self { is_cached, has_lengths, mtp, .. } = *self;
        StepShape {
            tokens: self.round(tokens),
            rows,
            output,
            masks_experts,
            is_cached,
            has_lengths,
            has_images: false,
            mtp,
        }
    }
}

/// One token of a step.
#[derive(Clone, Copy, Debug)]
pub(super) struct Slot {
    pub token: i32,
    pub position: i32,
    pub sequence: i32,
    pub cell: i32,
    pub sees: [i32; 2],
    pub length: i32,
    pub is_wanted: bool,
}

/// Sets a program's inputs, padded to its shape. `scratch` saves an allocation.
pub(super) fn set_inputs(
    program: &mut Program,
    shape: &StepShape,
    slots: &[Slot],
    scratch: &mut Vec<i32>,
) -> Result<()> {
    let mut set = |name, values: &mut dyn Iterator<Item = i32>, len, padding| {
        scratch.clear();
        scratch.extend(values);
        scratch.resize(len, padding);
        program.set(name, scratch)
    };
    let len = shape.tokens;
    set(port::TOKENS, &mut slots.iter().map(|slot| slot.token), len, PADDING)?;
    set(port::POSITIONS, &mut slots.iter().map(|slot| slot.position), len, 0)?;
    set(port::SEQUENCES, &mut slots.iter().map(|slot| slot.sequence), len, PADDING)?;
    set(port::CELLS, &mut slots.iter().map(|slot| slot.cell), len, PADDING)?;
    set(port::RANGES, &mut slots.iter().flat_map(|slot| slot.sees), 2 * len, 0)?;
    if shape.has_lengths {
        set(port::LENGTHS, &mut slots.iter().map(|slot| slot.length), len, 0)?;
    }
    if let Rows::Picked(rows) = shape.rows {
        let mut wanted = (0..).zip(slots).filter(|(_, slot)| slot.is_wanted).map(|(row, _)| row);
        set(port::ROWS, &mut wanted, rows, PADDING)?;
    }
    Ok(())
}
