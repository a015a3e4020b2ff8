// Signed 64-bit integers as their low and high words, since not every device has such a type.

alias Wide = vec2<u32>;

fn wide(low: i32, high: i32) -> Wide {
    return bitcast<Wide>(vec2(low, high));
}

fn wide_add(a: Wide, b: Wide) -> Wide {
    let sum = a + b;
    return Wide(sum.x, sum.y + u32(sum.x < a.x));
}

fn wide_sub(a: Wide, b: Wide) -> Wide {
    return a - b - Wide(0u, u32(a.x < b.x));
}

fn wide_mul(a: Wide, b: Wide) -> Wide {
    // The low words are multiplied in halves of 16 bits, so that no product wraps.
    let p = Wide(a.x & 0xffffu, a.x >> 16u);
    let q = Wide(b.x & 0xffffu, b.x >> 16u);
    let middle = p.y * q.x + ((p.x * q.x) >> 16u);
    let other_middle = p.x * q.y + (middle & 0xffffu);
    let carry = p.y * q.y + (middle >> 16u) + (other_middle >> 16u);
    return Wide(a.x * b.x, carry + a.x * b.y + a.y * b.x);
}

fn wide_is_below(a: Wide, b: Wide) -> bool {
    return select(a.y < b.y, a.x < b.x, a.y == b.y);
}

fn wide_is_less(a: Wide, b: Wide) -> bool {
    const SIGN = Wide(0u, 0x80000000u);
    return wide_is_below(a ^ SIGN, b ^ SIGN);
}

fn wide_negated_if(a: Wide, negates: bool) -> Wide {
    return select(a, wide_sub(Wide(), a), negates);
}

// Shifts one bit in at the right.
fn wide_shifted(a: Wide, bit: u32) -> Wide {
    return (a << Wide(1u)) | Wide(bit, a.x >> 31u);
}

// Long division of the magnitudes, a bit at a time. Division by 0 gives 0.
fn wide_floor_div(a: Wide, b: Wide) -> Wide {
    let are_negative = vec2(a.y, b.y) >= vec2(0x80000000u);
    let divisor = wide_negated_if(b, are_negative.y);
    // The dividend leaves this at the left as the quotient enters at the right.
    var digits = wide_negated_if(a, are_negative.x);
    var rest = Wide();
    for (var i = 0u; i < 64u; i++) {
        rest = wide_shifted(rest, digits.y >> 31u);
        let fits = !wide_is_below(rest, divisor);
        rest = select(rest, wide_sub(rest, divisor), fits);
        digits = wide_shifted(digits, u32(fits));
    }
    let is_negative = are_negative.x != are_negative.y;
    let size = wide_add(digits, Wide(u32(is_negative && any(rest != Wide())), 0u));
    return select(wide_negated_if(size, is_negative), Wide(), all(b == Wide()));
}
