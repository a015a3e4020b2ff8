//! Linear recurrences as ops call them: their options become the primitive's operands.

use super::builder::Tensor;
use super::checked::{Checked, require};
use super::ir::Role;
use super::prim;
use crate::dtype::{DType, Shape};

/// Where a recurrent op starts, and which states it returns.
///
/// The ops take `B` sequences of `T` tokens and keep a matrix for each sequence and head. They
/// return each token's result and the final state, which is an ordinary tensor: write it to
/// [`Graph::state`](crate::Graph::state) to go on in the next run.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Recurrence<'g> {
    pub(crate) start: Tensor<'g>,
    snapshots: Option<usize>,
    sequences: Option<Tensor<'g>>,
}

/// For each token, `S = S diag(decay) + (S a) bᵀ + values keysᵀ`, and the result is `S query`.
///
/// `values` is `(B, T, heads..., Dv)`, and all else broadcasts to `(B, T, heads..., Dk)`.
pub(crate) struct Update<'g> {
    pub query: Tensor<'g>,
    pub keys: Tensor<'g>,
    pub values: Tensor<'g>,
    pub decay: Tensor<'g>,
    /// `a`, if there is that term.
    pub feedback_query: Option<Tensor<'g>>,
    /// `b`, if it differs from `keys`.
    pub feedback_key: Option<Tensor<'g>>,
    /// Whether the result is of the state before the token.
    pub reads_first: bool,
}

impl<'g> Update<'g> {
    pub fn new(query: Tensor<'g>, keys: Tensor<'g>, values: Tensor<'g>, decay: Tensor<'g>) -> Self {
        let (feedback_query, feedback_key) = (None, None);
        Self { query, keys, values, decay, feedback_query, feedback_key, reads_first: false }
    }
}

impl<'g> Recurrence<'g> {
    /// Starts from this state `(B, H, rows, columns)`. It has four axes, and may broadcast.
    pub fn new(start: Tensor<'g>) -> Self {
        Self { start, snapshots: None, sequences: None }
    }

    /// Returns the last `count` states along a new first axis, so that rejected tokens can be taken
    /// back. Entry `j` is the state `j` tokens before the end, or the start if there are fewer.
    pub fn snapshots(self, count: usize) -> Self {
        Self { snapshots: Some(count), ..self }
    }

    /// For sequences of differing lengths, packed as one with `B = 1`: `I32` `(T)` says which entry
    /// of the state's first axis each token goes on from. A token with a negative id is
    /// padding: it reads zeros, and changes no state. An id past the end fails the run.
    #[track_caller]
    pub fn sequences(self, ids: Tensor<'g>) -> Self {
        if let (true, Some(&states)) = (ids.holds_ids(), self.start.shape().first()) {
            ids.check_below("sequences", states);
        }
        Self { sequences: Some(ids.to_ids()), ..self }
    }

    /// Gives the results `(B, T, H, Dv)` and the states `(B, H, Dv, Dk)`: the heads are one axis.
    pub(crate) fn run(self, update: &Update<'g>) -> Checked<(Tensor<'g>, Tensor<'g>)> {
        let graph = self.start.graph;
        let floats = |tensor, what| graph.operand(tensor)?.floats(what);
        let values = floats(update.values, "the values")?;
        let (shape, key_len) = (values.shape().clone(), update.keys.checked_shape()?.row_len());
        let [batch, tokens, ref heads @ .., value_len] = shape[..] else {
            unreachable!("each op checks its operands' ranks")
        };
        let all_heads = heads.iter().product();

        let mut inputs = vec![(Role::Values, values)];
        for (role, what, tensor) in [
            (Role::Query, "the queries", Some(update.query)),
            (Role::Keys, "the keys", Some(update.keys)),
            (Role::Decay, "the decay", Some(update.decay)),
            (Role::FeedbackQuery, "a", update.feedback_query),
            (Role::FeedbackKey, "b", update.feedback_key),
        ] {
            if let Some(tensor) = tensor {
                inputs.push((role, floats(tensor, what)?.broadcast(&shape.with_row_len(key_len))?));
            }
        }
        let [mut sequences, ..] = floats(self.start, "the state")?.extents::<4>("the state")?;
        if let Some(ids) = self.sequences {
            let ids = graph.operand(ids)?.integers("the sequence ids")?;
            require!(
                batch == 1 && ids.extents("the sequence ids")? == [tokens],
                "the sequence ids {} do not fit one batch of {tokens} tokens; there are {batch}",
                ids.shape()
            );
            inputs.push((Role::Ids, ids));
        } else {
            sequences = batch;
        }
        let joined = [sequences, all_heads, value_len, key_len];
        let apart = [&[sequences], heads, &[value_len, key_len]].concat();
        floats(self.start, "the state")?.broadcast(&joined.into()).map_err(|_| {
            format!("the state is {}, but must fit {}", self.start.shape(), Shape::from(joined))
        })?;
        inputs.push((Role::Start, self.start.broadcast_to(joined).reshape(&apart[..]).operand()?));

        let snapshots = self.snapshots.unwrap_or(1);
        let op = prim::Recurrence { reads_first: update.reads_first, snapshots };
        let (results, states) = if tokens == 0 && snapshots > 0 {
            let start = self.start.cast(DType::F32);
            (
                graph.full(shape.clone(), 0.0),
                start.broadcast_to([&[snapshots], &joined[..]].concat()),
            )
        } else {
            let results = graph.build("recurrence", |at| graph.add(op, inputs, at));
            (results, graph.second_output(results))
        };
        Ok((
            results.reshape([batch, tokens, all_heads, value_len]),
            states.reshape([self.snapshots.as_slice(), &joined].concat()),
        ))
    }
}
