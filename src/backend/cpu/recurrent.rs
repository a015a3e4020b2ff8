//! The linear recurrence, one head at a time.

use rayon::slice::ParallelSliceMut;

use super::call::Call;
use super::fast::{self, Panel, Product};
use super::matmul::exact_dot;
use super::memory::zeroed;
use super::parallel;
use super::view::View;
use crate::dtype::DType;
use crate::error::Result;
use crate::graph::ir::Role;
use crate::options::Precision;

pub(super) struct Recurrence<'a> {
    query: View<'a>,
    keys: View<'a>,
    values: View<'a>,
    decay: View<'a>,
    /// The query that reads the feedback, and the key that writes it.
    feedback: Option<[View<'a>; 2]>,
    start: View<'a>,
    ids: Option<View<'a>>,
    heads: usize,
    reads_first: bool,
    is_exact: bool,
}

impl<'a> Recurrence<'a> {
    pub fn new(call: &Call<'a>, precision: Precision, reads_first: bool) -> Self {
        let feedback_key = call.optional(Role::FeedbackKey).unwrap_or(call.view(Role::Keys));
        let values = call.view(Role::Values);
        Self {
            query: call.view(Role::Query),
            keys: call.view(Role::Keys),
            decay: call.view(Role::Decay),
            feedback: call.optional(Role::FeedbackQuery).map(|query| [query, feedback_key]),
            start: call.view(Role::Start),
            ids: call.optional(Role::Ids),
            heads: values.shape.rows() / (values.shape[0] * values.shape[1]),
            values,
            reads_first,
            is_exact: precision == Precision::Exact,
        }
    }

    pub fn run(&self, results: &mut [f32], states: &mut [f32]) -> Result<()> {
        let [value_len, key_len] = self.start.shape.last_axes();
        let (own_results, own_states) = (results.len() / self.heads, states.len() / self.heads);
        // A head's results are scattered among those of the others, so they are collected first.
        let mut by_head = zeroed(results.len() + states.len())?;
        let tasks = by_head.par_chunks_mut(own_results + own_states);
        parallel::for_each(tasks, own_results * key_len, 0, |head, own, _: &mut [u8]| {
            let (results, states) = own.split_at_mut(own_results);
            (0..self.start.shape[0])
                .try_for_each(|sequence| self.scan(sequence, head, results, states))
        })?;
        for (head, own) in by_head.chunks(own_results + own_states).enumerate() {
            let scatter = |own: &[f32], all: &mut [f32], len| {
                let places = all.chunks_mut(len).skip(head).step_by(self.heads);
                places.zip(own.chunks(len)).for_each(|(place, part)| place.copy_from_slice(part));
            };
            scatter(&own[..own_results], results, value_len);
            scatter(&own[own_results..], states, value_len * key_len);
        }
        Ok(())
    }

    /// A sequence's tokens, counted through all batches.
    fn tokens(&self, sequence: usize) -> Vec<usize> {
        let (len, sequences) = (self.values.shape[1], self.start.shape[0]);
        match &self.ids {
            Some(ids) => {
                (0..len).filter(|&token| ids.id(token, sequences) == Some(sequence)).collect()
            }
            None => (sequence * len..(sequence + 1) * len).collect(),
        }
    }

    /// `results` and `states` are those of this head alone.
    fn scan(
        &self,
        sequence: usize,
        head: usize,
        results: &mut [f32],
        states: &mut [f32],
    ) -> Result<()> {
        let [value_len, key_len] = self.start.shape.last_axes();
        let mut state = zeroed(value_len * key_len)?;
        self.start.read_row(sequence * self.heads + head, &mut state);
        let mut snapshots: Vec<_> =
            states.chunks_mut(state.len()).skip(sequence).step_by(self.start.shape[0]).collect();
        let tokens = self.tokens(sequence);
        snapshots.iter_mut().skip(tokens.len()).for_each(|early| early.copy_from_slice(&state));

        let mut scratch = zeroed(4 * key_len + 2 * value_len)?;
        for (later_tokens, &token) in tokens.iter().rev().enumerate().rev() {
            let result = &mut results[token * value_len..][..value_len];
            self.step(token * self.heads + head, &mut state, result, &mut scratch);
            if let Some(snapshot) = snapshots.get_mut(later_tokens) {
                snapshot.copy_from_slice(&state);
            }
        }
        Ok(())
    }

    fn step(&self, row: usize, state: &mut [f32], result: &mut [f32], mut scratch: &mut [f32]) {
        let [value_len, key_len] = self.start.shape.last_axes();
        let lens = [key_len, key_len, key_len, key_len, value_len, value_len];
        let [query, key, decay, other, value, feedback] =
            lens.map(|len| scratch.split_off_mut(..len).unwrap_or_default());
        self.query.read_row(row, query);
        self.keys.read_row(row, key);
        self.decay.read_row(row, decay);
        self.values.read_row(row, value);
        if let Some([feedback_query, feedback_key]) = &self.feedback {
            feedback_query.read_row(row, other);
            self.read(state, other, feedback);
            feedback_key.read_row(row, other);
        }

        if self.reads_first {
            self.read(state, query, result);
        }
        for (state, (&value, &feedback)) in
            state.chunks_mut(key_len).zip(value.iter().zip(&*feedback))
        {
            for (((x, decay), key), other) in state.iter_mut().zip(&*decay).zip(&*key).zip(&*other)
            {
                *x = *x * decay + feedback * other + value * key;
            }
        }
        if !self.reads_first {
            self.read(state, query, result);
        }
    }

    fn read(&self, state: &[f32], query: &[f32], out: &mut [f32]) {
        let (dtype, rows, row_len) = (DType::F32, out.len(), query.len());
        if self.is_exact {
            let dots = state.chunks(row_len).map(|row| exact_dot(row, query) as f32);
            return out.iter_mut().zip(dots).for_each(|(out, dot)| *out = dot);
        }
        let (bytes, stride) = (bytemuck::cast_slice(state), dtype.bytes(row_len));
        let panel = Panel { dtype, bytes, stride, rows, row_len };
        fast::multiply(panel, &mut [Product { input: query, out }]);
    }
}
