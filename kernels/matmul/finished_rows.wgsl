// The input of `stage_halves.wgsl` where that is a product that was split along k. Reading a quad
// finishes and stores it, which spares the product a dispatch of `sum_splits.wgsl`.

@uses rows/rows;
@requires fn first_4, second_4(index: u32) -> vec4<f32>;
@requires fn epilogue_4(index: u32, r0: vec4<f32>, r1: vec4<f32>) -> vec4<f32>;
@requires fn destination_store_4(index: u32, values: vec4<f32>);

fn x_quad(row: u32, column: u32) -> vec4<f32> {
    let index = row * LEN + min(column, LEN - 4u);
    let values = epilogue_4(index, first_4(index), second_4(index));
    if is_live && column < LEN {
        destination_store_4(index, values);
    }
    return select(vec4(0.0), values, column < LEN);
}
