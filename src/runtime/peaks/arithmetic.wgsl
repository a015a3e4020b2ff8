// A custom kernel that only multiplies and adds, in four independent chains. Another file of this
// folder says on which unit. Factors vary from lane to lane, since zeros would draw less power.

// Written out, since a driver may not unroll the bounded loops of a custom kernel.
fn four_times(own: Factors, sum: Sum) -> Sum {
    return multiply_add(own, multiply_add(own, multiply_add(own, multiply_add(own, sum))));
}

fn run(group: u32, thread: u32) {
    let own = factors(thread);
    var a = first_sum(0u);
    var b = first_sum(1u);
    var c = first_sum(2u);
    var d = first_sum(3u);
    for (var round = 0u; round < ROUNDS; round++) {
        // A composed matrix is several chains already, and four of them would spill.
        if IS_COMPOSED {
            a = four_times(own, four_times(own, four_times(own, four_times(own, a))));
            continue;
        }
        a = four_times(own, a);
        b = four_times(own, b);
        c = four_times(own, c);
        d = four_times(own, d);
    }
    if !IS_COMPOSED {
        a = a + b + c + d;
    }
    emit(group * THREADS + thread, number(a, thread));
}
