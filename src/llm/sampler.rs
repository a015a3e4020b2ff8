//! Choosing the next token from a row of logits.

use std::cmp::Ordering;
use std::collections::HashSet;

use super::sampling::{Sampling, Stage};
use crate::gguf::Metadata;
use crate::{Error, Result};

/// The tokens from which Mirostat 1 estimates the exponent of Zipf's law.
const ZIPF_TOKENS: usize = 100;
const RANDOM_STEP: u64 = 0x9e37_79b9_7f4a_7c15;

#[derive(Clone, Copy, Debug)]
struct Candidate {
    token: u32,
    logit: f32,
}

/// The likelier first, and of two equals the lower id.
fn by_rank(a: &Candidate, b: &Candidate) -> Ordering {
    b.logit.total_cmp(&a.logit).then(a.token.cmp(&b.token))
}

/// The usual stages in their usual order, which is what a device can run.
#[derive(Clone, Copy, Debug)]
pub(super) struct Chain {
    pub top_k: Option<usize>,
    pub top_p: Option<f32>,
    pub min_p: f32,
    pub temperature: f32,
    /// The random number of the next draw.
    pub uniform: f32,
}

/// Draws tokens. Each sequence should have its own.
#[derive(Clone, Debug)]
pub struct Sampler {
    sampling: Sampling,
    stages: Vec<Stage>,
    random: u64,
    /// The most surprise that Mirostat now allows, in bits.
    max_surprise: f64,
    penalized: Vec<f32>,
    candidates: Vec<Candidate>,
}

impl Sampler {
    /// A sampler with these settings.
    ///
    /// # Errors
    /// [`Error::Invalid`] if a setting is out of its range.
    pub fn new(sampling: &Sampling) -> Result<Self> {
        let sampling = sampling.or_from(&Metadata::new())?;
        Ok(Self {
            stages: sampling.active_stages(),
            random: sampling.seed,
            max_surprise: 2.0 * f64::from(sampling.mirostat_tau),
            sampling,
            penalized: Vec::new(),
            candidates: Vec::new(),
        })
    }

    /// Takes settings from a model's file if `sampling` defers to it.
    pub(super) fn for_file(sampling: &Sampling, metadata: &Metadata) -> Result<Self> {
        match sampling.defers_to_model {
            true => Self::new(&sampling.or_from(metadata)?),
            false => Self::new(sampling),
        }
    }

    /// What the next call of [`Self::sample`] would do after its penalty, unless that takes other
    /// stages or another order. `ahead` calls come before that one.
    pub(super) fn chain(&self, ahead: usize) -> Option<Chain> {
        use Stage::{MinP, Penalties, Temperature, TopK, TopP};
        let Sampling { top_k, top_p, min_p, temperature, mirostat, .. } = self.sampling;
        let mut usual = [Penalties, TopK, TopP, MinP, Temperature].into_iter();
        let is_usual = mirostat == 0 && self.stages.iter().all(|&own| usual.any(|it| it == own));
        let (top_k, top_p) = ((top_k > 0).then_some(top_k), (top_p < 1.0).then_some(top_p));
        let uniform = self.uniform_after(ahead) as f32;
        let chain = Chain { top_k, top_p, min_p, temperature, uniform };
        match temperature {
            0.0 => Some(Chain { top_k: Some(1), temperature: 1.0, ..chain }),
            _ => is_usual.then_some(chain),
        }
    }

    /// The repetition penalty, and the tokens of `history` that it applies to.
    pub(super) fn penalty<'a>(&self, history: &'a [u32]) -> (f32, &'a [u32]) {
        let Sampling { repeat_penalty, repeat_window, .. } = self.sampling;
        let count = if self.stages.contains(&Stage::Penalties) { repeat_window } else { 0 };
        (repeat_penalty, &history[history.len().saturating_sub(count)..])
    }

    /// Moves on to the next random number.
    pub(super) fn advance(&mut self) {
        self.random = self.random.wrapping_add(RANDOM_STEP);
    }

    /// The token to follow `history`. A logit of `-inf` bans its token.
    ///
    /// # Errors
    /// [`Error::NotFinite`] for a logit that is NaN or `inf`, and [`Error::Invalid`] if every token
    /// is banned.
    pub fn sample(&mut self, logits: &[f32], history: &[u32]) -> Result<u32> {
        let Sampling { top_k, temperature, .. } = self.sampling;
        let (penalty, recent) = self.penalty(history);
        // Stages that come first are done on the row, so that few candidates are ever made.
        let (mut logits, mut done) = (logits, 0);
        if self.stages.first() == Some(&Stage::Penalties)
            || temperature == 0.0 && self.stages.contains(&Stage::Penalties)
        {
            logits = penalize(logits, recent, penalty, &mut self.penalized);
            done = 1;
        }
        let count = match self.stages.get(done) {
            _ if temperature == 0.0 => 1,
            Some(Stage::TopK) => top_k.min(logits.len()),
            _ => logits.len(),
        };
        let vocabulary = logits.len();
        likeliest(logits, count, &mut self.candidates)?;
        match self.candidates[..] {
            [] => return Err(Error::Invalid("every token is banned".to_owned())),
            [only] if count == 1 => return Ok(only.token),
            _ => {}
        }
        for at in done..self.stages.len() {
            self.apply(self.stages[at], self.stages.get(at + 1).copied(), recent);
        }
        Ok(if self.sampling.mirostat == 0 { self.draw().0 } else { self.mirostat(vocabulary) })
    }

    fn apply(&mut self, stage: Stage, next: Option<Stage>, recent: &[u32]) {
        let Sampling { repeat_penalty, top_k, top_p, temperature, .. } = self.sampling;
        match stage {
            Stage::Penalties => {
                let recent: HashSet<_> = recent.iter().collect();
                for one in self.candidates.iter_mut().filter(|one| recent.contains(&one.token)) {
                    one.logit = penalized(one.logit, repeat_penalty);
                }
            }
            Stage::TopK if top_k < self.candidates.len() => {
                self.candidates.select_nth_unstable_by(top_k, by_rank);
                self.candidates.truncate(top_k);
            }
            Stage::TopK => {}
            Stage::TopP => {
                let (probability, mut missing) = (self.softmax(), f64::from(top_p));
                // Both keep the head of the ranking, so min-p can go first and leave little to sort.
                if next == Some(Stage::MinP) {
                    self.apply(Stage::MinP, None, recent);
                }
                self.candidates.sort_unstable_by(by_rank);
                let last = self.candidates.iter().position(|candidate| {
                    missing -= probability(candidate);
                    missing <= 0.0
                });
                self.candidates.truncate(last.map_or(usize::MAX, |last| last + 1));
            }
            Stage::MinP => {
                let floor = self.best().logit + self.sampling.min_p.ln();
                self.candidates.retain(|candidate| candidate.logit >= floor);
            }
            Stage::Xtc => {
                if self.uniform() < self.sampling.xtc_probability.into() {
                    let likely = self.count_from(self.sampling.xtc_threshold.into());
                    self.candidates.drain(..likely.saturating_sub(1));
                }
            }
            Stage::Temperature => {
                // The sign of a logit matters to a later penalty, so they are not shifted unless
                // the best would overflow.
                let best = self.best().logit;
                let shift = if (best / temperature).is_finite() { 0.0 } else { best };
                self.candidates.iter_mut().for_each(|c| c.logit = (c.logit - shift) / temperature);
            }
        }
    }

    /// Keeps the tokens that are not too surprising, draws one, and adjusts that bound.
    fn mirostat(&mut self, vocabulary: usize) -> u32 {
        let count = if self.sampling.mirostat == 2 {
            self.count_from((-self.max_surprise).exp2())
        } else {
            self.candidates.sort_unstable_by(by_rank);
            let (mut products, mut squares) = (0.0, 0.0);
            for (rank, pair) in (1..ZIPF_TOKENS).zip(self.candidates.windows(2)) {
                let step = (1.0 / rank as f64).ln_1p();
                products += step * f64::from(pair[0].logit - pair[1].logit);
                squares += step * step;
            }
            let exponent = products / squares;
            let excess = exponent - 1.0;
            let scale = excess / (1.0 - (vocabulary as f64).powf(-excess));
            (scale * self.max_surprise.exp2()).powf(exponent.recip()) as usize
        };
        self.candidates.truncate(count.max(1));
        let (token, probability) = self.draw();
        let Sampling { mirostat_tau, mirostat_eta, .. } = self.sampling;
        let error = -probability.log2() - f64::from(mirostat_tau);
        self.max_surprise -= f64::from(mirostat_eta) * error;
        token
    }

    /// A token, and the probability that it had.
    fn draw(&mut self) -> (u32, f64) {
        let (probability, mut left) = (self.softmax(), self.uniform());
        let drawn = self.candidates.iter().copied().find(|candidate| {
            left -= probability(candidate);
            left < 0.0
        });
        let drawn = drawn.unwrap_or_else(|| self.best());
        (drawn.token, probability(&drawn))
    }

    /// Ranks the candidates, and counts those that have at least this probability.
    fn count_from(&mut self, least: f64) -> usize {
        let probability = self.softmax();
        self.candidates.sort_unstable_by(by_rank);
        self.candidates.partition_point(|candidate| probability(candidate) >= least)
    }

    /// Gives a candidate's probability among those that are now left.
    fn softmax(&self) -> impl Fn(&Candidate) -> f64 + use<> {
        let best = self.best().logit;
        let weight = move |candidate: &Candidate| f64::from((candidate.logit - best).exp());
        let sum: f64 = self.candidates.iter().map(weight).sum();
        move |candidate| weight(candidate) / sum
    }

    fn best(&self) -> Candidate {
        self.candidates.iter().copied().min_by(by_rank).expect("every stage keeps a candidate")
    }

    fn uniform(&mut self) -> f64 {
        let value = self.uniform_after(0);
        self.advance();
        value
    }

    /// SplitMix64, scaled to `0..1`.
    fn uniform_after(&self, skipped: usize) -> f64 {
        let state = self.random.wrapping_add(RANDOM_STEP.wrapping_mul(skipped as u64 + 1));
        let mix = |z: u64, shift: u32, factor: u64| (z ^ (z >> shift)).wrapping_mul(factor);
        let z = mix(mix(state, 30, 0xbf58_476d_1ce4_e5b9), 27, 0x94d0_49bb_1331_11eb);
        (mix(z, 31, 1) >> 11) as f64 / (1_u64 << 53) as f64
    }
}

fn penalize<'a>(logits: &[f32], recent: &[u32], penalty: f32, copy: &'a mut Vec<f32>) -> &'a [f32] {
    logits.clone_into(copy);
    for &token in recent {
        if let Some(&logit) = logits.get(token as usize) {
            copy[token as usize] = penalized(logit, penalty);
        }
    }
    copy
}

fn penalized(logit: f32, penalty: f32) -> f32 {
    let changed = if logit > 0.0 { logit / penalty } else { logit * penalty };
    if logit.is_finite() { changed.clamp(f32::MIN, f32::MAX) } else { logit }
}

/// The `count` likeliest tokens that are not banned, in order.
pub(super) fn ranked(logits: &[f32], count: usize) -> Result<Vec<u32>> {
    let mut found = Vec::new();
    if count > 0 {
        likeliest(logits, count.min(logits.len()), &mut found)?;
    }
    found.sort_unstable_by(by_rank);
    Ok(found.iter().map(|candidate| candidate.token).collect())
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
                return Err(Error::NotFinite(format!("the logit of token {token} is {logit}")));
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
    fn xtc_drops_all_but_the_last_of_the_likely_tokens() {
        let xtc = Sampling { xtc_probability: 1.0, xtc_threshold: 0.25, ..plain() };
        assert_draws(xtc.clone(), [1.0, 0.0, 2.0, 3.0]);
        assert_draws(Sampling { xtc_probability: 0.5, ..xtc.clone() }, [4.0, 6.0, 8.0, 12.0]);
        assert_draws(Sampling { xtc_threshold: 0.35, ..xtc }, [1.0, 4.0, 2.0, 3.0]);
    }

    #[test]
    fn stages_run_in_the_order_given() {
        let usual = Sampling { temperature: 0.5, min_p: 0.4, ..plain() };
        assert_draws(usual.clone(), [0.0, 16.0, 4.0, 9.0]);
        let stages = Some(vec![Stage::Temperature, Stage::MinP]);
        assert_draws(Sampling { stages, ..usual }, [0.0, 16.0, 0.0, 9.0]);
        let stages = Some(vec![Stage::TopP, Stage::TopK]);
        assert_draws(Sampling { stages, top_k: 3, top_p: 0.75, ..plain() }, [0.0, 4.0, 2.0, 3.0]);
    }

    #[test]
    fn mirostat_holds_the_surprise_at_its_target() {
        let logits: Vec<f32> = (1..=300).map(|rank| -1.1 * (rank as f32).ln()).collect();
        for (mirostat, mirostat_tau) in [(1, 2.0), (1, 4.0), (2, 2.0), (2, 4.0)] {
            let mut sampler =
                Sampler::new(&Sampling { mirostat, mirostat_tau, ..plain() }).unwrap();
            let mut surprise = || {
                let token = sampler.sample(&logits, &[]).unwrap();
                let kept: f32 = sampler.candidates.iter().map(|one| one.logit.exp()).sum();
                (kept / logits[token as usize].exp()).log2()
            };
            let mean = (0..1000).map(|_| surprise()).sum::<f32>() / 1000.0;
            assert!((mean - mirostat_tau).abs() < 0.1, "version {mirostat}: {mean}");
        }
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
