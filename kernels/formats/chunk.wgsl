// What every block format decodes to: 32 consecutive elements as signed bytes, with a scale and
// a bias for each half. Element i of the low half is `scale.x * low[i] + bias.x`.
//
// The file of a format such as Q4_0 defines:
//   struct Q4_0                   the raw bits of one chunk
//   decode_q4_0(packed, chunk)    gives the Chunk
//   SELF_fetch(start, chunk)      loads the bits from operand SELF's row at 16-byte unit `start`
// Loading is apart from decoding so that kernels can have many loads in flight.
// `src/dtype/planar/planes.rs` describes the planes that a row consists of.

struct Chunk {
    low: vec4<u32>,
    high: vec4<u32>,
    scale: vec2<f32>,
    bias: vec2<f32>,
}

// Byte i holds element i in its low nibble, and element i + 16 in its high one.
fn low_nibbles(bytes: vec4<u32>) -> vec4<u32> {
    return bytes & vec4(0x0f0f0f0fu);
}

fn high_nibbles(bytes: vec4<u32>) -> vec4<u32> {
    return (bytes >> vec4(4u)) & vec4(0x0f0f0f0fu);
}

// Bits 2w and 2w + 1 of byte b hold element 4w + b.
fn bit_pairs(word: u32) -> vec4<u32> {
    return (vec4(word) >> vec4(0u, 2u, 4u, 6u)) & vec4(0x03030303u);
}

// Bit w of byte b, for w below 4, becomes bit `place` of element 4w + b.
fn single_bits(word: u32, place: u32) -> vec4<u32> {
    return (vec4(word << place) >> vec4(0u, 1u, 2u, 3u)) & vec4(0x01010101u << place);
}

fn two_nibbles(byte: u32) -> vec2<u32> {
    return vec2(byte, byte >> 4u) & vec2(15u);
}

// Half `index % 2` of a word, as an f16.
fn f16_in(word: u32, index: u32) -> f32 {
    return unpack2x16float(word >> (index % 2u * 16u)).x;
}

// The scale and bias of a chunk of Q4_K or Q5_K. The header holds two f16 factors, then eight
// 6-bit scales and minima: the first four of each in the low bits of y and z, the last four in
// the nibbles of w with their top bits in the spare bits of y and z.
fn k_scale_and_bias(header: vec4<u32>, chunk: u32) -> vec2<f32> {
    let bytes = header.yzw >> vec3(chunk % 4u * 8u);
    let early = bytes.xy & vec2(63u);
    let late = (vec2(bytes.z, bytes.z >> 4u) & vec2(15u)) | ((bytes.xy >> vec2(2u)) & vec2(48u));
    let integers = select(early, late, chunk % 8u >= 4u);
    return unpack2x16float(header.x) * vec2<f32>(integers) * vec2(1.0, -1.0);
}

// The quants of elements 8 × octet to 8 × octet + 7.
fn octet_quants(chunk: Chunk, octet: u32) -> vec2<u32> {
    let half = select(chunk.low, chunk.high, octet >= 2u);
    return select(half.xy, half.zw, octet % 2u == 1u);
}

fn octet_scale_and_bias(chunk: Chunk, octet: u32) -> vec2<f32> {
    return select(vec2(chunk.scale.x, chunk.bias.x), vec2(chunk.scale.y, chunk.bias.y), octet >= 2u);
}

fn octet_values(chunk: Chunk, octet: u32) -> mat2x4<f32> {
    let quants = octet_quants(chunk, octet);
    let line = octet_scale_and_bias(chunk, octet);
    return mat2x4(
        fma(vec4<f32>(signed_bytes(quants.x)), line.xxxx, line.yyyy),
        fma(vec4<f32>(signed_bytes(quants.y)), line.xxxx, line.yyyy),
    );
}

// The built-in unpack4xI8 would need 8-bit integer types.
fn signed_bytes(word: u32) -> vec4<i32> {
    return (vec4(bitcast<i32>(word)) << vec4(24u, 16u, 8u, 0u)) >> vec4(24u);
}
