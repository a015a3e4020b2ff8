//! What attention and its gradients share: the scores, the operands and the cuts.

use super::cut::{Cut, Cutter, Join};
use super::operands::{Kind, Operands};
use crate::dtype::Shape;
use crate::graph::expr::Real;
use crate::graph::ir::Role;
use crate::graph::{Checked, require};

/// A page's cells are a multiple of this, so that a tile of keys lies in one page.
pub(crate) const PAGE_UNIT: usize = 64;

/// Attention's score is `scale × q·k`, soft-capped, plus the mask times its head's slope.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Scoring {
    pub scale: Real,
    pub soft_cap: Option<Real>,
    pub slopes: Option<Slopes>,
}

/// ALiBi's slopes for `heads` heads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Slopes {
    pub max_bias: Real,
    pub heads: usize,
    /// Which of them is the node's head 0. Only splitting a node moves it.
    pub first_head: usize,
}

impl Scoring {
    /// Takes the queries, keys, values, pages, ranges and mask. Returns the shape of the result.
    pub(super) fn take_operands(self, operands: &mut Operands<'_>) -> Checked<Shape> {
        let query = operands.take(Role::Query, Kind::Floats)?.shape();
        let keys = operands.take(Role::Keys, Kind::Encoded)?.shape();
        let values = operands.take(Role::Values, Kind::Encoded)?.shape();
        let [tokens, heads, depth] = query.last_axes();
        let [mut cells, groups, value_depth] = values.last_axes();
        let batched = |axes: &[usize]| [&query[..query.len().saturating_sub(3)], axes].concat();
        let mut cache_axes = batched(&[cells, groups]);
        let is_paged = operands.peek(Role::Pages).is_some();
        if is_paged {
            cells = paged_cells(keys, operands.take(Role::Pages, Kind::Ints)?.shape())?;
            cache_axes = vec![keys[0], keys[1], groups];
        }
        let fits = query.len() >= 3
            && keys[..] == [&cache_axes[..], &[depth]].concat()
            && values[..] == [&cache_axes[..], &[value_depth]].concat()
            && heads.is_multiple_of(groups);
        require!(fits, "{}", misfit([query, keys, values], is_paged));
        require!(depth > 0, "the queries {query} have no elements to compare");
        self.check(heads)?;
        operands.optional(Role::Ranges, Kind::Ints, &batched(&[tokens, 2]))?;
        operands.optional(Role::Mask, Kind::Floats, &batched(&[tokens, heads, cells]))?;
        Ok(query.with_row_len(value_depth))
    }

    fn check(self, heads: usize) -> Checked<()> {
        require!(self.scale.get().is_finite(), "the scale is {}", self.scale.get());
        if let Some(cap) = self.soft_cap.map(Real::get) {
            require!(cap.is_finite() && cap > 0.0, "the soft cap is {cap}");
        }
        let max_bias = self.slopes.map_or(0.0, |slopes| slopes.max_bias.get());
        // Beyond this the least slope would be 0, and turn a mask's -inf into NaN.
        require!((0.0..=100.0).contains(&max_bias), "max_bias is {max_bias}, outside 0 to 100");
        require!(
            self.slopes == Slopes::new(max_bias, heads),
            "the slopes are not of {heads} heads"
        );
        Ok(())
    }
}

impl Slopes {
    /// There are none where all would be 1.
    pub fn new(max_bias: f32, heads: usize) -> Option<Self> {
        (max_bias != 0.0).then_some(Self { max_bias: Real::new(max_bias), heads, first_head: 0 })
    }

    /// The heads whose slopes halve at an even pace. Those of the others fall between them.
    pub fn steep_heads(self) -> usize {
        1 << self.heads.ilog2()
    }

    pub fn of(self, head: usize) -> f32 {
        let (head, steep) = (self.first_head + head, self.steep_heads());
        let steps = head.checked_sub(steep).map_or(head as f32 + 1.0, |late| late as f32 + 0.5);
        (-self.max_bias.get() * steps / steep as f32).exp2()
    }
}

/// How many keys a table picks from a pool.
pub(crate) fn paged_cells(pool: &Shape, table: &Shape) -> Checked<usize> {
    require!(pool.len() == 4, "with pages, the keys must be a pool (P, L, G, D), not {pool}");
    require!(table.len() == 1, "the pages must have 1 axis, not the shape {table}");
    let (entries, len) = (table[0], pool[1]);
    require!(
        len > 0 && len.is_multiple_of(PAGE_UNIT),
        "a page has {len} cells, which is not a positive multiple of {PAGE_UNIT}"
    );
    let cells = entries.saturating_mul(len);
    require!(cells <= 1 << 30, "{entries} pages of {len} cells are too many for I32 ranges");
    Ok(cells)
}

pub(crate) fn misfit([query, keys, values]: [&Shape; 3], is_paged: bool) -> String {
    let cells = if is_paged { "P, L" } else { "..., S" };
    format!(
        "queries {query}, keys {keys} and values {values} do not fit (..., T, H, D), \
         ({cells}, G, D) and ({cells}, G, Dv) with G dividing H"
    )
}

/// Along batches, queries, heads and keys. `over_queries` and `over_keys` say how halves of those
/// are joined. Output 0 has a row for each query if they lie apart, and otherwise for each key.
pub(super) fn cuts(node: Cutter<'_>, over_queries: Join, over_keys: Join) -> Vec<Cut> {
    use Role::{
        Destination, Keys, Mask, Pages, Query, Ranges, SecondDestination, Sinks, Statistics,
        Upstream, Values,
    };
    let mut of_queries = vec![Query, Mask, Upstream, Statistics, SecondDestination];
    let mut of_keys = vec![Keys, Values];
    let is_by_query = matches!(over_queries, Join::Apart);
    if is_by_query { &mut of_queries } else { &mut of_keys }.push(Destination);
    let along = |roles: &[&[Role]], axis, also: Option<_>| {
        Cut::along(roles.concat().into_iter().map(|role| (role, axis)).chain(also))
    };
    let tokens = node.shape(Query).len() - 3;
    if node.has(Pages) {
        let by_token = (0..=tokens).map(|axis| along(&[&of_queries, &[Ranges]], axis, None));
        let mut by_head = along(&[&of_keys], 2, Some((Sinks, 0)));
        by_head.axes.extend(of_queries.iter().map(|&role| (role, tokens + 1)));
        // Each half of the pool hides the pages that it lacks.
        let by_page = along(&[&of_keys], 0, None).indexed_by(Pages).joined_by(over_keys);
        return by_token.chain([by_head, by_page]).collect();
    }
    let batches = (0..tokens).map(|axis| along(&[&of_queries, &of_keys, &[Ranges]], axis, None));
    let others = [
        along(&[&of_queries, &[Ranges]], tokens, None).joined_by(over_queries),
        along(&[&of_keys, &of_queries], tokens + 1, Some((Sinks, 0))),
        along(&[&of_keys], tokens, Some((Mask, tokens + 2)))
            .indexed_by(Ranges)
            .joined_by(over_keys),
    ];
    batches.chain(others).collect()
}
