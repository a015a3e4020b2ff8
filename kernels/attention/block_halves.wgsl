// Quantized keys or values as f16, divided by SELF_HEADROOM so that none overflows.

@uses formats/chunk;
@requires const SELF_HEADROOM: f32;
@requires alias SELF_Packed;
@requires fn SELF_decode(packed: SELF_Packed, chunk: u32) -> Chunk;

fn SELF_halves(packed: SELF_Packed, run: u32, octet: u32) -> vec4<u32> {
    var chunk = SELF_decode(packed, run);
    chunk.scale /= SELF_HEADROOM;
    chunk.bias /= SELF_HEADROOM;
    return pack_octet(octet_values(chunk, octet));
}
