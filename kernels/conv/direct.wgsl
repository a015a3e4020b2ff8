// Convolution with too few filters in a group to fill a tile, such as a depthwise one. It stages
// nothing: a thread sums one position for 4 × FILTER_QUADS filters, CHUNK taps at a time.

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

fn patch_value(image: u32, corner: vec3<u32>, k: u32) -> f32 {
    let taps = TAPS_D * TAPS_H * TAPS_W;
    let extents = vec3(IN_D, IN_H, IN_W);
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
    let position_blocks = div_ceil(positions(), THREADS);
    let first_filter = workgroup % filter_blocks * BLOCK;
    let position = workgroup / filter_blocks % position_blocks * THREADS + thread;
    let image = workgroup / filter_blocks / position_blocks;
    let corner = window_corner(min(position, positions() - 1u)) - vec3(PAD_D, PAD_H, PAD_W);

    var sums: array<vec4<f32>, FILTER_QUADS>;
    for (var first_k = 0u; first_k < depth(); first_k += CHUNK) {
        var values: array<f32, CHUNK>;
        @unroll for (var k = 0u; k < CHUNK; k++) {
            values[k] = patch_value(image, corner, first_k + k);
        }
        load_chunk(image % GROUPS, first_filter, first_k);
        workgroupBarrier();
        @unroll for (var i = 0u; i < CHUNK * FILTER_QUADS; i++) {
            sums[i % FILTER_QUADS] += values[i / FILTER_QUADS] * chunk[i];
        }
        workgroupBarrier();
    }

    @unroll for (var f = 0u; f < BLOCK; f++) {
        if f < FILTERS && first_filter + f < FILTERS && position < positions() {
            emit((image * FILTERS + first_filter + f) * positions() + position, sums[f / 4u][f % 4u]);
        }
    }
}
