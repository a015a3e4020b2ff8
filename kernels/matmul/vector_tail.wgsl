// The usual end of `vector.wgsl`: each result goes straight to the epilogue.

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
