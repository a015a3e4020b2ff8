// Tiles of the tokens that chose one expert, as `group_by_expert.wgsl` lists them.

@uses matmul/tile;
@requires const TILE_TOKENS: u32;
@requires fn grouping, ids(index: u32) -> i32;

fn token_at(place: u32) -> u32 {
    return u32(grouping(token_tile * TILE_TOKENS + place));
}

fn has_token(place: u32) -> bool {
    return token_at(place) != NOWHERE;
}

fn tile_matrix() -> u32 {
    return u32(ids(token_at(0u)));
}
