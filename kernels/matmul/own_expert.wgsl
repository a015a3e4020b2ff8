// Lets a workgroup of `vector.wgsl` find its expert from the router's scores, so that it runs beside
// `select/few.wgsl` and not after it. Both order the same bits, the lowest column first on a tie.
//
// No weight can be requested until this is done, so ranks are counted side by side. The chosen experts
// lie in the quads with the best maxima: a thread ranks each quad, and then each score of those.

@requires const SCORES, CHOSEN: u32; // in a token's row; experts for each token
@requires fn scores_quad(row: u32, column: u32) -> vec4<f32>;

const QUAD = vec4(0u, 1u, 2u, 3u);
const SCORE_QUADS = (SCORES + 3u) / 4u;
const MAXIMA_QUADS = (SCORE_QUADS + 3u) / 4u;
const BEST_QUADS = min(CHOSEN, SCORE_QUADS);

var<workgroup> quad_maxima: array<vec4<u32>, MAXIMA_QUADS>;
var<workgroup> best_keys: array<vec4<u32>, BEST_QUADS>;
var<workgroup> best_columns: array<u32, BEST_QUADS>;
var<workgroup> own_expert: u32;

// How many of four neighbours, from the place `first` on, come before a key at `place`.
fn count_before(keys: vec4<u32>, first: u32, key: u32, place: u32) -> u32 {
    let are_before = vec4<u32>((keys > vec4(key)) | ((keys == vec4(key)) & (first + QUAD < vec4(place))));
    return are_before.x + are_before.y + are_before.z + are_before.w;
}

fn find_ids(batch: u32) {
    // No order key is 0, so columns past the end come last.
    let scores = scores_quad(batch / CHOSEN, thread * 4u);
    let keys = select(vec4(0u), order_keys(scores), thread * 4u + QUAD < vec4(SCORES));
    let largest = max(max(keys.x, keys.y), max(keys.z, keys.w));
    if thread < MAXIMA_QUADS * 4u {
        quad_maxima[thread / 4u][thread % 4u] = largest;
    }
    workgroupBarrier();

    if thread < SCORE_QUADS {
        var rank = 0u;
        for (var i = 0u; i < rolled(MAXIMA_QUADS); i++) {
            rank += count_before(quad_maxima[i], i * 4u, largest, thread);
        }
        if rank < BEST_QUADS {
            best_keys[rank] = keys;
            best_columns[rank] = thread * 4u;
        }
    }
    workgroupBarrier();

    if thread < BEST_QUADS * 4u {
        let key = best_keys[thread / 4u][thread % 4u];
        let column = best_columns[thread / 4u] + thread % 4u;
        var rank = 0u;
        for (var i = 0u; i < rolled(BEST_QUADS); i++) {
            rank += count_before(best_keys[i], best_columns[i], key, column);
        }
        if rank == batch % CHOSEN {
            own_expert = column;
        }
    }
    workgroupBarrier();
}

fn ids(index: u32) -> i32 {
    return i32(own_expert);
}
