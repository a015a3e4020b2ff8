//! Finds the fastest kernel variants for a model's steps on one device.

use std::fmt::Write;

use super::bench::RandomText;
use crate::error::Result;
use crate::llm::{Logits, Session};
use crate::runtime::TuningResult;

/// Tunes a step of `tokens` tokens after `depth` others.
pub fn measure(
    session: &mut Session,
    tokens: usize,
    depth: usize,
    variants: usize,
) -> Result<Vec<TuningResult>> {
    let mut text = RandomText::new(session, 1);
    text.feed(session, depth, Logits::None)?;
    text.feed(session, tokens, Logits::Last)?;
    session.tune_last_step(variants)
}

/// For each problem the default and the winner, or with `lists_all` every variant.
pub fn report(results: &[TuningResult], lists_all: bool) -> String {
    let mut text = String::new();
    for result in results {
        let _ = writeln!(text, "{}", result.problem);
        for (index, entry @ (variant, time)) in result.times.iter().enumerate() {
            let role = match (index == 0, Some(entry) == result.winner()) {
                (true, true) => " (default, fastest)",
                (true, false) => " (default)",
                (false, true) => " (fastest)",
                (false, false) if lists_all => "",
                (false, false) => continue,
            };
            let _ = writeln!(text, "{:10.1} µs  {variant}{role}", time.as_secs_f64() * 1e6);
        }
        for variant in &result.rejected {
            let _ = writeln!(text, "     rejected  {variant}");
        }
    }
    text
}
