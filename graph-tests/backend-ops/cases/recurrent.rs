//! The linear recurrence in each of its forms, and the one that solves a triangular system.

use std::fmt;

use vkgraph::DType::{self, BF16, F16, F32};
use vkgraph::{Recurrence, Tensor};

use super::{NAN, dims};
use crate::case::{Case, Set, Suite};
use crate::data::Fill;
use crate::golden::golden;
use crate::scene::Scene;

const OPS: [&str; 5] =
    ["ssm_scan", "rwkv_wkv6", "rwkv_wkv7", "gated_linear_attn", "gated_delta_net"];

#[derive(Clone, Copy)]
struct Problem {
    op: &'static str,
    sequences: usize,
    tokens: usize,
    heads: usize,
    /// Of keys and of values.
    lens: [usize; 2],
    dtype: DType,
    snapshots: Option<usize>,
    /// The sequences share the tokens: the second has none, and some tokens are padding.
    is_packed: bool,
    /// Operands are views with the heads outermost.
    is_strided: bool,
}

const BASE: Problem = Problem {
    op: OPS[0],
    sequences: 1,
    tokens: 9,
    heads: 4,
    lens: [32; 2],
    dtype: F32,
    snapshots: None,
    is_packed: false,
    is_strided: false,
};

impl Problem {
    fn case(self, suite: &mut Suite) -> &mut Case {
        let case = suite.case(self.op, self, move |s| {
            let (results, states) = self.build(s);
            s.output(results);
            s.output(states);
        });
        case.sums()
    }

    fn build(self, s: &Scene) -> (Tensor<'_>, Tensor<'_>) {
        let Self { op, sequences, tokens, heads, lens: [key_len, value_len], dtype, .. } = self;
        let batch = if self.is_packed { 1 } else { sequences };
        let input = |heads, len, fill| match self.is_strided {
            true => s
                .input(dtype, [heads, batch, tokens, len + 1], fill)
                .slice(3, 1..)
                .permute([1, 2, 0, 3]),
            false => s.input(dtype, [batch, tokens, heads, len], fill),
        };
        // Keys of about unit length and decays below 1 keep the state bounded.
        let keys = |heads| input(heads, key_len, Fill::bell(0.7 / (key_len as f64).sqrt()));
        let shares = |len| input(heads, len, Fill::uniform(0.3..0.95));
        let per_head = || shares(1).reshape([batch, tokens, heads]);
        let (values, groups) = (input(heads, value_len, Fill::Typical), heads.div_ceil(2));

        let is_transposed = matches!(op, "rwkv_wkv6" | "gated_linear_attn");
        let [rows, columns] = if is_transposed { self.lens } else { [value_len, key_len] };
        let mut recurrence =
            Recurrence::new(s.input(dtype, [sequences, heads, rows, columns], Fill::Typical));
        if let Some(count) = self.snapshots {
            recurrence = recurrence.snapshots(count);
        }
        if self.is_packed {
            let ids = [2.0, 2.0, -1.0, 0.0, 2.0, 0.0, 0.0, 0.0, sequences as f64];
            recurrence = recurrence.sequences(s.ints([tokens], Fill::cycle(&ids)));
        }
        let decays = if value_len == 1 || self.is_strided { key_len } else { 1 };
        match op {
            "ssm_scan" => {
                let rates = s.input(F32, [heads, decays], Fill::uniform(-2.0..-0.1));
                values.ssm_scan(per_head(), rates, keys(groups), keys(groups), recurrence)
            }
            "rwkv_wkv6" => {
                let bonus = s.floats([heads, key_len]);
                keys(heads).rwkv_wkv6(keys(heads), values, shares(key_len), bonus, recurrence)
            }
            "rwkv_wkv7" => {
                let [r, k, a, b] = [heads; 4].map(keys);
                r.rwkv_wkv7(k, values, shares(key_len), a, b, recurrence)
            }
            "gated_linear_attn" => {
                keys(heads).gated_linear_attn(keys(heads), values, shares(key_len), 0.5, recurrence)
            }
            _ => {
                let [q, k] = [groups; 2].map(keys);
                q.gated_delta_net(k, values, -shares(decays), per_head(), 0.5, recurrence)
            }
        }
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { dtype, sequences, tokens, heads, lens: [key_len, value_len], .. } = self;
        write!(f, "{dtype} d={key_len}/{value_len} heads={heads} tokens={sequences}x{tokens}")?;
        self.snapshots.map_or(Ok(()), |count| write!(f, " snapshots={count}"))?;
        f.write_str(if self.is_packed { " packed" } else { "" })?;
        f.write_str(if self.is_strided { " strided" } else { "" })
    }
}

pub fn add(suite: &mut Suite) {
    for (i, op) in OPS.into_iter().enumerate() {
        let base = Problem { op, ..BASE };
        let problems = [
            Problem { lens: [16, 1], heads: 70, snapshots: Some(3), ..base },
            Problem { lens: [13, 7], sequences: 2, is_strided: true, dtype: F16, ..base },
            Problem { sequences: 3, is_packed: true, snapshots: Some(5), ..base },
            Problem { lens: [64; 2], tokens: 1, sequences: 3, dtype: BF16, ..base },
            Problem { lens: [128; 2], heads: 2, sequences: 3, is_packed: true, ..base },
            Problem { lens: [1, 1], heads: 1, tokens: 2, snapshots: Some(4), ..base },
            Problem { lens: [256, 40], tokens: 301, heads: 2, ..base },
            // The baseline's shared memory cannot hold one token's vectors.
            Problem { lens: [1500, 2], tokens: 3, heads: 2, ..base },
            Problem { lens: [20, 6], tokens: 150, sequences: 4, is_packed: true, ..base },
        ];
        for (j, problem) in problems.into_iter().enumerate() {
            problem.case(suite).quick_if(i == j && matches!(i, 2 | 4));
        }
    }
    let small = Problem { op: "rwkv_wkv7", lens: [8; 2], heads: 2, ..BASE };
    for (i, problem) in [
        Problem { tokens: 24, ..small },
        Problem { lens: [4; 2], sequences: 4, snapshots: Some(2), ..small },
        Problem { tokens: 20, sequences: 3, is_packed: true, ..small },
        Problem {
            op: "gated_delta_net",
            tokens: 1,
            sequences: 2,
            heads: 4,
            lens: [24, 12],
            ..small
        },
    ]
    .into_iter()
    .enumerate()
    {
        problem.case(suite).limits("max_binding_bytes=1024").quick_if(i == 0);
    }
    triangular(suite);
    against_pytorch(suite);
    timed(suite);
}

fn system(suite: &mut Suite, dtype: DType, [systems, rows, columns]: [usize; 3]) -> &mut Case {
    let case =
        suite.case("solve_tri", format!("{dtype} {}", dims(&[systems, rows, columns])), move |s| {
            let fill = Fill::each(move |at, rng| match (at % rows).cmp(&(at / rows % rows)) {
                std::cmp::Ordering::Less => rng.bell() / rows as f64,
                std::cmp::Ordering::Equal => rng.uniform(0.5..2.0),
                std::cmp::Ordering::Greater => NAN,
            });
            let rhs = s.input(dtype, [systems, columns, rows], Fill::Typical).transpose(1, 2);
            s.output(s.input(dtype, [systems, rows, rows], fill).solve_tri(rhs));
        });
    case.sums()
}

fn triangular(suite: &mut Suite) {
    let sizes = [[3, 10, 70], [2, 64, 64], [1, 1, 1], [5, 33, 3], [2, 65, 9], [1, 300, 130]];
    for (i, size) in sizes.into_iter().enumerate() {
        system(suite, F32, size).quick_if(i == 0);
        system(suite, F16, size).full();
    }
    system(suite, F32, [4, 12, 10]).limits("max_binding_bytes=1024").full();
}

fn both<'g>((results, states): (Tensor<'g>, Tensor<'g>)) -> Vec<Tensor<'g>> {
    vec![results, states]
}

fn against_pytorch(suite: &mut Suite) {
    let mut golden = golden!(suite, "recurrent");
    golden
        .case("ssm_scan", "mamba2 from slots", |[x, dt, a, b, c, slots, ids]| {
            both(x.ssm_scan(dt, a, b, c, Recurrence::new(slots.get_rows(ids))))
        })
        .sums();
    golden
        .case("ssm_scan", "mamba1 with all snapshots", |[x, dt, a, b, c, start]| {
            both(x.ssm_scan(dt, a, b, c, Recurrence::new(start).snapshots(6)))
        })
        .sums();
    golden
        .case("rwkv_wkv6", "", |[r, k, v, w, u, start]| {
            both(r.rwkv_wkv6(k, v, w, u, Recurrence::new(start)))
        })
        .sums();
    golden
        .case("rwkv_wkv7", "", |[r, k, v, w, a, b, start]| {
            both(r.rwkv_wkv7(k, v, w, a, b, Recurrence::new(start)))
        })
        .sums();
    golden
        .case("gated_linear_attn", "", |[q, k, v, gate, start]| {
            both(q.gated_linear_attn(k, v, gate, 0.4, Recurrence::new(start)))
        })
        .sums();
    for name in ["by head", "by element"] {
        golden
            .case("gated_delta_net", name, |[q, k, v, log_decay, beta, start]| {
                let (scale, recurrence) =
                    (6_f32.sqrt().recip(), Recurrence::new(start).snapshots(3));
                both(q.gated_delta_net(k, v, log_decay, beta, scale, recurrence))
            })
            .sums();
    }
    for name in ["batches", "in blocks"] {
        golden.case("solve_tri", name, |[a, b]| vec![a.solve_tri(b)]).sums();
    }
}

/// The layers of Mamba-2 2.7B, RWKV 7B and Qwen3.5 9B.
fn timed(suite: &mut Suite) {
    for tokens in [1, 512] {
        for op in OPS {
            let (heads, lens) = match op {
                "ssm_scan" => (80, [128, 64]),
                "gated_delta_net" => (32, [128; 2]),
                _ => (64, [64; 2]),
            };
            Problem { op, tokens, heads, lens, ..BASE }.case(suite).set(Set::Perf);
        }
    }
    system(suite, F32, [256, 64, 64]).set(Set::Perf);
    system(suite, F32, [8, 512, 128]).set(Set::Perf);
}
