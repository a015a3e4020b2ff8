// The usual end of `vector.wgsl` and `skinny.wgsl`: each result goes straight to the epilogue.

@requires fn product(which: u32, token: u32, row: u32) -> f32;
@requires fn norm_factor(token: u32) -> f32;
@requires alias Args;
@requires fn fetch_args(index: u32) -> Args;
@requires fn finish(args: Args, r0: f32, r1: f32);

alias Tail = Args;

fn prepare_tail(index: u32) -> Tail {
    return fetch_args(index);
}

fn finish_tail(tail: Tail, is_owner: bool, token: u32, row: u32) {
    if is_owner {
        let factor = norm_factor(token);
        finish(tail, product(0u, token, row) * factor, product(1u, token, row) * factor);
    }
}
