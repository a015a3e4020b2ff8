// For `arithmetic.wgsl`: cooperative matrices. Rust writes their side into this text.

enable f16;
enable wgpu_cooperative_matrix;

alias Factors = u32; // unused: they are `left` and `right`
alias Left = coop_matSIDExSIDE<f16, A>;
alias Right = coop_matSIDExSIDE<f16, B>;
alias Sum = coop_matSIDExSIDE<f32, C>;

var<workgroup> halves: array<f16, SIDE * SIDE>;
var<workgroup> floats: array<f32, THREADS + 2u * SIDE * SIDE>;
var<private> left: Left;
var<private> right: Right;

fn factors(thread: u32) -> Factors {
    for (var i = thread; i < SIDE * SIDE; i += THREADS) {
        halves[i] = f16(sin(f32(i * i)));
    }
    workgroupBarrier();
    left = coopLoad<Left>(&halves[0], SIDE);
    right = coopLoad<Right>(&halves[0], SIDE);
    return 0u;
}

fn first_sum(chain: u32) -> Sum {
    return coopLoad<Sum>(&floats[chain * SIDE], SIDE);
}

fn multiply_add(own: Factors, sum: Sum) -> Sum {
    return coopMultiplyAdd(left, right, sum);
}

// All subgroups have the same sums.
fn number(total: Sum, thread: u32) -> f32 {
    workgroupBarrier();
    coopStore(total, &floats[0], SIDE);
    workgroupBarrier();
    return floats[thread];
}
