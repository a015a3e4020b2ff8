// The largest value in the team's part of a row. It compares order keys, so that NaN wins on every
// device.

@uses rows/rows;
@requires fn SELF_quad(row: u32, column: u32) -> vec4<f32>;
@requires fn team_max(value: u32) -> u32;

fn SELF_total(row: u32, first: u32) -> f32 {
    var keys = vec4(0u);
    for (var offset = 0u; offset < PART_LEN; offset += STRIDE) {
        let is_inside = (quad_columns(first + offset) < vec4(LEN)) | vec4(LEN % PART_LEN == 0u);
        keys = max(keys, select(vec4(0u), order_keys(SELF_quad(row, first + offset)), is_inside));
    }
    return from_order_key(team_max(max(max(keys.x, keys.y), max(keys.z, keys.w))));
}
