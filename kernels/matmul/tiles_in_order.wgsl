// Tiles of consecutive tokens, each within one batch.

@uses matmul/product, matmul/tile;
@requires const TILE_TOKENS: u32;

fn batch_tiles() -> u32 {
    return div_ceil(BATCH_TOKENS, TILE_TOKENS);
}

fn tile_matrix() -> u32 {
    return token_tile / batch_tiles();
}

fn token_at(place: u32) -> u32 {
    let token = token_tile % batch_tiles() * TILE_TOKENS + place;
    return select(NOWHERE, tile_matrix() * BATCH_TOKENS + token, token < BATCH_TOKENS);
}
