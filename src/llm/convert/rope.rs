//! Rotary position settings, and the ways of stretching them over a longer context.

use std::f32::consts::TAU;

use super::config::Config;
use super::model::Model;
use crate::Result;

const ORIGINAL_CONTEXT: &str = "original_max_position_embeddings";

/// The object with the rope settings: transformers 5 renamed it, and moved more into it.
pub(super) fn section(config: &Config) -> Result<Config> {
    let is_new = config.get("rope_parameters").is_some();
    config.section(if is_new { "rope_parameters" } else { "rope_scaling" })
}

/// The base of a rotation that cannot be scaled.
pub(super) fn plain_base(rope: &Config, usual: f32) -> Result<f32> {
    rope.assume("rope_type", "default")?;
    let base = rope.number("rope_theta", Some(usual))?;
    rope.check_all_read().map(|()| base)
}

/// How many pairs turn with an image token's time, its row and its column, which take turns.
pub(super) fn interleaved_sections(
    model: &mut Model,
    rope: &Config,
    usual: [u16; 3],
) -> Result<()> {
    rope.assume("mrope_interleaved", true)?;
    let [time, rows, columns] = rope.optional("mrope_section")?.unwrap_or(usual);
    model.set("rope.dimension_sections", [time, rows, columns, 0].map(i32::from).to_vec());
    Ok(())
}

/// What an architecture allows and assumes.
pub(super) struct Rope {
    pub(super) default_base: f32,
    /// The kinds of scaling that readers of the architecture apply, beside `default`.
    pub(super) scalings: &'static [&'static str],
    /// Whether they can rotate just a part of each head.
    pub(super) partial: bool,
}

impl Rope {
    pub(super) fn describe(&self, model: &mut Model, rope: &Config, head_len: usize) -> Result<()> {
        let config = model.config;
        let number = |key, default| rope.number(key, Some(config.number(key, Some(default))?));
        let base = number("rope_theta", self.default_base)?;
        let share = number("partial_rotary_factor", 1.0)?;
        if share > 1.0 || share < 1.0 && !self.partial {
            return Err(config.unsupported("partial_rotary_factor", share, 1));
        }
        let rotated = (head_len as f32 * share) as usize;
        if rotated == 0 || !rotated.is_multiple_of(2) {
            let complaint = format!("leaves {rotated} elements to rotate, which are not pairs");
            return Err(config.error("head_dim", complaint));
        }
        config.assume("rope_interleaved", false)?;
        model.set("rope.freq_base", base);
        model.set_size("rope.dimension_count", rotated);

        let context = config.size("max_position_embeddings", None)?;
        let original = rope.size(ORIGINAL_CONTEXT, Some(context))?;
        let original = config.size(ORIGINAL_CONTEXT, Some(original))?;
        let stretch = context as f32 / original as f32;
        let kind: Option<String> = rope.optional("rope_type")?.or(rope.optional("type")?);
        match kind.as_deref().unwrap_or("default") {
            "default" => {}
            kind if !self.scalings.contains(&kind) => {
                let only = format!("default, {}", self.scalings.join(", "));
                return Err(rope.unsupported("rope_type", format!("{kind:?}"), only));
            }
            "linear" => {
                model.set("rope.scaling.type", "linear");
                model.set("rope.scaling.factor", rope.number("factor", None)?);
            }
            "llama3" => {
                let factors = llama3_factors(rope, base, rotated, original)?;
                model.values("rope_freqs.weight", &[factors.len()], factors);
            }
            "yarn" => yarn(model, rope, original, stretch)?,
            _ => long_rope(model, rope, rotated, original, stretch)?,
        }
        rope.check_all_read()
    }
}

/// What each pair's frequency is divided by. Pairs that turn many times within the original
/// context keep theirs, slow ones are slowed by `factor`, and those between are blended.
fn llama3_factors(rope: &Config, base: f32, rotated: usize, original: usize) -> Result<Vec<f32>> {
    let factor = rope.number("factor", None)?;
    let slow = rope.number("low_freq_factor", None)?;
    let fast = rope.number("high_freq_factor", None)?;
    if fast <= slow {
        return Err(rope.error("high_freq_factor", "must be above low_freq_factor"));
    }
    let divisor = |pair: usize| {
        let turns = original as f32 * base.powf(-2.0 * pair as f32 / rotated as f32) / TAU;
        let kept = ((turns - slow) / (fast - slow)).clamp(0.0, 1.0);
        1.0 / (kept + (1.0 - kept) / factor)
    };
    Ok((0..rotated / 2).map(divisor).collect())
}

fn yarn(model: &mut Model, rope: &Config, original: usize, stretch: f32) -> Result<()> {
    rope.assume("beta_fast", 32)?;
    rope.assume("beta_slow", 1)?;
    rope.assume("truncate", true)?;
    let factor = rope.number("factor", Some(stretch))?;
    model.set("rope.scaling.type", "yarn");
    model.set("rope.scaling.factor", factor);
    model.set_size("rope.scaling.original_context_length", original);
    // Readers apply YaRN's usual magnitude themselves, and multiply it by this key.
    let usual = 1.0 + 0.1 * factor.max(1.0).ln();
    let magnitude = rope.number("attention_factor", Some(usual))?;
    if magnitude != usual {
        model.set("rope.scaling.attn_factor", magnitude / usual);
    }
    Ok(())
}

/// Phi-3's scaling: one list of divisors within the original context, and another beyond it.
fn long_rope(
    model: &mut Model,
    rope: &Config,
    rotated: usize,
    original: usize,
    stretch: f32,
) -> Result<()> {
    let factor = rope.number("factor", Some(stretch))?;
    let usual = (1.0 + factor.max(1.0).ln() / (original as f32).ln()).sqrt();
    model.set("rope.scaling.attn_factor", rope.number("attention_factor", Some(usual))?);
    model.set_size("rope.scaling.original_context_length", original);
    for length in ["long", "short"] {
        let key = format!("{length}_factor");
        let divisors: Vec<f32> = rope.required(&key)?;
        if divisors.len() != rotated / 2 || divisors.iter().any(|&divisor| divisor <= 0.0) {
            return Err(rope.error(&key, format!("must be {} positive numbers", rotated / 2)));
        }
        model.values(&format!("rope_factors_{length}.weight"), &[divisors.len()], divisors);
    }
    Ok(())
}
