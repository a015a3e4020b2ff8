// Selects many values from a burst in a workgroup's registers. Histograms find the key of rank K, a
// byte at a time. All that reach it gather in shared memory, and are sorted there.

@uses rows/bursts, rows/rows, select/winners, sort/bitonic;
@requires const BURST, SLOTS: u32;

var<private> keys: array<vec4<u32>, BURST>;

var<workgroup> counts: array<atomic<u32>, 256>;
var<workgroup> coarse_counts: array<u32, 16>; // each of 16 digits
var<workgroup> gathered: atomic<u32>;

// Counts the digits at `shift` of the keys that are like `prefix` above it.
fn count_digits(prefix: u32, shift: u32) {
    for (var digit = thread; digit < 256u; digit += THREADS) {
        atomicStore(&counts[digit], 0u);
    }
    workgroupBarrier();
    @unroll for (var i = 0u; i < 4u * BURST; i++) {
        let digit = (keys[i / 4u][i % 4u] ^ prefix) >> shift;
        if digit < 256u {
            atomicAdd(&counts[digit], 1u);
        }
    }
    workgroupBarrier();
    if thread < 16u {
        var count = 0u;
        @unroll for (var i = 0u; i < 16u; i++) {
            count += atomicLoad(&counts[thread * 16u + (thread + i) % 16u]);
        }
        coarse_counts[thread] = count;
    }
    workgroupBarrier();
}

// The digit of the key of this rank, counted from 1 at the top, and how many have a higher one.
fn digit_of_rank(rank: u32) -> vec2<u32> {
    var found = vec2(255u, 0u);
    var passed = 0u;
    @unroll for (var i = 15u; i > 0u; i--) {
        passed += coarse_counts[i];
        found = select(found, vec2(i * 16u - 1u, passed), passed < rank);
    }
    let highest = found.x;
    passed = found.y;
    @unroll for (var i = 0u; i < 15u; i++) {
        passed += atomicLoad(&counts[highest - i]);
        found = select(found, vec2(highest - i - 1u, passed), passed < rank);
    }
    return found;
}

struct Threshold {
    // At least K keys reach it, and fewer than K pass it.
    key: u32,
    reached_by_k: bool,
}

fn find_threshold() -> Threshold {
    var threshold = Threshold(0u, false);
    var rank = K;
    for (var bits_left = 32u; bits_left > 0u && !threshold.reached_by_k; bits_left -= 8u) {
        count_digits(threshold.key, bits_left - 8u);
        let found = digit_of_rank(rank);
        rank -= found.y;
        threshold.key |= found.x << (bits_left - 8u);
        threshold.reached_by_k = atomicLoad(&counts[found.x]) == rank;
        workgroupBarrier();
    }
    return threshold;
}

// Gives new keys, by which the lower columns win among those that tie at the threshold.
fn break_ties(threshold: u32, first: u32) {
    @unroll for (var i = 0u; i < BURST; i++) {
        let others = select(vec4(0u), vec4(NOWHERE), keys[i] > vec4(threshold));
        let ties = ~quad_columns(first + i * STRIDE) - 1u;
        keys[i] = select(others, ties, keys[i] == vec4(threshold));
    }
}

fn process(row: u32, first: u32) {
    load_burst(row, first);
    @unroll for (var i = 0u; i < BURST; i++) {
        keys[i] = order_keys(within_part(burst[i], first, i, from_bits(MINUS_INFINITY_BITS)));
    }
    if thread == 0u {
        atomicStore(&gathered, 0u);
    }
    var threshold: Threshold;
    for (var attempt = 0u; attempt < 2u; attempt++) {
        threshold = find_threshold();
        if threshold.reached_by_k {
            break;
        }
        break_ties(threshold.key, first);
    }
    @unroll for (var i = 0u; i < 4u * BURST; i++) {
        if keys[i / 4u][i % 4u] >= threshold.key {
            entries[atomicAdd(&gathered, 1u)].y = first + i / 4u * STRIDE + i % 4u;
        }
    }
    workgroupBarrier();

    for (var slot = thread; slot < SLOTS; slot += THREADS) {
        let column = select(NOWHERE, entries[slot].y, slot < K);
        entries[slot] = vec2(~order_key(candidate(row, column)), column);
    }
    sort_spans();
    for (var rank = thread; rank < K; rank += THREADS) {
        emit_winner(row, rank, entries[rank].y, candidate(row, entries[rank].y));
    }
}
