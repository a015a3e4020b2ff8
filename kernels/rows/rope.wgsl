// Rotates the pairs of each row, after an optional RMS norm with a gain.

@uses rows/rotation, rows/rows;
@requires fn x, head_gain(index: u32) -> f32;
@requires fn x_quad, head_gain_quad, cosines_quad, sines_quad(row: u32, column: u32) -> vec4<f32>;
@requires fn team_sum(value: f32) -> f32;
@requires fn emit_quad(row: u32, column: u32, r0: vec4<f32>);

fn gained(row: u32, column: u32) -> f32 {
    return x(row * LEN + column) * head_gain(row * LEN + column);
}

fn gained_quad(row: u32, column: u32) -> vec4<f32> {
    return x_quad(row, column) * head_gain_quad(row, column);
}

fn rotated_quad(row: u32, column: u32) -> vec4<f32> {
    var quad = gained_quad(row, column);
    if column >= 2u * PAIRS {
        return quad;
    }
    if PAIRS % 4u != 0u {
        @unroll for (var k = 0u; k < 4u; k++) {
            if column + k < 2u * PAIRS {
                let turn = turn_of(row, column + k);
                quad[k] = turned(turn, column + k, quad[k], gained(row, turn.partner));
            }
        }
        return quad;
    }
    // Whole quads rotate with whole quads, so every load is a wide one.
    if ADJACENT {
        let angles = column / 8u * 4u;
        let c = cosines_quad(row, angles);
        let s = sines_quad(row, angles);
        let is_late = column % 8u == 4u;
        let sine = select(s.xxyy, s.zzww, is_late) * vec4(-1.0, 1.0, -1.0, 1.0);
        return quad * select(c.xxyy, c.zzww, is_late) + quad.yxwz * sine;
    }
    let is_first = column < PAIRS;
    let partner = gained_quad(row, select(column - PAIRS, column + PAIRS, is_first));
    let sine = sines_quad(row, column % PAIRS) * select(1.0, -1.0, is_first);
    return quad * cosines_quad(row, column % PAIRS) + partner * sine;
}

fn process(row: u32, first: u32) {
    var factor = 1.0;
    if HEAD_NORM {
        var squares = 0.0;
        for (var column = first; column < LEN; column += STRIDE) {
            squares += dot(x_quad(row, column), x_quad(row, column));
        }
        factor = inverseSqrt(team_sum(squares) / float_of(LEN) + HEAD_EPS);
    }
    for (var column = first; is_live && column < LEN; column += STRIDE) {
        emit_quad(row, column, rotated_quad(row, column) * factor);
    }
}
