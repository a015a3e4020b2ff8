// Walks the keys that a workgroup's rows see.

@requires fn group_min, group_max(value: u32) -> u32;
@requires fn uniform_value(value: vec3<u32>) -> vec3<u32>;

// The next run of keys from `cursor` on in which every key is in the `range` of some thread. Rows
// of different sequences have gaps between their ranges, which cost no time this way.
fn next_span(range: vec2<u32>, cursor: u32) -> vec2<u32> {
    let own_start = max(range.x, cursor);
    let start = group_min(select(NOWHERE, own_start, own_start < range.y));
    return uniform_value(vec3(start, group_max(select(0u, range.y, range.x <= start)), 0u)).xy;
}
