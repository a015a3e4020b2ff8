// Compares order keys, so that NaN wins on every device.

fn process(row: u32, first: u32) {
    var key = 0u;
    for (var column = first; column < part_end(); column += STRIDE) {
        let is_inside = (column + vec4(0u, 1u, 2u, 3u) < vec4(LEN)) | vec4(LEN % 4u == 0u);
        let quad = select(vec4(from_bits(MINUS_INFINITY_BITS)), x_quad(row, column), is_inside);
        key = max(key, max(order_key(quad.x), order_key(quad.y)));
        key = max(key, max(order_key(quad.z), order_key(quad.w)));
    }
    let largest = team_max(key);
    if is_live && thread % TEAM == 0u {
        emit(row * PARTS + part, from_order_key(largest));
    }
}
