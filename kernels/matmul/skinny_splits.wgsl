// Adds up the results of the workgroups of `skinny.wgsl` that share a tile.

@uses common/arrivals, matmul/skinny;
@requires const PARTS_BINDING, SPLITS: u32;

@group(0) @binding(PARTS_BINDING) @coherent var<storage, read_write> parts: array<vec4<f32>>;

const PART_QUADS = RESULTS_SIZE / 2u;

// Returns whether this workgroup now has the whole sums.
fn merge_splits(tile: u32, split: u32) -> bool {
    let start = tile * SPLITS * PART_QUADS;
    for (var at = thread; at < PART_QUADS; at += THREADS) {
        parts[start + split * PART_QUADS + at] = vec4(pairs[2u * at], pairs[2u * at + 1u]);
    }
    if !arrives_last(tile, SPLITS) {
        return false;
    }
    // Loading several quads' parts at once hides the latency of the uncached reads.
    const QUADS = min((PART_QUADS + THREADS - 1u) / THREADS, max(16u / SPLITS, 1u));
    for (var base = thread; base < PART_QUADS; base += QUADS * THREADS) {
        var loaded: array<vec4<f32>, QUADS * SPLITS>;
        @unroll for (var i = 0u; i < QUADS * SPLITS; i++) {
            let at = min(base + i / SPLITS * THREADS, PART_QUADS - 1u);
            loaded[i] = parts[start + i % SPLITS * PART_QUADS + at];
        }
        @unroll for (var quad = 0u; quad < QUADS; quad++) {
            var sum = loaded[quad * SPLITS];
            @unroll for (var part = 1u; part < SPLITS; part++) {
                sum += loaded[quad * SPLITS + part];
            }
            let at = base + quad * THREADS;
            if at < PART_QUADS {
                pairs[2u * at] = sum.xy;
                pairs[2u * at + 1u] = sum.zw;
            }
        }
    }
    workgroupBarrier();
    return true;
}
