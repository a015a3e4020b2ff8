//! Choosing the next token from a row of logits.

use std::cmp::Ordering;

use crate::error::{Error, Result};

/// How a [`Sampler`] chooses. The steps apply in the order of the fields, as in llama.cpp.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Sampling {
    /// Divides the positive logits of recent tokens, and multiplies their negative ones. The
    /// default, 1, changes nothing.
    pub repeat_penalty: f32,
    /// How many tokens count as recent: 64 by default.
    pub repeat_window: usize,
    /// Keeps this many of the likeliest tokens, or all for 0: 40 by default.
    pub top_k: usize,
    /// Keeps the likeliest of those until they have this share of the probability: 0.95.
    pub top_p: f32,
    /// Drops tokens that have less than this share of the likeliest's probability: 0.05.
    pub min_p: f32,
    /// Divides the logits: 0.8 by default. With 0 the likeliest token is always taken.
    pub temperature: f32,
    /// The same seed gives the same choices.
    pub seed: u64,
}

impl Default for Sampling {
    fn default() -> Self {
        Self {
            repeat_penalty: 1.0,
            repeat_window: 64,
            top_k: 40,
            top_p: 0.95,
            min_p: 0.05,
            temperature: 0.8,
            seed: 0,
        }
    }
}

#[derive(Clone, Copy, Debug)]
struct Candidate {
    token: u32,
    logit: f32,
}

/// The likelier first, and of two equals the lower id.
fn by_rank(a: &Candidate, b: &Candidate) -> Ordering {
    b.logit.total_cmp(&a.logit).then(a.token.cmp(&b.token))
}

/// Draws tokens. Each sequence should have its own.
#[derive(Clone, Debug)]
pub struct Sampler {
    sampling: Sampling,
    random: u64,
    penalized: Vec<f32>,
    candidates: Vec<Candidate>,
}

impl Sampler {
    /// Fails if a setting is out of its range.
    pub fn new(sampling: &Sampling) -> Result<Self> {
        let &Sampling { repeat_penalty, top_p, min_p, temperature, seed, .. } = sampling;
        for (name, value, range, wanted) in [
            ("the repetition penalty", repeat_penalty, f32::MIN_POSITIVE..=f32::MAX, "above 0"),
            ("top-p", top_p, 0.0..=1.0, "from 0 to 1"),
            ("min-p", min_p, 0.0..=1.0, "from 0 to 1"),
            ("the temperature", temperature, 0.0..=f32::MAX, "0 or more"),
        ] {
            if !range.contains(&value) {
                return Err(Error::Invalid(format!("{name} is {value}, but must be {wanted}")));
            }
        }
        let (penalized, candidates) = Default::default();
        Ok(Self { sampling: sampling.clone(), random: seed, penalized, candidates })
    }

    /// The token to follow `history`. A logit of `-inf` bans its token; NaN is an error.
    pub fn sample(&mut self, logits: &[f32], history: &[u32]) -> Result<u32> {
        let Sampling { top_k, temperature, .. } = self.sampling;
        let count = match top_k {
            _ if temperature == 0.0 => 1,
            0 => logits.len(),
            _ => top_k.min(logits.len()),
        };
        let logits = penalize(logits, history, &self.sampling, &mut self.penalized);
        likeliest(logits, count, &mut self.candidates)?;
        let best = self.candidates.iter().copied().min_by(by_rank);
        let best = best.ok_or_else(|| Error::Invalid("every token is banned".to_owned()))?;
        if count == 1 {
            return Ok(best.token);
        }
        self.drop_unlikely(best.logit);

        let weight = |one: &Candidate| f64::from(((one.logit - best.logit) / temperature).exp());
        let mut left = self.uniform() * self.candidates.iter().map(weight).sum::<f64>();
        let drawn = self.candidates.iter().find(|candidate| {
            left -= weight(candidate);
            left < 0.0
        });
        Ok(drawn.unwrap_or(&best).token)
    }

    /// Top-p and min-p both keep the head of the ranking, so min-p can go first and leave little
    /// to sort.
    fn drop_unlikely(&mut self, best: f32) {
        let Sampling { top_p, min_p, .. } = self.sampling;
        let share = |candidate: &Candidate| f64::from((candidate.logit - best).exp());
        let mut missing = f64::from(top_p) * self.candidates.iter().map(share).sum::<f64>();
        let floor = best + min_p.ln();
        self.candidates.retain(|candidate| candidate.logit >= floor);
        if top_p < 1.0 {
            self.candidates.sort_unstable_by(by_rank);
            let last = self.candidates.iter().position(|candidate| {
                missing -= share(candidate);
                missing <= 0.0
            });
            self.candidates.truncate(last.map_or(usize::MAX, |last| last + 1));
        }
    }

    /// SplitMix64, scaled to `0..1`.
    fn uniform(&mut self) -> f64 {
        self.random = self.random.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mix = |z: u64, shift: u32, factor: u64| (z ^ (z >> shift)).wrapping_mul(factor);
        let z = mix(mix(self.random, 30, 0xbf58_476d_1ce4_e5b9), 27, 0x94d0_49bb_1331_11eb);
        (mix(z, 31, 1) >> 11) as f64 / (1_u64 << 53) as f64
    }
}

fn penalize<'a>(
    logits: &'a [f32],
    history: &[u32],
    sampling: &Sampling,
    copy: &'a mut Vec<f32>,
) -> &'a [f32] {
    let penalty = sampling.repeat_penalty;
    if penalty == 1.0 {
        return logits;
    }
    logits.clone_into(copy);
    for &token in history.iter().rev().take(sampling.repeat_window) {
        if let Some(&logit) = logits.get(token as usize) {
            copy[token as usize] = if logit > 0.0 { logit / penalty } else { logit * penalty };
        }
    }
    copy
}

/// Finds the `count` largest logits, in no order, in one pass. Once it has that many, nearly all
/// of a vocabulary is below the least of them, and is skipped by vector comparisons.
fn likeliest(logits: &[f32], count: usize, found: &mut Vec<Candidate>) -> Result<()> {
    const CHUNK: usize = 64;
    let keep_best = |found: &mut Vec<Candidate>| {
        let least = found.select_nth_unstable_by(count - 1, by_rank).1.logit;
        found.truncate(count);
        least
    };
    let mut floor = f32::NEG_INFINITY;
    found.clear();
    for (start, chunk) in (0_u32..).step_by(CHUNK).zip(logits.chunks(CHUNK)) {
        if chunk.iter().fold(true, |all_below, &logit| all_below & (logit <= floor)) {
            continue;
        }
        for (token, &logit) in (start..).zip(chunk) {
            if logit.is_nan() || logit == f32::INFINITY {
                return Err(Error::Invalid(format!(
                    "the logit of token {token} is {logit}; the model's weights may be damaged"
                )));
            }
            found.extend((logit > floor).then_some(Candidate { token, logit }));
        }
        if found.len() >= 2 * count {
            floor = keep_best(found);
        }
    }
    if found.len() > count {
        keep_best(found);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn plain() -> Sampling {
        Sampling { top_k: 0, top_p: 1.0, min_p: 0.0, temperature: 1.0, ..Sampling::default() }
    }

    /// Checks how often tokens with the probabilities 0.1, 0.4, 0.2 and 0.3 are drawn.
    #[track_caller]
    fn assert_draws(sampling: Sampling, weights: [f32; 4]) {
        const DRAWS: usize = 20_000;
        let (mut sampler, mut counts) = (Sampler::new(&sampling).unwrap(), [0.0; 4]);
        for _ in 0..DRAWS {
            counts[sampler.sample(&[0.1, 0.4, 0.2, 0.3].map(f32::ln), &[]).unwrap() as usize] +=
                1.0;
        }
        for (count, weight) in counts.into_iter().zip(weights) {
            let expected = DRAWS as f32 * weight / weights.iter().sum::<f32>();
            assert!((count - expected).abs() <= 4.0 * expected.sqrt(), "{counts:?}");
        }
    }

    #[test]
    fn each_setting_shapes_the_distribution() {
        assert_draws(plain(), [1.0, 4.0, 2.0, 3.0]);
        assert_draws(Sampling { temperature: 0.5, ..plain() }, [1.0, 16.0, 4.0, 9.0]);
        assert_draws(Sampling { temperature: 0.0, ..plain() }, [0.0, 1.0, 0.0, 0.0]);
        assert_draws(Sampling { top_k: 2, ..plain() }, [0.0, 4.0, 0.0, 3.0]);
        assert_draws(Sampling { top_p: 0.75, ..plain() }, [0.0, 4.0, 2.0, 3.0]);
        assert_draws(Sampling { top_p: 0.0, ..plain() }, [0.0, 1.0, 0.0, 0.0]);
        assert_draws(Sampling { top_k: 3, top_p: 0.75, ..plain() }, [0.0, 4.0, 0.0, 3.0]);
        assert_draws(Sampling { min_p: 0.6, ..plain() }, [0.0, 4.0, 0.0, 3.0]);
        assert_draws(Sampling { min_p: 0.6, top_p: 0.5, ..plain() }, [0.0, 4.0, 0.0, 3.0]);
    }

    #[test]
    fn recent_tokens_are_penalized_once() {
        let sampling =
            Sampling { temperature: 0.0, repeat_penalty: 2.0, repeat_window: 2, ..plain() };
        let mut sampler = Sampler::new(&sampling).unwrap();
        assert_eq!(sampler.sample(&[3.0, 2.0], &[0]).unwrap(), 1);
        assert_eq!(sampler.sample(&[-2.0, -3.0], &[0]).unwrap(), 1);
        assert_eq!(sampler.sample(&[3.0, 1.0], &[0, 0]).unwrap(), 0);
        assert_eq!(sampler.sample(&[3.0, 2.0, 0.0], &[0, 2, 2]).unwrap(), 0);
    }

    #[test]
    fn the_seed_decides() {
        let draws = |seed| {
            let mut sampler = Sampler::new(&Sampling { seed, ..plain() }).unwrap();
            [(); 16].map(|()| sampler.sample(&[0.0; 100], &[]).unwrap())
        };
        assert_eq!(draws(1), draws(1));
        assert_ne!(draws(1), draws(2));
    }

    #[test]
    fn bad_logits_and_settings_are_errors() {
        let mut sampler = Sampler::new(&Sampling::default()).unwrap();
        let mut logits = vec![0.0; 1000];
        logits[900] = f32::NAN;
        assert!(sampler.sample(&logits, &[]).unwrap_err().to_string().contains("900 is NaN"));
        assert!(sampler.sample(&[f32::NEG_INFINITY; 3], &[]).is_err());
        assert!(sampler.sample(&[], &[]).is_err());
        assert!(Sampler::new(&Sampling { temperature: f32::NAN, ..plain() }).is_err());
    }

    proptest! {
        #[test]
        fn the_scan_finds_what_a_sort_would(
            logits in prop::collection::vec((-30..30).prop_map(|n| n as f32), 1..700),
            count in 1..80usize,
        ) {
            let mut found = Vec::new();
            likeliest(&logits, count, &mut found).unwrap();
            found.sort_by(by_rank);
            let mut sorted: Vec<u32> = (0..logits.len() as u32).collect();
            sorted.sort_by_key(|&token| -logits[token as usize] as i32);
            sorted.truncate(count);
            prop_assert_eq!(found.iter().map(|one| one.token).collect::<Vec<_>>(), sorted);
        }
    }
}
