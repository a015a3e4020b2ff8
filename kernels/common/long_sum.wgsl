// Kahan's summation of `Number`s. A plain f32 sum of millions of terms is off by percents.

@requires alias Number;

struct LongSum {
    value: vec4<Number>,
    lost: vec4<Number>, // what rounding took from the last addition
}

fn plus(sum: LongSum, terms: vec4<Number>) -> LongSum {
    @precise
    let corrected = terms + sum.lost;
    let value = sum.value + corrected;
    let lost = corrected - (value - sum.value);
    // Beside an infinite sum the loss is NaN, which must not spread.
    return LongSum(value, select(vec4<Number>(), lost, are_finite(bitcast<vec4<f32>>(lost))));
}
