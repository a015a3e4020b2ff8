//! `backend-ops test --device cpu` covers the best instruction set of the machine that it runs on.
//! These cover the others too.

use super::floats::AddRows;
use super::*;
use crate::backend::cpu::matmul::exact_dot;
use crate::dtype::DType;
use crate::dtype::blocks::Chunk;

const ROWS: usize = 19;

fn wave(len: usize, phase: f32) -> Vec<f32> {
    (0..len).map(|i| (i as f32 * 0.73 + phase).sin() * (1.0 + (i % 37) as f32 / 20.0)).collect()
}

fn panel(dtype: DType, bytes: &[u8], row_len: usize) -> Panel<'_> {
    Panel { dtype, bytes, stride: dtype.bytes(row_len), rows: ROWS, row_len }
}

/// `inputs` hold the numbers `values`.
fn check_products<T>(dtype: DType, bytes: &[u8], inputs: &[Vec<T>], values: &[Vec<f32>])
where
    for<'a, 'b> Multiply<'a, 'b, T>: Job,
{
    let len = values[0].len();
    let mut chunks = vec![Chunk::default(); ROWS * len / 32];
    let mut panel = panel(dtype, bytes, len);
    if dtype.is_quantized() && !is_read_in_place(dtype) {
        panel = panel.unpacked(&mut chunks);
    }
    for (set, count) in (0..3).flat_map(|set| [1, 2, 3, inputs.len()].map(|count| (set, count))) {
        let mut outs = vec![[0.0; ROWS]; count];
        let mut products: Vec<_> =
            inputs.iter().zip(&mut outs).map(|(input, out)| Product { input, out }).collect();
        let job = Multiply { panel, products: &mut products };
        match set {
            0 => job.run(Portable),
            #[cfg(target_arch = "x86_64")]
            1 if let Some(avx2) = avx2::Avx2::detect() => avx2.run(job),
            _ => dispatch(job),
        }
        for (x, out) in values.iter().zip(outs) {
            for (row, got) in dtype.decode(bytes).unwrap().chunks(len).zip(out) {
                let expected = exact_dot(row, x) as f32;
                let size = (exact_dot(row, row) * exact_dot(x, x)).sqrt() as f32;
                assert!((got - expected).abs() < 1e-6 * size, "{dtype}, {set}: {got} {expected}");
            }
        }
    }
}

#[test]
fn float_products_are_right() {
    let inputs: Vec<_> = (0..13).map(|i| wave(139, i as f32)).collect();
    for dtype in [DType::F32, DType::F16, DType::BF16] {
        check_products(dtype, &dtype.encode(&wave(ROWS * 139, 0.3)).unwrap(), &inputs, &inputs);
    }
}

#[test]
fn integer_products_are_right_with_the_largest_quants() {
    for &dtype in DType::ALL.iter().filter(|dtype| dtype.is_quantized()) {
        let len = 352_usize.next_multiple_of(dtype.block_len());
        // Integers that reach 127 in each group are rounded without loss.
        let value = |i: usize| match i {
            _ if i < len || i.is_multiple_of(16) => -127.0,
            _ => (i * 89 % 251) as f32 - 125.0,
        };
        let values: Vec<Vec<f32>> =
            (0..4).map(|n| (n * len..(n + 1) * len).map(value).collect()).collect();
        let mut inputs = vec![bytemuck::zeroed_vec(len.div_ceil(SPAN)); values.len()];
        inputs.iter_mut().zip(&values).for_each(|(out, x)| round(x, group_len(dtype), out));

        // Any bytes make a block, if its scales come out moderate. Most bits of these are set.
        let mut seed = 1_u32;
        let mut byte = || {
            seed = seed.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
            if seed >> 30 == 0 { (seed >> 16) as u8 } else { u8::MAX }
        };
        let is_moderate = |block: &Vec<u8>| {
            let values = dtype.decode(block).unwrap();
            values.iter().all(|x| x.abs() < 1e9) && values.iter().any(|x| x.abs() > 1e-9)
        };
        let blocks = std::iter::repeat_with(|| (0..dtype.block_bytes()).map(|_| byte()).collect());
        let blocks = blocks.filter(is_moderate).take(ROWS * len / dtype.block_len());
        check_products(dtype, &Vec::from_iter(blocks.flatten()), &inputs, &values);
    }
}

#[test]
fn functions_agree_with_their_definitions_over_the_whole_range() {
    let special = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY, f32::MAX, f32::MIN, 0.0, 1e-40];
    let inputs = Vec::from_iter((-11_000..11_000).map(|i| i as f32 / 99.7).chain(special));
    for func in functions::VECTORIZED {
        let mut values = inputs.clone();
        apply(func, &mut values);
        for (&x, got) in inputs.iter().zip(values) {
            let expected = (func.on_floats().unwrap().value)([x; 4]);
            let floor = if func == Func::Exp { 1e-44 } else { 1e-7 * x.abs().min(6.0) };
            let is_close = (got - expected).abs() <= 3e-7 * expected.abs() + floor;
            let is_same = got == expected || got.is_nan() && expected.is_nan();
            assert!(is_close || is_same, "{func:?} of {x}: {got} {expected}");
        }
    }
}

#[test]
fn portable_row_sums_leave_out_negative_weights() {
    let (len, weights) = (107, [0.5, 2.0, -1.0, 0.0, 1.0]);
    let mut values = wave(ROWS * len, 0.0);
    values[2 * len..3 * len].fill(f32::NAN);
    let mut sums = vec![1.0; len];
    let panel = panel(DType::F32, bytemuck::cast_slice(&values), len);
    AddRows { panel, weights: &weights, sums: &mut sums }.run(Portable);
    for (i, sum) in sums.iter().enumerate() {
        let expected = 1.0 + 0.5 * values[i] + 2.0 * values[len + i] + values[4 * len + i];
        assert!((sum - expected).abs() < 1e-5, "column {i}: {sum} {expected}");
    }
}
