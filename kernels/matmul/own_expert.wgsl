// Lets a workgroup of `vector.wgsl` find its expert from the router's scores, so that it runs beside
// `select/few.wgsl` and not after it. Both compare the same bits in the same way, so they agree.

@uses select/take_best;
@requires const BURST: u32;
@requires fn scores_quad(row: u32, column: u32) -> vec4<f32>;

override SCORES: u32; // in a token's row
override CHOSEN: u32; // experts for each token

const KEY_STRIDE = 4u * SUBGROUP;

var<workgroup> own_expert: u32;

fn find_ids(batch: u32) {
    if subgroup == 0u {
        @unroll for (var i = 0u; i < BURST; i++) {
            let columns = key_columns(thread * 4u, i);
            let scores = scores_quad(batch / CHOSEN, columns.x);
            keys[i] = select(vec4(TAKEN), order_keys(scores), columns < vec4(SCORES));
        }
        var expert: u32;
        for (var rank = 0u; rank <= batch % CHOSEN; rank++) {
            expert = take_best(thread * 4u);
        }
        if thread == 0u {
            own_expert = expert;
        }
    }
    workgroupBarrier();
}

fn ids(index: u32) -> i32 {
    return i32(own_expert);
}
