//! Attention: head sizes, groups, cache types, and every way of hiding keys.

use std::fmt;

use vkgraph::DType::{self, BF16, F16, F32, IQ4_NL, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0};
use vkgraph::{Attention, Tensor};

use super::{CACHE_TYPES, INF, NAN};
use crate::case::{Case, Suite};
use crate::data::Fill;
use crate::golden::golden;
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
    /// A window, and a mask for each batch that hides every fifth key. Those hold NaN.
    Sieved,
}

#[derive(Clone, Copy)]
pub struct Problem {
    pub batches: usize,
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
    pub alibi: bool,
}

pub const BASE: Problem = Problem {
    batches: 1,
    queries: 1,
    cells: 256,
    groups: 2,
    group_size: 4,
    depths: [64; 2],
    types: [F16; 2],
    sight: Sight::All,
    sinks: false,
    soft_cap: false,
    alibi: false,
};

impl Problem {
    pub fn case(self, suite: &mut Suite) -> &mut Case {
        let op = if matches!(self.sight, Sight::Packed) {
            "flash_attn_varlen"
        } else {
            "flash_attn_ext"
        };
        let case = suite.case(op, self, move |s| {
            let ([query, keys, values], options) = self.operands(s);
            s.output(query.attention(keys, values, options));
        });
        case.factors(self.types[0]).factors(self.types[1])
    }

    /// The gradients of the queries, and of the keys and values unless they are quantized.
    pub fn gradient_case(self, suite: &mut Suite) -> &mut Case {
        let case = suite.case("flash_attn_ext", format!("gradients {self}"), move |s| {
            let (operands @ [query, keys, values], options) = self.operands(s);
            let result = query.attention(keys, values, options);
            let weighted = result * s.floats(result.shape());
            let loss = weighted.reshape([result.shape().elements()]).sum(0);
            let variables: Vec<_> = operands.into_iter().filter(|x| x.dtype().is_float()).collect();
            s.graph.gradients(loss, &variables).into_iter().for_each(|it| s.output(it));
        });
        case.factors(self.types[0]).factors(self.types[1]).stages(2)
    }

    /// The queries, keys and values, and the options.
    fn operands(self, s: &Scene) -> ([Tensor<'_>; 3], Attention<'_>) {
        let Self { cells, groups, .. } = self;
        let [keys, values] = [0, 1].map(|i| {
            let cell_len = groups * self.depths[i];
            let is_dead = move |cell| self.is_dead(cell);
            let fill = match (0..cells).any(is_dead) {
                true => Fill::each(move |at, rng| match is_dead(at / cell_len % cells) {
                    true => [NAN, INF, -INF][at / cell_len % 3],
                    false => rng.bell(),
                }),
                false => Fill::Typical,
            };
            s.weight_of(self.types[i], self.batched(&[cells, groups, self.depths[i]]), fill)
        });
        let options = self.options(s);
        ([s.floats(self.query_shape()), keys, values], options)
    }

    /// Whether no query sees the cell, which then holds NaN or an infinity.
    pub fn is_dead(self, cell: usize) -> bool {
        match self.sight {
            Sight::Causal(live) => cell >= live,
            Sight::Masked => cell < self.cells / 2,
            Sight::Sieved => cell.is_multiple_of(5),
            _ => false,
        }
    }

    pub fn query_shape(self) -> Vec<usize> {
        self.batched(&[self.queries, self.groups * self.group_size, self.depths[0]])
    }

    fn batched(self, axes: &[usize]) -> Vec<usize> {
        [&[self.batches][..usize::from(self.batches > 1)], axes].concat()
    }

    pub fn options(self, s: &Scene) -> Attention<'_> {
        let Self { queries, cells, sight, .. } = self;
        let (heads, batched) = (self.groups * self.group_size, |axes: &[usize]| self.batched(axes));
        let mut options = Attention::new();
        if !matches!(sight, Sight::All | Sight::Masked) {
            let bound = move |at: usize, _: &mut _| {
                self.range((at / 2 + at / 2 / queries) % queries)[at % 2]
            };
            options = options.ranges(s.ints(batched(&[queries, 2]), Fill::each(bound)));
        }
        if let Sight::Masked = sight {
            let hidden = move |at| at % cells < cells / 2 || at / cells == 1 || at % 7 == 0;
            options =
                options.mask(s.input(F16, [queries, 1, cells], Fill::bell(0.5).with(-INF, hidden)));
        }
        if let Sight::Biased = sight {
            options = options.mask(s.input(F32, [queries, heads, cells], Fill::bell(0.5)));
        }
        if let Sight::Sieved = sight {
            let fill = Fill::bell(0.5).with(-INF, move |at| (at % cells).is_multiple_of(5));
            options = options.mask(s.input(F32, batched(&[1, 1, cells]), fill));
        }
        if self.alibi {
            options = options.max_bias(3.0);
        }
        if self.sinks {
            options = options.sinks(s.weight_of(F32, [heads], Fill::uniform(-2.0..6.0)));
        }
        if self.soft_cap {
            options = options.soft_cap(1.5).scale(0.8 / (self.depths[0] as f32).sqrt());
        }
        options
    }

    fn range(self, query: usize) -> [f64; 2] {
        let cells = self.cells as f64;
        let causal_end = |live: usize| (live + query + 1) as f64 - self.queries as f64;
        match self.sight {
            Sight::Causal(live) => [0.0, causal_end(live)],
            Sight::Window(len) => [causal_end(self.cells) - len as f64, causal_end(self.cells)],
            Sight::Sieved => [causal_end(self.cells) - 41.0, causal_end(self.cells)],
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
        if self.batches > 1 {
            write!(f, " batches={}", self.batches)?;
        }
        f.write_str(if self.alibi { " alibi" } else { "" })?;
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
            Problem { queries, sight, ..BASE }
                .case(suite)
                .quick_if(i < 2 || i == 4 && j < 5 || j == 3);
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
    // Few queries, but enough rows on enough keys for tiles.
    Problem { queries: 33, cells: 1100, sight: Sight::Masked, ..model }.case(suite).full();
    // In shared pipelines, NVIDIA's driver can miscompile the test whether a tile is hidden.
    for cells in [113, 512] {
        let slopes = Problem { queries: 75, cells, groups: 4, group_size: 1, alibi: true, ..BASE };
        Problem { sight: Sight::Masked, ..slopes }.case(suite).quick_if(cells == 113);
    }
    many_queries(suite);
    before_a_product(suite);
    types_and_depths(suite);
    views(suite);
    gradients(suite);
    split(suite);
    against_pytorch(suite);
}

/// The kernel for few queries stages its results for the tiled product, split along the keys or not.
fn before_a_product(suite: &mut Suite) {
    for (i, (queries, cells, dtype)) in
        [(20, 40, Q4_0), (9, 700, F16), (33, 60, Q8_0)].into_iter().enumerate()
    {
        let problem = Problem { queries, cells, groups: 1, sight: Sight::Stray, ..BASE };
        let case = suite.case("flash_attn_ext", format!("then {dtype} {problem}"), move |s| {
            let ([query, keys, values], options) = problem.operands(s);
            let mixed = query.attention(keys, values, options).reshape([queries, 256]);
            s.output(mixed.linear(s.weight(dtype, [40, 256])));
            s.output(mixed);
        });
        case.factors(F16).factors(dtype).stages(2).quick_if(i < 2);
    }
}

/// The tiled kernels with masks, batches and slopes. `F32` takes the one in registers.
fn many_queries(suite: &mut Suite) {
    let sights = [Sight::Sieved, Sight::Masked, Sight::Biased, Sight::Stray, Sight::Packed];
    for (i, sight) in sights.into_iter().enumerate() {
        for (j, dtype) in [F16, F32, BF16].into_iter().enumerate() {
            for (k, (batches, queries, cells)) in
                [(3, 27, 101), (1, 70, 128), (2, 3, 90)].into_iter().enumerate()
            {
                let (alibi, types, depths) = (i < 3, [dtype; 2], [32, 48]);
                let sizes = Problem { batches, queries, cells, group_size: 3, depths, ..BASE };
                let problem =
                    Problem { types, sight, alibi, sinks: i == 2, soft_cap: k == 1, ..sizes };
                problem.case(suite).quick_if(j < 2 && i + k == 0);
            }
        }
    }
    let floats = Problem { queries: 130, cells: 150, group_size: 1, types: [F32; 2], ..BASE };
    for depths in [[1, 1], [20, 9], [64, 64], [80, 80], [128, 128]] {
        Problem { depths, ..floats }.case(suite).full();
    }
    // Every product of a query and a key, and every value, is beyond f16.
    for (queries, dtype) in [(1, BF16), (70, BF16), (70, F32)] {
        let name = format!("{dtype} beyond f16 queries={queries}");
        let case = suite.case("flash_attn_ext", name, move |s| {
            let [query, keys, values] =
                [queries, 50, 50].map(|len| s.input(dtype, [len, 2, 32], Fill::bell(1e6)));
            s.output(query.attention(keys, values, Attention::new().scale(1e-13)));
        });
        case.sums().quick_if(dtype == BF16 && queries > 1);
    }
}

fn types_and_depths(suite: &mut Suite) {
    let types = [Q4_1, Q5_0, Q5_1, IQ4_NL, Q8_0, Q4_0, F16];
    for (i, queries) in [2, 66].into_iter().enumerate() {
        let small =
            Problem { queries, cells: 100, sight: Sight::Causal(90), group_size: 2, ..BASE };
        for (j, keys) in types.into_iter().enumerate() {
            for (k, values) in types.into_iter().enumerate() {
                let is_quick = (i, j, k) == (0, 3, 2);
                Problem { types: [keys, values], ..small }.case(suite).quick_if(is_quick);
            }
        }
        for depths in [[576, 512], [512, 512], [320, 256], [72, 72], [40, 40], [64, 576]] {
            for dtype in [F16, F32, Q8_0] {
                if depths[0] % dtype.block_len() == 0 {
                    let problem = Problem { depths, types: [dtype; 2], groups: 1, ..small };
                    problem.case(suite).full();
                }
            }
        }
    }
}

fn gradients(suite: &mut Suite) {
    let small = Problem { queries: 37, cells: 75, group_size: 3, types: [F32; 2], ..BASE };
    let sights = [Sight::Sieved, Sight::Stray, Sight::Causal(70), Sight::Packed, Sight::Masked];
    for (i, sight) in sights.into_iter().enumerate() {
        for (j, depths) in [[32, 16], [13, 22], [64, 64], [128, 128]].into_iter().enumerate() {
            let (batches, alibi, sinks, soft_cap) = (2 - j % 2, i == 0, j == 1, j == 0);
            let problem = Problem { batches, depths, sight, alibi, sinks, soft_cap, ..small };
            problem.gradient_case(suite).quick_if(i + j == 0);
        }
    }
    for types in [[F16; 2], [BF16; 2], [Q8_0, Q4_0], [F16, IQ4_NL]] {
        let problem = Problem { queries: 70, types, sight: Sight::Window(30), ..small };
        problem.gradient_case(suite).full();
    }
    Problem { queries: 1, cells: 1, ..small }.gradient_case(suite).terms(1.0).full();
    Problem { queries: 300, cells: 300, sight: Sight::Window(90), ..small }
        .gradient_case(suite)
        .full();
    Problem { queries: 9, depths: [576, 512], groups: 1, ..small }.gradient_case(suite).full();
}

/// Problems that must be cut along each of their axes.
fn split(suite: &mut Suite) {
    let biased =
        Problem { sight: Sight::Biased, alibi: true, sinks: true, types: [F32; 2], ..BASE };
    let long = Problem { batches: 2, queries: 3, cells: 12, depths: [16; 2], ..biased };
    let wide = Problem { groups: 6, group_size: 2, cells: 3, depths: [32; 2], ..biased };
    for problem in [long, wide] {
        problem.case(suite).limits("max_binding_bytes=1024").quick_if(problem.batches == 1);
        problem.gradient_case(suite).limits("max_binding_bytes=1024").full();
    }
}

fn against_pytorch(suite: &mut Suite) {
    const OP: &str = "flash_attn_ext";
    fn attend<'g>([q, k, v]: [Tensor<'g>; 3], options: Attention<'g>) -> Vec<Tensor<'g>> {
        vec![q.attention(k, v, options)]
    }

    let mut golden = golden!(suite, "attention");
    golden.case(OP, "grouped batches", |qkv| attend(qkv, Attention::new())).sums();
    golden.case(OP, "causal", |qkv| attend(qkv, Attention::new().causal())).sums();
    golden.case(OP, "causal window", |qkv| attend(qkv, Attention::new().window(2, 0))).sums();
    golden
        .case(OP, "shared keys and padding", |[q, k, v, ranges]| {
            attend([q, k, v], Attention::new().ranges(ranges))
        })
        .sums();
    golden
        .case(OP, "learned bias", |[q, k, v, bias]| attend([q, k, v], Attention::new().mask(bias)))
        .sums();
    golden
        .case(OP, "alibi", |[q, k, v, mask]| {
            attend([q, k, v], Attention::new().mask(mask).max_bias(8.0))
        })
        .sums();
    golden
        .case(OP, "cap, slopes and sinks", |[q, k, v, bias, sinks]| {
            let options = Attention::new().causal().scale(0.7).soft_cap(1.5).sinks(sinks);
            attend([q, k, v], options.mask(bias).max_bias(4.0))
        })
        .sums();
    for name in ["plain", "causal"] {
        golden
            .case("flash_attn_varlen", name, move |[q, k, v, query_starts, key_starts]| {
                let options = Attention::new().sequences(query_starts, key_starts);
                attend([q, k, v], if name == "causal" { options.causal() } else { options })
            })
            .sums();
    }
    golden
        .case("flash_attn_packed_qkv", "window of 5", |[packed, bounds]| {
            let [q, k, v] = [0, 1, 2].map(|i| packed.slice(1, i..=i).reshape([10, 2, 4]));
            vec![q.attention(k, v, Attention::new().ranges(bounds).window(2, 2)).reshape([10, 8])]
        })
        .sums();
}

fn views(suite: &mut Suite) {
    for (queries, dtype) in [(1, F16), (20, F16), (70, F16), (70, F32)] {
        let name = format!("{queries} queries, {dtype}, a mask with NaN past its ranges");
        let case = suite.case("flash_attn_ext", name, move |s| {
            let fill = Fill::each(|at, rng| match at % 1024 {
                ..333 => [rng.bell(), -INF][usize::from(at % 7 == 0)],
                cell => [NAN, INF, 6e4][cell % 3],
            });
            let (mask, ranges) =
                (s.input(F16, [queries, 1, 1024], fill), s.graph.constant(&[2, 333], [2]));
            let [keys, values] = [(); 2].map(|()| s.weight(dtype, [1024, 2, 64]));
            s.output(s.floats([queries, 8, 64]).attention(
                keys,
                values,
                Attention::new().mask(mask).ranges(ranges),
            ));
        });
        case.factors(dtype).quick_if(queries != 20);
    }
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
