// For `arithmetic.wgsl`: four `f32` at a time.

alias Factors = vec2<f32>;
alias Sum = vec4<f32>;

fn factors(thread: u32) -> Factors {
    return vec2(sin(f32(thread)), cos(f32(thread)));
}

fn first_sum(chain: u32) -> Sum {
    return vec4<f32>(4u * chain + vec4(0u, 1u, 2u, 3u));
}

fn multiply_add(own: Factors, sum: Sum) -> Sum {
    return fma(sum, own.xxxx, own.yyyy);
}

fn number(total: Sum, thread: u32) -> f32 {
    return dot(total, vec4(1.0));
}
