// Sorts each SPAN elements of a row in shared memory. A workgroup holds SLOTS elements, which are
// several spans if rows are short.

@uses sort/bitonic;
@requires const SLOTS, SPAN: u32;
@requires alias x_Number;
@requires fn sort_key(value: x_Number) -> u32;
@requires fn x(index: u32) -> x_Number;
@requires fn put(index: u32, key: u32, position: i32);

@varying override ROWS: u32;
@varying override LEN: u32;
override DESCENDING: bool;

// The row and the column of a slot.
fn place_of(group: u32, slot: u32) -> vec2<u32> {
    let span = group * (SLOTS / SPAN) + slot / SPAN;
    let row_spans = div_ceil(LEN, SPAN);
    return vec2(span / row_spans, span % row_spans * SPAN + slot % SPAN);
}

fn run(group: u32) {
    for (var slot = thread; slot < SLOTS; slot += THREADS) {
        let place = place_of(group, slot);
        let key = sort_key(x(min(place.x, ROWS - 1u) * LEN + min(place.y, LEN - 1u)));
        // What lies past the row's end sorts last, and stays there.
        entries[slot] = vec2(select(NOWHERE, select(key, ~key, DESCENDING), place.y < LEN), place.y);
    }
    sort_spans();
    for (var slot = thread; slot < SLOTS; slot += THREADS) {
        let place = place_of(group, slot);
        if place.x < ROWS && place.y < LEN {
            put(place.x * LEN + place.y, entries[slot].x, i32(entries[slot].y));
        }
    }
}
