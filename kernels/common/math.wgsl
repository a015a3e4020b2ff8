// Scalar functions that WGSL lacks, or whose built-in form overflows or loses precision.
// Special values are tested by their bits, because drivers may assume that there are none.

const FLOAT_MAX = 3.4028234e38f;
const INFINITY_BITS = 0x7f800000u;
const NAN_BITS = 0x7fc00000u;
const MINUS_INFINITY_BITS = 0xff800000u;

fn magnitude_bits(x: f32) -> u32 {
    return bitcast<u32>(x) & 0x7fffffffu;
}

fn is_nan(x: f32) -> bool {
    return magnitude_bits(x) > INFINITY_BITS;
}

fn are_nan(x: vec4<f32>) -> vec4<bool> {
    return (bitcast<vec4<u32>>(x) & vec4(0x7fffffffu)) > vec4(INFINITY_BITS);
}

fn is_finite(x: f32) -> bool {
    return magnitude_bits(x) < INFINITY_BITS;
}

fn are_finite(x: vec4<f32>) -> vec4<bool> {
    return (bitcast<vec4<u32>>(x) & vec4(INFINITY_BITS)) != vec4(INFINITY_BITS);
}

// Without this test, a driver may turn a comparison and a choice into `min`, which drops NaN.
fn is_ordered(x: f32, y: f32) -> bool {
    return max(magnitude_bits(x), magnitude_bits(y)) <= INFINITY_BITS;
}

// A function, because WGSL rejects a constant that is not finite.
fn from_bits(bits: u32) -> f32 {
    return bitcast<f32>(bits);
}

fn sum4(v: vec4<f32>) -> f32 {
    return v.x + v.y + v.z + v.w;
}

// The compiler may be forbidden to fuse products with sums, so hot loops use these.
fn add_dot(sum: f32, a: vec4<f32>, b: vec4<f32>) -> f32 {
    return fma(a.w, b.w, fma(a.z, b.z, fma(a.y, b.y, fma(a.x, b.x, sum))));
}

fn dot4(a: vec4<f32>, b: vec4<f32>) -> f32 {
    return fma(a.w, b.w, fma(a.z, b.z, fma(a.y, b.y, a.x * b.x)));
}

fn dot8(a: mat2x4<f32>, b: mat2x4<f32>) -> f32 {
    return dot4(a[0], b[0]) + dot4(a[1], b[1]);
}

fn add_scaled(sums: mat2x4<f32>, terms: mat2x4<f32>, factor: f32) -> mat2x4<f32> {
    return mat2x4(fma(terms[0], vec4(factor), sums[0]), fma(terms[1], vec4(factor), sums[1]));
}

fn max4(v: vec4<f32>) -> f32 {
    return max(max(v.x, v.y), max(v.z, v.w));
}

// What turns exponentials with this sum into a softmax: all zeros if every score was -inf.
fn softmax_factor(total: f32) -> f32 {
    return select(1.0 / total, 0.0, magnitude_bits(total) == 0u);
}

// Integers in the order of the floats, with -0 equal to 0 and NaN above all. None is 0.
fn order_key(x: f32) -> u32 {
    let magnitude = magnitude_bits(x);
    let key = select(0x80000000u + magnitude, 0x80000000u - magnitude, bitcast<i32>(x) < 0);
    return select(key, 0xffffffffu, is_nan(x));
}

fn order_keys(x: vec4<f32>) -> vec4<u32> {
    return vec4(order_key(x.x), order_key(x.y), order_key(x.z), order_key(x.w));
}

fn from_order_key(key: u32) -> f32 {
    const SIGN = 0x80000000u;
    return bitcast<f32>(select(key - SIGN, (SIGN - key) | SIGN, key < SIGN));
}

// The power of two that brings `largest` just below 2^15, where f16 is finite and most precise.
fn half_range_factor(largest: f32) -> f32 {
    let exponent = clamp(bitcast<u32>(largest) >> 23u, 32u, 254u);
    return bitcast<f32>((268u - exponent) << 23u);
}

// Packing may round towards zero on some devices, so values are rounded to nearest even first.
fn round_f16(x: f32) -> f32 {
    let bits = bitcast<u32>(x);
    let normal = bitcast<f32>((bits + 0xfffu + ((bits >> 13u) & 1u)) & 0xffffe000u);
    let subnormal = round(x * 16777216.0) / 16777216.0;
    let infinite = bitcast<f32>((bits & 0x80000000u) | INFINITY_BITS);
    let finite = select(normal, subnormal, abs(x) < 6.103515625e-5);
    return select(select(finite, infinite, abs(x) >= 65520.0), x, is_nan(x));
}

fn round_bf16(x: f32) -> f32 {
    let bits = bitcast<u32>(x);
    let rounded = select(bits + 0x7fffu + ((bits >> 16u) & 1u), bits | 0x400000u, is_nan(x));
    return bitcast<f32>(rounded & 0xffff0000u);
}

fn pack_f16(pair: vec2<f32>) -> u32 {
    let rounded = vec2(round_f16(pair.x), round_f16(pair.y));
    // SwiftShader packs an infinity as NaN, so its fraction is cleared.
    let are_infinite = (bitcast<vec2<u32>>(rounded) & vec2(0x7fffffffu)) == vec2(INFINITY_BITS);
    let fractions = select(vec2(0u), vec2(0x3ffu, 0x3ff0000u), are_infinite);
    return pack2x16float(rounded) & ~(fractions.x | fractions.y);
}

fn pack_bf16(pair: vec2<f32>) -> u32 {
    return (bitcast<u32>(round_bf16(pair.x)) >> 16u) | bitcast<u32>(round_bf16(pair.y));
}

fn unpack_f16(word: u32) -> vec2<f32> {
    return unpack2x16float(word);
}

fn unpack_bf16(word: u32) -> vec2<f32> {
    return bitcast<vec2<f32>>(vec2(word << 16u, word & 0xffff0000u));
}

fn unpack_i8(word: u32) -> vec4<f32> {
    return vec4<f32>(bitcast<vec4<i32>>(vec4(word) << vec4(24u, 16u, 8u, 0u)) >> vec4(24u));
}

fn unpack_bools(word: u32) -> vec4<i32> {
    return vec4<i32>((vec4(word) & vec4(0xffu, 0xff00u, 0xff0000u, 0xff000000u)) != vec4(0u));
}

fn pack_bools(values: vec4<i32>) -> u32 {
    return pack_bytes(vec4<i32>(values != vec4(0)));
}

fn unpack_u8(word: u32) -> vec4<i32> {
    return vec4<i32>((vec4(word) >> vec4(0u, 8u, 16u, 24u)) & vec4(0xffu));
}

fn pack_u8(values: vec4<i32>) -> u32 {
    return pack_bytes(clamp(values, vec4(0), vec4(255)));
}

fn saturate_to_i32(x: f32) -> i32 {
    let inside = i32(clamp(x, -2147483648.0, 2147483520.0));
    return select(select(inside, 2147483647, x >= 2147483648.0), 0, is_nan(x));
}

// The same angle within ±π. 2π is taken in three parts, the first two so short that their multiples
// are exact up to 2^16 turns even where fma rounds twice.
fn reduce_angle(x: f32) -> f32 {
    let turns = round(x * 0.15915494);
    let coarse = fma(turns, -1.93023681640625e-3, fma(turns, -6.28125, x));
    return fma(turns, -5.0703631802e-6, coarse);
}

// The sine of an angle within ±π/2, by its series. `original` is the angle before its reduction.
fn sine_series(angle: f32, original: f32) -> f32 {
    // The reduction of a huge angle leaves any number.
    let x = clamp(angle, -1.5707964, 1.5707964);
    let u = x * x;
    let high_terms = fma(u, fma(u, -1.0 / 39916800.0, 1.0 / 362880.0), -1.0 / 5040.0);
    let sine = fma(x * u, fma(u, fma(u, high_terms, 1.0 / 120.0), -1.0 / 6.0), x);
    return select(from_bits(NAN_BITS), clamp(sine, -1.0, 1.0), is_finite(original));
}

// Vulkan allows its sin and cos an error of 2^-11, which is too coarse for rope. The second terms
// below are what π and π/2 lose as an f32.
fn accurate_sin(x: f32) -> f32 {
    let angle = reduce_angle(x);
    let mirrored = (3.1415927 - abs(angle)) - 8.742278e-8;
    return sine_series(select(angle, select(mirrored, -mirrored, angle < 0.0), abs(angle) > 1.5707964), x);
}

fn accurate_cos(x: f32) -> f32 {
    // A large angle's turns may be rounded the wrong way, which leaves it a little beyond π.
    let reduced = abs(reduce_angle(x));
    let angle = min(reduced, abs(6.2831853 - reduced));
    // Near 0 the series would miss 1 by a rounding.
    let is_tiny = is_finite(x) && angle < 0x1p-6f;
    return select(sine_series((1.5707964 - angle) - 4.371139e-8, x), fma(angle, -0.5 * angle, 1.0), is_tiny);
}

fn sigmoid(x: f32) -> f32 {
    let small = exp(-abs(x));
    return select(small, 1.0, x >= 0.0) / (1.0 + small);
}

fn stable_tanh(x: f32) -> f32 {
    let square = x * x;
    let series = x + x * square * (-1.0 / 3.0 + square * (2.0 / 15.0 - square * (17.0 / 315.0)));
    let small = exp(-2.0 * abs(x));
    let magnitude = (1.0 - small) / (1.0 + small);
    return select(select(magnitude, -magnitude, x < 0.0), series, abs(x) < 0.2);
}

fn softplus(x: f32) -> f32 {
    let small = exp(-abs(x));
    // log(1 + s) = 2 atanh(s / (2 + s)), whose series keeps its precision where s is tiny.
    let t = small / (2.0 + small);
    let u = t * t;
    let tail = 1.0 / 7.0 + u * (1.0 / 9.0 + u * (1.0 / 11.0 + u * (1.0 / 13.0)));
    return select(x, 0.0, x < 0.0) + 2.0 * t * (1.0 + u * (1.0 / 3.0 + u * (0.2 + u * tail)));
}

fn gelu_tanh(x: f32) -> f32 {
    return x * sigmoid(1.5957691 * (x + 0.044715 * x * x * x));
}

// 1 - erf(|x|), from Abramowitz and Stegun, formula 7.1.26: within 1.5e-7.
fn erf_tail(x: f32) -> f32 {
    let t = 1.0 / (1.0 + 0.3275911 * abs(x));
    let high_terms = 1.421413741 + t * (-1.453152027 + t * 1.061405429);
    return t * (0.254829592 + t * (-0.284496736 + t * high_terms)) * exp(-x * x);
}

fn erf(x: f32) -> f32 {
    let u = x * x;
    let series = 1.1283792 * x * (1.0 - u * (1.0 / 3.0 - u * (0.1 - u * (1.0 / 42.0 - u / 216.0))));
    let magnitude = 1.0 - erf_tail(x);
    return select(select(magnitude, -magnitude, x < 0.0), series, abs(x) < 0.4);
}

fn gelu_erf(x: f32) -> f32 {
    let tail = 0.5 * erf_tail(0.70710678 * x);
    return x * select(tail, 1.0 - tail, x >= 0.0);
}

fn expm1(x: f32) -> f32 {
    let high_terms = 1.0 / 24.0 + x * (1.0 / 120.0 + x * (1.0 / 720.0 + x / 5040.0));
    let series = x + x * x * (0.5 + x * (1.0 / 6.0 + x * high_terms));
    return select(exp(x) - 1.0, series, abs(x) < 0.35);
}

// Vulkan allows its atan2 an error of 4096 ulp, and leaves it undefined at the origin.
fn safe_atan2(y: f32, x: f32) -> f32 {
    const PI = 3.14159265;
    let ratio = select(min(abs(x), abs(y)) / max(abs(x), abs(y)), 0.0, y == 0.0);
    // Two halvings of the angle bring its tangent below 0.2, where the series is short.
    let half = ratio / (1.0 + sqrt(1.0 + ratio * ratio));
    let t = half / (1.0 + sqrt(1.0 + half * half));
    let u = t * t;
    let octant = 4.0 * t * (1.0 - u * (1.0 / 3.0 - u * (0.2 - u * (1.0 / 7.0 - u / 9.0))));
    let quadrant = select(octant, PI / 2.0 - octant, abs(y) > abs(x));
    let angle = select(quadrant, PI - quadrant, bitcast<i32>(x) < 0);
    return select(select(angle, -angle, bitcast<i32>(y) < 0), x + y, is_nan(x) || is_nan(y));
}

// On magnitudes, because Vulkan leaves some signed divisions undefined. Division by 0 gives 0.
fn floor_div(x: i32, y: i32) -> i32 {
    let dividend = bitcast<u32>(abs(x));
    let divisor = max(bitcast<u32>(abs(y)), 1u);
    let rounded_up = bitcast<i32>((dividend + divisor - 1u) / divisor);
    return select(select(bitcast<i32>(dividend / divisor), -rounded_up, (x < 0) != (y < 0)), 0, y == 0);
}

fn fmod_i32(x: i32, y: i32) -> i32 {
    let rest = bitcast<i32>(bitcast<u32>(abs(x)) % max(bitcast<u32>(abs(y)), 1u));
    return select(rest, -rest, x < 0);
}

// Exact, by long division of the significands. `x % y` may be computed from a rounded quotient.
fn fmod(x: f32, y: f32) -> f32 {
    let bits = vec2(magnitude_bits(x), magnitude_bits(y));
    let exponents = max(bits >> vec2(23u), vec2(1u));
    let significands = max(bits - ((exponents - 1u) << vec2(23u)), vec2(0u, 1u));
    var rest = significands.x % significands.y;
    for (var left = i32(exponents.x) - i32(exponents.y); left > 0; left -= 8) {
        rest = (rest << u32(min(left, 8))) % significands.y;
    }
    let size = f32(rest) * 0x1p-23f * from_bits(exponents.y << 23u);
    let result = select(select(size, -size, bitcast<i32>(x) < 0), x, bits.x < bits.y);
    return select(result, from_bits(NAN_BITS), !is_finite(x) || is_nan(y) || bits.y == 0u);
}

// IEEE's `x / y`, where all three numbers are normal. Vulkan allows its division an error of 2.5 ulp.
fn nearest_quotient(x: f32, y: f32) -> f32 {
    let exponents = vec2(magnitude_bits(x), magnitude_bits(y)) >> vec2(23u);
    let significands = (bitcast<vec2<u32>>(vec2(x, y)) & vec2(0x7fffffu)) | vec2(0x800000u);
    let borrow = u32(significands.x < significands.y);
    var rest = (significands.x << borrow) - significands.y;
    var fraction = 0u;
    @unroll for (var byte = 0u; byte < 3u; byte++) {
        fraction = (fraction << 8u) | ((rest << 8u) / significands.y);
        rest = (rest << 8u) % significands.y;
    }
    // The fraction has one bit too many, and no quotient is a tie.
    let exponent = exponents.x + 127u - exponents.y - borrow;
    let size = (exponent << 23u) + (fraction + 1u) / 2u;
    let sign = (bitcast<u32>(x) ^ bitcast<u32>(y)) & 0x80000000u;
    return select(x / y, from_bits(sign | size), all(vec3(exponents, exponent) - 1u < vec3(254u)));
}

fn floor_mod(x: f32, y: f32) -> f32 {
    let rest = fmod(x, y);
    return select(rest, rest + y, rest != 0.0 && (rest < 0.0) != (y < 0.0));
}

fn pow_i32(x: i32, y: i32) -> i32 {
    var product = 1;
    var square = x;
    for (var left = bitcast<u32>(abs(y)); left > 0u; left >>= 1u) {
        product *= select(1, square, (left & 1u) == 1u);
        square *= square;
    }
    return select(product, 0, y < 0 && abs(x) != 1);
}

// For a normal `x > 0`. In `exp2(y * log2(x))`, `y` would magnify the error of the logarithm. So
// the binary exponent of `x` is multiplied exactly, and the logarithm of the rest is a series.
fn positive_pow(x: f32, y: f32) -> f32 {
    let exponent = (bitcast<i32>(x) - bitcast<i32>(0.70710678f)) >> 23u;
    let rest = bitcast<f32>(bitcast<i32>(x) - (exponent << 23u));
    let t = (rest - 1.0) / (rest + 1.0);
    let u = t * t;
    let rest_log = t * (2.88539008 + u * (0.96179669 + u * (0.57707802 + u * (0.41219858 + u * 0.3205989))));
    let leading = from_bits(bitcast<u32>(y) & 0xfffff000u);
    let exact = leading * f32(exponent);
    let rounded = (y - leading) * f32(exponent) + y * rest_log;
    let whole = clamp(round(exact + rounded), -252.0, 252.0);
    let halves = (vec2(i32(whole), i32(whole) + 1) >> vec2(1u)) + 127;
    let scales = bitcast<vec2<f32>>(halves << vec2(23u));
    return exp2(clamp(exact - whole + rounded, -2.0, 2.0)) * scales.x * scales.y;
}

// C's `powf`. WGSL's `pow` is undefined for most `x <= 0`. Small whole powers are products, which
// are exact where the result is representable.
fn safe_pow(x: f32, y: f32) -> f32 {
    // Beyond this bound every exponent is even, and every base but ±1 gives 0 or infinity.
    let bounded = clamp(y, -0x1p35f, 0x1p35f);
    let is_whole = floor(bounded) == bounded;
    let count = u32(min(abs(bounded), 0x1p24f));
    var product = 1.0;
    var square = abs(x);
    @unroll for (var bit = 0u; bit < 5u; bit++) {
        product *= select(1.0, square, ((count >> bit) & 1u) == 1u);
        square *= square;
    }
    let is_zero = magnitude_bits(x) < 0x800000u;
    let limit = from_bits(select(INFINITY_BITS, 0u, is_zero == (y > 0.0)));
    var size = select(positive_pow(abs(x), bounded), limit, is_zero || !is_finite(x));
    size = select(size, product, is_whole && y > 0.0 && count < 32u);
    let is_negative = bitcast<i32>(x) < 0 && is_whole && (count & 1u) == 1u;
    let is_undefined = !is_ordered(x, y) || (x < 0.0 && is_finite(x) && !is_whole);
    let result = select(select(size, -size, is_negative), from_bits(NAN_BITS), is_undefined);
    return select(result, 1.0, magnitude_bits(y) == 0u || bitcast<u32>(x) == 0x3f800000u);
}

fn pack_octet(octet: mat2x4<f32>) -> vec4<u32> {
    return vec4(
        pack2x16float(octet[0].xy),
        pack2x16float(octet[0].zw),
        pack2x16float(octet[1].xy),
        pack2x16float(octet[1].zw),
    );
}

// Of eight f16, the sign bit of each that is Inf or NaN: 1 more than its exponent carries there.
fn mark_non_finite(halves: vec4<u32>) -> vec4<u32> {
    return ((halves & vec4(0x7c007c00u)) + 0x04000400u) & vec4(0x80008000u);
}

fn pack_bytes(bytes: vec4<i32>) -> u32 {
    let low = bitcast<vec4<u32>>(bytes) & vec4(0xffu);
    return low.x | (low.y << 8u) | (low.z << 16u) | (low.w << 24u);
}
