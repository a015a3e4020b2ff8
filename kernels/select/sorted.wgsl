// Takes the first K places of rows that were sorted whole, where K is too large to select.

@requires fn order(index: u32) -> i32;
@requires fn emit(index: u32, r0: f32);
@requires fn x(index: u32) -> f32;
@requires fn second_destination_store(index: u32, value: i32);

@varying override ROWS: u32;
@varying override LEN: u32;
override K: u32;

fn run(group: u32) {
    let index = group * THREADS + thread;
    if index < ROWS * K {
        let row_start = index / K * LEN;
        let column = order(row_start + index % K);
        emit(index, x(row_start + u32(column)));
        second_destination_store(index, column);
    }
}
