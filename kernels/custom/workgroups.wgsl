// Calls a user's kernel with every thread of a workgroup. Its names carry the prefix `user_`.

@requires fn user_run(group: u32, thread: u32);
@requires fn team_sum(value: f32) -> f32;
@requires fn team_max(value: u32) -> u32;

const user_THREADS = THREADS;

fn run(group: u32) {
    user_run(group, thread);
}

fn user_workgroup_sum(value: f32) -> f32 {
    return team_sum(value);
}

fn user_workgroup_max(value: f32) -> f32 {
    return from_order_key(team_max(order_key(value)));
}
