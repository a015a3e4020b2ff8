// Tiles of the tokens that chose one expert, as `group_by_expert.wgsl` lists them.

fn token_at(place: u32) -> u32 {
    return u32(grouping(token_tile * TILE_TOKENS + place));
}

fn tile_matrix() -> u32 {
    return u32(ids(token_at(0u)));
}
