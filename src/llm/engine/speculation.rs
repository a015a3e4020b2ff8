//! Where a request's drafts come from, and how many are worth checking.
//!
//! It goes by counts of right and wrong drafts and by a fixed model of costs, never by the clock,
//! so that a request takes the same steps each time.

use super::scheduler::step_sizes;
use crate::llm::placement::Placement;
use crate::{DeviceId, TensorInfo};

/// A lookup needs a repeat of this many tokens. From the second figure on it counts as long.
const SHORT_MATCH: usize = 3;
const LONG_MATCH: usize = 8;
/// The weight that earlier drafts keep at each new one.
const MEMORY: f32 = 0.97;
/// A model that does not pay is tried again after this many steps, and at most after that many.
const PAUSES: [usize; 2] = [8, 128];

#[derive(Clone, Copy, PartialEq)]
enum Source {
    Model,
    ShortMatch,
    LongMatch,
}

/// The drafts of one source that followed only right ones, and those of them that were right.
#[derive(Clone, Copy)]
struct Counts {
    tried: f32,
    right: f32,
}

/// Estimates, in steps of one token.
#[derive(Clone, Copy)]
pub(super) struct Costs {
    /// A GPU waits for memory, so more tokens cost little. On a CPU each has its price.
    per_doubling: f32,
    per_token: f32,
    /// Keeping recurrent state, and computing tokens again.
    replay: f32,
    /// One draft by the model, if there is one.
    draft: Option<f32>,
    batch: usize,
}

impl Costs {
    pub fn new(target: &Placement, drafter: Option<&Placement>, replays: bool) -> Self {
        let (per_doubling, per_token) = match target.device.info().id {
            // More tokens need more experts.
            DeviceId::Vulkan(_) if target.buckets.has_experts => (0.3, 0.0),
            DeviceId::Vulkan(_) => (0.15, 0.0),
            _ => (0.0, 0.4),
        };
        let draft = drafter.map(|drafter| work(drafter, target) / work(target, target));
        let replay = if replays { 0.1 + per_token } else { 0.0 };
        Self { per_doubling, per_token, replay, draft, batch: target.buckets.batch }
    }

    /// As if drafts were free.
    pub fn ignored(self) -> Self {
        Self {
            per_doubling: 0.0,
            per_token: 0.0,
            replay: 0.0,
            draft: self.draft.map(|_| 0.0),
            ..self
        }
    }

    fn step(&self, tokens: usize) -> f32 {
        let padded = step_sizes(self.batch).find(|&size| size >= tokens).unwrap_or(tokens) as f32;
        1.0 + self.per_doubling * padded.log2() + self.per_token * (padded - 1.0)
    }
}

/// The bytes that a step of one token reads. On a GPU, waiting between kernels counts too.
fn work(Placement { model, device, .. }: &Placement, target: &Placement) -> f32 {
    const WAITS_OF_A_LAYER: usize = 32 << 20;
    let count = |key| model.settings().optional_count(key).ok().flatten().unwrap_or(1);
    let (used, experts) = (count("expert_used_count"), count("expert_count"));
    let bytes = |info: &TensorInfo| match info.shape.len() {
        3 => info.bytes() / experts * used,
        _ => info.bytes(),
    };
    let in_layers = |info: &&TensorInfo| {
        info.name.starts_with("blk.") && model.findings.weights.contains(&info.name)
    };
    let file = model.file();
    let head = file.info("output.weight").or(file.info("token_embd.weight"));
    let bytes: usize = file.tensors().iter().filter(in_layers).chain(head).map(bytes).sum();
    let is_layer = model.mtp != target.model.mtp;
    // Drawing a token and handing it on is about two layers' worth.
    let layers = 2 + if is_layer { 1 } else { model.sizes.layers };
    let waits = if device.info().id == DeviceId::Cpu { 0 } else { layers * WAITS_OF_A_LAYER };
    (bytes + waits) as f32
}

/// The step that drafts would join.
#[derive(Clone, Copy)]
pub(super) struct Room {
    /// How many sequences share it. Each is taken to do as this one does.
    pub sequences: usize,
    /// This one's own tokens in it, and the most drafts after those.
    pub pending: usize,
    pub drafts: usize,
}

/// What one request has learned of its drafts.
pub(super) struct Speculation {
    counts: [Counts; 3],
    /// The latest guesses, checked in a step or not, and the length of the text that they follow.
    guesses: Vec<(Source, Vec<u32>)>,
    len: usize,
    pause: usize,
    paused: usize,
}

impl Default for Speculation {
    fn default() -> Self {
        let prior = |chance: f32| Counts { tried: 2.0, right: 2.0 * chance };
        let counts = [prior(0.65), prior(0.1), prior(0.6)];
        Self { counts, guesses: Vec::new(), len: 0, pause: PAUSES[0], paused: 0 }
    }
}

impl Speculation {
    /// Gives the drafts that a lookup has found, or else how many the model is to make.
    pub fn plan(
        &mut self,
        text: &[u32],
        room: Room,
        costs: &Costs,
        looks_up: bool,
    ) -> (Vec<u32>, usize) {
        self.score(text);
        // A lookup is scored even when it is not used, which costs nothing.
        let found = (looks_up && room.drafts > 0).then(|| look_up(text, room.drafts)).flatten();
        self.guesses.extend(found.clone());
        let (from_model, gain) =
            costs.draft.map_or((0, 1.0), |cost| self.best(Source::Model, cost, room, costs));
        if let Some((source, mut tokens)) = found {
            let (count, own_gain) = self.best(source, 0.0, room, costs);
            if own_gain > gain {
                tokens.truncate(count);
                return (tokens, 0);
            }
        }
        self.paused = if from_model > 0 { 0 } else { self.paused + 1 };
        if costs.draft.is_some_and(|cost| cost < 1.0)
            && room.drafts > 0
            && self.paused >= self.pause
        {
            (self.paused, self.pause) = (0, (4 * self.pause).min(PAUSES[1]));
            return (Vec::new(), 1);
        }
        (Vec::new(), from_model)
    }

    /// Notes the drafts that the model has made.
    pub fn note(&mut self, drafts: &[u32]) {
        self.guesses.push((Source::Model, drafts.to_vec()));
    }

    fn score(&mut self, text: &[u32]) {
        let new = &text[std::mem::replace(&mut self.len, text.len())..];
        for (source, guess) in self.guesses.drain(..) {
            let Counts { tried, right } = &mut self.counts[source as usize];
            for (draft, token) in guess.iter().zip(new) {
                *tried = MEMORY * *tried + 1.0;
                *right = MEMORY * *right + f32::from(draft == token);
                if draft != token {
                    break;
                }
                if source == Source::Model {
                    self.pause = PAUSES[0] / 4;
                }
            }
        }
    }

    /// The number of drafts that gives the most tokens for their cost, and the gain over none.
    fn best(&self, source: Source, draft_cost: f32, room: Room, costs: &Costs) -> (usize, f32) {
        let Counts { tried, right } = self.counts[source as usize];
        let step = |drafts| costs.step(room.sequences * (room.pending + drafts));
        let gain = |drafts: usize| {
            let tokens: f32 = (0..=drafts).map(|at| (right / tried).powi(at as i32)).sum();
            tokens * step(0) / (step(drafts) + costs.replay + drafts as f32 * draft_cost)
        };
        let gains = (1..=room.drafts).map(|drafts| (drafts, gain(drafts)));
        gains.fold((0, 1.0), |best, next| if next.1 >= best.1 { next } else { best })
    }
}

/// The tokens that followed the latest of the longest earlier repeats of the text's end.
fn look_up(text: &[u32], count: usize) -> Option<(Source, Vec<u32>)> {
    let (last, before) = text.split_last()?;
    let (mut longest, mut next) = (SHORT_MATCH - 1, None);
    for end in (0..before.len()).rev().filter(|&at| before[at] == *last) {
        let pairs = text[..=end].iter().rev().zip(text.iter().rev()).take(LONG_MATCH);
        let len = pairs.take_while(|(a, b)| a == b).count();
        if len > longest {
            (longest, next) = (len, Some(end + 1));
        }
        if len == LONG_MATCH {
            break;
        }
    }
    let source = if longest == LONG_MATCH { Source::LongMatch } else { Source::ShortMatch };
    Some((source, text[next?..].iter().copied().cycle().take(count).collect()))
}

#[cfg(test)]
mod tests {
    use super::*;

    const GPU: Costs =
        Costs { per_doubling: 0.15, per_token: 0.0, replay: 0.0, draft: Some(0.3), batch: 512 };
    const ROOM: Room = Room { sequences: 1, pending: 1, drafts: 7 };

    #[test]
    fn a_lookup_prefers_the_longer_repeat_and_goes_round_a_loop() {
        let found = |text: &[u32]| look_up(text, 3).map(|(_, tokens)| tokens);
        assert_eq!(found(&[1, 2, 3, 4, 5, 0, 2, 3, 4, 6, 1, 2, 3, 4]), Some(vec![5, 0, 2]));
        assert_eq!(found(&[9, 1, 2, 1, 2, 1]), Some(vec![2, 1, 2]));
        assert_eq!(found(&[1, 2, 3, 9, 2, 3]), None);
    }

    /// The estimated cost of each of 1,000 tokens, where the model's drafts are right as given.
    fn cost_per_token(is_right: impl Fn(usize) -> bool) -> f32 {
        let (mut speculation, mut text, mut cost) = (Speculation::default(), vec![0], 0.0);
        while text.len() < 1000 {
            let (_, count) = speculation.plan(&text, ROOM, &GPU, false);
            let drafts: Vec<_> =
                (text.len()..).take(count).map(|at| u32::from(!is_right(at))).collect();
            speculation.note(&drafts);
            text.resize(text.len() + 1 + drafts.iter().take_while(|&&it| it == 0).count(), 0);
            cost += GPU.step(1 + count) + 0.3 * count as f32;
        }
        cost / text.len() as f32
    }

    #[test]
    fn a_model_drafts_only_while_that_pays() {
        assert!(cost_per_token(|_| false) < 1.01);
        assert!(cost_per_token(|_| true) < 0.47);
        assert!(cost_per_token(|at| at > 300) < 0.7);
    }
}
