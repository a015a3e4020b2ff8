// What the kernels of `top_k` share. Each finds the K largest values in each part of a row. If
// there are several parts, their winners are the row of a later dispatch.

@uses rows/rows;
@requires fn x(index: u32) -> f32;
@requires fn emit(index: u32, r0: f32);
@requires fn second_destination_store(index: u32, value: i32);
@requires fn positions(index: u32) -> i32;

override K: u32;

// Past the row's end it is -inf, which loses every tie by its position.
fn candidate(row: u32, column: u32) -> f32 {
    let value = x(row * LEN + min(column, LEN - 1u));
    return select(from_bits(MINUS_INFINITY_BITS), value, column < LEN);
}

fn emit_winner(row: u32, rank: u32, column: u32, value: f32) {
    let index = (row * PARTS + part) * K + rank;
    emit(index, value);
    second_destination_store(index, positions(row * LEN + min(column, LEN - 1u)));
}
