// Calls a user's kernel with every thread of a workgroup. Its names carry the prefix `guest_`.

const guest_THREADS = THREADS;

fn run(group: u32) {
    guest_run(group, thread);
}

fn guest_workgroup_sum(value: f32) -> f32 {
    return team_sum(value);
}

fn guest_workgroup_max(value: f32) -> f32 {
    return from_order_key(team_max(order_key(value)));
}
