//! Rotary position settings. Every way to stretch a context is a choice of frequencies.

use super::scope::Scope;
use super::yarn::Yarn;
use crate::gguf::FromValue;
use crate::llm::settings::Heads;
use crate::{Pairing, Result, Rope, Tensor};

const DEFAULT_BASE: f32 = 10_000.0;
const LEN: &str = "rope.dimension_count";
const WINDOW_LEN: &str = "rope.dimension_count_swa";

/// How queries and keys are turned by their positions.
pub(in crate::llm) struct Rotation {
    pairing: Pairing,
    frequencies: Vec<f32>,
    /// LongRoPE's for sequences that are longer than the original context, and that length.
    long: Option<(Vec<f32>, usize)>,
    magnitude: f32,
    /// What DeepSeek's YaRN multiplies the scores by, in place of a magnitude.
    pub(super) score_gain: f32,
    /// How the pairs are shared out among an image's time, rows and columns.
    grid: Option<([usize; 4], Sections)>,
}

/// The order of the pairs that follow an image's time, rows and columns.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::llm) enum Sections {
    Consecutive,
    Interleaved,
}

impl Rotation {
    /// How many elements of a head are rotated.
    pub(super) fn len(&self) -> usize {
        2 * self.frequencies.len()
    }

    /// Rotates the last elements of each head of `(tokens, heads, length)`, and keeps their length.
    pub(super) fn turn_tail<'g>(&self, x: Tensor<'g>, positions: Tensor<'g>) -> Tensor<'g> {
        let rope = Rope::with_frequencies(self.pairing, self.frequencies.clone());
        x.rope(positions, &rope.offset(x.extent(-1).saturating_sub(self.len())))
    }
}

impl<'g> Scope<'g> {
    /// The rotation that the file asks for.
    pub fn rope(self, pairing: Pairing) -> Result<Rotation> {
        self.rope_at(pairing, self.rope_base()?)
    }

    /// The same with another base.
    pub fn rope_at(self, pairing: Pairing, base: f32) -> Result<Rotation> {
        let len = self.rope_len(false)?;
        if self.settings().get(WINDOW_LEN).and_then(usize::from_value) == Some(len) {
            self.settings().dismiss(WINDOW_LEN);
        }
        self.scaled_rope(pairing, len, base)
    }

    /// The same for a model that rotates an image's tokens by their places in it (M-RoPE).
    pub fn grid_rope(self, pairing: Pairing, order: Sections) -> Result<Rotation> {
        let grid = self.rope_sections()?.map(|lens| (lens, order));
        self.builder.findings.borrow_mut().has_grid = grid.is_some();
        Ok(Rotation { grid, ..self.rope(pairing)? })
    }

    pub fn rope_sections(self) -> Result<Option<[usize; 4]>> {
        let lens = self.settings().optional::<Vec<usize>>("rope.dimension_sections")?;
        let lens = lens.map(|lens| std::array::from_fn(|at| lens.get(at).copied().unwrap_or(0)));
        Ok(lens.filter(|lens| *lens != [0; 4]))
    }

    /// The rotation of sliding-window layers that are stretched as the others are.
    pub fn window_rope(self, pairing: Pairing) -> Result<Rotation> {
        let base = self.settings().optional_positive("rope.freq_base_swa")?;
        self.scaled_rope(pairing, self.rope_len(true)?, base.unwrap_or(self.rope_base()?))
    }

    /// The rotation of sliding-window layers that have their own base and are never stretched.
    pub fn unscaled_window_rope(self, pairing: Pairing) -> Result<Rotation> {
        self.unscaled_window_rope_at(pairing, DEFAULT_BASE)
    }

    /// The same with the base for a file that gives them none.
    pub fn unscaled_window_rope_at(self, pairing: Pairing, usual: f32) -> Result<Rotation> {
        let base = self.settings().optional_positive("rope.freq_base_swa")?;
        let len = self.rope_len(true)?;
        let frequencies = Rope::new(pairing, len, base.unwrap_or(usual)).frequencies().into();
        Ok(Rotation {
            pairing,
            frequencies,
            long: None,
            magnitude: 1.0,
            score_gain: 1.0,
            grid: None,
        })
    }

    /// Rotates `(tokens, heads, head length)`.
    pub(super) fn rotate(self, x: Tensor<'g>, rotation: &Rotation) -> Tensor<'g> {
        let Rotation { pairing, ref frequencies, ref long, magnitude, grid, .. } = *rotation;
        let (graph, inputs) = (self.builder.graph, self.builder.inputs);
        self.builder.findings.borrow_mut().rotates = true;
        let frequencies = match (long, inputs.lengths) {
            // The sequences of one step may lie on both sides of the original context.
            (Some((long, original)), Some(lengths)) => {
                let per_pair = |values: &[f32]| graph.constant(values, [values.len()]);
                let per_token = |values: Tensor<'g>| values.reshape([x.extent(0), 1, 1]);
                let is_long = per_token(lengths).gt(*original as i32);
                let angles = per_token(inputs.positions)
                    * is_long.select(per_pair(long), per_pair(frequencies));
                return x.rotate_pairs(angles.cos() * magnitude, angles.sin() * magnitude, pairing);
            }
            (Some((long, original)), None) if self.builder.cache.context > *original => long,
            _ => frequencies,
        };
        let rope = Rope::with_frequencies(pairing, frequencies.clone()).magnitude(magnitude);
        let Some(((lens, order), places)) = grid.zip(self.image_places()) else {
            return x.rope(self.wanted(inputs.positions), &rope);
        };
        let time = inputs.positions.unsqueeze(0);
        let rows_and_columns = time + places.slice(1, ..2).maximum(0).transpose(0, 1);
        let rope = match order {
            Sections::Consecutive => rope.sections(lens),
            Sections::Interleaved => rope.interleaved_sections(lens),
        };
        x.rope(graph.concat(&[time, rows_and_columns, time], 0), &rope)
    }

    pub fn rope_base(self) -> Result<f32> {
        Ok(self.settings().optional_positive("rope.freq_base")?.unwrap_or(DEFAULT_BASE))
    }

    /// The context that the model had before it was stretched.
    pub(super) fn original_context(self) -> Result<usize> {
        let original = self.settings().optional::<u32>("rope.scaling.original_context_length")?;
        Ok(original.filter(|&len| len > 0).map_or(self.sizes().trained_context, |len| len as usize))
    }

    fn rope_len(self, slides: bool) -> Result<usize> {
        let settings = self.settings();
        let head = Heads::key_len(settings, self.sizes().width, slides)?;
        let own = if slides { settings.optional_count(WINDOW_LEN)? } else { None };
        let len = own.or(settings.optional_count(LEN)?).unwrap_or(head);
        if len > head || !len.is_multiple_of(2) {
            let complaint = format!("is {len}, but must be even and at most a head's {head}");
            return Err(settings.error(if own.is_some() { WINDOW_LEN } else { LEN }, complaint));
        }
        Ok(len)
    }

    fn scaled_rope(self, pairing: Pairing, len: usize, base: f32) -> Result<Rotation> {
        let (settings, original) = (self.settings(), self.original_context()?);
        // The sections share the pairs out among time, height and width, which in text are all
        // equal. `finetuned` only tells how the model was trained.
        let sections = ["rope.dimension_sections", "rope.section_order"];
        for key in sections.into_iter().chain(["rope.freq_base_swa", "rope.scaling.finetuned"]) {
            settings.dismiss(key);
        }
        let old_factor = settings.optional_positive("rope.scale_linear")?;
        let factor = settings.optional_positive("rope.scaling.factor")?.or(old_factor);
        let factor = factor.unwrap_or(1.0);
        let yarn = Yarn::read(settings)?;
        let (stretch, [gain, score_gain]) =
            match settings.optional("rope.scaling.type")?.unwrap_or("linear") {
                "none" => (vec![1.0; len / 2], [1.0; 2]),
                "linear" | "longrope" => (vec![factor.recip(); len / 2], [1.0; 2]),
                "yarn" if factor < 1.0 => {
                    let complaint = format!("is {factor}, but YaRN stretches");
                    return Err(settings.error("rope.scaling.factor", complaint));
                }
                "yarn" => (yarn.stretch(len / 2, base, factor, original), yarn.gains(factor)),
                other => {
                    let complaint = format!("is {other:?}, not none, linear, yarn or longrope");
                    return Err(settings.error("rope.scaling.type", complaint));
                }
            };

        // Llama 3 divides each frequency by a number from one list, and LongRoPE has two lists.
        let divided_by = |list: Option<&str>| {
            let divisors =
                list.map_or(Ok(vec![1.0; len / 2]), |name| self.divisors(name, len / 2))?;
            let plain = Rope::new(pairing, len, base).factors(|pair| divisors[pair]);
            let frequencies = plain.frequencies().iter().zip(&stretch).map(|(a, b)| a * b);
            let frequencies: Vec<f32> = frequencies.collect();
            if frequencies.iter().all(|frequency| frequency.is_finite()) {
                return Ok(frequencies);
            }
            let complaint = format!("is {base}, which with this scaling gives no finite rotation");
            Err(settings.error("rope.freq_base", complaint))
        };
        let (frequencies, long) = if self.has("rope_factors_long.weight") {
            self.builder.findings.borrow_mut().short_rope_context = Some(original);
            let long = divided_by(Some("rope_factors_long.weight"))?;
            (divided_by(Some("rope_factors_short.weight"))?, Some((long, original)))
        } else {
            (divided_by(Some("rope_freqs.weight").filter(|name| self.has(name)))?, None)
        };
        let magnitude = settings.optional_positive("rope.scaling.attn_factor")?.unwrap_or(1.0);
        Ok(Rotation {
            pairing,
            frequencies,
            long,
            magnitude: magnitude * gain,
            score_gain,
            grid: None,
        })
    }

    fn divisors(self, name: &str, pairs: usize) -> Result<Vec<f32>> {
        let divisors = self.values(name, pairs)?;
        if divisors.iter().all(|&divisor| divisor.is_normal()) {
            Ok(divisors)
        } else {
            Err(self.error(name, "holds a factor that is 0 or not finite"))
        }
    }
}
