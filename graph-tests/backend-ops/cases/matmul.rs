//! Matrix products: every weight type at every batch size, then batches, views and outliers.

use vkgraph::DType::{self, BF16, F16, F32, Q4_0, Q4_K, Q6_K, Q8_0};

use super::{COMMON_TYPES, FLOAT_TYPES, NAN, dims, weight_types, whole_blocks};
use crate::case::{Case, Suite};
use crate::data::Fill;

/// Either side of each point at which another kernel may take over. The last is not in the quick set.
const TOKENS: &[usize] = &[1, 2, 3, 4, 5, 8, 17, 64, 130, 13];

/// Rows and their length, before that is rounded up to whole blocks.
const SIZES: &[[usize; 2]] = &[[67, 1283], [33, 1], [130, 512], [7, 16_640], [1, 96], [256, 2048]];

pub fn add(suite: &mut Suite) {
    for (i, dtype) in weight_types().enumerate() {
        for (j, &tokens) in TOKENS.iter().enumerate() {
            for (size, &[rows, len]) in SIZES.iter().enumerate() {
                // One token, a few and many for each type, and the other sizes in turn.
                let quick = match tokens {
                    _ if !COMMON_TYPES.contains(&dtype) => {
                        size == 0 && (tokens == 1 || tokens == 17 && dtype == DType::IQ1_S)
                    }
                    1 => size == 0 || size == 1 + i % 3,
                    2..=8 => j == 1 + i % 5 && size == i % 3,
                    _ => j == 6 + i % 3 && size == (i / 3 + i) % 3,
                };
                plain(suite, dtype, tokens, rows, whole_blocks(dtype, len)).quick_if(quick);
            }
        }
        plain(suite, dtype, 1, 4096, 4096).full();
        plain(suite, dtype, 256, 1024, 1024).full();
    }
    plain(suite, F32, 33, 33, 256);
    plain(suite, Q8_0, 17, 9, 16_416);
    plain(suite, Q4_K, 1, 14_336, 4096).full();
    plain(suite, Q6_K, 4, 4096, 14_336).full();
    plain(suite, Q8_0, 1, 49_152, 576).full();
    plain(suite, Q4_0, 512, 2048, 2048).full();
    plain(suite, F16, 512, 1536, 576).full();
    // On an H100, only the last rows of this one are split along k.
    plain(suite, Q4_K, 256, 18_420, 2048).full();
    batches(suite);
    views(suite);
    outliers(suite);
}

fn plain(suite: &mut Suite, dtype: DType, tokens: usize, rows: usize, len: usize) -> &mut Case {
    suite
        .case("mul_mat", format!("{dtype} {rows}x{len} tokens={tokens}"), move |s| {
            s.output(s.floats([tokens, len]).linear(s.weight(dtype, [rows, len])));
        })
        .factors(dtype)
        .tokens(tokens)
        .terms((len as f64).sqrt())
}

fn batches(suite: &mut Suite) {
    // The axes before the row of the input, and before the matrix.
    let batches: [(&[usize], &[usize]); 6] = [
        (&[3, 1], &[3]),
        (&[2, 3, 19], &[2, 1]),
        (&[1, 4], &[5]),
        (&[2, 3], &[]),
        (&[], &[]),
        (&[4, 1, 70], &[1, 2]),
    ];
    for (i, (outer, matrices)) in batches.into_iter().enumerate() {
        for (j, dtype) in [F16, Q8_0, F32, Q4_K].into_iter().enumerate() {
            let len = whole_blocks(dtype, 70);
            suite
                .case(
                    "mul_mat",
                    format!("{dtype} batch ({}) by ({})", dims(outer), dims(matrices)),
                    move |s| {
                        let weight = s.weight(dtype, [matrices, &[21, len]].concat());
                        s.output(s.floats([outer, &[len]].concat()).linear(weight));
                    },
                )
                .factors(dtype)
                .quick_if(i == j);
        }
    }
}

fn views(suite: &mut Suite) {
    for (i, tokens) in [1, 40, 3].into_iter().enumerate() {
        for (j, &dtype) in FLOAT_TYPES.iter().enumerate() {
            suite
                .case("mul_mat", format!("{dtype} untransposed tokens={tokens}"), move |s| {
                    s.output(s.floats([2, tokens, 75]).matmul(s.input(
                        dtype,
                        [2, 75, 37],
                        Fill::Typical,
                    )));
                })
                .factors(dtype)
                .quick_if(i == j);
            suite
                .case(
                    "mul_mat",
                    format!("{dtype} both, at odd offsets tokens={tokens}"),
                    move |s| {
                        let x = s.input(dtype, [tokens, 131], Fill::Typical).slice(1, 3..);
                        s.output(x.linear(s.weight(dtype, [20, 133]).slice(1, 1..129)));
                    },
                )
                .factors(dtype)
                .quick_if(dtype == F16 && i < 2);
            suite
                .case("out_prod", format!("{dtype} tokens={tokens}"), move |s| {
                    let x = s.floats([50, tokens]).transpose(0, 1);
                    s.output(x.matmul(s.input(dtype, [50, 66], Fill::Typical)));
                })
                .factors(dtype)
                .quick_if(dtype == F32 && i == 1);
        }
        for dtype in weight_types() {
            let len = whole_blocks(dtype, 96);
            suite
                .case("mul_mat", format!("{dtype} every other row tokens={tokens}"), move |s| {
                    let x = s.floats([tokens, 2 * len]).slice_by(1, 1.., 2);
                    s.output(x.linear(s.weight(dtype, [50, len]).slice_by(0, 3.., 2)));
                })
                .factors(dtype)
                .quick_if(matches!((dtype, tokens), (Q4_0, 1) | (Q6_K, 40)));
        }
        suite
            .case("mul_mat", format!("heads of a cache tokens={tokens}"), move |s| {
                let keys = s.state(F16, [45, 2, 64]).transpose(0, 1).unsqueeze(1);
                s.output(s.floats([tokens, 2, 3, 64]).permute([1, 2, 0, 3]).linear(keys));
            })
            .factors(F16)
            .quick_if(i == 2);
    }
    suite
        .case("mul_mat", "by itself", |s| {
            let x = s.floats([18, 50]);
            s.output(x.linear(x));
        })
        .sums();
}

fn outliers(suite: &mut Suite) {
    for tokens in [1, 40, 4, 13] {
        let quick = matches!(tokens, 1 | 40);
        suite
            .case("mul_mat", format!("q4_0 sums beyond f16 tokens={tokens}"), move |s| {
                let x = s.input(F32, [tokens, 256], Fill::cycle(&[512.0]));
                s.output(x.linear(s.weight_of(Q4_0, [32, 256], Fill::cycle(&[1.0]))));
            })
            .factors(Q4_0)
            .quick_if(quick);
        suite
            .case("mul_mat", format!("bf16 weights of 1e30 tokens={tokens}"), move |s| {
                s.output(s.floats([tokens, 256]).linear(s.weight_of(
                    BF16,
                    [32, 256],
                    Fill::bell(1e30),
                )));
            })
            .sums()
            .quick_if(quick);
        let activations = [
            ("one activation of 1e5", Fill::Typical.with(1e5, |i| i % 256 == 77)),
            ("32 activations of 4096", Fill::Typical.with(4096.0, |i| i % 256 / 32 == 1)),
            ("activations of 1e20", Fill::bell(1e20)),
            ("activations of 1e-9", Fill::bell(1e-9)),
            ("zero activations", Fill::Typical.with(0.0, |i| i < 256 || i % 256 < 64)),
            ("one activation of nan", Fill::Typical.with(NAN, |i| i == 100)),
        ];
        for (i, (name, fill)) in activations.into_iter().enumerate() {
            for (j, dtype) in [F16, Q4_0, Q4_K].into_iter().enumerate() {
                let fill = fill.clone();
                suite
                    .case("mul_mat", format!("{dtype} {name} tokens={tokens}"), move |s| {
                        s.output(
                            s.input(F32, [tokens, 256], fill.clone())
                                .linear(s.weight(dtype, [32, 256])),
                        );
                    })
                    .factors(dtype)
                    // These share their plans with one another, so they cost no compile.
                    .quick_if(quick && (j < 2 || i == 0));
            }
        }
    }
}
