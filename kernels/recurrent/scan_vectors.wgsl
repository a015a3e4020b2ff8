// The operands of `scan.wgsl` that have the shape of the keys. All rows of a head need the same
// ones, so a crew of CREW threads, whose teams have one head, loads them once.

@requires const LANES, QUADS, BLOCK, CREW, VECTORS: u32;
// False where even one token's are too long for shared memory. They are then read at each use.
@requires const IS_STAGED: bool;
@requires fn query_quad, keys_quad, decay_quad(row: u32, column: u32) -> vec4<f32>;
@requires fn feedback_query_quad, feedback_key_quad(row: u32, column: u32) -> vec4<f32>;

// Whether all elements of a token's decay are the same.
override HAS_ONE_DECAY: bool;

// The first VECTORS of these exist.
const QUERY = 0u;
const KEYS = 1u;
const DECAY = 2u;
const FEEDBACK_QUERY = 3u;
const FEEDBACK_KEY = 4u;

const VECTOR_QUADS = QUADS * LANES;
const CREW_QUADS = select(1u, BLOCK * VECTOR_QUADS, IS_STAGED);
const VECTOR_LOADS = (CREW_QUADS + CREW - 1u) / CREW;

// A lane's part of a vector, with zeros past its end.
alias Part = array<vec4<f32>, QUADS>;

var<workgroup> block_vectors: array<array<vec4<f32>, THREADS / CREW * CREW_QUADS>, VECTORS>;

var<private> vectors_in_flight: array<array<vec4<f32>, VECTORS>, VECTOR_LOADS>;

fn own_column(quad: u32) -> u32 {
    return (quad * LANES + thread % LANES) * 4u;
}

fn vector_quad(vector: u32, row: u32, column: u32) -> vec4<f32> {
    switch vector {
        case QUERY: { return query_quad(row, column); }
        case KEYS: { return keys_quad(row, column); }
        case DECAY: { return decay_quad(row, column); }
        case FEEDBACK_QUERY: { return feedback_query_quad(row, column); }
        default: { return feedback_key_quad(row, column); }
    }
}

// Threads with no quad of their own repeat another's.
fn loaded_quad(i: u32) -> u32 {
    return (i * CREW + thread % CREW) % CREW_QUADS;
}

fn loaded_token(i: u32) -> u32 {
    return loaded_quad(i) / VECTOR_QUADS;
}

// `row` is that of `loaded_token(i)`.
fn request_vectors(i: u32, row: u32) {
    @unroll for (var vector = 0u; vector < VECTORS; vector++) {
        vectors_in_flight[i][vector] = vector_quad(vector, row, loaded_quad(i) % VECTOR_QUADS * 4u);
    }
}

fn commit_vectors() {
    @unroll for (var i = 0u; i < VECTOR_LOADS * VECTORS; i++) {
        let load = i / VECTORS;
        if (load + 1u) * CREW <= CREW_QUADS || load * CREW + thread % CREW < CREW_QUADS {
            let at = thread / CREW * CREW_QUADS + loaded_quad(load);
            block_vectors[i % VECTORS][at] = vectors_in_flight[load][i % VECTORS];
        }
    }
}

// Of the block's `token`, which has this `row` of the operands.
fn own_part(vector: u32, token: u32, row: u32) -> Part {
    let start = thread / CREW * CREW_QUADS + token * VECTOR_QUADS;
    var part: Part;
    @unroll for (var quad = 0u; quad < QUADS; quad++) {
        if !IS_STAGED {
            part[quad] = vector_quad(vector, row, own_column(quad));
        } else if vector == DECAY && HAS_ONE_DECAY {
            part[quad] = vec4(block_vectors[vector][start].x);
        } else {
            part[quad] = block_vectors[vector][start + own_column(quad) / 4u];
        }
    }
    return part;
}
