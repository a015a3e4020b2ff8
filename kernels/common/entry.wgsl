// The entry point of every kernel. It numbers the workgroups in one flat sequence, whatever the
// shape of the grid, so that any part of the sequence can be dispatched on its own.

@requires const MAY_SHARE, SAVES_REGISTERS: bool;
@requires alias Invocation;
@requires fn identify(invocation: Invocation);
@requires fn prepare_and_run(group: u32);

struct Groups {
    start: u32,
    end: u32,
}

var<immediate> groups: Groups;

// This invocation's number in its workgroup. Each run of SUBGROUP numbers is one subgroup.
var<private> thread: u32;
var<private> subgroup: u32;

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) id: vec3<u32>,
    @builtin(num_workgroups) grid: vec3<u32>,
    invocation: Invocation,
) {
    let group = groups.start + id.x + grid.x * (id.y + grid.y * id.z);
    if group < groups.end {
        identify(invocation);
        prepare_and_run(group); // fills the codebooks, if the kernel reads any, and calls `run`
    }
}

fn div_ceil(count: u32, size: u32) -> u32 {
    return (count + size - 1u) / size;
}

// An index that names nothing.
const NOWHERE = 0xffffffffu;

// A zero that no compiler can take for a constant.
fn opaque_zero() -> u32 {
    return u32(groups.start > groups.end);
}

// A loop's count, which keeps the loop rolled where registers are few. Mesa's compilers unroll short
// loops unasked, and then start all their loads at once.
fn rolled(count: u32) -> u32 {
    return select(count, count + opaque_zero(), SAVES_REGISTERS);
}

// True, but no compiler can tell. NVIDIA's moves a load down to shortly before its use, and keeps
// it above work that stands under this condition.
fn opaque_true() -> bool {
    return groups.start != NOWHERE;
}

// The same number, which no compiler can take for a constant. Even in a `@precise` function, NVIDIA's
// driver folds `0 / x` to zero, and lavapipe any product or quotient with a constant zero.
fn opaque(x: f32) -> f32 {
    return bitcast<f32>(bitcast<u32>(x) | opaque_zero());
}

// Drivers round differently when they fold a constant. So whatever a shared pipeline may read at run
// time passes through here before it meets float arithmetic.
fn unfolded(x: f32) -> f32 {
    return select(x, opaque(x), MAY_SHARE);
}

fn float_of(count: u32) -> f32 {
    return unfolded(f32(count));
}
