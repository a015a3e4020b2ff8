//! Matrix products.

use super::{ANY, Op, op};
use crate::onnx::call::{Call, Outputs};
use crate::onnx::ensure;
use crate::{DType, Result, Tensor};

pub(super) const OPS: &[Op] = &[
    op("MatMul", 2, "", |c| c.one(product(c, c.input(0)?, 1, false)?)).refuses("integers"),
    op("Gemm", 3, "alpha=1.0 beta=1.0 transA=0 transB=0", gemm).refuses("integers"),
    op("GroupedMatMul", 4, "transB=0", |c| {
        let ids = c.input(2)?;
        let y = c.floats(0)?.unsqueeze(1).expert_linear(rows_of(c, 1, c.flag("transB")?)?, ids);
        c.one(c.optional(3)?.map_or(y, |bias| y + bias.get_rows(ids)))
    }),
    op("Einsum", ANY, "equation:text", einsum).refuses("integers"),
];

/// A right operand `(..., K, N)` as `(..., N, K)`, which it already is if `is_transposed`.
pub(super) fn rows_of<'g>(
    c: &Call<'_, 'g>,
    input: usize,
    is_transposed: bool,
) -> Result<Tensor<'g>> {
    c.require_floats(input)?;
    match c.shape(input)?.len() {
        1 => Ok(c.input(input)?.unsqueeze(0)),
        _ if is_transposed => c.input(input),
        _ => c.builder.packed("transposed", &[c.value(input)?], |it| it[0].transpose(-1, -2)),
    }
}

/// NumPy's `x @ input`, in which a vector counts as a matrix of one row or column.
pub(super) fn product<'g>(
    c: &Call<'_, 'g>,
    x: Tensor<'g>,
    input: usize,
    is_transposed: bool,
) -> Result<Tensor<'g>> {
    Ok(times_rows(x, rows_of(c, input, is_transposed)?, c.shape(input)?.len() == 1))
}

/// Likewise for a right operand that [`rows_of`] gave.
pub(super) fn times_rows<'g>(x: Tensor<'g>, rows: Tensor<'g>, was_vector: bool) -> Tensor<'g> {
    let y = match x.shape().len() {
        1 => x.unsqueeze(0).linear(rows).squeeze(-2),
        _ => x.linear(rows),
    };
    if was_vector { y.squeeze(-1) } else { y }
}

pub(super) fn scaled(x: Tensor<'_>, factor: f32) -> Tensor<'_> {
    if factor == 1.0 { x } else { x * factor }
}

fn gemm<'g>(c: &Call<'_, 'g>) -> Outputs<'g> {
    let (x, beta) = (c.input(0)?, c.float("beta")?);
    let x = if c.flag("transA")? && c.shape(0)?.len() > 1 { x.transpose(-1, -2) } else { x };
    let y = scaled(product(c, x, 1, c.flag("transB")?)?, c.float("alpha")?);
    c.one(c.optional(2)?.filter(|_| beta != 0.0).map_or(y, |bias| y + scaled(bias, beta)))
}

/// A tensor with a label for each axis. The axes of an ellipsis are labelled 0, 1, ... from its end.
struct Labelled<'g> {
    tensor: Tensor<'g>,
    labels: Vec<u8>,
}

impl<'g> Labelled<'g> {
    /// Takes the diagonal of axes that share a label.
    fn new(tensor: Tensor<'g>, shape: &[usize], written: &[u8]) -> Result<Self> {
        let mut axes: Vec<(u8, usize, usize)> = Vec::new();
        for (at, &label) in written.iter().enumerate() {
            let stride: usize = shape[at + 1..].iter().product();
            match axes.iter_mut().find(|axis| axis.0 == label) {
                Some(axis) => {
                    ensure!(axis.1 == shape[at], "the axes of a diagonal differ in extent");
                    axis.2 += stride;
                }
                None => axes.push((label, shape[at], stride)),
            }
        }
        let (labels, (extents, strides)): (Vec<_>, (Vec<_>, Vec<_>)) =
            axes.into_iter().map(|(label, extent, stride)| (label, (extent, stride))).unzip();
        let is_plain = labels.len() == written.len();
        Ok(Self {
            tensor: if is_plain { tensor } else { tensor.as_strided(extents, strides, 0) },
            labels,
        })
    }

    fn position(&self, label: u8) -> Option<usize> {
        self.labels.iter().position(|&own| own == label)
    }

    fn extent(&self, label: u8) -> usize {
        self.position(label).map_or(1, |at| self.tensor.extent(at as isize))
    }

    /// Sums over the labels that are not needed.
    fn keeping(mut self, is_needed: impl Fn(u8) -> bool) -> Self {
        while let Some(at) = self.labels.iter().position(|&label| !is_needed(label)) {
            self.tensor = self.tensor.sum(at as isize).squeeze(at as isize);
            self.labels.remove(at);
        }
        self
    }

    /// With one axis for each group of its labels, which have the given extents.
    fn grouped(&self, groups: [&[u8]; 3], extent: impl Fn(u8) -> usize) -> Tensor<'g> {
        let labels = groups.concat();
        let order = Vec::from_iter(labels.iter().filter_map(|&label| self.position(label)));
        let whole = self
            .tensor
            .permute(order)
            .broadcast_to(Vec::from_iter(labels.into_iter().map(&extent)));
        let size =
            |group: &[u8]| crate::Shape::from_iter(group.iter().map(|&it| extent(it))).elements();
        whole.reshape(groups.map(size))
    }

    fn times(self, other: Self, needed: &[u8]) -> Self {
        let a = self.keeping(|label| needed.contains(&label) || other.labels.contains(&label));
        let b = other.keeping(|label| needed.contains(&label) || a.labels.contains(&label));
        let (shared, left): (Vec<u8>, Vec<u8>) =
            a.labels.iter().partition(|it| b.labels.contains(it));
        let (batch, summed): (Vec<u8>, Vec<u8>) = shared.iter().partition(|it| needed.contains(it));
        let right = Vec::from_iter(b.labels.iter().copied().filter(|it| !shared.contains(it)));
        let extent = |label| if a.extent(label) == 1 { b.extent(label) } else { a.extent(label) };
        let y = a
            .grouped([&batch, &left, &summed], extent)
            .linear(b.grouped([&batch, &right, &summed], extent));
        let labels = [batch, left, right].concat();
        Self { tensor: y.reshape(Vec::from_iter(labels.iter().map(|&it| extent(it)))), labels }
    }
}

/// The labels of a term. An ellipsis stands for `hidden(number of letters)` axes.
fn labels(term: &str, hidden: impl Fn(usize) -> usize) -> Result<Vec<u8>> {
    let (head, tail) =
        term.split_once("...").map_or((term, None), |(head, tail)| (head, Some(tail)));
    let mut letters = head.bytes().chain(tail.unwrap_or_default().bytes());
    let count = if tail.is_some() { hidden(letters.clone().count()) } else { 0 };
    ensure!(letters.all(|letter| letter.is_ascii_alphabetic()), "{term:?} is not a term");
    Ok(head.bytes().chain((0..count as u8).rev()).chain(tail.unwrap_or_default().bytes()).collect())
}

fn einsum<'g>(c: &Call<'_, 'g>) -> Outputs<'g> {
    let equation = c.text("equation")?.replace(' ', "");
    let (left, right) = equation.split_once("->").map_or((&*equation, None), |(a, b)| (a, Some(b)));
    ensure!(
        left.split(',').count() == c.values.len(),
        "{equation:?} is for another number of inputs"
    );
    let (mut operands, mut written) = (Vec::new(), Vec::new());
    for (at, term) in left.split(',').enumerate() {
        let shape = c.shape(at)?;
        let labels = labels(term, |letters| shape.len().saturating_sub(letters))?;
        ensure!(labels.len() == shape.len(), "{term:?} does not suit {}", c.value(at)?.shape);
        c.require_floats(at)?;
        operands.push(Labelled::new(c.input(at)?, shape, &labels)?);
        written.extend(labels);
    }
    let hidden = written.iter().filter(|it| !it.is_ascii_alphabetic()).max().map_or(0, |it| it + 1);
    let occurs_once = |letter: &u8| written.iter().filter(|&it| it == letter).count() == 1;
    let result = match right {
        Some(term) => labels(term, |_| hidden.into())?,
        None => (0..hidden).rev().chain((b'A'..=b'z').filter(occurs_once)).collect(),
    };

    let mut total = operands.remove(0);
    while !operands.is_empty() {
        let next = operands.remove(0);
        let later = operands.iter().flat_map(|it| &it.labels);
        total = total.times(next, &Vec::from_iter(result.iter().chain(later).copied()));
    }
    let total = total.keeping(|label| result.contains(&label));
    let order = Vec::from_iter(result.iter().filter_map(|&label| total.position(label)));
    ensure!(order.len() == result.len(), "{equation:?} has a result with an unknown axis");
    c.one(total.tensor.permute(order).cast(DType::F32))
}
