//! Operators whose results have sizes that depend on the data. The host computes them.

use std::cmp::Ordering;

use super::{Op, Run, row};
use crate::onnx::array::{Array, Type};
use crate::onnx::call::axis;
use crate::onnx::ensure;
use crate::onnx::node::Node;
use crate::{Error, Result};

pub(super) const OPS: &[Op] = &[
    row("NonZero", 1, "", Run::Host(non_zero)),
    row("Compress", 2, "axis:int", Run::Host(compress)),
    row("Unique", 1, "axis:int sorted=1", Run::Host(unique)),
    row("NonMaxSuppression", 5, "center_point_box=0", Run::Host(suppress)),
];

fn input(inputs: &[Option<Array>], at: usize) -> Result<&Array> {
    let array = inputs.get(at).and_then(Option::as_ref);
    array.ok_or_else(|| Error::Invalid(format!("input {} is missing", at + 1)))
}

/// The row-major positions of the elements that are not 0.
fn hits(x: &Array) -> Vec<usize> {
    x.floats().iter().enumerate().filter(|(_, x)| **x != 0.0).map(|(at, _)| at).collect()
}

fn non_zero(_: &Node, inputs: &[Option<Array>]) -> Result<Vec<Array>> {
    let x = input(inputs, 0)?;
    let (hits, shape) = (hits(x), if x.shape.is_empty() { &[1] } else { &x.shape[..] });
    let coordinates = (0..shape.len()).flat_map(|axis| {
        let stride: usize = shape[axis + 1..].iter().product();
        hits.iter().map(move |at| at / stride % shape[axis])
    });
    Ok(vec![Array::list(coordinates).reshaped([shape.len(), hits.len()])])
}

/// The first input and the node's axis, or without one that input flattened.
fn along_axis(node: &Node, inputs: &[Option<Array>]) -> Result<(Array, usize)> {
    let x = input(inputs, 0)?;
    match node.int("axis") {
        Ok(given) => Ok((x.clone(), axis(given, x.shape.len())?)),
        Err(_) => Ok((x.reshaped([x.len()]), 0)),
    }
}

fn take(x: &Array, axis: usize, ids: &[usize]) -> Array {
    let size = x.dtype.bytes(x.shape[axis + 1..].iter().product());
    let blocks = x.bytes.chunks((size * x.shape[axis]).max(1));
    let bytes = blocks.flat_map(|block| ids.iter().flat_map(move |id| &block[id * size..][..size]));
    let shape = [&x.shape[..axis], &[ids.len()], &x.shape[axis + 1..]].concat();
    Array::new(x.kind, x.dtype, shape, Vec::from_iter(bytes.copied()))
}

fn compress(node: &Node, inputs: &[Option<Array>]) -> Result<Vec<Array>> {
    let ((x, axis), ids) = (along_axis(node, inputs)?, hits(input(inputs, 1)?));
    ensure!(
        ids.last().is_none_or(|&id| id < x.shape[axis]),
        "its condition is longer than its axis"
    );
    Ok(vec![take(&x, axis, &ids)])
}

fn unique(node: &Node, inputs: &[Option<Array>]) -> Result<Vec<Array>> {
    let (x, axis) = along_axis(node, inputs)?;
    let (len, inner) = (x.shape[axis], x.shape[axis + 1..].iter().product::<usize>());
    ensure!(len <= x.len(), "its input is empty along another axis");
    // Integers that order as the elements do. Adding 0 makes -0 equal to 0.
    let ordered = |x: f64| (x + 0.0).to_bits().cast_signed();
    let keys = match x.kind.is_float() {
        true => x
            .floats()
            .into_iter()
            .map(ordered)
            .map(|it| if it < 0 { it ^ i64::MAX } else { it })
            .collect(),
        false => x.ints(),
    };
    let entry =
        |at: usize| keys.chunks(len * inner).flat_map(move |block| &block[at * inner..][..inner]);
    let compare = |a: &usize, b: &usize| entry(*a).cmp(entry(*b));

    let mut order = Vec::from_iter(0..len);
    order.sort_by(compare);
    let mut groups = Vec::from_iter(order.chunk_by(|a, b| compare(a, b) == Ordering::Equal));
    if !node.flag("sorted")? {
        groups.sort_by_key(|group| group[0]);
    }
    let mut inverse = vec![0; len];
    for (number, group) in groups.iter().enumerate() {
        group.iter().for_each(|&at| inverse[at] = number);
    }
    let firsts = Vec::from_iter(groups.iter().map(|group| group[0]));
    let counts = Array::list(groups.iter().map(|group| group.len()));
    Ok(vec![take(&x, axis, &firsts), Array::list(firsts), Array::list(inverse), counts])
}

fn suppress(node: &Node, inputs: &[Option<Array>]) -> Result<Vec<Array>> {
    let (boxes, scores) = (input(inputs, 0)?, input(inputs, 1)?);
    let (&[batches, count, 4], &[_, classes, _]) = (&boxes.shape[..], &scores.shape[..]) else {
        return Err(Error::Invalid(format!(
            "its boxes are {}, and its scores {}",
            boxes.shape, scores.shape
        )));
    };
    ensure!(scores.shape[..] == [batches, classes, count], "its scores do not suit its boxes");
    let option = |at: usize| input(inputs, at).ok().and_then(|it| it.floats().first().copied());
    let (most, overlap) = (option(2).unwrap_or(0.0), option(3).unwrap_or(0.0) as f32);

    // Each box as its range on both axes.
    let is_centered = node.flag("center_point_box")?;
    let ranges = |corners: &[f64; 4]| {
        [0, 1].map(|axis| match (corners[axis] as f32, corners[axis + 2] as f32) {
            (center, size) if is_centered => [center - size / 2.0, center + size / 2.0],
            (a, b) => [a.min(b), a.max(b)],
        })
    };
    let boxes = Vec::from_iter(boxes.floats().as_chunks().0.iter().map(ranges));
    let area = |ranges: [[f32; 2]; 2]| {
        ranges.map(|[low, high]| (high - low).max(0.0)).iter().product::<f32>()
    };
    let overlaps = |a: [[f32; 2]; 2], b: [[f32; 2]; 2]| {
        let shared =
            area([0, 1].map(|axis| [a[axis][0].max(b[axis][0]), a[axis][1].min(b[axis][1])]));
        shared > 0.0 && shared / (area(a) + area(b) - shared) > overlap
    };

    let mut chosen = Vec::new();
    for (row, scores) in scores.floats().chunks(count.max(1)).enumerate() {
        let (batch, class) = (row / classes, row % classes);
        let mut order =
            Vec::from_iter((0..count).filter(|&at| option(4).is_none_or(|low| scores[at] > low)));
        order.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
        let (own, mut kept) = (&boxes[batch * count..], Vec::<usize>::new());
        for at in order {
            if (kept.len() as f64) < most
                && !kept.iter().any(|&other| overlaps(own[at], own[other]))
            {
                kept.push(at);
            }
        }
        chosen.extend(kept.into_iter().flat_map(|at| [batch, class, at].map(|it| it as i64)));
    }
    Ok(vec![Array::from_ints(Type::I64, [chosen.len() / 3, 3], &chosen)])
}
