// The end of `vector.wgsl` and `skinny.wgsl` for queries and keys: an optional norm of each head,
// then rope. The workgroup's rows hold both members of every pair, and with a norm whole heads.

@uses rows/rotation;
@requires fn product(which: u32, token: u32, row: u32) -> f32;
@requires fn norm_factor(token: u32) -> f32;
@requires alias Args;
@requires fn head_gain(index: u32) -> f32;
@requires fn fetch_args(index: u32) -> Args;
@requires fn head_sum(value: f32) -> f32;
@requires fn finish(args: Args, r0: f32, r1: f32);

override HEAD_LEN: u32;

struct Tail {
    args: Args,
    column: u32,
    turn: Turn,
    gains: vec2<f32>,
}

fn prepare_tail(index: u32) -> Tail {
    let column = index % HEAD_LEN;
    let turn = turn_of(index / HEAD_LEN, column);
    let gains = vec2(head_gain(index), head_gain(index - column + turn.partner));
    return Tail(fetch_args(index), column, turn, gains);
}

fn finish_tail(tail: Tail, is_owner: bool, token: u32, row: u32) {
    if !HEAD_NORM && !is_owner {
        return;
    }
    let factor = norm_factor(token);
    let own = product(0u, token, row) * factor;
    var head_factor = 1.0;
    if HEAD_NORM {
        head_factor = inverseSqrt(head_sum(own * own) / f32(HEAD_LEN) + HEAD_EPS);
    }
    if is_owner {
        let partner = product(0u, token, row + tail.turn.partner - tail.column) * factor;
        let pair = vec2(own, partner) * tail.gains * head_factor;
        finish(tail.args, turned(tail.turn, tail.column, pair.x, pair.y), 0.0);
    }
}
