// For `arithmetic.wgsl`: packed dot products of bytes, four at a time.

alias Factors = u32;
alias Sum = vec4<i32>;

fn factors(thread: u32) -> Factors {
    return thread * 0x9e3779b9u;
}

fn first_sum(chain: u32) -> Sum {
    return vec4<i32>(4u * chain + vec4(0u, 1u, 2u, 3u));
}

// The sum is a factor too, or else the product would be computed only once.
fn multiply_add(own: Factors, sum: Sum) -> Sum {
    let bytes = bitcast<vec4<u32>>(sum);
    let first = vec2(dot4I8Packed(own, bytes.x), dot4I8Packed(own, bytes.y));
    return vec4(first, dot4I8Packed(own, bytes.z), dot4I8Packed(own, bytes.w)) + sum;
}

fn number(total: Sum, thread: u32) -> f32 {
    return f32(total.x + total.y + total.z + total.w);
}
