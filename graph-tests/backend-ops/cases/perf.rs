//! The cases that are timed, at the sizes of models of 7 to 30 billion parameters.

use vkgraph::DType::{F16, F32, Q4_0, Q4_K, Q6_K, Q8_0};
use vkgraph::{DType, GridSample, Padding, Pairing, Rope, Stft};

use super::attention::{BASE, Problem, Sight};
use super::moe::Experts;
use super::weight_types;
use crate::case::{Set, Suite};
use crate::data::Fill;

pub fn add(suite: &mut Suite) {
    let first = suite.cases.len();
    products(suite);
    weight_types().for_each(|dtype| chained_product(suite, dtype));
    attention(suite);
    memory_bound(suite);
    without_a_peer(suite);
    composites(suite);
    suite.cases[first..].iter_mut().for_each(|case| case.set = Set::Perf);
}

fn product(suite: &mut Suite, dtype: DType, tokens: usize, [rows, len]: [usize; 2]) {
    suite.case("mul_mat", format!("{dtype} {rows}x{len} tokens={tokens}"), move |s| {
        s.output(s.floats([tokens, len]).linear(s.weight(dtype, [rows, len])));
    });
}

/// A product as decoding meets it: each waits for the one before, has activations of its own, and
/// finds no weights in a cache. `benches/ggml_matvec.c` measures the same in ggml.
fn chained_product(suite: &mut Suite, dtype: DType) {
    const LINKS: usize = 128;
    const DISTINCT_BYTES: usize = 256 << 20;
    let [rows, len] = [4096, 14_336];
    let count = DISTINCT_BYTES.div_ceil(rows * len / dtype.block_len() * dtype.block_bytes());
    suite
        .case("mul_mat", format!("chained {dtype} {rows}x{len}"), move |s| {
            let matrices: Vec<_> = (0..count).map(|_| s.weight(dtype, [rows, len])).collect();
            // Each product overwrites the start of the next one's activations.
            let vectors = [(); 2].map(|()| s.state(F32, [1, len]));
            for i in 0..LINKS {
                let product = vectors[i % 2].linear(matrices[i % count]) / (len as f32).sqrt();
                vectors[1 - i % 2].slice(1, ..rows).assign(product);
            }
        })
        .links = Some(LINKS);
}

fn products(suite: &mut Suite) {
    for tokens in [1, 512] {
        weight_types().for_each(|dtype| product(suite, dtype, tokens, [4096, 14_336]));
        for size in [[4096, 4096], [1024, 4096], [14_336, 4096]] {
            product(suite, Q4_0, tokens, size);
            product(suite, Q4_K, tokens, size);
        }
        product(suite, Q8_0, tokens, [3072, 1024]);
        suite.case(
            "swiglu",
            format!("q4_k norm, gate and up 14336x4096 tokens={tokens}"),
            move |s| {
                let x = s.floats([tokens, 4096]).rms_norm(1e-5) * s.weight(F32, [4096]);
                let [gate, up] = [(); 2].map(|()| x.linear(s.weight(Q4_K, [14_336, 4096])));
                s.output(gate.silu() * up);
            },
        );
        let up = Experts {
            dtype: Q4_K,
            count: 128,
            rows: 768,
            len: 2048,
            tokens,
            slots: 8,
            shared: true,
        };
        up.case(suite, "", None);
        Experts { dtype: Q6_K, rows: 2048, len: 768, shared: false, ..up }.case(suite, "", None);
    }
    for tokens in [2, 4, 8, 16, 64] {
        product(suite, Q4_K, tokens, [4096, 14_336]);
    }
    product(suite, Q6_K, 1, [128_256, 4096]);
    product(suite, F16, 4096, [4096, 4096]);
}

fn attention(suite: &mut Suite) {
    let model = Problem { groups: 8, depths: [128; 2], ..BASE };
    for (queries, cells) in [(1, 256), (1, 8192), (8, 8192), (512, 512), (512, 8192)] {
        let problem = Problem { queries, cells, sight: Sight::Causal(cells), ..model };
        problem.case(suite);
        if cells > 512 && queries != 8 {
            Problem { types: [Q8_0; 2], ..problem }.case(suite);
            Problem { groups: 32, group_size: 1, ..problem }.case(suite);
            for page_len in [64, 256] {
                super::paged_attention::shuffled(suite, problem, page_len);
            }
        }
    }
    for (depth, dtype) in [(64, F16), (96, Q8_0), (128, Q8_0), (256, F16), (256, Q8_0)] {
        let heads = Problem { cells: 8192, depths: [depth; 2], types: [dtype; 2], ..model };
        for queries in [1, 512] {
            let problem = Problem { queries, sight: Sight::Causal(8192), ..heads };
            super::paged_attention::shuffled(suite, problem, 64);
        }
    }
    Problem { queries: 512, cells: 4096, sight: Sight::Masked, ..model }.case(suite);
    let whisper = Problem { queries: 1500, cells: 1500, groups: 6, group_size: 1, ..BASE };
    let smol = Problem { queries: 512, cells: 512, groups: 3, group_size: 3, ..BASE };
    for types in [[F16; 2], [F32; 2]] {
        Problem { types, ..whisper }.case(suite);
        Problem { types, sight: Sight::Causal(512), ..smol }.gradient_case(suite);
    }
}

fn memory_bound(suite: &mut Suite) {
    // The larger size is 256 MiB.
    for tokens in [1, 16_384] {
        let (shape, name) = ([tokens, 4096], format!("{tokens}x4096"));
        suite.case("add", &name, move |s| s.output(s.floats(shape) + s.floats(shape)));
        suite.case("swiglu", &name, move |s| s.output(s.floats(shape).silu() * s.floats(shape)));
        suite.case("cpy", format!("{name} to f16"), move |s| s.output(s.floats(shape).cast(F16)));
        suite.case("cont", &name, move |s| s.output(s.floats(shape).contiguous()));
        suite.case("concat", &name, move |s| {
            s.output(s.graph.concat(&[s.floats([tokens, 1024]), s.floats([tokens, 3072])], 1));
        });
        suite.case("permute", format!("{name} heads first"), move |s| {
            s.output(s.floats([tokens, 32, 128]).transpose(0, 1));
        });
        suite.case("gelu", &name, move |s| s.output(s.floats(shape).gelu()));
        suite.case("sum_cols", &name, move |s| s.output(s.floats(shape).sum(0)));
        suite.case("cumsum", &name, move |s| s.output(s.floats(shape).cumsum(-1)));
        suite.case("transpose", &name, move |s| s.output(s.floats(shape).transpose(0, 1)));
        suite.case("sum_rows", &name, move |s| s.output(s.floats(shape).sum(-1)));
        suite.case("soft_max", &name, move |s| s.output(s.floats(shape).softmax()));
        suite.case("norm", &name, move |s| s.output(s.floats(shape).layer_norm(1e-5)));
        suite.case("rms_norm", &name, move |s| {
            s.output(s.floats(shape).rms_norm(1e-5) * s.floats([4096]))
        });
        suite.case("rope", &name, move |s| {
            let rope = Rope::new(Pairing::Halves, 128, 5e5);
            s.output(s.floats([tokens, 32, 128]).rope(s.graph.arange(tokens), &rope));
        });
        suite.case("get_rows", format!("q4_k {name}"), move |s| {
            s.output(s.weight(Q4_K, [32_000, 4096]).get_rows(s.ints([tokens], Fill::ids(32_000))));
        });
        suite.case("get_rows", &name, move |s| {
            s.output(
                s.floats(shape).get_rows(s.ints([tokens], Fill::distinct_ids(tokens, tokens))),
            );
        });
        suite.case("l2_norm", &name, move |s| s.output(s.floats(shape).l2_norm(1e-5)));
        suite.case("group_norm", &name, move |s| {
            s.output(s.floats([1, tokens * 4, 32, 32]).group_norm(tokens.min(1024), 1e-5))
        });
        suite.case("pad", &name, move |s| {
            s.output(s.floats(shape).pad([[1, 1]; 2], Padding::Constant(0.0)))
        });
        suite.case("topk_moe", format!("8 of {tokens}x128"), move |s| {
            let (weights, ids) = s.floats([tokens, 128]).softmax().top_k(8);
            s.output(weights / weights.sum(-1));
            s.output(ids);
        });
    }
    for len in [32_768, 65_536, 151_936] {
        let (shape, name) = ([(1 << 26) / len, len], format!("256 MiB in rows of {len}"));
        suite.case("soft_max", &name, move |s| s.output(s.floats(shape).softmax()));
        suite.case("norm", &name, move |s| s.output(s.floats(shape).layer_norm(1e-5)));
        suite.case("rms_norm", &name, move |s| s.output(s.floats(shape).rms_norm(1e-5)));
    }
    suite.case("argmax", "1x151936", |s| s.output(s.floats([1, 151_936]).argmax()));
    suite.case("top_k", "40 of 1x151936", |s| s.output(s.floats([1, 151_936]).top_k(40).1));
}

/// Ops of ggml that `raced` lacks. The first ones read 256 MiB.
fn without_a_peer(suite: &mut Suite) {
    const NAME: &str = "16384x4096";
    for len in [64, 512] {
        suite.case("fwht", format!("{NAME} in rows of {len}"), move |s| {
            s.output(s.floats([(1 << 26) / len, len]).fwht());
        });
    }
    suite.case("dsv4_hc_pre", NAME, |s| {
        s.output(s.floats([4096, 4, 4096]).mix_streams(s.floats([4096, 4, 1])));
    });
    suite.case("dsv4_hc_post", NAME, |s| {
        let spread = s.floats([4096, 4, 1]) * s.floats([4096, 1, 4096]);
        s.output(spread + s.floats([4096, 4, 4096]).mix_streams(s.floats([4096, 4, 4])));
    });
    suite.case("col2im_1d", NAME, |s| s.output(s.floats([16_384, 4096]).col2im_1d(16, 8, 4)));
    suite.case("cross_entropy_loss", NAME, |s| {
        s.output(s.floats([16_384, 4096]).cross_entropy(s.floats([16_384, 4096])));
    });
    suite.case("dsv4_hc_comb", "4096 tokens", |s| {
        s.output(s.floats([4096, 4, 4]).sinkhorn(20, 1e-6));
    });
    for tokens in [1, 512] {
        suite.case(
            "lightning_indexer",
            format!("64 heads, 8192 cells, tokens={tokens}"),
            move |s| {
                let (keys, weights) = (s.state(F16, [1, 8192, 128]), s.floats([1, tokens, 64]));
                s.output(s.floats([1, tokens, 64, 128]).lightning_indexer(keys, weights));
            },
        );
    }
}

/// Ops of many dispatches, at the sizes of Whisper and GroundingDINO.
fn composites(suite: &mut Suite) {
    suite.case("fft", "4096x512", |s| s.output(s.floats([4096, 512, 2]).fft()));
    suite.case("stft", "30 s of speech", |s| {
        s.output(s.floats([480_000]).stft(s.floats([400]), &Stft::new(400, 160)));
    });
    suite.case("grid_sample_2d", "64x256x256", |s| {
        let grid = s.input(F32, [1, 256, 256, 2], Fill::uniform(-1.0..1.0));
        s.output(s.floats([1, 64, 256, 256]).grid_sample(grid, &GridSample::new()));
    });
    for queries in [900, 13_294] {
        suite.case("ms_deform_attn", format!("queries={queries}"), move |s| {
            let levels = [[100, 100], [50, 50], [25, 25], [13, 13]];
            let locations = s.input(F32, [1, queries, 8, 4, 4, 2], Fill::uniform(0.0..1.0));
            let weights = s.floats([1, queries, 8, 4, 4]);
            s.output(s.floats([1, 13_294, 8, 32]).ms_deform_attn(&levels, locations, weights));
        });
    }
}
