// Gives each row to a team of TEAM threads, which walks it four elements at a time.
// A kernel of this family defines `process`. One that can work in PARTS gets a team for each.

@requires const TEAM: u32;
@requires fn process(row: u32, first: u32);

@varying override ROWS: u32;
@varying override LEN: u32;
@varying override PARTS: u32;
@varying override PART_LEN: u32; // a multiple of STRIDE

const STRIDE = TEAM * 4u;

// Teams past the last row repeat it, to keep the workgroup's barriers uniform, and store nothing.
var<private> is_live: bool;
var<private> part: u32;

fn run(group: u32) {
    let team = group * (THREADS / TEAM) + thread / TEAM;
    is_live = team < ROWS * PARTS;
    let task = min(team, ROWS * PARTS - 1u);
    part = select(task / ROWS, 0u, PARTS == 1u);
    process(task - part * ROWS, part * PART_LEN + thread % TEAM * 4u);
}

fn part_end() -> u32 {
    return min((part + 1u) * PART_LEN, LEN);
}

fn quad_columns(column: u32) -> vec4<u32> {
    return column + vec4(0u, 1u, 2u, 3u);
}
