// Takes the first K places of rows that were sorted whole, where K is too large to select.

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
