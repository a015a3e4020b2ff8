// Lets the workgroups that share a job finish it with no barrier between dispatches and no waiting.
// Each stores its part in a `@coherent` buffer and counts itself. The one that arrives last does
// the rest, in an order that does not depend on who that is.

@requires const ARRIVALS_BINDING: u32;
@intrinsic fn device_fence();

@group(0) @binding(ARRIVALS_BINDING) var<storage, read_write> arrivals: array<atomic<u32>>;

var<workgroup> arrived_before: u32;

// The whole workgroup must call it. If it returns true, all `count` parts can be read.
fn arrives_last(job: u32, count: u32) -> bool {
    device_fence();
    workgroupBarrier();
    if thread == 0u {
        arrived_before = atomicAdd(&arrivals[job], 1u);
        device_fence();
    }
    workgroupBarrier();
    if arrived_before + 1u < count {
        return false;
    }
    device_fence();
    return true;
}
