//! Rotary position embedding.
//!
//! The angles are ordinary nodes, so a model's layers share one table of them in each step.

use std::f32::consts::TAU;

use crate::dtype::DType;
use crate::graph::{Checked, Pairing, Tensor, require};

/// The parameters of [`Tensor::rope`].
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct Rope {
    pairing: Pairing,
    frequencies: Vec<f32>,
    magnitude: f32,
    /// What YaRN multiplies the magnitude by.
    yarn_gain: f32,
    offset: usize,
    streams: Option<Streams>,
}

/// How pairs choose among several streams of positions.
#[derive(Clone, Debug, PartialEq)]
struct Streams {
    sections: Vec<usize>,
    is_interleaved: bool,
}

/// The parameters of [`Rope::yarn`].
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Yarn {
    base: f32,
    factor: f32,
    original_context: usize,
    turns: [f32; 2],
    extrapolation: f32,
    truncate: bool,
}

impl Yarn {
    /// Stretches the context of a model that was trained with this `base` by `factor`, which is
    /// ggml's `1 / freq_scale`.
    pub fn new(base: f32, factor: f32, original_context: usize) -> Self {
        Self {
            base,
            factor,
            original_context,
            turns: [32.0, 1.0],
            extrapolation: 1.0,
            truncate: true,
        }
    }

    /// Pairs that turn at least `fast` times within the original context keep their frequency,
    /// those that turn at most `slow` times are slowed by the whole factor, and those between are
    /// blended. The defaults are 32 and 1.
    pub fn turns(self, fast: f32, slow: f32) -> Self {
        Self { turns: [fast, slow], ..self }
    }

    /// How much of their frequency the fast pairs keep, instead of 1: ggml's `ext_factor`. With 0
    /// the scaling is linear, and leaves the magnitude alone.
    pub fn extrapolation(self, extrapolation: f32) -> Self {
        Self { extrapolation, ..self }
    }

    /// Whether the blend starts and ends at whole pairs, as it does by default. In gpt-oss it does
    /// not.
    pub fn truncate(self, truncate: bool) -> Self {
        Self { truncate, ..self }
    }
}

impl Rope {
    /// Rotates the first `dims` elements of each head, pair `i` at `base^(-2i / dims)` radians
    /// per position. `dims` is rounded down to whole pairs.
    pub fn new(pairing: Pairing, dims: usize, base: f32) -> Self {
        Self::with_frequencies(pairing, falling(dims / 2, dims, base).collect())
    }

    /// Rotates pair `i` at `frequencies[i]` radians per position.
    pub fn with_frequencies(pairing: Pairing, frequencies: Vec<f32>) -> Self {
        Self { pairing, frequencies, magnitude: 1.0, yarn_gain: 1.0, offset: 0, streams: None }
    }

    /// The mode of Qwen's vision encoders, for heads of `2 * (rows + columns)` elements: so many
    /// pairs follow each of two streams of positions, and each section's frequencies start anew.
    pub fn vision(rows: usize, columns: usize, base: f32) -> Self {
        let section = |pairs| falling(pairs, rows.saturating_add(columns), base);
        let frequencies = section(rows).chain(section(columns)).collect();
        Self::with_frequencies(Pairing::Halves, frequencies).sections([rows, columns])
    }

    /// Divides the frequency of each pair by `factor(pair)`. Linear scaling has one factor for
    /// all, and Llama 3 and LongRoPE store a list.
    pub fn factors(mut self, factor: impl Fn(usize) -> f32) -> Self {
        self.frequencies.iter_mut().enumerate().for_each(|(pair, it)| *it /= factor(pair));
        self
    }

    /// Slows the pairs as YaRN does, and multiplies the magnitude by `1 + ln(factor) / 10`.
    pub fn yarn(mut self, yarn: Yarn) -> Self {
        let Yarn { base, factor, original_context, turns, extrapolation, truncate } = yarn;
        let pairs = self.frequencies.len() as f32;
        let pair_turning = |turns: f32| pairs * (original_context as f32 / (turns * TAU)).log(base);
        let [first, last] = turns.map(pair_turning);
        let (first, last) = if truncate { (first.floor(), last.ceil()) } else { (first, last) };
        let (first, last) = (first.max(0.0), last.min(2.0 * pairs - 1.0));
        for (pair, frequency) in self.frequencies.iter_mut().enumerate() {
            let ramp = ((pair as f32 - first) / (last - first).max(0.001)).clamp(0.0, 1.0);
            let kept = extrapolation * (1.0 - ramp);
            *frequency *= kept + (1.0 - kept) / factor;
        }
        if extrapolation != 0.0 {
            self.yarn_gain *= 1.0 + 0.1 * factor.ln();
        }
        self
    }

    /// Also multiplies the rotated pairs by `magnitude`: ggml's `attn_factor`.
    pub fn magnitude(self, magnitude: f32) -> Self {
        Self { magnitude, ..self }
    }

    /// Copies the first `offset` elements of each head, and counts the pairs from there.
    pub fn offset(self, offset: usize) -> Self {
        Self { offset, ..self }
    }

    /// Gives the positions a first axis of streams, such as time, row and column. Stream `s` turns
    /// `sections[s]` consecutive pairs, and the pattern repeats.
    pub fn sections(self, sections: impl AsRef<[usize]>) -> Self {
        let streams = Streams { sections: sections.as_ref().into(), is_interleaved: false };
        Self { streams: Some(streams), ..self }
    }

    /// Like [`sections`](Self::sections), but the first three streams take turns while their
    /// sections last, and the fourth has the pairs that are left.
    pub fn interleaved_sections(self, sections: [usize; 4]) -> Self {
        Self { streams: Some(Streams { sections: sections.into(), is_interleaved: true }), ..self }
    }

    /// Each pair's radians per position.
    pub fn frequencies(&self) -> &[f32] {
        &self.frequencies
    }
}

/// `base^(-2i / dims)` for the first `pairs` values of `i`.
fn falling(pairs: usize, dims: usize, base: f32) -> impl Iterator<Item = f32> {
    // No head is this long, so `rope` will refuse it.
    const TOO_MANY: usize = 1 << 20;
    (0..pairs.min(TOO_MANY)).map(move |pair| match pairs {
        ..TOO_MANY => f64::from(base).powf(-2.0 * pair as f64 / dims as f64) as f32,
        _ => f32::NAN,
    })
}

impl Streams {
    /// The position that turns each pair: `(S, ..., T)` gives `(..., T, pairs)`.
    fn choose<'g>(&self, positions: Tensor<'g>, pairs: usize) -> Checked<Tensor<'g>> {
        let Self { sections, is_interleaved } = self;
        let shape = positions.checked_shape()?;
        let period = sections.iter().fold(0, |sum: usize, &len| sum.saturating_add(len));
        require!(period > 0, "the sections {sections:?} are empty");
        require!(
            shape.first() == Some(&sections.len()),
            "the positions {shape} do not start with a stream for each of the sections {sections:?}"
        );
        let stream = |pair: usize| {
            let mut place = pair % period;
            if *is_interleaved {
                return if place / 3 < sections[place % 3] { place % 3 } else { 3 };
            }
            let is_behind =
                |&&len: &&usize| place.checked_sub(len).map(|left| place = left).is_some();
            sections.iter().take_while(is_behind).count()
        };
        let streams: Vec<i32> = (0..pairs).map(|pair| stream(pair) as i32).collect();
        let streams_last = positions.permute((1..shape.len()).chain([0]).collect::<Vec<_>>());
        Ok(streams_last.take(-1, positions.graph().constant(&streams, [pairs])))
    }
}

impl Tensor<'_> {
    /// Rotary position embedding of `(..., T, H, D)` at `positions (..., T)`, or with
    /// [`Rope::sections`] at `(streams, ..., T)`.
    ///
    /// ```
    /// use vkgraph::{Pairing, Rope};
    /// # let g = vkgraph::Graph::new();
    /// // 5 tokens, with 8 heads of 64 elements.
    /// let queries = g.full([5, 8, 64], 1.0).rope(g.arange(5), &Rope::new(Pairing::Halves, 64, 1e4));
    /// assert_eq!(queries.shape()[..], [5, 8, 64]);
    /// ```
    #[track_caller]
    pub fn rope(self, positions: Self, rope: &Rope) -> Self {
        self.graph().composite("rope", || {
            let Rope { pairing, frequencies, magnitude, yarn_gain, offset, streams } = rope;
            let (g, pairs, magnitude) = (self.graph(), frequencies.len(), magnitude * yarn_gain);
            let (x, at) = (self.checked_shape()?, positions.checked_shape()?);
            let tokens = at.get(usize::from(streams.is_some())..).unwrap_or_default();
            require!(
                x.len() >= 3 && x[..x.len() - 2].ends_with(tokens),
                "{x} and the positions {at} do not fit (..., T, H, D) and (..., T)"
            );
            require!(pairs > 0, "there is no pair to rotate");
            require!(frequencies.iter().all(|f| f.is_finite()), "a frequency is not finite");
            require!(magnitude.is_finite(), "the magnitude is {magnitude}");

            let positions = match streams {
                Some(streams) => streams.choose(positions, pairs)?,
                None => positions.unsqueeze(-1),
            };
            // Cosines and sines are two planes of one table, which makes them one dispatch.
            let frequencies = g.constant(frequencies, [pairs]).broadcast_to([2, pairs]);
            let angles = positions.unsqueeze(-2) * frequencies;
            let table = g.arange(2).unsqueeze(-1).select(angles.sin(), angles.cos()) * magnitude;
            let [cosines, sines] = table.chunk(-2);
            let rotated = self.slice(-1, offset..).rotate_pairs(cosines, sines, *pairing);
            Ok(match offset {
                0 => rotated,
                _ => g.concat(&[self.slice(-1, ..offset).to(DType::F32), rotated], -1),
            })
        })
    }
}
