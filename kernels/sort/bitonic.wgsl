// Sorts each SPAN of SLOTS entries in shared memory with a bitonic network.

@requires const SLOTS, SPAN: u32;

// A key and a position. The lower position is first among equal keys, so the order is stable.
var<workgroup> entries: array<vec2<u32>, SLOTS>;

fn exchange(low: u32, high: u32) {
    let a = entries[low];
    let b = entries[high];
    if a.x > b.x || (a.x == b.x && a.y > b.y) {
        entries[low] = b;
        entries[high] = a;
    }
}

fn sort_spans() {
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
}
