//! `softmax(scale * q @ k + masks) @ v`, in the forms that exporters give it.

use super::{MAX_DEPTH, Matcher};
use crate::onnx::value::{Id, held_as};
use crate::{Attention, DType, Shape, Tensor};

/// A score that is replaced by less than this might as well have it added.
const MASKED: f64 = -1e30;

/// The steps from a product to the softmax's input.
struct Scores<'g> {
    product: Id,
    scale: f64,
    /// What is added, each with the shape of the scores at that step.
    masks: Vec<(Tensor<'g>, Shape)>,
}

impl<'g> Matcher<'_, 'g> {
    pub(super) fn attention(&self, weights: Id, values: Id, output: &Shape) -> Option<Tensor<'g>> {
        let Scores { product, mut scale, masks } = self.scores(self.logits(weights)?, 0)?;
        let [query, keys] = self.inputs(product, "MatMul")?.map(|id| {
            let (id, factor) = self.times_scalar(id).unwrap_or((id, 1.0));
            scale *= factor;
            id
        });
        let [scores, weights] = [product, weights].map(|id| &self.value(id).shape);
        let is_matrix = |id: &Id| self.value(*id).shape.len() >= 2;
        let is_plain = [query, keys, values].iter().all(is_matrix) && (1e-9..1e9).contains(&scale);
        if !is_plain || scores.contains(&0) || batch(weights) != batch(output) {
            return None;
        }

        // Reshapes may group the leading axes differently at each step. All take the grouping of
        // the last mask, which then needs no copy.
        let common = batch(masks.last().map_or(scores, |(_, shape)| shape));
        let common = if common.is_empty() { &[1] } else { common };
        let heads_inside = |x: Tensor<'g>, own: &[usize], matrix: &[usize]| {
            x.broadcast_to([own, matrix].concat())
                .reshape([common, matrix].concat())
                .transpose(-2, -3)
        };
        let operand = |id: Id, own: &Shape| {
            let shape = &self.value(id).shape;
            let x = self.tensor(id).filter(|_| !shape.contains(&0))?;
            Some(heads_inside(x, batch(own), &shape[shape.len() - 2..]))
        };
        let matrix = &scores[scores.len() - 2..];
        let masks = masks.iter().map(|(mask, shape)| heads_inside(*mask, batch(shape), matrix));
        let options = Attention::new().scale(scale as f32);
        let options = masks.reduce(|a, b| a + b).map_or(options, |mask| options.mask(mask));
        let keys = operand(keys, scores)?.transpose(-1, -3);
        let mixed = operand(query, scores)?.attention(keys, operand(values, weights)?, options);
        Some(mixed.transpose(-2, -3).reshape(output))
    }

    /// The input of the softmax that gave these weights.
    fn logits(&self, mut id: Id) -> Option<Id> {
        for _ in 0..MAX_DEPTH {
            let (node, inputs) = self.producer(id)?;
            let rank = self.value(id).shape.len() as i64;
            id = match (node.op, &inputs[..]) {
                ("Softmax", &[x]) => {
                    let axis = node.int("axis").unwrap_or(if node.opset < 13 { 1 } else { -1 });
                    return (rank >= 2 && (axis == -1 || axis == rank - 1)).then_some(x);
                }
                ("Reshape", &[x, _]) if self.keeps_matrices(x, id) => x,
                // PyTorch zeroes the rows that see no key, as the fused op does.
                ("Where", &[is_nan, zero, x])
                    if self.unary(is_nan, "IsNaN") == Some(x)
                        && self.value(zero).scalar() == Some(0.0)
                        && self.value(x).shape == self.value(id).shape =>
                {
                    x
                }
                _ => return None,
            };
        }
        None
    }

    fn scores(&self, id: Id, depth: usize) -> Option<Scores<'g>> {
        let (node, inputs) = self.producer(id).filter(|_| depth < MAX_DEPTH / 2)?;
        let shape = &self.value(id).shape;
        let before = |x: Id| (self.value(x).shape == *shape).then(|| self.scores(x, depth + 1))?;
        let masked = |mut scores: Scores<'g>, mask: Tensor<'g>| {
            scores.masks.push((held_as(mask, DType::F32), shape.clone()));
            scores
        };
        let filler = |id: Id| self.value(id).scalar().filter(|&x| x < MASKED).map(|x| x as f32);
        match (node.op, &inputs[..]) {
            ("MatMul", _) => Some(Scores { product: id, scale: 1.0, masks: Vec::new() }),
            ("Reshape", &[x, _]) if self.keeps_matrices(x, id) => self.scores(x, depth + 1),
            ("Add", _) => (self.orders(id, "Add"))
                .find_map(|[x, mask]| Some(masked(before(x)?, self.tensor(mask)?))),
            ("Where", &[hides, low, x]) if let Some(low) = filler(low) => {
                Some(masked(before(x)?, self.tensor(hides)?.select(low, 0.0)))
            }
            ("Where", &[shows, x, low]) if let Some(low) = filler(low) => {
                Some(masked(before(x)?, self.tensor(shows)?.select(0.0, low)))
            }
            _ => {
                let (x, factor) = self.times_scalar(id)?;
                let scores = before(x).filter(|scores| scores.masks.is_empty())?;
                Some(Scores { scale: scores.scale * factor, ..scores })
            }
        }
    }

    /// Whether a reshape changes the leading axes alone.
    fn keeps_matrices(&self, from: Id, to: Id) -> bool {
        let matrix = |id: Id| self.value(id).shape.last_chunk::<2>();
        matrix(from).is_some() && matrix(from) == matrix(to)
    }
}

fn batch(shape: &[usize]) -> &[usize] {
    &shape[..shape.len().saturating_sub(2)]
}
