//! Sequences of tokens in a KV cache, and feeding them.

use std::fmt;

use super::model::Model;
use super::options::SessionOptions;
use super::placement::Placement;
use super::programs::Programs;
use super::step::{Output, Slot};
use crate::error::{Error, Result};
use crate::runtime::{Contest, Device, Profile, Program, Weights};

/// Which of the tokens fed should give logits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Logits {
    /// None: the tokens only fill the cache, and the call may return before they have.
    None,
    /// The last one, which predicts the next token.
    Last,
    /// Every one.
    All,
}

/// Tokens to append to one sequence, as a part of [`Session::feed_batch`].
#[derive(Clone, Copy, Debug)]
pub struct Feed<'t> {
    sequence: usize,
    tokens: &'t [u32],
    logits: Logits,
}

impl<'t> Feed<'t> {
    /// Sequences are numbered from 0.
    pub fn new(sequence: usize, tokens: &'t [u32], logits: Logits) -> Self {
        Self { sequence, tokens, logits }
    }
}

/// A model on a device, with a KV cache for one or more sequences of tokens.
///
/// A call that is refused changes nothing. If the device fails in one, all sequences are emptied.
pub struct Session {
    programs: Programs,
    /// The tokens that the cache holds.
    sequences: Vec<Vec<u32>>,
    slots: Vec<Slot>,
}

impl Session {
    /// Loads a model: short for [`Placement::new`] and [`Placement::load`].
    pub fn new(model: &Model, device: &Device, options: &SessionOptions) -> Result<Self> {
        Placement::new(model, device, options)?.load()
    }

    pub(super) fn with_weights(placement: Placement, weights: [Weights; 2]) -> Result<Self> {
        let sequences = vec![Vec::new(); placement.cache.sequences];
        Ok(Self { programs: Programs::new(placement, weights)?, sequences, slots: Vec::new() })
    }

    /// An empty session with other options, on the weights that this one has loaded.
    pub fn reconfigure(self, options: &SessionOptions) -> Result<Self> {
        let (old, weights) = (self.programs.placement.clone(), self.programs.weights.clone());
        drop(self);
        let free = old.device.free_memory().saturating_add(old.memory().weights);
        Self::with_weights(Placement::within(&old.model, &old.device, options, free)?, weights)
    }

    /// The model that it runs.
    pub fn model(&self) -> &Model {
        &self.programs.placement.model
    }

    /// The most tokens in each sequence.
    pub fn context(&self) -> usize {
        self.programs.placement.context()
    }

    /// The most tokens in one step.
    pub fn batch(&self) -> usize {
        self.programs.placement.buckets.batch
    }

    /// The tokens of a sequence.
    pub fn tokens(&self, sequence: usize) -> Result<&[u32]> {
        self.sequences.get(sequence).map(Vec::as_slice).ok_or_else(|| {
            let count = self.sequences.len();
            Error::Invalid(format!("there is no sequence {sequence}: the session has {count}"))
        })
    }

    /// Appends tokens to sequence 0, and returns the wanted rows of logits, one after the other.
    pub fn feed(&mut self, tokens: &[u32], logits: Logits) -> Result<&[f32]> {
        self.feed_batch(&[Feed::new(0, tokens, logits)])
    }

    /// Appends tokens to several sequences, which share steps, and returns the wanted rows of
    /// logits in the order of the feeds. A sequence's logits do not depend on the others, rounding
    /// aside.
    pub fn feed_batch(&mut self, feeds: &[Feed<'_>]) -> Result<&[f32]> {
        self.model().check_gives_logits()?;
        self.run(feeds, Output::Logits)
    }

    /// Rolls a sequence back to its first `len` tokens. With 0 it is free for a new text.
    ///
    /// A recurrent state cannot go back, so a model that has one reads those tokens again.
    pub fn truncate(&mut self, sequence: usize, len: usize) -> Result<()> {
        if len >= self.tokens(sequence)?.len() {
            return Ok(());
        }
        // No range reaches the cells after these any more, so they need no clearing.
        self.sequences[sequence].truncate(len);
        if self.model().is_recurrent() {
            let kept = std::mem::take(&mut self.sequences[sequence]);
            self.run(&[Feed::new(sequence, &kept, Logits::None)], Output::Logits)?;
            let waited = self.programs.latest().map_or(Ok(()), Program::wait);
            waited.inspect_err(|_| self.start_afresh())?;
        }
        Ok(())
    }

    /// Rolls a sequence back to what it shares with `prompt`, and returns the rest of `prompt`,
    /// which is still to be fed. That includes the last token, whose logits are needed.
    pub fn reuse_prefix<'t>(&mut self, sequence: usize, prompt: &'t [u32]) -> Result<&'t [u32]> {
        let shared = self.tokens(sequence)?.iter().zip(prompt).take_while(|(a, b)| a == b).count();
        let kept = shared.min(prompt.len().saturating_sub(1));
        self.truncate(sequence, kept)?;
        Ok(&prompt[kept..])
    }

    /// Runs the most recent step again, and times its dispatches. That may spoil the cache, so it
    /// empties all sequences.
    pub fn profile_last_step(&mut self) -> Result<Profile> {
        self.sequences.iter_mut().for_each(Vec::clear);
        let nothing = || Error::Invalid("no step has run that could be profiled".to_owned());
        self.programs.latest().ok_or_else(nothing)?.profile()
    }

    /// Runs the most recent step again with up to `variants` choices for each kernel: see
    /// [`Device::tune`]. It empties all sequences too.
    pub fn tune_last_step(&mut self, variants: usize) -> Result<Vec<Contest>> {
        self.sequences.iter_mut().for_each(Vec::clear);
        let nothing = || Error::Invalid("no step has run that could be tuned".to_owned());
        self.programs.tune_latest(variants).ok_or_else(nothing)?
    }

    pub(super) fn run(&mut self, feeds: &[Feed<'_>], output: Output) -> Result<&[f32]> {
        for (index, feed) in feeds.iter().enumerate() {
            self.check(feed, self.tokens(feed.sequence)?.len())?;
            if feeds[..index].iter().any(|earlier| earlier.sequence == feed.sequence) {
                let sequence = feed.sequence;
                return Err(Error::Invalid(format!(
                    "sequence {sequence} is fed twice in one batch"
                )));
            }
        }
        self.slots.clear();
        feeds.iter().for_each(|feed| self.append(feed));
        self.programs.run(&self.slots, output).inspect_err(|_| self.start_afresh())?;
        Ok(self.programs.output())
    }

    /// After a failed run, the cache could hold anything.
    fn start_afresh(&mut self) {
        self.sequences.iter_mut().for_each(Vec::clear);
        // If this fails too, the next run reports it; the first error is the cause.
        self.programs.reset().ok();
    }

    /// Checks that `feed` could follow `held` tokens.
    pub(super) fn check(&self, feed: &Feed<'_>, held: usize) -> Result<()> {
        let (added, context) = (feed.tokens.len(), self.context());
        let vocabulary = self.model().vocabulary();
        let complaint = if added == 0 && feed.logits == Logits::Last {
            "there is no token to continue from: the prompt is empty".to_owned()
        } else if let Some(id) = feed.tokens.iter().find(|&&id| id as usize >= vocabulary) {
            format!("token id {id} is out of range: the vocabulary has {vocabulary} tokens")
        } else if held + added > context {
            format!(
                "{} tokens are more than the context of {context}; shorten the prompt or ask for \
                 a larger context",
                held + added
            )
        } else {
            return Ok(());
        };
        Err(Error::Invalid(complaint))
    }

    fn append(&mut self, &Feed { sequence, tokens, logits }: &Feed<'_>) {
        let (first_cell, sees_ahead) = (sequence * self.context(), self.model().is_encoder());
        let held = &mut self.sequences[sequence];
        let end = held.len() + tokens.len();
        self.slots.extend((held.len()..).zip(tokens).map(|(position, &token)| {
            let seen = if sees_ahead { end } else { position + 1 };
            Slot {
                token: token as i32,
                position: position as i32,
                sequence: sequence as i32,
                cell: (first_cell + position) as i32,
                sees: [first_cell as i32, (first_cell + seen) as i32],
                is_wanted: logits == Logits::All || logits == Logits::Last && position + 1 == end,
            }
        }));
        held.extend(tokens);
    }
}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Session")
            .field("placement", &self.programs.placement)
            .finish_non_exhaustive()
    }
}
