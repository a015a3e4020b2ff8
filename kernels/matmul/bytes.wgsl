// Activations as signed bytes, and their products with quants.

// Adding 1.5 × 2^23 rounds to nearest, and leaves the integer in the low bits.
const ROUNDER = 12582912f;

// Compared as integers, so that a NaN is the largest, and reaches the scale.
fn largest_magnitude_bits(values: vec4<f32>) -> u32 {
    let bits = bitcast<vec4<u32>>(abs(values));
    return max(max(bits.x, bits.y), max(bits.z, bits.w));
}

// Four bytes, in units of `largest / 127`.
fn round_to_bytes(values: vec4<f32>, largest: f32) -> u32 {
    return pack_bytes(bitcast<vec4<i32>>(fma(values, vec4(127.0 / max(largest, 1e-35)), vec4(ROUNDER))));
}

fn dot16(a: vec4<u32>, b: vec4<u32>) -> i32 {
    let first_eight = dot4I8Packed(a.x, b.x) + dot4I8Packed(a.y, b.y);
    return first_eight + dot4I8Packed(a.z, b.z) + dot4I8Packed(a.w, b.w);
}
