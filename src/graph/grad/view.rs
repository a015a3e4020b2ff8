//! The adjoint of a view: from the gradients of operands to that of the value which they view.
//!
//! Broadcast axes are summed and permutations undone. What is left either covers the value, or is
//! a band of it that is joined with other bands, or is looked up by each element of the value.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use crate::dtype::Shape;
use crate::graph::ir::Operand;
use crate::graph::layout::{Layout, Run};
use crate::graph::{Checked, Graph, Tensor, require};

/// The gradient of one view of a value.
pub(crate) struct Share<'g> {
    layout: Layout,
    gradient: Tensor<'g>,
}

pub(crate) fn zeros<'g>(graph: &'g Graph, shape: &Shape) -> Tensor<'g> {
    graph.constant(&[0.0_f32], []).broadcast_to(shape)
}

/// The part of a value's gradient that a view of the value shows.
pub(crate) fn seen_through<'g>(gradient: Tensor<'g>, layout: &Layout) -> Tensor<'g> {
    if layout.is_contiguous() && layout.shape.elements() == gradient.shape().elements() {
        return gradient.reshape(&layout.shape);
    }
    gradient.as_strided(&layout.shape, &layout.strides[..], layout.offset)
}

/// The gradient of a value of this shape.
pub(crate) fn total<'g>(
    graph: &'g Graph,
    shares: Vec<Share<'g>>,
    shape: &Shape,
) -> Checked<Tensor<'g>> {
    let count = shape.elements();
    if count == 0 {
        return Ok(zeros(graph, shape));
    }
    let mut terms = Vec::new();
    let mut bands: BTreeMap<usize, Vec<Band<'g>>> = BTreeMap::new();
    for share in shares {
        let share = share.in_memory_order()?;
        match share.band(count) {
            Some((pitch, band)) if band.len == pitch => terms.push(band.gradient),
            Some((pitch, band)) => bands.entry(pitch).or_default().push(band),
            None => terms.push(share.looked_up(count)?),
        }
    }
    for (pitch, bands) in bands {
        terms.extend(joined(graph, bands, count / pitch, pitch));
    }
    let sum = terms.into_iter().map(|term| term.reshape(shape)).reduce(|sum, term| sum + term);
    Ok(sum.unwrap_or_else(|| zeros(graph, shape)))
}

/// The same columns of every row, where the value is seen as a matrix: a slice along one axis.
struct Band<'g> {
    start: usize,
    len: usize,
    gradient: Tensor<'g>,
}

/// Puts bands side by side with zeros between them, so that the slices into which a tensor was cut
/// cost one pass over it together. Only bands that overlap need more than one result.
fn joined<'g>(
    graph: &'g Graph,
    mut bands: Vec<Band<'g>>,
    rows: usize,
    pitch: usize,
) -> Vec<Tensor<'g>> {
    let gap = |len: usize| (len > 0).then(|| zeros(graph, &[rows, len].into()));
    bands.sort_by_key(|band| (band.start, band.len));
    let mut layers: Vec<(usize, Vec<Tensor<'g>>)> = Vec::new();
    for equal in bands.chunk_by(|a, b| (a.start, a.len) == (b.start, b.len)) {
        let Band { start, len, .. } = equal[0];
        let (end, parts) = match layers.iter().position(|(end, _)| *end <= start) {
            Some(layer) => &mut layers[layer],
            None => layers.push_mut((0, Vec::new())),
        };
        parts.extend(gap(start - *end));
        parts.extend(equal.iter().map(|it| it.gradient.reshape([rows, len])).reduce(|a, b| a + b));
        *end = start + len;
    }
    let join = |(end, mut parts): (usize, Vec<Tensor<'g>>)| {
        parts.extend(gap(pitch - end));
        graph.concat(&parts, 1)
    };
    layers.into_iter().map(join).collect()
}

impl<'g> Share<'g> {
    pub fn new(operand: &Operand, gradient: Tensor<'g>) -> Self {
        Self { layout: operand.layout.clone(), gradient }
    }

    /// The same share with its broadcast axes summed, and the others by descending stride.
    fn in_memory_order(self) -> Checked<Self> {
        let Self { layout, mut gradient } = self;
        let mut order: Vec<usize> = (0..layout.shape.len()).collect();
        order.sort_by_key(|&axis| (Reverse(layout.strides[axis]), layout.shape[axis]));
        let kept = layout.permute(&order);
        let kept = Layout::from_axes(kept.axes().filter(|&(_, stride)| stride > 0), kept.offset);
        gradient = gradient.permute(&order);

        // Axes that are neighbours in the gradient's memory are summed as one.
        let (outer, within) = (kept.shape.len(), gradient.operand()?.layout);
        let repeats = Layout::from_axes(within.axes().skip(outer), 0).runs();
        let extents = kept.shape.iter().copied().chain(repeats.iter().map(|run| run.extent));
        gradient = gradient.reshape(extents.collect::<Shape>());
        for axis in (outer..outer + repeats.len()).rev() {
            gradient = gradient.sum(axis as isize);
        }
        Ok(Self { gradient: gradient.reshape(&kept.shape), layout: kept })
    }

    /// The length of the rows of a value of `count` elements, of which this share is a band.
    fn band(&self, count: usize) -> Option<(usize, Band<'g>)> {
        let (start, gradient) = (self.layout.offset, self.gradient);
        let covers = |rows: Run| rows.extent * rows.stride == count;
        let (pitch, len) = match self.layout.runs()[..] {
            [] => (count, 1),
            [Run { extent, stride: 1 }] => (count, extent),
            [rows] if covers(rows) => (rows.stride, 1),
            [rows, Run { extent, stride: 1 }] if covers(rows) => (rows.stride, extent),
            _ => return None,
        };
        Some((pitch, Band { start, len, gradient }))
    }

    /// The adjoint of any layout. Each element of the value works out where the view shows it,
    /// which is in several places if windows overlap, and sums what it finds there.
    fn looked_up(&self, count: usize) -> Checked<Tensor<'g>> {
        let graph = self.gradient.graph();
        let (mut runs, mut offset) = (self.layout.runs().to_vec(), self.layout.offset);

        // Whole outer and inner axes need no ids of their own.
        let (mut outer, mut len, mut inner) = (1, count, 1);
        if runs[0].extent * runs[0].stride == count {
            Run { extent: outer, stride: len } = runs.remove(0);
        }
        if let [others @ .., Run { extent, stride: 1 }] = &runs[..] {
            let steps = others.iter().map(|run| run.stride).chain([offset, len]);
            inner = steps.fold(*extent, greatest_common_divisor);
        }
        for run in runs.iter_mut().rev().skip(1) {
            run.stride /= inner;
        }
        if let Some(last) = runs.last_mut() {
            last.extent /= inner;
        }
        (offset, len) = (offset / inner, len / inner);

        let places: usize = runs.iter().map(|run| run.extent).product();
        require!(
            places.max(len) < 1 << 30,
            "the gradient of a view of {count} elements is too large"
        );
        let gradient = self.gradient.reshape([outer, places, inner]);
        let tries = tries(&runs);
        let all_tries = tries.iter().product::<usize>();
        if all_tries.saturating_mul(len) > 16 * (places + len) {
            // Nearly every try would miss, so the few hits are better sorted.
            let start = graph.constant(&[offset as i32], []);
            let ids = runs.iter().fold(start, |ids, run| {
                ids.reshape([ids.shape().elements(), 1])
                    + graph.arange(run.extent) * run.stride as i32
            });
            let ids = ids.reshape([1, places]).broadcast_to([outer, places]);
            return gradient.batched_index_add(ids, len);
        }

        let grid = [all_tries, len];
        let mut attempt = graph.arange(all_tries).unsqueeze(1).broadcast_to(grid);
        let mut rest = graph.arange(len).broadcast_to(grid) - offset as i32;
        let [mut place, mut misses] = [graph.arange(1).broadcast_to(grid); 2];
        for (&Run { extent, stride }, &tries) in runs.iter().zip(&tries) {
            let (extent, stride, tries) = (extent as i32, stride as i32, tries as i32);
            let later = attempt.floor_div(tries);
            let back = attempt - later * tries;
            let position = rest.floor_div(stride).minimum(extent - 1) - back;
            misses = misses + position.lt(0);
            (place, rest, attempt) = (place * extent + position, rest - position * stride, later);
        }
        let found = gradient.take(1, (misses + rest.abs()).select(-1, place));
        Ok(if all_tries > 1 { found.sum(1) } else { found })
    }
}

/// For each axis, at how many of its positions the axes after it can reach one and the same element.
fn tries(runs: &[Run]) -> Vec<usize> {
    let reach = |runs: &[Run]| runs.iter().map(|run| (run.extent - 1) * run.stride).sum::<usize>();
    let along =
        |(axis, run): (usize, &Run)| run.extent.min(reach(&runs[axis + 1..]) / run.stride + 1);
    runs.iter().enumerate().map(along).collect()
}

fn greatest_common_divisor(a: usize, b: usize) -> usize {
    if b == 0 { a } else { greatest_common_divisor(b, a % b) }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::runtime::{Device, DeviceId};

    /// Extents with their strides, and an offset.
    fn views() -> impl Strategy<Value = (Vec<(usize, usize)>, usize)> {
        let stride = prop_oneof![0..4usize, 0..13usize, Just(6), Just(12), Just(24), Just(500)];
        (prop::collection::vec((1..5usize, stride), 0..5), prop_oneof![Just(0), 0..7usize])
    }

    proptest! {
        #[test]
        fn the_adjoint_of_any_views_adds_each_gradient_to_its_element(
            views in prop::collection::vec(views(), 1..4),
            multiple in prop_oneof![Just(1usize), Just(12), Just(24)],
        ) {
            let layouts: Vec<_> =
                views.into_iter().map(|(axes, offset)| Layout::from_axes(axes, offset)).collect();
            let end = layouts.iter().map(|layout| layout.span().end).max().unwrap();
            let mut expected = vec![0.0_f32; end.next_multiple_of(multiple)];

            let graph = Graph::new();
            let mut shares = Vec::new();
            for layout in layouts {
                let values: Vec<f32> = (1..=layout.shape.elements()).map(|i| i as f32).collect();
                values.iter().enumerate().for_each(|(i, value)| expected[layout.locate(i)] += value);
                shares.push(Share { gradient: graph.constant(&values, &layout.shape), layout });
            }
            graph.output("total", total(&graph, shares, &[expected.len()].into()).unwrap());
            let cpu = Device::open(DeviceId::Cpu).unwrap();
            let mut program = cpu.compile(&graph, &Default::default()).unwrap();
            program.compute().unwrap();
            prop_assert_eq!(program.get::<f32>("total").unwrap(), expected);
        }
    }
}
