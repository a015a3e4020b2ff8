//! Other ways for a golden case to get its inputs.

use std::sync::Arc;

use vkgraph::{Tensor, TensorInfo};

use super::NAN;
use crate::case::Suite;
use crate::golden::Golden;
use crate::scene::Readback;

/// A state tensor that holds `values`, for an op that works in place.
pub fn in_state<'g>(name: &str, values: Tensor<'g>) -> Tensor<'g> {
    let state = values.graph().state(name, values.dtype(), values.shape());
    state.assign(values);
    state
}

/// Adds a family's cases, and to the full set a twin of each golden one. A twin reads the same
/// numbers through views: their axes are stored in reverse order, with NaN between the elements.
pub fn with_strided_twins(suite: &mut Suite, family: fn(&mut Suite)) {
    let first = suite.cases.len();
    family(suite);
    for index in first..suite.cases.len() {
        let original = &suite.cases[index];
        let Some(golden) = original.golden.clone() else { continue };
        let (op, tolerance) = (original.op, original.tolerance.clone());
        let name = format!("{} strided", &original.name[op.len() + 1..]);
        let twin = Arc::new(Golden {
            inputs: golden.inputs.iter().map(scattered).collect(),
            outputs: golden.outputs.clone(),
            gradients: Vec::new(),
            build: Box::new(move |inputs| {
                (golden.build)(&inputs.iter().copied().map(gathered).collect::<Vec<_>>())
            }),
        });
        let source = Arc::clone(&twin);
        let case = suite.case(op, name, move |s| {
            (source.build)(&source.declare_inputs(s)).into_iter().for_each(|y| s.output(y));
        });
        (case.golden, case.tolerance) = (Some(twin), tolerance);
        case.full();
    }
}

fn scattered(Readback { info, values }: &Readback) -> Readback {
    let mut stored = vec![NAN; 2 * values.len()];
    for (index, &value) in values.iter().enumerate() {
        let digit = |(rest, place), extent| (rest / extent, place * extent + rest % extent);
        let (_, place) = info.shape.iter().copied().rev().fold((index, 0), digit);
        stored[2 * place + 1] = value;
    }
    let shape: Vec<usize> = info.shape.iter().rev().copied().chain([2]).collect();
    Readback { info: TensorInfo::new(&info.name, info.dtype, shape), values: stored }
}

fn gathered(stored: Tensor<'_>) -> Tensor<'_> {
    let shape = stored.shape();
    let rank = shape.len() - 1;
    stored.slice(-1, 1..).reshape(&shape[..rank]).permute((0..rank).rev().collect::<Vec<_>>())
}
