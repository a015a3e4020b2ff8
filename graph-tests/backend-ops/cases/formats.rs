//! What block formats bring: codebooks in shared memory, scales that f16 cannot hold, and layouts.

use vkgraph::DType::{
    BF16, F32, IQ1_M, IQ1_S, IQ2_S, IQ2_XS, IQ3_S, IQ3_XXS, IQ4_NL, IQ4_XS, MXFP4, NVFP4, Q4_0,
    Q4_1, Q4_K, Q5_0, Q5_1, Q5_K, Q6_K, Q8_0,
};

use super::attention::{BASE, Problem};
use super::{rare_types, weight_types, whole_blocks};
use crate::case::Suite;
use crate::data::Fill;
use crate::golden::golden;

pub fn add(suite: &mut Suite) {
    codebooks(suite);
    scales(suite);
    blocks(suite);
    for dtype in rare_types() {
        // Enough blocks to reach every entry of the largest grid.
        suite
            .case("dequantize", format!("{dtype} many blocks"), move |s| {
                s.output(s.weight(dtype, [64, 17 * dtype.block_len()]).cast(F32));
            })
            .full();
        for queries in [1, 70] {
            let depths = [whole_blocks(dtype, 64); 2];
            Problem { queries, cells: 96, depths, types: [dtype; 2], ..BASE }
                .case(suite)
                .quick_if(dtype == IQ4_NL && queries == 1);
        }
    }
}

fn codebooks(suite: &mut Suite) {
    suite
        .case("add", "every codebook at once", |s| {
            let types = [IQ1_S, IQ1_M, IQ2_S, IQ3_S, IQ4_NL, IQ4_XS];
            s.output(
                types
                    .iter()
                    .fold(s.floats([3, 256]), |sum, &dtype| sum + s.weight(dtype, [3, 256])),
            );
        })
        .sums();
    for tokens in [4, 40] {
        // Long rows, so that the activations take all the shared memory that is left.
        suite
            .case("swiglu", format!("iq2_s gate and up, iq1_s addend tokens={tokens}"), move |s| {
                let x = s.floats([tokens, 1024]) * (1.0 / 32.0);
                let [gate, up] = [(); 2].map(|()| x.linear(s.weight(IQ2_S, [256, 1024])));
                s.output(gate.silu() * up + s.weight(IQ1_S, [256]));
            })
            .factors(IQ2_S)
            .stages(2)
            .quick_if(tokens == 4);
    }
    Problem { depths: [256; 2], types: [IQ2_S, IQ1_M], ..BASE }.case(suite).full();
}

/// Rows of 20 MXFP4 blocks, whose sizes go from 2^-60 to 2^60.
fn row_exponent(row: usize) -> i8 {
    (row * 37 % 121) as i8 - 60
}

fn scales(suite: &mut Suite) {
    let far_apart = || {
        Fill::Blocks(|index, block| {
            block[0] = block[0].wrapping_add_signed(row_exponent(index / 20) - (index % 7) as i8);
        })
    };
    // Brings every row's result to the same size, so that each counts in the comparison.
    let level = || Fill::each(|row, _| (-f64::from(row_exponent(row))).exp2());
    for tokens in [1, 40] {
        suite
            .case("mul_mat", format!("mxfp4 rows far beyond f16 tokens={tokens}"), move |s| {
                let product =
                    s.floats([tokens, 640]).linear(s.weight_of(MXFP4, [150, 640], far_apart()));
                s.output(product * s.weight_of(F32, [150], level()));
            })
            .factors(MXFP4);
        suite
            .case("swiglu", format!("mxfp4 up far beyond f16 tokens={tokens}"), move |s| {
                let x = s.floats([tokens, 640]);
                let gate = x.linear(s.weight(MXFP4, [150, 640]));
                let up = x.linear(s.weight_of(MXFP4, [150, 640], far_apart()));
                s.output(gate.silu() * up * s.weight_of(F32, [150], level()));
            })
            .factors(MXFP4)
            .stages(2)
            .quick_if(tokens == 40);
        for dtype in [IQ2_XS, IQ3_XXS] {
            suite
                .case("mul_mat", format!("{dtype} least scales tokens={tokens}"), move |s| {
                    // The f16 3 × 2^-24.
                    let tiny = Fill::Blocks(|_, block| block[..2].copy_from_slice(&[3, 0]));
                    s.output(s.floats([tokens, 512]).linear(s.weight_of(dtype, [32, 512], tiny)));
                })
                .factors(dtype)
                .quick_if(dtype == IQ2_XS && tokens == 40);
        }
    }
    // The f16 factors of a block are 771 × 2^-24. Q6_K has one, at its end.
    let at_the_start: fn(usize, &mut [u8]) = |_, block| block[..4].fill(3);
    let at_the_end: fn(usize, &mut [u8]) = |_, block| block[208..].fill(3);
    for (dtype, edit) in [(Q4_K, at_the_start), (Q5_K, at_the_start), (Q6_K, at_the_end)] {
        for tokens in [7, 16, 130] {
            suite
                .case("mul_mat", format!("{dtype} subnormal factors tokens={tokens}"), move |s| {
                    let weight = s.weight_of(dtype, [48, 768], Fill::Blocks(edit));
                    s.output(s.floats([tokens, 768]).linear(weight));
                })
                .factors(dtype)
                .quick_if(tokens == 130 && dtype != Q5_K);
        }
    }
    suite.case("dequantize", "nvfp4 every scale", |s| {
        let scales = Fill::Blocks(|index, block| block[..4].fill(index as u8));
        s.output(s.weight_of(NVFP4, [256, 64], scales).cast(F32));
    });
    suite.case("dequantize", "mxfp4 every normal scale", |s| {
        let scales = Fill::Blocks(|index, block| block[0] = 2 + index as u8);
        s.output(s.weight_of(MXFP4, [250, 32], scales).cast(F32));
    });
}

fn blocks(suite: &mut Suite) {
    for dtype in weight_types().filter(|dtype| dtype.is_quantized()) {
        let (len, size) = (dtype.block_len(), dtype.block_bytes());
        suite
            .case("to_blocks", format!("{dtype} rows of a view"), move |s| {
                let rows = s.weight(dtype, [40, 3 * len]);
                s.output(
                    rows.as_strided([2, 9, 3 * len], [3 * len, 12 * len, 1], 6 * len).to_blocks(),
                );
            })
            .exact()
            .quick_if(matches!(dtype, Q6_K | Q5_1));
        suite
            .case("from_blocks", format!("{dtype} parts of rows"), move |s| {
                let bytes = s.weight(dtype, [70, 5 * len]).to_blocks();
                s.output(bytes.slice(1, size..4 * size).from_blocks(dtype).cast(F32));
            })
            .quick_if(matches!(dtype, Q8_0 | IQ2_S));
    }
    let mut golden = golden!(suite, "quantize");
    for dtype in [Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, IQ4_NL] {
        golden
            .case("cpy", format!("as ggml rounds to {dtype}"), move |[x]| {
                vec![x.cast(dtype).cast(F32)]
            })
            .quick_if(dtype == IQ4_NL);
    }
    // So few digits often lie halfway between two levels, where any other rounding shows.
    for dtype in [Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, IQ4_NL] {
        suite
            .case("cpy", format!("bf16 with ties to {dtype}"), move |s| {
                let x = s.input(BF16, [256, 256], Fill::uniform(-150.0..150.0));
                s.output(x.cast(dtype).cast(F32));
            })
            .exact()
            .quick_if(matches!(dtype, Q4_1 | Q8_0));
    }
}
