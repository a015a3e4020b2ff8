//! YaRN, as transformers defines it: slow pairs are stretched, and fast ones keep their frequency.

use crate::llm::settings::Settings;
use crate::{Pairing, Result, Rope};

pub(super) struct Yarn {
    /// Pairs that turn this often within the original context count as fast, and as slow.
    turns: [f32; 2],
    /// Whether the blend between them starts and ends at whole pairs.
    truncates: bool,
    /// How much of their frequency the fast pairs keep.
    extrapolation: f32,
    attention_factor: Option<f32>,
    /// `mscale_all_dim` in transformers.
    log_multiplier: f32,
    /// With latent attention, files hold a tenth of that, and the gain goes on the whole scores.
    is_latent: bool,
}

impl Yarn {
    pub fn read(settings: &Settings) -> Result<Self> {
        const EXTRAPOLATION: &str = "rope.scaling.yarn_ext_factor";
        let extrapolation = settings.optional::<f32>(EXTRAPOLATION)?.unwrap_or(1.0);
        if !extrapolation.is_finite() {
            return Err(settings.error(EXTRAPOLATION, format!("is {extrapolation}")));
        }
        let number = |key| settings.optional_positive(key);
        // When llama.cpp saves a model, it writes "not set" as -1 there and as 1 here.
        let is_unset = extrapolation < 0.0;
        let attention_factor = number("rope.scaling.yarn_attn_factor")?;
        // gpt-oss is defined without truncation, and its first files lack the key.
        let truncates = settings.optional("rope.scaling.yarn_truncate")?;
        Ok(Self {
            turns: [
                number("rope.scaling.yarn_beta_fast")?.unwrap_or(32.0),
                number("rope.scaling.yarn_beta_slow")?.unwrap_or(1.0),
            ],
            truncates: truncates.unwrap_or(settings.architecture() != "gpt-oss"),
            extrapolation: if is_unset { 1.0 } else { extrapolation },
            attention_factor: attention_factor.filter(|&factor| !(is_unset && factor == 1.0)),
            log_multiplier: number("rope.scaling.yarn_log_multiplier")?.unwrap_or(0.0),
            is_latent: matches!(settings.architecture(), "deepseek2" | "mistral4"),
        })
    }

    /// What each pair's frequency is multiplied by.
    pub fn stretch(&self, pairs: usize, base: f32, factor: f32, original: usize) -> Vec<f32> {
        let [fast, slow] = self.turns;
        let yarn = crate::Yarn::new(base, factor, original).turns(fast, slow);
        let yarn = yarn.extrapolation(self.extrapolation).truncate(self.truncates);
        Rope::with_frequencies(Pairing::Halves, vec![1.0; pairs]).yarn(yarn).frequencies().into()
    }

    /// What the rotated parts of queries and keys are multiplied by, and what the scores are.
    pub fn gains(&self, factor: f32) -> [f32; 2] {
        match self.is_latent && self.log_multiplier > 0.0 {
            true => [1.0, (1.0 + self.log_multiplier * factor.ln()).powi(2)],
            false => [self.magnitude(factor), 1.0],
        }
    }

    fn magnitude(&self, factor: f32) -> f32 {
        let gain = |multiplier: f32| 1.0 + 0.1 * multiplier * factor.ln();
        match self.attention_factor {
            // The key is also written from `attn_factor`, which multiplies the usual gain.
            // Checkpoints use that one to cancel the gain, so it is known by its value.
            Some(given) if (given * gain(1.0) - 1.0).abs() < 1e-4 => 1.0,
            Some(given) => given,
            None if self.extrapolation == 0.0 => 1.0,
            None => gain(1.0) / gain(self.log_multiplier),
        }
    }
}
