// Convolution with too few filters in a group to fill a tile, such as a depthwise one. It stages
// nothing: a thread sums SPOTS positions for 4 × FILTER_QUADS filters, CHUNK taps at a time.
//
// A thread's spots lie below each other, so their windows overlap and the compiler loads each value
// once. In an image with few rows they are spread along a row instead.

@uses conv/space, conv/sweep;
@requires const FILTER_QUADS, CHUNK, SPOTS: u32;
@requires fn x, weight(index: u32) -> f32;
@requires fn emit(index: u32, r0: f32);

override GROUPS: u32;
@varying override CHANNELS: u32;
override FILTERS: u32; // in a group
@varying override PAD_D: u32;
@varying override PAD_H: u32;
@varying override PAD_W: u32;
override STACKED: bool;

const BLOCK = 4u * FILTER_QUADS;

var<workgroup> chunk: array<vec4<f32>, CHUNK * FILTER_QUADS>;

var<private> sums: array<array<vec4<f32>, FILTER_QUADS>, SPOTS>;

fn depth() -> u32 {
    return CHANNELS * TAPS_D * TAPS_H * TAPS_W;
}

// The extents of the grid of threads that covers an image.
fn grid() -> vec3<u32> {
    let spread = vec3(OUT_D, OUT_H, div_ceil(OUT_W, SPOTS));
    return select(spread, vec3(OUT_D, div_ceil(OUT_H, SPOTS), OUT_W), STACKED);
}

fn spot_offset(spot: u32) -> vec3<u32> {
    return select(vec3(0u, 0u, spot * grid().z), vec3(0u, spot, 0u), STACKED);
}

fn patch_value(image: u32, first_spot: vec3<u32>, spot: u32, k: u32) -> f32 {
    let taps = TAPS_D * TAPS_H * TAPS_W;
    let extents = vec3(IN_D, IN_H, IN_W);
    let strides = vec3(STRIDE_D, STRIDE_H, STRIDE_W);
    let corner = first_spot * strides - vec3(PAD_D, PAD_H, PAD_W);
    let at = corner + (spot_offset(spot) * strides + tap_offset(k % taps));
    let plane = image * CHANNELS + min(k / taps, CHANNELS - 1u);
    let value = x(plane * IN_D * IN_H * IN_W + flat_index(min(at, extents - 1u), IN_H, IN_W));
    return select(0.0, value, all(at < extents) && k < depth());
}

fn load_chunk(group: u32, first_filter: u32, first_k: u32) {
    for (var i = thread; i < CHUNK * FILTER_QUADS; i += THREADS) {
        let k = first_k + i / FILTER_QUADS;
        var quad: vec4<f32>;
        @unroll for (var f = 0u; f < 4u; f++) {
            let row = min(first_filter + i % FILTER_QUADS * 4u + f, FILTERS - 1u);
            quad[f] = weight((group * FILTERS + row) * depth() + min(k, depth() - 1u));
        }
        chunk[i] = select(vec4(0.0), quad, k < depth());
    }
}

fn add_chunk(image: u32, first_spot: vec3<u32>, first_filter: u32, first_k: u32) {
    var values: array<f32, SPOTS * CHUNK>;
    @unroll for (var i = 0u; i < SPOTS * CHUNK; i++) {
        values[i] = patch_value(image, first_spot, i / CHUNK, first_k + i % CHUNK);
    }
    load_chunk(image % GROUPS, first_filter, first_k);
    workgroupBarrier();
    @unroll for (var i = 0u; i < SPOTS * CHUNK; i++) {
        @unroll for (var quad = 0u; quad < FILTER_QUADS; quad++) {
            let weights = chunk[i % CHUNK * FILTER_QUADS + quad];
            sums[i / CHUNK][quad] = fma(vec4(values[i]), weights, sums[i / CHUNK][quad]);
        }
    }
}

fn run(workgroup: u32) {
    let filter_blocks = div_ceil(FILTERS, BLOCK);
    let position_blocks = div_ceil(grid().x * grid().y * grid().z, THREADS);
    let first_filter = workgroup % filter_blocks * BLOCK;
    let place = workgroup / filter_blocks % position_blocks * THREADS + thread;
    let rows_each = select(1u, SPOTS, STACKED);
    let first_spot = coordinates(place, grid().y, grid().z) * vec3(1u, rows_each, 1u);
    let image = workgroup / filter_blocks / position_blocks;

    // Outside a loop each tap's offset is a constant, without which no load would be shared.
    if CHUNK == depth() {
        add_chunk(image, first_spot, first_filter, 0u);
    } else {
        for (var first_k = 0u; first_k < depth(); first_k += CHUNK) {
            add_chunk(image, first_spot, first_filter, first_k);
            workgroupBarrier();
        }
    }

    @unroll for (var i = 0u; i < SPOTS * BLOCK; i++) {
        let f = i % BLOCK;
        let spot = first_spot + spot_offset(i / BLOCK);
        if f < FILTERS && first_filter + f < FILTERS && all(spot < vec3(OUT_D, OUT_H, OUT_W)) {
            let start = (image * FILTERS + first_filter + f) * positions();
            emit(start + flat_index(spot, OUT_H, OUT_W), sums[i / BLOCK][f / 4u][f % 4u]);
        }
    }
}
