// TQ1_0: d × (q - 1), in blocks of 8 chunks. Planes: three runs of 16 bytes, 4 more bytes, f16 d.
//
// A byte is a fraction of 256 whose base-3 digits are quants. Chunks 0 to 4 are the digits of the
// first two runs. The next five half chunks are those of the third run, and the last half chunk
// is four digits of the last 4 bytes.

@uses formats/blocks, formats/chunk;

struct TQ1_0 {
    low: vec4<u32>,
    high: vec4<u32>,
    last: u32,
    scales: u32,
}

// The first digit of each byte after it is multiplied by a power of 3. Products need 16 bits, so
// even and odd bytes go apart.
fn leading_trits(bytes: vec4<u32>, powers: vec4<u32>) -> vec4<u32> {
    let mask = vec4(0x00ff00ffu);
    let even = (((bytes & mask) * powers) & mask) * 3u;
    let odd = ((((bytes >> vec4(8u)) & mask) * powers) & mask) * 3u;
    return ((even >> vec4(8u)) & mask) | (odd & ~mask);
}

fn decode_tq1_0(packed: TQ1_0, chunk: u32) -> Chunk {
    let shift = chunk % 4u * 8u;
    // The powers of 3 for each chunk's halves, a byte each.
    let table = select(vec2(0x1b090301u), vec2(0x51090151u, 0x001b0351u), chunk % 8u >= 4u);
    let powers = (table >> vec2(shift)) & vec2(255u);
    let is_last = chunk % 8u == 7u;
    let high_bytes = select(packed.high, vec4(packed.last), is_last);
    let high = leading_trits(high_bytes, select(vec4(powers.y), vec4(1u, 3u, 9u, 27u), is_last));
    let scale = vec2(f16_in(packed.scales, chunk / 8u));
    return Chunk(leading_trits(packed.low, vec4(powers.x)), high, scale, -scale);
}

// For each operand:

fn SELF_fetch(start: u32, chunk: u32) -> TQ1_0 {
    let runs = chunk / 8u * 3u + select(vec2(0u, 1u), vec2(2u), chunk % 8u >= 5u);
    return TQ1_0(
        SELF_load16(start, 0u, runs.x),
        SELF_load16(start, 0u, runs.y),
        SELF_load4(start, 48u, chunk / 8u),
        SELF_load4(start, 52u, chunk / 16u),
    );
}
