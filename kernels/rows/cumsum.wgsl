// Running sums. A part of a row starts from the `part_sums` of those before it.

@uses common/long_sum, rows/row_sum, rows/rows;
@requires const TEAM: u32;
@requires alias Number;
@requires fn part_sums(index: u32) -> Number;
@requires fn team_sum(value: Number) -> Number;
@requires fn x_quad(row: u32, column: u32) -> vec4<Number>;
@requires fn emit_quad(row: u32, column: u32, r0: vec4<Number>);

var<workgroup> partial_sums: array<Number, 2u * THREADS>;

// The sums of the values of the team's earlier threads, and of all its threads.
fn team_scan(value: Number) -> vec2<Number> {
    let member = thread % TEAM;
    var sum = value;
    var half = 0u;
    partial_sums[thread] = sum;
    workgroupBarrier();
    for (var distance = 1u; distance < TEAM; distance *= 2u) {
        let behind = partial_sums[half + thread - min(distance, member)];
        sum += select(Number(), behind, member >= distance);
        half = THREADS - half;
        partial_sums[half + thread] = sum;
        workgroupBarrier();
    }
    let earlier = select(Number(), partial_sums[half + thread - min(1u, member)], member > 0u);
    let total = partial_sums[half + thread - member + TEAM - 1u];
    workgroupBarrier();
    return vec2(earlier, total);
}

fn process(row: u32, first: u32) {
    var start = Number();
    if PARTS > 1u {
        for (var earlier = thread % TEAM; earlier < part; earlier += TEAM) {
            start += part_sums(row * PARTS + earlier);
        }
        start = team_sum(start);
    }
    var carried = LongSum(vec4(start), vec4<Number>());
    for (var offset = 0u; offset < PART_LEN; offset += STRIDE) {
        var sums = x_quad(row, first + offset);
        @unroll for (var k = 1u; k < 4u; k++) {
            sums[k] += sums[k - 1u];
        }
        let scan = team_scan(sums.w);
        if is_live {
            emit_quad(row, first + offset, carried.value.x + scan.x + sums);
        }
        carried = add_to_row_sum(carried, vec4(scan.y));
    }
}
