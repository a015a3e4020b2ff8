//! Sampling on the device, from the logits that a step has left there.
//!
//! It ranks the likeliest tokens of each row, applies the stages to those, and draws with the
//! random number that the host's [`Sampler`](crate::llm::Sampler) would have used. A row that this
//! does not settle gives no token, and is left to that sampler.

use crate::llm::sampler::Chain;
use crate::llm::step::PADDING;
use crate::{DType, Graph, Program, Result, Tensor, TensorInfo};

/// How many tokens of a row are ranked.
pub(super) const RANKED: usize = 128;
/// The most log-probabilities of other tokens that it gives.
const TOP_LOGPROBS: usize = 20;

mod port {
    /// `(R, 5)`: top-k, top-p, the logarithm of min-p, the temperature and the random number.
    pub const CHAINS: &str = "chains";
    /// `(R, vocabulary / 8)`: a bit for each token that is allowed.
    pub const MASKS: &str = "masks";
    /// `(E)`: the logits that are changed, counted along the rows.
    pub const EDITED: &str = "edited";
    /// `(E, 2)`: the bias and the repetition penalty of each.
    pub const EDITS: &str = "edits";
    /// `(R, 1)`: the token, or -1.
    pub const TOKENS: &str = "tokens";
    /// `(R, N)`: the likeliest tokens, before masks and edits.
    pub const LIKELIEST: &str = "likeliest";
    /// `(R, 1 + N)`: the log-probabilities of the token and of the likeliest.
    pub const LOGPROBS: &str = "logprobs";
}

/// A change of one token's logit: the bias is added, and then the penalty applies.
#[derive(Clone, Copy, Debug)]
pub(super) struct Edit {
    pub token: u32,
    pub bias: f32,
    pub penalty: f32,
}

/// How the token of one row is to be drawn.
#[derive(Clone, Debug)]
pub(super) struct Order {
    pub chain: Chain,
    /// No token is in it twice.
    pub edits: Vec<Edit>,
    /// As [`Constraint::allowed`](crate::llm::Constraint::allowed) gives it.
    pub mask: Option<Vec<u32>>,
    pub logprobs: Option<usize>,
}

#[derive(Clone, Debug)]
pub(super) struct Drawn {
    pub token: u32,
    pub logprob: Option<f32>,
    pub top: Vec<(u32, f32)>,
}

/// All that a program for sampling depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Draw {
    pub rows: usize,
    pub vocabulary: usize,
    /// Whether it takes edits and masks, gives log-probabilities, and can do without top-k.
    pub is_full: bool,
}

impl Order {
    pub fn needs_full_draw(&self, vocabulary: usize) -> bool {
        !self.edits.is_empty()
            || self.mask.is_some()
            || self.logprobs.is_some()
            || self.chain.top_k.is_none() && vocabulary > RANKED
    }
}

impl Draw {
    /// The room for the edits of all rows. A long answer has a few thousand different tokens.
    fn max_edits(&self) -> usize {
        (2048 * self.rows).max(8192).min(self.rows * self.vocabulary)
    }

    /// The first half of `state`'s rows holds the logits, and the second is scratch.
    pub fn graph(&self, state: &TensorInfo) -> Graph {
        let graph = Graph::new();
        graph.without_index_checks(|| {
            let all = graph.state(&state.name, state.dtype, &state.shape);
            let [raw, scratch] = all.chunk(0).map(|half| half.slice(0, ..self.rows));
            if !self.is_full {
                return graph.output(port::TOKENS, self.choose(raw));
            }
            let tokens = self.choose(self.adjust(raw, scratch));
            graph.output(port::TOKENS, tokens);

            let (values, likeliest) = raw.top_k(TOP_LOGPROBS.min(self.vocabulary));
            let best = values.slice(1, ..1);
            let values = graph.concat(&[raw.take_along_rows(tokens), values], 1);
            graph.output(port::LOGPROBS, values - best - (raw - best).exp().sum(-1).log());
            graph.output(port::LIKELIEST, likeliest);
        });
        graph
    }

    /// Writes the logits with their masks and edits to `scratch`, and returns that.
    fn adjust<'g>(&self, raw: Tensor<'g>, scratch: Tensor<'g>) -> Tensor<'g> {
        let (graph, Self { rows, vocabulary, .. }) = (raw.graph(), *self);
        let bytes = graph.input(port::MASKS, DType::U8, [rows, vocabulary.div_ceil(8)]);
        let bit_values = graph.constant(&[1, 2, 4, 8, 16, 32, 64, 128], [8]);
        let bits = bytes.cast(DType::I32).unsqueeze(-1).floor_div(bit_values).remainder(2);
        let is_allowed = bits.flatten(1, 2).slice(1, ..vocabulary).gt(0);
        scratch.assign(is_allowed.select(raw, f32::NEG_INFINITY));

        let edited = graph.input(port::EDITED, DType::I32, [self.max_edits()]);
        let [bias, penalty] = graph.input(port::EDITS, DType::F32, [self.max_edits(), 2]).chunk(1);
        let cells = scratch.reshape([rows * vocabulary, 1]);
        let biased = cells.get_rows(edited) + bias;
        cells.set_rows(edited, biased.gt(0).select(biased / penalty, biased * penalty));
        scratch
    }

    fn choose<'g>(&self, logits: Tensor<'g>) -> Tensor<'g> {
        let (graph, count) = (logits.graph(), RANKED.min(self.vocabulary));
        let [top_k, top_p, log_min_p, temperature, uniform] =
            graph.input(port::CHAINS, DType::F32, [self.rows, 5]).chunk(1);
        let (values, tokens) = logits.top_k(count);
        let (best, rank) = (values.slice(1, ..1), graph.arange(count));
        let chances = |logits: Tensor<'g>| {
            let gaps = logits - best;
            gaps.ge(log_min_p).select((gaps / temperature).exp(), 0.0)
        };

        let weights = rank.lt(top_k).select((values - best).exp(), 0.0);
        let running = weights.cumsum(-1);
        let has_no_top_k =
            (self.is_full && count < self.vocabulary).then(|| top_k.gt(count as i32));
        let mut total = running.slice(1, count - 1..);
        if let Some(has_no_top_k) = has_no_top_k {
            total = has_no_top_k.select((logits - best).exp().sum(-1), total);
        }
        let is_kept = rank.lt(top_k) & ((running - weights).lt(top_p * total) | rank.equals(0));
        let ranked_chances = is_kept.select(chances(values), 0.0);
        let place = draw(ranked_chances, uniform);
        let token = place.ge(0).select(tokens.take_along_rows(place), -1);
        let Some(has_no_top_k) = has_no_top_k else { return token };

        // Without top-p nothing needs ranking. With it, the tokens that it keeps must be ranked ones.
        let may_keep_more = ranked_chances.slice(1, count - 1..).gt(0);
        let of_all =
            top_p.gt(1).select(draw(chances(logits), uniform), may_keep_more.select(-1, token));
        has_no_top_k.select(of_all, token)
    }

    /// Sets the inputs for these rows. Those that it cannot take are drawn for nobody.
    pub fn set(&self, program: &mut Program, orders: &mut [Option<Order>]) -> Result<()> {
        let mut room = self.max_edits();
        for order in orders.iter_mut() {
            order.take_if(|Order { chain, edits, logprobs, .. }| {
                edits.len() > room
                    || chain.top_k.is_some_and(|k| k > RANKED && k < self.vocabulary)
                    || logprobs.is_some_and(|count| count > TOP_LOGPROBS)
            });
            room -= order.as_ref().map_or(0, |order| order.edits.len());
        }
        let orders = || orders.iter().enumerate().filter_map(|(row, it)| Some((row, it.as_ref()?)));

        let mut chains = vec![[1.0_f32; 5]; self.rows];
        for (row, order) in orders() {
            let Chain { top_k, top_p, min_p, temperature, uniform } = order.chain;
            let top_k = top_k.map_or(f32::MAX, |k| k as f32);
            chains[row] = [top_k, top_p.unwrap_or(2.0), min_p.ln(), temperature, uniform];
        }
        program.set(port::CHAINS, chains.as_flattened())?;
        if !self.is_full {
            return Ok(());
        }

        let mask_len = self.vocabulary.div_ceil(8);
        let mut masks = vec![u8::MAX; self.rows * mask_len];
        let (mut edited, mut edits) = (Vec::new(), Vec::new());
        for (row, order) in orders() {
            if let Some(words) = &order.mask {
                let mut bytes = words.iter().flat_map(|word| word.to_le_bytes());
                masks[row * mask_len..][..mask_len].fill_with(|| bytes.next().unwrap_or(0));
            }
            for &Edit { token, bias, penalty } in &order.edits {
                edited.push((row * self.vocabulary) as i32 + token as i32);
                edits.push([bias, penalty]);
            }
        }
        edited.resize(self.max_edits(), PADDING);
        edits.resize(self.max_edits(), [0.0, 1.0]);
        program.set(port::MASKS, &masks)?;
        program.set(port::EDITED, &edited)?;
        program.set(port::EDITS, edits.as_flattened())
    }

    /// Waits for the run, and gives the result for each of the orders that [`Self::set`] left.
    pub fn get(
        &self,
        program: &mut Program,
        orders: &[Option<Order>],
    ) -> Result<Vec<Option<Drawn>>> {
        let tokens: Vec<i32> = program.get(port::TOKENS)?;
        let (likeliest, logprobs): (Vec<i32>, Vec<f32>) = match self.is_full {
            true => (program.get(port::LIKELIEST)?, program.get(port::LOGPROBS)?),
            false => Default::default(),
        };
        let len = TOP_LOGPROBS.min(self.vocabulary);
        let drawn = |(row, order): (usize, &Option<Order>)| {
            let (order, token) = (order.as_ref()?, u32::try_from(tokens[row]).ok()?);
            let Some(count) = order.logprobs else {
                return Some(Drawn { token, logprob: None, top: Vec::new() });
            };
            let (own, others) = logprobs[row * (1 + len)..][..1 + len].split_first()?;
            let top = likeliest[row * len..].iter().zip(others).take(count);
            let top = top.map(|(&id, &logprob)| (id as u32, logprob)).filter(|it| it.1.is_finite());
            Some(Drawn { token, logprob: Some(*own), top: top.collect() })
        };
        Ok(orders.iter().enumerate().map(drawn).collect())
    }
}

/// A place in each row, as likely as its share of the row's sum. It is -1 where rounding would
/// give a place with no chance, and where the row is NaN or all zeros.
fn draw<'g>(chances: Tensor<'g>, uniform: Tensor<'g>) -> Tensor<'g> {
    let (running, last) = (chances.cumsum(-1), chances.extent(1) - 1);
    let passed = running.le(uniform * running.slice(1, last..)).cast(DType::I32).sum(-1);
    let place = passed.minimum(last as i32);
    chances.take_along_rows(place).gt(0).select(place, -1)
}

#[cfg(test)]
mod tests;
