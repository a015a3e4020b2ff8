//! Losses of classifiers.

use super::index::from_front;
use super::reduce::log_softmax;
use super::{Op, op};
use crate::onnx::call::{Call, Outputs};
use crate::onnx::refuse;
use crate::{DType, Tensor};

const LOSS: &str = "ignore_index:int reduction=mean";

pub(super) const OPS: &[Op] = &[
    op("NegativeLogLikelihoodLoss", 3, LOSS, |c| likelihood(c, c.floats(0)?)),
    op("SoftmaxCrossEntropyLoss", 3, LOSS, |c| {
        let logs = log_softmax(c.floats(0)?, 1);
        Ok([likelihood(c, logs)?, c.one(logs)?].concat())
    }),
];

/// The classes are along axis 1.
fn likelihood<'g>(c: &Call<'_, 'g>, logs: Tensor<'g>) -> Outputs<'g> {
    let labels = c.input(1)?;
    let counts = match c.int("ignore_index") {
        Ok(ignored) => !labels.equals(c.g.constant(&[ignored], [])),
        Err(_) => labels.equals(labels),
    };
    let ids = counts.select(from_front(labels, logs.extent(1)), -1);
    let weights = c.optional(2)?.map_or(counts.cast(DType::F32), |weights| weights.get_rows(ids));
    let losses = -logs.gather(1, ids.unsqueeze(1)).squeeze(1) * weights;
    let total = |x: Tensor<'g>| x.flatten(0, -1).sum(0).squeeze(0);
    c.one(match c.text("reduction")? {
        "none" => losses,
        "sum" => total(losses),
        "mean" => total(losses) / total(weights),
        other => refuse!("the reduction {other:?}"),
    })
}
