// Compares order keys, so that NaN wins on every device.

fn process(row: u32, first: u32) {
    var key = 0u;
    for (var column = first; column < part_end(); column += STRIDE) {
        let quad = padded(x_quad(row, column), column, from_bits(MINUS_INFINITY_BITS));
        key = max(key, max(order_key(quad.x), order_key(quad.y)));
        key = max(key, max(order_key(quad.z), order_key(quad.w)));
    }
    let largest = team_max(key);
    if is_live && thread % TEAM == 0u {
        emit(row * PARTS + part, from_order_key(largest));
    }
}
