//! What an engine is asked, and what it answers.

use std::sync::Arc;

use crate::Error;
use crate::llm::ending::Ending;
use crate::llm::image_vectors::ImageVectors;
use crate::llm::sampling::Sampling;
use crate::llm::step::Output;

/// A prompt to continue, a text to embed or a pair to rank. The last two have no use for the
/// public fields.
#[derive(Clone, Debug, PartialEq)]
pub struct Request {
    pub(super) tokens: Vec<u32>,
    pub(super) output: Output,
    pub(super) ranks: bool,
    /// The prompt's images in order, each with the index of its first token. The prompt holds
    /// placeholders in their places.
    pub images: Vec<(usize, Arc<ImageVectors>)>,
    /// How tokens are chosen, and the seed.
    pub sampling: Sampling,
    /// The most tokens to generate. By default only the context sets a limit.
    pub max_tokens: Option<usize>,
    /// The tokens that end the answer: none by default.
    pub end_tokens: Vec<u32>,
    /// Is subtracted from the logit of each token that the answer already has.
    pub presence_penalty: f32,
    /// The same, once for each time that the answer has it.
    pub frequency_penalty: f32,
    /// Is added to these tokens' logits. `-inf` bans a token.
    pub logit_bias: Vec<(u32, f32)>,
    /// Asks for each token's log-probability, and for those of this many of the likeliest. They are
    /// the model's own, before biases, penalties and sampling.
    pub logprobs: Option<usize>,
    /// Cached prefixes are shared only between requests of one tenant.
    pub tenant: u64,
}

impl Request {
    /// Continues a prompt.
    pub fn generate(prompt: Vec<u32>) -> Self {
        Self {
            tokens: prompt,
            output: Output::Logits,
            ranks: false,
            images: Vec::new(),
            sampling: Sampling::default(),
            max_tokens: None,
            end_tokens: Vec::new(),
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            logit_bias: Vec::new(),
            logprobs: None,
            tenant: 0,
        }
    }

    /// Embeds a text, as [`Session::embed`](crate::llm::Session::embed) does.
    pub fn embed(tokens: Vec<u32>) -> Self {
        Self { output: Output::Hidden, ..Self::generate(tokens) }
    }

    /// Scores a pair, as [`Session::rank`](crate::llm::Session::rank) does.
    pub fn rank(pair: Vec<u32>) -> Self {
        Self { ranks: true, ..Self::embed(pair) }
    }
}

/// What happens to a request. Unless it is cancelled, its last event is `Finished` or `Failed`.
#[derive(Debug)]
#[non_exhaustive]
pub enum Event {
    /// It has left the queue. This comes once, before any token.
    Started {
        /// How many tokens of the prompt were found in the cache.
        cached_tokens: usize,
    },
    /// The next token of the answer. An end token is given too.
    Token {
        /// The token.
        id: u32,
        /// Its natural log-probability, if [`Request::logprobs`] asks for it.
        logprob: Option<f32>,
        /// The likeliest tokens in order, with theirs.
        top: Vec<(u32, f32)>,
    },
    /// The text's unit vector. `Finished(Ending::EndToken)` follows.
    Embedding(Vec<f32>),
    /// The pair's log-odds. `Finished(Ending::EndToken)` follows.
    Score(f32),
    /// The answer is whole.
    Finished(Ending),
    /// The request cannot go on.
    Failed(Error),
}
