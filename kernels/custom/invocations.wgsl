// Calls a user's kernel once for each index. Its names carry the prefix `user_`.

@requires fn user_run(index: u32);

@varying override INVOCATIONS: u32;

fn run(group: u32) {
    let index = group * THREADS + thread;
    if index < INVOCATIONS {
        user_run(index);
    }
}
