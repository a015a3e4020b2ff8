// Calls a user's kernel once for each index. Its names carry the prefix `guest_`.

override INVOCATIONS: u32;

fn run(group: u32) {
    let index = group * THREADS + thread;
    if index < INVOCATIONS {
        guest_run(index);
    }
}
