//! Graphs in which a fusion rule must match, and near misses in which matching would be wrong.
//! The routers are in `moe`.

use vkgraph::DType::{self, BF16, F16, F32, I32, Q4_0, Q4_K, Q6_K, Q8_0};
use vkgraph::Pairing::{Adjacent, Halves};
use vkgraph::{Rope, Tensor};

use super::CACHE_TYPES;
use crate::case::Suite;
use crate::data::Fill;
use crate::scene::Scene;

const DEPTH: usize = 256;
const ROWS: usize = 96;

pub fn add(suite: &mut Suite) {
    chains(suite);
    epilogues(suite);
    experts(suite);
    norms(suite);
    ropes(suite);
    projected_ropes(suite);
    products_in_a_row(suite);
}

type Build = fn(&Scene);

fn chains(suite: &mut Suite) {
    let fused: [(&str, &str, Build); 7] = [
        ("mul", "fused with broadcasts", |s| {
            s.output((s.floats([5, 67]).silu() * s.floats([67]) - s.floats([5, 1])).tanh());
        }),
        ("add", "fused through reshapes", |s| {
            let x = (s.floats([6, 35]) + s.floats([35])).reshape([2, 105]);
            s.output((x * s.floats([105])).reshape([210]) + 1.0);
        }),
        ("add", "fused, more operands than bindings", |s| {
            s.output((0..40).fold(s.floats([3, 50]), |sum, _| sum + s.floats([3, 50])));
        }),
        ("snake", "fused", |s| {
            let x = s.floats([2, 5, 33]);
            let wave = (x * s.weight(F32, [5, 1])).sin();
            s.output(x + wave * wave * s.weight(F32, [5, 1]));
        }),
        // Products are correctly rounded, so each cast must give the very same number.
        ("cpy", "fused casts still round", |s| {
            let x = (s.floats([301]) * 1000.0).cast(F16).cast(F32) * 3.0;
            s.output((x.cast(BF16).cast(I32) + 1) * 0.5);
        }),
        ("mul", "fused f16 steps still round", |s| {
            let x = s.input(F16, [301], Fill::Typical);
            s.output((x * 3.0 * x).cast(F32));
        }),
        ("set_rows", "fused with a chain", |s| {
            let ids = s.ints([3], Fill::distinct_ids(3, 9));
            s.state(F16, [9, 33]).set_rows(ids, s.floats([3, 33]).gelu() * s.floats([33]));
        }),
    ];
    for (op, name, build) in fused {
        suite.case(op, name, build).fuses("elementwise").sums();
    }
    let near: [(&str, Build); 4] = [
        ("unfusable: a step is an output", |s| {
            let x = s.floats([5, 33]).exp();
            s.output(x);
            s.output(x + 1.0);
        }),
        ("unfusable: a step is also reduced", |s| {
            let x = s.floats([5, 33]).exp();
            s.output(x + x.sum(-1));
        }),
        ("unfusable: a step is read through two views", |s| {
            let x = s.floats([9, 9]) * s.floats([9]);
            s.output(x + x.transpose(0, 1));
        }),
        ("unfusable: the state changes in between", |s| {
            let state = s.state(F32, [300]);
            let old = state * 2.0;
            state.assign(s.floats([300]));
            s.output(old + state);
        }),
    ];
    for (name, build) in near {
        suite.case("add", name, build).sums();
    }
}

/// Rows whose products with typical weights have a size of about 1.
fn activations<'g>(s: &'g Scene, outer: &[usize]) -> Tensor<'g> {
    s.input(F32, [outer, &[DEPTH]].concat(), Fill::bell((DEPTH as f64).sqrt().recip()))
}

fn project<'g>(s: &'g Scene, x: Tensor<'g>, dtype: DType) -> Tensor<'g> {
    x.linear(s.weight(dtype, [ROWS, DEPTH]))
}

/// From activations and a weight type to the outputs.
type Layer = for<'g> fn(&'g Scene, Tensor<'g>, DType);

/// Each with the number of rounded products in an output.
const EPILOGUES: &[(&str, &str, u32, Layer)] = &[
    ("linear", "bias", 1, |s, x, dtype| s.output(project(s, x, dtype) + s.weight(F32, [ROWS]))),
    ("linear", "bias and residual", 1, |s, x, dtype| {
        s.output(s.floats([x.extent(0), ROWS]) + (project(s, x, dtype) + s.weight(F16, [ROWS])));
    }),
    ("linear", "activation to f16", 1, |s, x, dtype| {
        s.output(project(s, x, dtype).gelu().cast(F16))
    }),
    ("swiglu", "gate and up", 2, |s, x, dtype| {
        s.output(project(s, x, dtype).silu() * project(s, x, dtype));
    }),
    ("set_rows", "product", 1, |s, x, dtype| {
        let tokens = x.extent(0);
        let ids = s.ints([tokens], Fill::distinct_ids(tokens, 50).with(-1.0, |i| i == 2));
        s.state(F16, [50, 3, 32]).set_rows(ids, project(s, x, dtype).reshape([tokens, 3, 32]));
    }),
    ("linear", "subtracted and scaled by token", 1, |s, x, dtype| {
        let scale = s.input(F32, [x.extent(0), 1], Fill::uniform(0.5..1.0));
        s.output((s.floats([ROWS]) - project(s, x, dtype)) * scale);
    }),
];

const NEAR_EPILOGUES: &[(&str, u32, Layer)] = &[
    ("the product is an output", 1, |s, x, dtype| {
        let product = project(s, x, dtype);
        s.output(product);
        s.output(product + s.weight(F32, [ROWS]));
    }),
    ("the product is broadcast", 1, |s, x, dtype| {
        s.output(project(s, x, dtype) + s.floats([2, 1, 1]))
    }),
    ("halves of one product", 2, |s, x, dtype| {
        let product = project(s, x, dtype);
        s.output(product.slice(1, ..ROWS / 2).silu() * product.slice(1, ROWS / 2..));
    }),
    ("gate and up differ in input", 2, |s, x, dtype| {
        s.output(project(s, x, dtype).silu() * project(s, activations(s, &[x.extent(0)]), dtype));
    }),
    ("gate and up differ in type", 2, |s, x, dtype| {
        s.output(project(s, x, dtype).silu() * project(s, x, BF16));
    }),
    ("the input is overwritten by the product", 1, |s, x, dtype| {
        let state = s.state(F32, x.shape());
        state.slice(1, ..ROWS).assign(project(s, state, dtype) * 0.0625);
    }),
    ("into a quantized cache", 1, |s, x, dtype| {
        s.state(Q8_0, [x.extent(0), ROWS]).assign(project(s, x, dtype));
    }),
];

fn epilogues(suite: &mut Suite) {
    let near = NEAR_EPILOGUES.iter().map(|&(name, stages, layer)| ("linear", name, stages, layer));
    for (i, (op, name, stages, layer)) in EPILOGUES.iter().copied().chain(near).enumerate() {
        let is_legal = i < EPILOGUES.len();
        for (j, tokens) in [1, 40, 3].into_iter().enumerate() {
            for (k, dtype) in [F32, Q4_0, F16, Q4_K].into_iter().enumerate() {
                let kind = if is_legal { "fused" } else { "unfusable:" };
                let case =
                    suite.case(op, format!("{kind} {name} {dtype} tokens={tokens}"), move |s| {
                        layer(s, activations(s, &[tokens]), dtype);
                    });
                case.factors(dtype).stages(stages);
                if is_legal {
                    case.fuses("matmul_epilogue")
                        .quick_if(k == (i + j) % 4 && (j == i % 3 || i >= 3 && j < 2));
                } else {
                    case.quick_if(k == 0 && j == 2);
                }
            }
        }
    }
}

fn experts(suite: &mut Suite) {
    for (i, tokens) in [1, 2, 40].into_iter().enumerate() {
        for (j, dtype) in [Q4_K, F16, Q8_0, F32].into_iter().enumerate() {
            let name = |what: &str| format!("{what} {dtype} tokens={tokens}");
            suite
                .case("mul_mat_id", name("fused gate and up"), move |s| {
                    let (x, ids) = (activations(s, &[tokens, 1]), choices(s, tokens));
                    let [gate, up] =
                        [(); 2].map(|()| x.expert_linear(s.weight(dtype, [6, ROWS, DEPTH]), ids));
                    s.output(gate.silu() * up);
                })
                .factors(dtype)
                .stages(2)
                .fuses("matmul_epilogue")
                .quick_if(i == j && i != 1);
            suite
                .case("mul_mat_id", name("fused expert bias and scale"), move |s| {
                    let (x, ids) = (activations(s, &[tokens, 3]), choices(s, tokens));
                    let bias = s.weight(F32, [6, ROWS]).get_rows(ids);
                    let scale = s.input(F32, [tokens, 3, 1], Fill::uniform(0.5..1.0));
                    s.output(
                        (x.expert_linear(s.weight(dtype, [6, ROWS, DEPTH]), ids) + bias) * scale,
                    );
                })
                .factors(dtype)
                .fuses("matmul_epilogue")
                .quick_if(i == 1 && j == 3);
            let mix = suite.case("mul_mat_id", name("mixed, with a residual"), move |s| {
                let (h, ids) = (activations(s, &[tokens, 3]), choices(s, tokens));
                let weights = s.input(F32, [tokens, 3], Fill::uniform(0.1..1.0));
                let products = h.expert_linear(s.weight(dtype, [6, ROWS, DEPTH]), ids);
                let mixed = (products * weights.unsqueeze(-1)).sum(1).reshape([tokens, ROWS]);
                s.output(mixed + s.floats([tokens, ROWS]));
            });
            mix.factors(dtype).quick_if(i == j);
            if tokens <= 2 {
                mix.fuses("matmul_epilogue_mix");
            }
        }
    }
    let near: [(&str, Layer); 3] = [
        ("gate and up differ in ids", |s, x, dtype| {
            let product = |ids| x.expert_linear(s.weight(dtype, [6, ROWS, DEPTH]), ids);
            s.output(product(choices(s, 2)).silu() * product(s.ints([2, 3], Fill::ids(6))));
        }),
        ("weights vary along the row", |s, x, dtype| {
            let products = x.expert_linear(s.weight(dtype, [6, ROWS, DEPTH]), choices(s, 2));
            s.output((products * s.floats([2, 3, ROWS])).sum(1));
        }),
        ("summed over tokens", |s, x, dtype| {
            let products = x.expert_linear(s.weight(dtype, [6, ROWS, DEPTH]), choices(s, 2));
            s.output((products * s.floats([2, 3, 1])).sum(0));
        }),
    ];
    for (name, layer) in near {
        let name = format!("unfusable: {name}");
        suite.case("mul_mat_id", name, move |s| layer(s, activations(s, &[2, 3]), F32)).sums();
    }
}

/// Three of six experts for each token, with one id out of range.
fn choices(s: &Scene, tokens: usize) -> Tensor<'_> {
    s.ints([tokens, 3], Fill::distinct_ids(3, 6).with(6.0, |i| i == 4))
}

fn gain(s: &Scene, len: usize) -> Tensor<'_> {
    s.weight_of(F32, [len], Fill::uniform(0.5..1.5))
}

fn norms(suite: &mut Suite) {
    // With values this small, eps decides the result.
    for eps in [1e-6, 0.1] {
        suite
            .case("rms_norm", format!("fused gain eps={eps}"), move |s| {
                s.output(s.input(F32, [5, 131], Fill::bell(1e-4)).rms_norm(eps) * gain(s, 131));
            })
            .fuses("rms_norm_mul");
        for (i, tokens) in [1, 3, 40].into_iter().enumerate() {
            for (j, types) in
                [&[Q4_0][..], &[Q4_K, Q4_K, Q6_K], &[F16], &[F32, F32, F32]].into_iter().enumerate()
            {
                let name = format!("fused gain eps={eps} into {types:?} tokens={tokens}");
                suite
                    .case("rms_norm", name, move |s| {
                        let x = s.input(F32, [tokens, DEPTH], Fill::bell(1e-4));
                        let normed = gain(s, DEPTH) * x.rms_norm(eps);
                        types.iter().for_each(|&dtype| s.output(project(s, normed, dtype)));
                    })
                    .factors(types[0])
                    .fuses("rms_norm_mul")
                    .quick_if((eps < 0.1) == (j < 2) && [0, 0, 2, 1][j] == i);
            }
        }
    }
    suite
        .case("rms_norm", "fused gain, residual and scale", |s| {
            let normed = s.floats([3, 2, 64]).rms_norm(1e-5) * gain(s, 64);
            s.output((normed + s.floats([3, 2, 64])) * s.floats([1]));
        })
        .sums()
        .fuses("rms_norm_mul");
    suite
        .case("rms_norm", "fused gain into gate and up", |s| {
            let gain = s.weight_of(F32, [DEPTH], Fill::uniform(0.04..0.08));
            let normed = s.floats([1, DEPTH]).rms_norm(1e-5) * gain;
            s.output(project(s, normed, Q8_0).silu() * project(s, normed, Q8_0));
        })
        .factors(Q8_0)
        .stages(2)
        .fuses("rms_norm_mul")
        .fuses("matmul_epilogue");
    let near: [(&str, Build); 4] = [
        ("the norm is broadcast", |s| {
            s.output(s.floats([1, 64]).rms_norm(1e-5) * s.floats([5, 64]))
        }),
        ("the norm is an output", |s| {
            let normed = s.floats([1, DEPTH]).rms_norm(1e-5);
            s.output(normed);
            s.output(project(s, normed * gain(s, DEPTH), F32));
        }),
        ("the norm is transposed", |s| {
            s.output(s.floats([9, 9]).rms_norm(1e-5).transpose(0, 1) * gain(s, 9))
        }),
        ("a product over several normed rows", |s| {
            let normed = s.floats([4, 64]).rms_norm(1e-5) * gain(s, 64);
            s.output(project(s, normed.reshape([1, DEPTH]), F32));
        }),
    ];
    for (name, build) in near {
        suite.case("rms_norm", format!("unfusable: {name}"), build).sums();
    }
}

/// A norm, a product and rope into a cache, with rows long enough to be split along k.
fn projected_ropes(suite: &mut Suite) {
    const LEN: usize = 2304;
    let kinds = [
        (Adjacent, 48, false),
        (Halves, 64, false),
        (Halves, 128, true),
        (Halves, 32, true),
        (Halves, 6, true),
    ];
    for (pairing, len, has_norm) in kinds {
        for (tokens, dtype) in [(1, Q4_K), (3, Q6_K), (7, Q4_K), (13, Q8_0), (19, Q4_K), (20, F32)]
        {
            let name = format!("projected {dtype} {pairing:?} {tokens}x3x{len} norm={has_norm}");
            let case = suite.case("rope", name, move |s| {
                let gain = s.weight_of(F32, [LEN], Fill::uniform(0.01..0.03));
                let x = s.floats([tokens, LEN]).rms_norm(1e-5) * gain;
                let heads = x.linear(s.weight(dtype, [3 * len, LEN])).reshape([tokens, 3, len]);
                let heads = if has_norm {
                    heads.rms_norm(1e-6) * s.weight_of(F32, [len], Fill::uniform(0.8..1.2))
                } else {
                    heads
                };
                let positions = s.ints([tokens], Fill::ids(99));
                let cells = s.ints([tokens], Fill::distinct_ids(tokens, 20));
                let rotated = heads.rope(positions, &Rope::new(pairing, len, 1e4));
                s.state(F16, [20, 3, len]).set_rows(cells, rotated);
            });
            case.factors(dtype).quick_if((tokens, len) == (19, 32));
        }
    }
}

/// Products that are split along k, and whose sums are the next product's input.
fn products_in_a_row(suite: &mut Suite) {
    const LEN: usize = 4096;
    for (i, (tokens, width, dtype)) in
        [(20, 32, Q8_0), (33, 256, Q4_K), (17, 68, F16), (18, 30, F16)].into_iter().enumerate()
    {
        let name = format!("{dtype} two in a row, {tokens}x{width}");
        let case = suite.case("mul_mat", name, move |s| {
            let first = s.floats([tokens, LEN]).linear(s.weight(dtype, [width, LEN]));
            let sum = first + s.floats([tokens, width]);
            let x = sum.rms_norm(1e-5) * s.weight_of(F32, [width], Fill::uniform(0.8..1.2));
            s.output(x.linear(s.weight(dtype, [40, width])));
            s.output(sum);
        });
        case.factors(dtype).stages(2).quick_if(i == 0);
    }
}

fn ropes(suite: &mut Suite) {
    let sizes = [
        (5, 64, 64, Halves),
        (1, 128, 128, Adjacent),
        (40, 96, 32, Halves),
        (2, 2048, 64, Adjacent),
    ];
    for (i, (tokens, len, rotated, pairing)) in sizes.into_iter().enumerate() {
        let caches = CACHE_TYPES.iter().copied().map(Some).chain([None]);
        for (j, cache) in caches.enumerate() {
            let target = cache.map_or("an output".to_owned(), |dtype| format!("a {dtype} cache"));
            let name =
                format!("fused norm {pairing:?} {rotated} of {tokens}x3x{len} into {target}");
            suite
                .case("rope", name, move |s| {
                    let x = s.input(F32, [tokens, 3, len], Fill::bell(1e-3)).rms_norm(1e-6)
                        * gain(s, len);
                    let x = x
                        .rope(s.ints([tokens], Fill::ids(9000)), &Rope::new(pairing, rotated, 1e6));
                    let Some(dtype) = cache else { return s.output(x) };
                    let ids =
                        s.ints([tokens], Fill::distinct_ids(tokens, 50).with(-1.0, |i| i == 2));
                    s.state(dtype, [50, 3 * len]).set_rows(ids, x.reshape([tokens, 3 * len]));
                })
                .sums()
                .fuses("rms_norm_mul_rope")
                .quick_if(matches!((i, j), (0, 0) | (1, 3) | (1, 5) | (2, 1)));
        }
    }
    suite
        .case("rope", "into a cache", |s| {
            let x = s
                .floats([3, 2, 64])
                .rope(s.ints([3], Fill::ids(99)), &Rope::new(Adjacent, 64, 1e4));
            s.state(F16, [9, 2, 64]).set_rows(s.ints([3], Fill::distinct_ids(3, 9)), x);
        })
        .sums();
    suite
        .case("rope", "unfusable: cached keys are an output", |s| {
            let x = s.floats([3, 2, 64]).rms_norm(1e-6) * gain(s, 64);
            let x = x.rope(s.graph.arange(3), &Rope::new(Halves, 64, 1e4));
            s.state(F16, [9, 2, 64]).set_rows(s.graph.arange(3), x);
            s.output(x);
        })
        .sums();
    suite
        .case("rope", "unfusable: the norm spans heads", |s| {
            let x = s.floats([3, 128]).rms_norm(1e-6) * gain(s, 128);
            s.output(x.reshape([3, 2, 64]).rope(s.graph.arange(3), &Rope::new(Halves, 64, 1e4)));
        })
        .sums();
}
