// Sorts each SPAN elements of a row with a bitonic network in shared memory. A workgroup holds
// SLOTS elements, which are several spans if rows are short.

override ROWS: u32;
override LEN: u32;
override DESCENDING: bool;

// A key and a position. No two are equal, so the network gives the stable order.
var<workgroup> entries: array<vec2<u32>, SLOTS>;

fn exchange(low: u32, high: u32) {
    let a = entries[low];
    let b = entries[high];
    if a.x > b.x || (a.x == b.x && a.y > b.y) {
        entries[low] = b;
        entries[high] = a;
    }
}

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
    workgroupBarrier();

    for (var size = 2u; size <= SPAN; size *= 2u) {
        for (var distance = size / 2u; distance > 0u; distance /= 2u) {
            // The first step mirrors the upper half, so that every run ascends.
            let partner = select(distance, size - 1u, distance == size / 2u);
            for (var pair = thread; pair < SLOTS / 2u; pair += THREADS) {
                let low = 2u * pair - (pair & (distance - 1u));
                exchange(low, low ^ partner);
            }
            workgroupBarrier();
        }
    }

    for (var slot = thread; slot < SLOTS; slot += THREADS) {
        let place = place_of(group, slot);
        if place.x < ROWS && place.y < LEN {
            put(place.x * LEN + place.y, entries[slot].x, i32(entries[slot].y));
        }
    }
}
