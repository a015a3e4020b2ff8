//! Rotary position settings. Every way to stretch a context is a choice of frequencies.

use super::Scope;
use crate::error::Result;
use crate::graph::Pairing;
use crate::ops::{Rope, Yarn};

const DEFAULT_BASE: f32 = 10_000.0;

impl Scope<'_> {
    /// The rotation that the file asks for.
    pub fn rope(self, pairing: Pairing) -> Result<Rope> {
        self.scaled_rope(pairing, self.rope_base()?)
    }

    /// The rotation of sliding-window layers that differ from the others in their base at most.
    pub fn window_rope(self, pairing: Pairing) -> Result<Rope> {
        let base = self.settings().optional_positive("rope.freq_base_swa")?;
        self.scaled_rope(pairing, base.unwrap_or(self.rope_base()?))
    }

    /// The rotation of sliding-window layers that have their own base and are never stretched.
    pub fn unscaled_window_rope(self, pairing: Pairing) -> Result<Rope> {
        let base = self.settings().optional_positive("rope.freq_base_swa")?;
        Ok(Rope::new(pairing, self.rope_len()?, base.unwrap_or(DEFAULT_BASE)))
    }

    fn rope_base(self) -> Result<f32> {
        Ok(self.settings().optional_positive("rope.freq_base")?.unwrap_or(DEFAULT_BASE))
    }

    fn rope_len(self) -> Result<usize> {
        let (key, head) = ("rope.dimension_count", self.heads()?.key_len);
        let len = self.settings().optional_count(key)?.unwrap_or(head);
        if len > head || !len.is_multiple_of(2) {
            let complaint = format!("is {len}, but must be even and at most a head's {head}");
            return Err(self.settings().error(key, complaint));
        }
        Ok(len)
    }

    fn scaled_rope(self, pairing: Pairing, base: f32) -> Result<Rope> {
        let settings = self.settings();
        let rope = Rope::new(pairing, self.rope_len()?, base);
        let magnitude = settings.optional_positive("rope.scaling.attn_factor")?.unwrap_or(1.0);
        let original = settings.optional::<usize>("rope.scaling.original_context_length")?;
        let original = original.filter(|&len| len > 0).unwrap_or(self.sizes().trained_context);
        let old_factor = settings.optional_positive("rope.scale_linear")?;
        let factor = settings.optional_positive("rope.scaling.factor")?.or(old_factor);
        let factor = factor.unwrap_or(1.0);
        // It only tells how the model was trained.
        settings.dismiss("rope.scaling.finetuned");

        let divisors = self.frequency_divisors(rope.frequencies().len(), original)?;
        let rope = rope.factors(|pair| divisors[pair]).magnitude(magnitude);
        let rope = match settings.optional("rope.scaling.type")?.unwrap_or("linear") {
            "none" => rope,
            "linear" | "longrope" => rope.factors(|_| factor),
            "yarn" if factor < 1.0 => {
                let complaint = format!("is {factor}, but YaRN stretches");
                return Err(settings.error("rope.scaling.factor", complaint));
            }
            "yarn" => {
                let fast = settings.optional_positive("rope.scaling.yarn_beta_fast")?;
                let slow = settings.optional_positive("rope.scaling.yarn_beta_slow")?;
                let yarn = Yarn::new(base, factor, original);
                rope.yarn(yarn.turns(fast.unwrap_or(32.0), slow.unwrap_or(1.0)))
            }
            other => {
                let complaint = format!("is {other:?}, not none, linear, yarn or longrope");
                return Err(settings.error("rope.scaling.type", complaint));
            }
        };
        if !rope.frequencies().iter().all(|frequency| frequency.is_finite()) {
            let complaint = format!("is {base}, which with this scaling gives no finite rotation");
            return Err(settings.error("rope.freq_base", complaint));
        }
        Ok(rope)
    }

    /// What each pair's frequency is divided by: Llama 3 has one list, and LongRoPE has one for
    /// contexts within the original length and one for longer ones.
    fn frequency_divisors(self, pairs: usize, original: usize) -> Result<Vec<f32>> {
        let list = |name| {
            let divisors = self.values(name, pairs)?;
            if divisors.iter().all(|&divisor| divisor > 0.0) {
                Ok(divisors)
            } else {
                Err(self.error(name, "holds a factor that is not positive"))
            }
        };
        if self.has("rope_freqs.weight") {
            list("rope_freqs.weight")
        } else if self.has("rope_factors_long.weight") {
            let (long, short) =
                (list("rope_factors_long.weight")?, list("rope_factors_short.weight")?);
            Ok(if self.builder.cache.context > original { long } else { short })
        } else {
            Ok(vec![1.0; pairs])
        }
    }
}
