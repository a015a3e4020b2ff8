// Tiles of consecutive tokens, each within one batch.

@uses matmul/product, matmul/tile;
@requires const TILE_TOKENS: u32;

fn batch_tiles() -> u32 {
    return div_ceil(BATCH_TOKENS, TILE_TOKENS);
}

fn tile_matrix() -> u32 {
    return token_tile / batch_tiles();
}

fn has_token(place: u32) -> bool {
    return BATCH_TOKENS % TILE_TOKENS == 0u || token_tile % batch_tiles() * TILE_TOKENS + place < BATCH_TOKENS;
}

fn token_at(place: u32) -> u32 {
    return tile_matrix() * BATCH_TOKENS + token_tile % batch_tiles() * TILE_TOKENS + place;
}
