//! The gradients of reading by index, and of writing state.

use super::Backward;
use super::view::{self, Share};
use crate::dtype::Shape;
use crate::graph::Checked;
use crate::graph::ir::Role;
use crate::graph::layout::Layout;

pub(super) fn gather(step: &mut Backward<'_, '_>) -> Checked<()> {
    let rows = step.node[Role::X].shape()[1];
    step.give(Role::X, |step| step.dy().batched_index_add(step.input(Role::Ids), rows))
}

pub(super) fn segment_sum(step: &mut Backward<'_, '_>) -> Checked<()> {
    step.give(Role::X, |step| {
        let unsorted = step.distinct_input(Role::Order).argsort();
        let ids = step.input(Role::Ids);
        Ok(step.dy().batched_get_rows(ids.take_along_rows(unsorted.broadcast_to(ids.shape()))))
    })
}

/// What was written gets the gradient of its place, and the previous version all the rest.
pub(super) fn write(step: &mut Backward<'_, '_>) -> Checked<()> {
    let (node, graph, dy) = (step.node, step.graph(), step.dy());
    let place = &node[Role::Destination];
    let rows = node.has(Role::Rows).then(|| step.input(Role::Rows));
    step.give(Role::Arg(0), |_| {
        let at_place = view::seen_through(dy, &place.layout);
        Ok(rows.map_or(at_place, |rows| at_place.get_rows(rows)))
    })?;

    if step.wants(Role::Destination) {
        let one = graph.constant(&[1.0_f32], []);
        let is_written = rows.map_or(one, |rows| {
            let entries = place.shape()[0];
            let along_first = (0..place.shape().len()).map(|i| if i == 0 { entries } else { 1 });
            let counts = one.broadcast_to(rows.shape()).index_add(rows, entries);
            counts.reshape(along_first.collect::<Shape>())
        });
        let shape = step.forward.shape(place.value);
        let marks = vec![Share::new(place, is_written.broadcast_to(place.shape()))];
        let rest = view::total(graph, marks, shape)?.select(0.0, dy);
        step.add_share(&place.with_layout(Layout::contiguous(shape)), rest);
    }
    Ok(())
}
