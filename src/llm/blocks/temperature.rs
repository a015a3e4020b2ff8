//! Llama 4's remedy for attention that flattens in a long text: later queries are made longer.

use super::scope::Scope;
use crate::{DType, Result, Tensor};

/// A query is multiplied by `1 + scale · ln(1 + ⌊(position + offset) / period⌋)`.
#[derive(Clone, Copy)]
pub(in crate::llm) struct Temperature {
    pub scale: f32,
    pub period: usize,
    pub offset: i32,
}

impl<'g> Scope<'g> {
    /// Mistral's, if the file has one. It starts beyond the original context.
    pub fn temperature(self) -> Result<Option<Temperature>> {
        let Some(scale) = self.settings().optional_positive("attention.temperature_scale")? else {
            return Ok(None);
        };
        let period = self.optional_count("attention.temperature_length")?;
        let period = period.map_or_else(|| self.original_context(), Ok)?;
        Ok(Some(Temperature { scale, period, offset: 0 }))
    }

    /// Multiplies `(tokens, heads, head length)`.
    pub(super) fn sharpen(self, queries: Tensor<'g>, temperature: Temperature) -> Tensor<'g> {
        let Temperature { scale, period, offset } = temperature;
        if self.builder.cache.context + offset as usize <= period {
            return queries;
        }
        let periods = (self.builder.inputs.positions + offset).floor_div(period as i32);
        let factors = (periods.cast(DType::F32) + 1.0).log() * scale + 1.0;
        queries * factors.reshape([queries.extent(0), 1, 1])
    }
}
