// The output of a user's kernel, as one row. What is emitted past its end is dropped.

@requires override EMIT_LEN: u32;
@requires alias Number;
@requires fn emit(index: u32, value: Number);
@requires fn emit_quad(row: u32, column: u32, values: vec4<Number>);

fn user_emit(index: u32, value: Number) {
    if index < EMIT_LEN {
        emit(index, value);
    }
}

fn user_emit_4(index: u32, values: vec4<Number>) {
    emit_quad(0u, index & ~3u, values);
}
