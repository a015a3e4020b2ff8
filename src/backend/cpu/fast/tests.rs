//! `backend-ops test --device cpu` covers the instruction set of the machine that it runs on.
//! These cover the portable form.

use super::floats::AddRows;
use super::*;

const ROWS: usize = 5;

fn wave(len: usize, phase: f32) -> Vec<f32> {
    (0..len).map(|i| (i as f32 * 0.73 + phase).sin() * (1.0 + (i % 37) as f32 / 20.0)).collect()
}

fn panel(dtype: DType, bytes: &[u8], row_len: usize) -> Panel<'_> {
    Panel { dtype, bytes, stride: dtype.bytes(row_len), rows: ROWS, row_len }
}

/// `inputs` hold the numbers `values`.
fn check_products<T>(dtype: DType, inputs: &[Vec<T>], values: &[Vec<f32>])
where
    for<'a, 'b> Multiply<'a, 'b, T>: Job,
{
    let len = values[0].len();
    let bytes = dtype.encode(&wave(ROWS * len, 0.3)).unwrap();
    let mut outs = vec![[0.0; ROWS]; inputs.len()];
    let mut products: Vec<_> =
        inputs.iter().zip(&mut outs).map(|(input, out)| Product { input, out }).collect();
    Multiply { panel: panel(dtype, &bytes, len), products: &mut products }.run(Portable);
    for (x, out) in values.iter().zip(outs) {
        for (row, got) in dtype.decode(&bytes).unwrap().chunks(len).zip(out) {
            let expected = crate::backend::cpu::matmul::exact_dot(row, x) as f32;
            assert!(
                (got - expected).abs() < 1e-6 * len as f32 * 127.0,
                "{dtype}: {got} {expected}"
            );
        }
    }
}

#[test]
fn portable_float_products_are_right() {
    let inputs: Vec<_> = (0..5).map(|i| wave(75, i as f32)).collect();
    for dtype in [DType::F32, DType::F16, DType::BF16] {
        check_products(dtype, &inputs, &inputs);
    }
}

#[test]
fn portable_integer_products_are_right() {
    // Integers that reach 127 in each block are rounded without loss.
    let value =
        |i: usize| if i.is_multiple_of(32) { -127.0 } else { (i * 89 % 251) as f32 - 125.0 };
    let values: Vec<Vec<f32>> =
        (0..5).map(|n| (n * 512..(n + 1) * 512).map(value).collect()).collect();
    let inputs: Vec<Vec<_>> =
        values.iter().map(|x| x.as_chunks().0.iter().map(round).collect()).collect();
    for &dtype in DType::ALL.iter().filter(|&&dtype| has_integer_kernel(dtype)) {
        check_products(dtype, &inputs, &values);
    }
}

#[test]
fn portable_row_sums_leave_out_negative_weights() {
    let (len, weights) = (75, [0.5, 2.0, -1.0, 0.0, 1.0]);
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
