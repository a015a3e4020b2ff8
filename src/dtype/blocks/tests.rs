//! Compares with other implementations through `graph-tests/golden/blocks.py`, which feeds them
//! the same seeded data.

use super::*;

const GOLDEN: &str = include_str!("../../../graph-tests/golden/blocks.txt");

/// Enough to reach every entry of every codebook.
const BLOCKS: usize = 1024;

fn splitmix(index: usize) -> u64 {
    let z = (index as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let z = (z ^ z >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let z = (z ^ z >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    z ^ z >> 31
}

fn digest(words: impl Iterator<Item = u32>) -> String {
    let terms = words.enumerate().map(|(i, word)| u64::from(word).wrapping_mul(splitmix(i) | 1));
    format!("{:016x}", terms.fold(0, u64::wrapping_add))
}

/// Bell-shaped values with outliers, after a block of zeros.
fn weights() -> Vec<f32> {
    let value = |i: usize| {
        let [a, b, c, d, outlier, ..] = splitmix(i).to_le_bytes().map(f32::from);
        (a + b + c + d - 510.0) * if outlier < 3.0 { 0.004 } else { 0.001 }
    };
    (0..16384).map(|i| if i < 256 { 0.0 } else { value(i) }).collect()
}

fn golden(kind: &str) -> Vec<(DType, &'static str)> {
    let rows = GOLDEN.lines().map(|line| line.split(' ').collect::<Vec<_>>());
    let rows: Vec<_> =
        rows.filter(|row| row[0] == kind).map(|row| (row[1].parse().unwrap(), row[2])).collect();
    assert!(!rows.is_empty());
    rows
}

fn round_trip(dtype: DType, values: &[f32]) -> Vec<f32> {
    dtype.decode(&dtype.encode(values).unwrap()).unwrap()
}

fn rms_error(dtype: DType, values: &[f32]) -> f64 {
    let misses = round_trip(dtype, values).into_iter().zip(values).map(|(a, b)| f64::from(a - b));
    (misses.map(|miss| miss * miss).sum::<f64>() / values.len() as f64).sqrt()
}

#[test]
fn random_blocks_decode_to_the_same_bits_as_elsewhere() {
    let rows = golden("decode");
    for &(dtype, expected) in &rows {
        let bytes: Vec<u8> = (0..BLOCKS * dtype.block_bytes()).map(|i| splitmix(i) as u8).collect();
        let values = dtype.decode(&bytes).unwrap();
        let bits = values.iter().map(|value| if value.is_nan() { 1 } else { value.to_bits() });
        assert_eq!(digest(bits), expected, "{dtype}");
    }
    let unchecked = |dtype: &&DType| rows.iter().all(|row| row.0 != **dtype);
    let unchecked: Vec<_> = DType::ALL.iter().filter(unchecked).collect();
    assert_eq!(unchecked, [&DType::Q2_0, &DType::Bool, &DType::U8]);
}

#[test]
fn q2_0_counts_from_minus_one_in_the_lowest_bits() {
    let mut block = [0b01_01_01_01; 18];
    block[..2].copy_from_slice(&f16::from_f32(0.5).to_le_bytes());
    (block[2], block[17]) = (0b11_10_01_00, 0b00_01_01_11);
    let mut expected = [0.0; 64];
    expected[..4].copy_from_slice(&[-0.5, 0.0, 0.5, 1.0]);
    expected[60..].copy_from_slice(&[1.0, 0.0, 0.0, -0.5]);
    assert_eq!(DType::Q2_0.decode(&block).unwrap(), expected);
}

#[test]
fn simple_types_encode_to_the_same_bytes_as_elsewhere() {
    for (dtype, expected) in golden("encode") {
        let bytes = dtype.encode(&weights()).unwrap();
        assert_eq!(digest(bytes.into_iter().map(u32::from)), expected, "{dtype}");
    }
}

#[test]
fn k_quants_lose_no_more_than_those_of_ggml() {
    for (dtype, theirs) in golden("error") {
        let ours = rms_error(dtype, &weights());
        assert!(ours <= theirs.parse().unwrap(), "{dtype}: {ours} against {theirs}");
    }
}

#[test]
fn iq4_nl_keeps_its_own_levels_and_rounds_to_the_nearest() {
    let levels: Vec<f32> = super::codebooks::IQ4.repeat(2).into_iter().map(f32::from).collect();
    let mut nudged: Vec<f32> = levels.iter().map(|level| level + 4.0).collect();
    nudged[0] = levels[0];
    let fitted = round_trip(DType::IQ4_NL, &nudged);
    let scale = fitted[0] / levels[0];
    assert_eq!(fitted, Vec::from_iter(levels.iter().map(|level| level * scale)));
    assert_eq!(round_trip(DType::IQ4_NL, &levels), levels);
}

#[test]
fn k_quants_fit_flat_one_sided_and_tiny_blocks() {
    let ramp = |start: f32, step: f32| (0..256).map(|i| start + step * i as f32).collect();
    let cases: [Vec<f32>; 6] = [
        ramp(0.0, 0.0),
        ramp(3.0, 0.0),
        ramp(-3.0, 0.0),
        ramp(1.0, 0.01),
        ramp(-1.0, -0.01),
        ramp(-2e-5, 2e-7),
    ];
    for dtype in [DType::Q4_K, DType::Q5_K, DType::Q6_K] {
        for values in &cases {
            let bound = f64::from(fit::peak(values).abs()) / 30.0;
            assert!(rms_error(dtype, values) <= bound, "{dtype} from {}", values[0]);
        }
    }
}

#[test]
fn a_value_that_is_not_finite_stays_so() {
    for (dtype, _) in golden("encode").into_iter().chain(golden("error")) {
        for bad in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
            let mut values = [0.25; 256];
            values[5] = bad;
            assert!(!round_trip(dtype, &values)[5].is_finite(), "{dtype} {bad}");
        }
    }
}

#[test]
fn partial_blocks_and_types_with_no_encoder_are_errors() {
    assert!(DType::Q4_0.decode(&[0; 19]).unwrap_err().to_string().contains("19 bytes"));
    assert!(DType::Q4_0.encode(&[0.0; 33]).unwrap_err().to_string().contains("33 values"));
    assert!(DType::IQ2_S.encode(&[0.0; 256]).unwrap_err().to_string().contains("IQ2_S"));
}

#[test]
fn blocks_without_large_scales_fit_in_f16() {
    let is_checked = |dtype: &DType| has_plain_scales(*dtype) && *dtype != DType::MXFP4;
    for dtype in golden("decode").into_iter().map(|(dtype, _)| dtype).filter(is_checked) {
        let size = dtype.block_bytes();
        let mut bytes: Vec<u8> = (0..BLOCKS * size).map(|i| splitmix(i) as u8).collect();
        let places = scales::places(dtype).unwrap();
        assert_eq!(has_large_scales(dtype, &bytes), !places.is_empty(), "{dtype}");
        for (block, &at) in (0..BLOCKS).flat_map(|block| places.iter().map(move |at| (block, at))) {
            bytes[block * size + at..][..2].copy_from_slice(&f16::from_f32(-7.99).to_le_bytes());
        }
        assert!(!has_large_scales(dtype, &bytes), "{dtype}");
        assert!(dtype.decode(&bytes).unwrap().iter().all(|x| x.abs() < 32768.0), "{dtype}");
    }
}
