// Where the keys and values of a cell lie: in order, or in a pool behind a table of pages.
//
// A load of keys must wait for its page's number. So kernels look that up a step earlier, and read
// a hidden page's cells from another page rather than load under a condition.

@uses attention/problem;
@requires fn pages(index: u32) -> i32;

override PAGED: bool;
override PAGE_LEN: u32; // cells in a page
@pushed override POOL_PAGES: u32;

// For kernels that walk tiles: the page of the tile that was requested last, and of the next one.
var<private> requested_page: u32;
var<private> next_page: u32;

// Cells past the end repeat the last one.
fn page_of(cell: u32, end: u32) -> u32 {
    return u32(pages(min(cell, end - 1u) / PAGE_LEN));
}

fn is_in_pool(page: u32) -> bool {
    return !PAGED | (page < POOL_PAGES);
}

// The row of the keys and the values.
fn row_in_page(page: u32, cell: u32) -> u32 {
    if PAGED {
        return (min(page, POOL_PAGES - 1u) * PAGE_LEN + cell % PAGE_LEN) * KEY_HEADS + key_head;
    }
    return (batch * CELLS + cell) * KEY_HEADS + key_head;
}

// The same for a cell of the tile that is being requested.
fn cell_row(cell: u32) -> u32 {
    return row_in_page(requested_page, cell);
}

// Returns where the first tile of a span starts. Tiles are aligned, so that each lies in one page.
fn open_pages(span: vec2<u32>, tile_len: u32) -> u32 {
    if !PAGED {
        return span.x;
    }
    let start = span.x / tile_len * tile_len;
    requested_page = page_of(start, span.y);
    next_page = page_of(start + tile_len, span.y);
    return start;
}

// Comes before the request for the tile after `base`. Returns whether the one at `base` is shown.
fn turn_page(base: u32, end: u32, tile_len: u32) -> bool {
    if !PAGED {
        return true;
    }
    let is_shown = is_in_pool(requested_page);
    requested_page = next_page;
    next_page = page_of(base + 2u * tile_len, end);
    return is_shown;
}

// The part of a row's range that a span covers. An aligned tile may start before the span.
fn within_span(range: vec2<u32>, span: vec2<u32>) -> vec2<u32> {
    return vec2(select(range.x, max(range.x, span.x), PAGED), min(range.y, span.y));
}
