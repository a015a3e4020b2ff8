//! Sequences of tokens in a KV cache, and feeding them.

use std::fmt;

use super::model::Model;
use super::not_finite;
use super::options::SessionOptions;
use super::placement::Placement;
use super::programs::Programs;
use super::step::{Buckets, Output, Slot};
use crate::{Device, Error, Profile, Program, Result, TuningResult, Weights};

/// Which of the tokens fed should give logits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Logits {
    /// None: the tokens only fill the cache, and the call may return before they have.
    None,
    /// The last one, which predicts the next token. Tokens that the file suppresses get `-inf`.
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

    /// How many of the tokens, counted from the last, give a row.
    fn rows(&self) -> usize {
        match self.logits {
            Logits::None => 0,
            Logits::Last => 1,
            Logits::All => self.tokens.len(),
        }
    }
}

#[derive(Clone, Default)]
struct Sequence {
    /// The tokens that the cache holds.
    tokens: Vec<u32>,
    /// See [`Session::expect_length`].
    expected_len: usize,
    /// Whether the cache was made with LongRoPE's long factors.
    is_long: bool,
    /// Whether the rows that it gave last were not finite.
    has_failed: bool,
}

impl Sequence {
    /// The length that decides its rotation.
    fn len(&self) -> usize {
        self.tokens.len().max(self.expected_len)
    }
}

/// A model on a device, with a KV cache for one or more sequences of tokens.
///
/// A call that is refused changes nothing. If the device fails in one, all sequences are emptied.
pub struct Session {
    programs: Programs,
    sequences: Vec<Sequence>,
    slots: Vec<Slot>,
}

impl Placement {
    /// Uploads the weights and allocates the cache.
    ///
    /// # Errors
    /// If the device runs out of memory or fails.
    pub fn load(&self) -> Result<Session> {
        Session::with_weights(self.clone(), self.load_weights()?)
    }
}

impl Session {
    /// Loads a model: short for [`Placement::new`] and [`Placement::load`].
    ///
    /// # Errors
    /// Those of both.
    pub fn new(model: &Model, device: &Device, options: &SessionOptions) -> Result<Self> {
        Placement::new(model, device, options)?.load()
    }

    fn with_weights(placement: Placement, weights: [Weights; 2]) -> Result<Self> {
        let sequences = vec![Sequence::default(); placement.cache.sequences];
        Ok(Self { programs: Programs::new(placement, weights)?, sequences, slots: Vec::new() })
    }

    /// An empty session with other options, on the weights that this one has loaded.
    ///
    /// # Errors
    /// Those of [`Self::new`].
    pub fn reconfigure(self, options: &SessionOptions) -> Result<Self> {
        let (old, weights) = (self.programs.placement.clone(), self.programs.weights.clone());
        drop(self);
        let free = old.device.free_memory().saturating_add(old.memory().allocated_weights());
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
    ///
    /// # Errors
    /// If there is no such sequence.
    pub fn tokens(&self, sequence: usize) -> Result<&[u32]> {
        self.sequences.get(sequence).map(|held| &held.tokens[..]).ok_or_else(|| {
            let count = self.sequences.len();
            Error::Invalid(format!("there is no sequence {sequence}: the session has {count}"))
        })
    }

    /// Appends tokens to sequence 0, and returns the wanted rows of logits, one after the other.
    ///
    /// # Errors
    /// [`Error::ContextFull`], [`Error::UnknownToken`], [`Error::Unsupported`] for an embedding
    /// model, and a failure of the device. Logits that are not finite are an error that names the
    /// cause, such as an `F16` cache that is too narrow for the model's values.
    pub fn feed(&mut self, tokens: &[u32], logits: Logits) -> Result<&[f32]> {
        self.feed_batch(&[Feed::new(0, tokens, logits)])
    }

    /// Appends tokens to several sequences, which share steps, and returns the wanted rows of
    /// logits in the order of the feeds. A sequence's logits do not depend on the others, rounding
    /// aside.
    ///
    /// # Errors
    /// Those of [`Self::feed`], and [`Error::Invalid`] for a sequence that does not exist or is fed
    /// twice. Logits that are not finite fail the call only if every feed has them. Otherwise they
    /// are returned, and [`Self::check_finite`] gives their sequence's error.
    pub fn feed_batch(&mut self, feeds: &[Feed<'_>]) -> Result<&[f32]> {
        self.model().check_gives_logits()?;
        self.run(feeds, Output::Logits)?;
        if !feeds.is_empty() && feeds.iter().all(|feed| self.sequences[feed.sequence].has_failed) {
            self.check_finite(feeds[0].sequence)?;
        }
        self.programs.output()
    }

    /// Checks that the last feed of a sequence gave finite logits.
    ///
    /// # Errors
    /// If it did not. Finding the cause may run the sequence again and read all weights.
    pub fn check_finite(&mut self, sequence: usize) -> Result<()> {
        self.tokens(sequence)?;
        if !self.sequences[sequence].has_failed {
            return Ok(());
        }
        let is_finite_without_cache =
            self.run_without_cache(sequence, Logits::Last, Output::Logits)?;
        Err(self.not_finite_error(is_finite_without_cache))
    }

    /// Says how long a sequence will be once a text that is fed in parts is whole, so that the
    /// parts give the logits that one feed would. It holds until the next rollback.
    ///
    /// This matters only with LongRoPE, where the rotation of every token depends on the length.
    ///
    /// # Errors
    /// If there is no such sequence.
    pub fn expect_length(&mut self, sequence: usize, len: usize) -> Result<()> {
        self.tokens(sequence)?;
        self.sequences[sequence].expected_len = len.min(self.context());
        Ok(())
    }

    /// Rolls a sequence back to its first `len` tokens. With 0 it is free for a new text.
    ///
    /// A recurrent state cannot go back, so a model that has one reads those tokens again.
    ///
    /// # Errors
    /// If there is no such sequence, or the device fails.
    pub fn truncate(&mut self, sequence: usize, len: usize) -> Result<()> {
        let is_shorter = len < self.tokens(sequence)?.len();
        let held = &mut self.sequences[sequence];
        held.expected_len = 0;
        if !is_shorter {
            return Ok(());
        }
        held.has_failed = false;
        // No range reaches the cells after these any more, so they need no clearing.
        held.tokens.truncate(len);
        if self.model().is_recurrent() {
            let kept = std::mem::take(&mut self.sequences[sequence].tokens);
            self.run(&[Feed::new(sequence, &kept, Logits::None)], Output::Logits)?;
            let waited = self.programs.latest().map_or(Ok(()), Program::wait);
            waited.inspect_err(|_| self.reset())?;
        }
        Ok(())
    }

    /// Rolls a sequence back to what it shares with `prompt`, and returns the rest of `prompt`,
    /// which is still to be fed. That includes the last token, whose logits are needed.
    ///
    /// # Errors
    /// Those of [`Self::truncate`].
    pub fn reuse_prefix<'t>(&mut self, sequence: usize, prompt: &'t [u32]) -> Result<&'t [u32]> {
        let shared = self.tokens(sequence)?.iter().zip(prompt).take_while(|(a, b)| a == b).count();
        let kept = shared.min(prompt.len().saturating_sub(1));
        self.truncate(sequence, kept)?;
        Ok(&prompt[kept..])
    }

    /// Runs the most recent step again, and times its dispatches. That may spoil the cache, so it
    /// empties all sequences.
    ///
    /// # Errors
    /// If no step has run, and those of [`Program::profile`].
    pub fn profile_last_step(&mut self) -> Result<Profile> {
        self.sequences.fill(Sequence::default());
        let nothing = || Error::Invalid("no step has run that could be profiled".to_owned());
        self.programs.latest().ok_or_else(nothing)?.profile()
    }

    /// Runs the most recent step again with up to `variants` choices for each kernel: see
    /// [`Device::tune`]. It empties all sequences too.
    ///
    /// # Errors
    /// If no step has run, and those of [`Device::tune`].
    pub fn tune_last_step(&mut self, variants: usize) -> Result<Vec<TuningResult>> {
        self.sequences.fill(Sequence::default());
        let nothing = || Error::Invalid("no step has run that could be tuned".to_owned());
        self.programs.tune_latest(variants).ok_or_else(nothing)?
    }

    pub(super) fn run(&mut self, feeds: &[Feed<'_>], output: Output) -> Result<()> {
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
        self.run_slots(output, self.programs.placement.buckets)?;
        self.finish_rows(feeds, output)
    }

    /// The vectors of a text, in sequence 0. If they overflow the cache and the text fits in one
    /// step, they are computed again without it.
    pub(super) fn hidden(&mut self, tokens: &[u32], wanted: Logits) -> Result<&[f32]> {
        let feed = Feed::new(0, tokens, wanted);
        self.check(&feed, 0)?;
        self.truncate(0, 0)?;
        self.run(&[feed], Output::Hidden)?;
        if self.sequences[0].has_failed {
            match self.run_without_cache(0, wanted, Output::Hidden)? {
                Some(true) => self.sequences[0] = Sequence::default(),
                outcome => return Err(self.not_finite_error(outcome)),
            }
        }
        self.programs.output()
    }

    /// Runs a whole sequence as one step whose keys and values are not rounded, and tells whether
    /// the rows are finite. `None` if the sequence is too long for that.
    fn run_without_cache(
        &mut self,
        sequence: usize,
        logits: Logits,
        output: Output,
    ) -> Result<Option<bool>> {
        let held = &self.sequences[sequence];
        if held.tokens.len() > self.batch() {
            return Ok(None);
        }
        let rows = Feed::new(sequence, &held.tokens, logits).rows();
        self.slots.clear();
        self.push_slots(sequence, 0, rows, 0);
        self.run_slots(output, Buckets { is_cached: false, ..self.programs.placement.buckets })?;
        Ok(Some(not_finite::are_finite(self.programs.output()?)))
    }

    pub(super) fn not_finite_error(&self, is_finite_without_cache: Option<bool>) -> Error {
        not_finite::explain(&self.programs.placement, is_finite_without_cache)
    }

    fn run_slots(&mut self, output: Output, buckets: Buckets) -> Result<()> {
        self.programs.run(&self.slots, output, buckets).inspect_err(|_| self.reset())
    }

    /// Notes which sequences gave rows that are not finite, and suppresses tokens.
    fn finish_rows(&mut self, feeds: &[Feed<'_>], output: Output) -> Result<()> {
        let (row_len, mut start) = (self.programs.row_len(output), 0);
        for feed in feeds {
            let rows = &self.programs.output()?[start..][..feed.rows() * row_len];
            let predicts = (feed.logits, output) == (Logits::Last, Output::Logits);
            // The last norm spreads a bad value over a whole row, so decoding looks at one logit.
            let checked = if predicts { &rows[..1] } else { rows };
            self.sequences[feed.sequence].has_failed = !not_finite::are_finite(checked);
            if predicts {
                self.programs.suppress(start);
            }
            start += feed.rows() * row_len;
        }
        Ok(())
    }

    /// After a failed run, the cache could hold anything.
    fn reset(&mut self) {
        self.sequences.fill(Sequence::default());
        // If this fails too, the next run reports it; the first error is the cause.
        self.programs.reset().ok();
    }

    /// Checks that `feed` could follow `held` tokens.
    pub(super) fn check(&self, feed: &Feed<'_>, held: usize) -> Result<()> {
        let (added, context) = (feed.tokens.len(), self.context());
        self.model().check_tokens(feed.tokens.iter().copied())?;
        if added == 0 && feed.logits == Logits::Last {
            Err(Error::Invalid("there is no token to continue from: the prompt is empty".into()))
        } else if held + added > context {
            Err(Error::ContextFull { tokens: held + added, context })
        } else {
            Ok(())
        }
    }

    fn append(&mut self, feed: &Feed<'_>) {
        let (model, held) = (&self.programs.placement.model, &mut self.sequences[feed.sequence]);
        if feed.tokens.is_empty() {
            return;
        }
        let start = held.tokens.len();
        held.tokens.extend(feed.tokens);
        // With other factors, all that the cache holds of the sequence is out of date.
        let is_long = model.has_long_rope_at(held.len());
        let start =
            if std::mem::replace(&mut held.is_long, is_long) == is_long { start } else { 0 };
        self.push_slots(feed.sequence, start, feed.rows(), feed.sequence * self.context());
    }

    /// Adds a sequence's tokens from `start` on, of which the last `rows` are wanted.
    fn push_slots(&mut self, sequence: usize, start: usize, rows: usize, first_cell: usize) {
        let (held, is_causal) = (&self.sequences[sequence], self.model().is_causal);
        let end = held.tokens.len();
        self.slots.extend((start..end).map(|position| {
            let seen = if is_causal { position + 1 } else { end };
            Slot {
                token: held.tokens[position] as i32,
                position: position as i32,
                sequence: sequence as i32,
                cell: (first_cell + position) as i32,
                sees: [first_cell as i32, (first_cell + seen) as i32],
                length: held.len() as i32,
                is_wanted: position + rows >= end,
            }
        }));
    }
}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Session")
            .field("placement", &self.programs.placement)
            .finish_non_exhaustive()
    }
}
