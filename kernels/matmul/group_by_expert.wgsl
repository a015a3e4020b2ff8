// A counting sort, in one workgroup, of tokens into tiles that each have one expert. Ids out of
// range count as one more expert. The order within an expert varies from run to run, but no
// token's result depends on its place.

@requires const GROUPING_BINDING, BUCKETS: u32;
@requires fn ids(index: u32) -> i32;

@varying override TOKENS: u32;
override TILE_TOKENS: u32;
@varying override PLACES: u32;

@group(0) @binding(GROUPING_BINDING) var<storage, read_write> grouping: array<u32>;

var<workgroup> counts: array<atomic<u32>, BUCKETS>;
var<workgroup> next_places: array<atomic<u32>, BUCKETS>;

fn bucket_of(token: u32) -> u32 {
    return min(u32(ids(token)), BUCKETS - 1u);
}

fn run(group: u32) {
    for (var bucket = thread; bucket < BUCKETS; bucket += THREADS) {
        atomicStore(&counts[bucket], 0u);
    }
    for (var place = thread; place < PLACES; place += THREADS) {
        grouping[place] = NOWHERE;
    }
    workgroupBarrier();
    for (var token = thread; token < TOKENS; token += THREADS) {
        atomicAdd(&counts[bucket_of(token)], 1u);
    }
    workgroupBarrier();
    for (var bucket = thread; bucket < BUCKETS; bucket += THREADS) {
        var tiles_before = 0u;
        for (var earlier = 0u; earlier < bucket; earlier++) {
            tiles_before += div_ceil(atomicLoad(&counts[earlier]), TILE_TOKENS);
        }
        atomicStore(&next_places[bucket], tiles_before * TILE_TOKENS);
    }
    workgroupBarrier();
    storageBarrier();
    for (var token = thread; token < TOKENS; token += THREADS) {
        grouping[atomicAdd(&next_places[bucket_of(token)], 1u)] = token;
    }
}
