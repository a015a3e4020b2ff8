// Merges the workgroups that share a query, in the order of their keys.

@uses attention/vector;
@requires const PARTS_BINDING, HEADS: u32;
@requires fn arrives_last(job: u32, count: u32) -> bool;

// For each split and head: its output quads, then its largest score and its total.
@group(0) @binding(PARTS_BINDING) @coherent var<storage, read_write> parts: array<vec4<f32>>;

fn part_start(split: u32, item: u32) -> u32 {
    return ((first_row + item / VALUE_QUADS) * SPLITS + split) * (VALUE_QUADS + 1u);
}

fn merge_splits(job: u32, split: u32, busy_splits: u32) {
    for (var item = thread; !ONLY_MERGES && item < HEADS * VALUE_QUADS; item += THREADS) {
        let part = merge_teams(item);
        parts[part_start(split, item) + item % VALUE_QUADS] = part.sums;
        if item % VALUE_QUADS == 0u {
            parts[part_start(split, item) + VALUE_QUADS] = vec4(part.largest, part.total, 0.0, 0.0);
        }
    }
    if !arrives_last(job, busy_splits) {
        return;
    }

    // Loading several parts at once hides the latency of the uncached reads.
    const BURST = 8u;
    for (var item = thread; item < HEADS * VALUE_QUADS; item += THREADS) {
        var whole = Partial(-FLOAT_MAX, 0.0, vec4(0.0));
        for (var base = 0u; base < busy_splits; base += BURST) {
            var burst: array<Partial, BURST>;
            var raised = whole.largest;
            @unroll for (var i = 0u; i < BURST; i++) {
                let start = part_start(min(base + i, busy_splits - 1u), item);
                let softmax = parts[start + VALUE_QUADS];
                burst[i] = Partial(softmax.x, softmax.y, parts[start + item % VALUE_QUADS]);
            }
            @unroll for (var i = 0u; i < BURST; i++) {
                raised = max(raised, burst[i].largest);
            }
            let decay = exp(whole.largest - raised);
            whole = Partial(raised, whole.total * decay, whole.sums * decay);
            @unroll for (var i = 0u; i < BURST; i++) {
                if base + i < busy_splits {
                    let weight = exp(burst[i].largest - raised);
                    whole.total += burst[i].total * weight;
                    whole.sums += burst[i].sums * weight;
                }
            }
        }
        emit_item(item, whole);
    }
}
