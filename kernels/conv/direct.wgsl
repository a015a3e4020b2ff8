// Convolution with too few filters in a group to fill a tile, such as a depthwise one. It stages
// nothing: a thread sums SPOTS positions for 4 × FILTER_QUADS filters, CHUNK taps at a time.

override GROUPS: u32;
override CHANNELS: u32;
override FILTERS: u32; // in a group
override PAD_D: u32;
override PAD_H: u32;
override PAD_W: u32;

const BLOCK = 4u * FILTER_QUADS;

var<workgroup> chunk: array<vec4<f32>, CHUNK * FILTER_QUADS>;

fn depth() -> u32 {
    return CHANNELS * TAPS_D * TAPS_H * TAPS_W;
}

fn patch_value(image: u32, position: u32, k: u32) -> f32 {
    let taps = TAPS_D * TAPS_H * TAPS_W;
    let extents = vec3(IN_D, IN_H, IN_W);
    let corner = window_corner(min(position, positions() - 1u)) - vec3(PAD_D, PAD_H, PAD_W);
    let at = corner + tap_offset(k % taps);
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

fn run(workgroup: u32) {
    let filter_blocks = div_ceil(FILTERS, BLOCK);
    let position_blocks = div_ceil(positions(), SPOTS * THREADS);
    let first_filter = workgroup % filter_blocks * BLOCK;
    let first_position = workgroup / filter_blocks % position_blocks * SPOTS * THREADS + thread;
    let image = workgroup / filter_blocks / position_blocks;

    var sums: array<array<vec4<f32>, FILTER_QUADS>, SPOTS>;
    for (var first_k = 0u; first_k < depth(); first_k += CHUNK) {
        var values: array<f32, SPOTS * CHUNK>;
        @unroll for (var i = 0u; i < SPOTS * CHUNK; i++) {
            values[i] = patch_value(image, first_position + i / CHUNK * THREADS, first_k + i % CHUNK);
        }
        load_chunk(image % GROUPS, first_filter, first_k);
        workgroupBarrier();
        @unroll for (var i = 0u; i < SPOTS * CHUNK; i++) {
            @unroll for (var quad = 0u; quad < FILTER_QUADS; quad++) {
                sums[i / CHUNK][quad] += values[i] * chunk[i % CHUNK * FILTER_QUADS + quad];
            }
        }
        if CHUNK < depth() {
            workgroupBarrier();
        }
    }

    @unroll for (var i = 0u; i < SPOTS * BLOCK; i++) {
        let f = i % BLOCK;
        let position = first_position + i / BLOCK * THREADS;
        if f < FILTERS && first_filter + f < FILTERS && position < positions() {
            let row = image * FILTERS + first_filter + f;
            emit(row * positions() + position, sums[i / BLOCK][f / 4u][f % 4u]);
        }
    }
}
