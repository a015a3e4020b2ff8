//! Attention: head sizes, groups, cache types, and every way of hiding keys.

use std::fmt;

use vkgraph::DType::{self, BF16, F16, F32, Q4_0, Q8_0};
use vkgraph::{Attention, Tensor};

use super::{CACHE_TYPES, INF, NAN};
use crate::case::{Case, Suite};
use crate::data::Fill;
use crate::scene::Scene;

/// Which keys each query sees.
#[derive(Clone, Copy, Debug)]
pub enum Sight {
    All,
    /// The queries are the last of this many live cells. The rest hold NaN and infinities.
    Causal(usize),
    /// Causal over all cells, and no further back than this.
    Window(usize),
    /// Three sequences, end to end.
    Packed,
    /// Ranges that are empty, reversed or beyond the cache.
    Stray,
    /// A mask hides the first half of the keys, which hold NaN, and all of them from query 1.
    Masked,
    /// A finite mask that differs between heads, and causal ranges.
    Biased,
}

#[derive(Clone, Copy)]
pub struct Problem {
    pub queries: usize,
    pub cells: usize,
    pub groups: usize,
    pub group_size: usize,
    /// Of keys and of values.
    pub depths: [usize; 2],
    pub types: [DType; 2],
    pub sight: Sight,
    pub sinks: bool,
    pub soft_cap: bool,
}

pub const BASE: Problem = Problem {
    queries: 1,
    cells: 256,
    groups: 2,
    group_size: 4,
    depths: [64; 2],
    types: [F16; 2],
    sight: Sight::All,
    sinks: false,
    soft_cap: false,
};

impl Problem {
    pub fn case(self, suite: &mut Suite) -> &mut Case {
        let op = if matches!(self.sight, Sight::Packed) {
            "flash_attn_varlen"
        } else {
            "flash_attn_ext"
        };
        let case = suite.case(op, self, move |s| s.output(self.build(s)));
        case.factors(self.types[0]).factors(self.types[1])
    }

    fn build(self, s: &Scene) -> Tensor<'_> {
        let Self { queries, cells, groups, sight, .. } = self;
        let heads = groups * self.group_size;
        let [keys, values] = [0, 1].map(|i| {
            let cell_len = groups * self.depths[i];
            let dead = match sight {
                Sight::Causal(live) => live * cell_len..cells * cell_len,
                Sight::Masked => 0..cells / 2 * cell_len,
                _ => 0..0,
            };
            let fill = match dead.is_empty() {
                true => Fill::Typical,
                false => Fill::each(move |at, rng| match dead.contains(&at) {
                    true => [NAN, INF, -INF][at / cell_len % 3],
                    false => rng.bell(),
                }),
            };
            s.weight_of(self.types[i], [cells, groups, self.depths[i]], fill)
        });

        let mut options = Attention::new();
        if !matches!(sight, Sight::All | Sight::Masked) {
            let bound = move |at: usize, _: &mut _| self.range(at / 2)[at % 2];
            options = options.ranges(s.ints([queries, 2], Fill::each(bound)));
        }
        if let Sight::Masked = sight {
            let hidden = move |at| at % cells < cells / 2 || at / cells == 1 || at % 7 == 0;
            options =
                options.mask(s.input(F16, [queries, 1, cells], Fill::bell(0.5).with(-INF, hidden)));
        }
        if let Sight::Biased = sight {
            options = options.mask(s.input(F32, [queries, heads, cells], Fill::bell(0.5)));
        }
        if self.sinks {
            options = options.sinks(s.weight_of(F32, [heads], Fill::uniform(-2.0..6.0)));
        }
        if self.soft_cap {
            options = options.soft_cap(1.5).scale(0.8 / (self.depths[0] as f32).sqrt());
        }
        s.floats([queries, heads, self.depths[0]]).attention(keys, values, options)
    }

    fn range(self, query: usize) -> [f64; 2] {
        let cells = self.cells as f64;
        let causal_end = |live: usize| (live + query + 1) as f64 - self.queries as f64;
        match self.sight {
            Sight::Causal(live) => [0.0, causal_end(live)],
            Sight::Window(len) => [causal_end(self.cells) - len as f64, causal_end(self.cells)],
            Sight::Packed => {
                let sequence = 3 * query / self.queries;
                [sequence, sequence + 1].map(|bound| (bound * self.cells / 3) as f64)
            }
            Sight::Stray => {
                let (least, most) = (i32::MIN.into(), i32::MAX.into());
                [
                    [-5.0, 9.0],
                    [7.0, 7.0],
                    [30.0, 2.0],
                    [least, most],
                    [cells - 1.0, cells + 70.0],
                    [cells, most],
                ][query % 6]
            }
            Sight::All | Sight::Masked | Sight::Biased => [0.0, causal_end(self.cells)],
        }
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { queries, cells, groups, group_size, depths, types, sight, .. } = self;
        write!(f, "{}/{} d={}/{} ", types[0], types[1], depths[0], depths[1])?;
        write!(f, "heads={groups}x{group_size} queries={queries} cells={cells} {sight:?}")?;
        f.write_str(if self.sinks { " sinks" } else { "" })?;
        f.write_str(if self.soft_cap { " capped" } else { "" })
    }
}

pub fn add(suite: &mut Suite) {
    let counts = [1, 40, 2, 200, 7];
    let depths = [[64, 64], [128, 128], [32, 32], [80, 80], [256, 256], [192, 128], [33, 7]];
    for (i, queries) in counts.into_iter().enumerate() {
        for (j, depths) in depths.into_iter().enumerate() {
            for (k, &dtype) in CACHE_TYPES.iter().enumerate() {
                if depths.iter().any(|depth| depth % dtype.block_len() != 0) {
                    continue;
                }
                let (group_size, groups) = [(4, 2), (1, 3), (3, 1), (8, 1)][(i + j + k) % 4];
                let sight = Sight::Causal(queries + 61);
                let quick =
                    if k == 0 { i == j % 5 || i + j == 1 } else { j == k % 3 && i == k % 2 };
                Problem {
                    queries,
                    cells: 300,
                    groups,
                    group_size,
                    depths,
                    types: [dtype; 2],
                    sight,
                    ..BASE
                }
                .case(suite)
                .quick_if(quick);
            }
        }
        let sights = [
            Sight::All,
            Sight::Window(37),
            Sight::Packed,
            Sight::Stray,
            Sight::Masked,
            Sight::Biased,
        ];
        for (j, sight) in sights.into_iter().enumerate() {
            // Ranges are data, so most of these share a plan.
            Problem { queries, sight, ..BASE }.case(suite).quick_if(i < 2 || i == 4 && j < 5);
            Problem { queries, sight, sinks: true, soft_cap: true, ..BASE }
                .case(suite)
                .quick_if(i < 2 && j == 3);
            Problem { queries, sight, cells: 211, types: [F32; 2], sinks: j % 2 == 0, ..BASE }
                .case(suite)
                .full();
        }
        for types in [[Q8_0, F16], [F16, Q4_0], [BF16, F32]] {
            Problem { queries, types, sight: Sight::Masked, ..BASE }
                .case(suite)
                .quick_if(i == 2 && types[0] == Q8_0);
        }
        for live in [queries, queries + 30, 3000] {
            let long =
                Problem { queries, cells: 4096, groups: 1, sight: Sight::Causal(live), ..BASE };
            long.case(suite).quick_if(i == 0 || i == 4);
            Problem { sinks: true, types: [Q8_0; 2], ..long }.case(suite).full();
        }
    }
    Problem { cells: 1, ..BASE }.case(suite).full();
    let model = Problem { groups: 8, depths: [128; 2], ..BASE };
    Problem { cells: 9000, sight: Sight::Causal(8193), ..model }.case(suite).full();
    Problem { cells: 32_768, groups: 2, sight: Sight::Window(20_000), ..model }.case(suite).full();
    Problem { queries: 512, cells: 640, groups: 2, sight: Sight::Causal(600), ..model }
        .case(suite)
        .full();
    views(suite);
}

fn views(suite: &mut Suite) {
    for queries in [1, 19] {
        suite
            .case(
                "flash_attn_ext",
                format!("head-major cache, transposed values queries={queries}"),
                move |s| {
                    let keys = s.state(F16, [2, 50, 32]).transpose(0, 1).slice(0, 3..);
                    let values = s.state(F16, [2, 32, 47]).permute([2, 0, 1]);
                    let query = s.floats([4, queries, 32]).transpose(0, 1);
                    s.output(query.attention(keys, values, Attention::new()));
                },
            )
            .factors(F16);
        // The scale restores the scores, so only a kernel that rounds the queries carelessly fails.
        suite
            .case(
                "flash_attn_ext",
                format!("queries and sums beyond f16 queries={queries}"),
                move |s| {
                    let values = s.weight_of(F16, [256, 2, 64], Fill::uniform(3e4..6e4));
                    let query = s.input(F32, [queries, 8, 64], Fill::bell(1e6));
                    s.output(query.attention(
                        s.weight(F16, [256, 2, 64]),
                        values,
                        Attention::new().scale(1e-7),
                    ));
                },
            )
            .factors(F16);
        suite
            .case("flash_attn_ext", format!("scores far from zero queries={queries}"), move |s| {
                let mask = s.input(F32, [2, 1], Fill::cycle(&[-120.0, 120.0]));
                let [keys, values] = [(); 2].map(|()| s.weight(F16, [70, 1, 32]));
                s.output(s.floats([queries, 2, 32]).attention(
                    keys,
                    values,
                    Attention::new().mask(mask),
                ));
            })
            .factors(F16)
            .quick_if(queries == 1);
    }
    suite
        .case("flash_attn_packed_qkv", "f32", |s| {
            let packed = s.floats([21, 9, 32]);
            let [query, keys, values] = [0, 3, 6].map(|start| packed.slice(1, start..start + 3));
            s.output(query.attention(keys, values, Attention::new()));
        })
        .sums();
    for dtype in [F16, Q8_0] {
        suite
            .case("kv_cache_append", format!("{dtype}, then attention"), move |s| {
                let cells = s.graph.arange(3) + 20;
                let [keys, values] = [(); 2].map(|()| s.state(dtype, [64, 2, 64]));
                keys.set_rows(cells, s.floats([3, 2, 64]));
                values.set_rows(cells, s.floats([3, 2, 64]));
                let ranges = (cells + 1).unsqueeze(-1) * s.graph.arange(2);
                s.output(s.floats([3, 4, 64]).attention(
                    keys,
                    values,
                    Attention::new().ranges(ranges),
                ));
            })
            .factors(dtype)
            .quick_if(dtype == F16);
    }
}
