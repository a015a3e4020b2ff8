//! The elementwise functions: one row each, with its value on the CPU and its WGSL.
//!
//! Operands are `x`, `y`, `z` and `w`, all floats or all integers, and so is the result. WGSL names
//! that are not built in come from `kernels/common/math.wgsl`, or `int64.wgsl` beside it.

use std::collections::HashMap;
use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI};
use std::sync::LazyLock;

/// A function's definition on one kind of number.
#[derive(Clone, Copy)]
pub(crate) struct Definition<T> {
    pub value: fn([T; 4]) -> T,
    pub wgsl: &'static str,
}

macro_rules! functions {
    ($($name:ident($($arg:ident),+): $float:expr, $float_wgsl:literal
        $(, int $int:expr, $int_wgsl:literal)?;)*
     @wide $($wide:ident: $wide_value:expr, $wide_wgsl:literal;)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub(crate) enum Func { $($name,)* $($wide,)* }

        impl Func {
            /// The function with this [`name`](Self::name).
            pub fn named(name: &str) -> Option<Self> {
                static NAMES: LazyLock<HashMap<String, Func>> = LazyLock::new(|| {
                    [$(Func::$name,)* $(Func::$wide,)*].map(|func| (func.name(), func)).into()
                });
                NAMES.get(name).copied()
            }

            /// Saved graphs hold this, so a row keeps its name for good.
            pub fn name(self) -> String {
                super::checked::snake_case(&self)
            }

            pub fn arity(self) -> usize {
                match self {
                    $(Self::$name => [$(stringify!($arg)),+].len(),)*
                    $(Self::$wide => 4,)*
                }
            }

            /// `None` for a function of the words of `I64`.
            #[inline(always)]
            pub fn on_floats(self) -> Option<Definition<f32>> {
                match self {
                    $(Self::$name => {
                        Some(functions!(@define f32, ($($arg),+), $float, $float_wgsl))
                    })*
                    $(Self::$wide => None,)*
                }
            }

            /// `None` where integers are first converted to floats.
            pub fn on_ints(self) -> Option<Definition<i32>> {
                match self {
                    $(Self::$name => functions!(@ints ($($arg),+) $($int, $int_wgsl)?),)*
                    $(Self::$wide => Some(Definition {
                        value: |words| on_words(words, $wide_value),
                        wgsl: $wide_wgsl,
                    }),)*
                }
            }
        }
    };
    (@ints $args:tt) => { None };
    (@ints $args:tt $value:expr, $wgsl:literal) => {
        Some(functions!(@define i32, $args, $value, $wgsl))
    };
    (@define $number:ty, ($($arg:ident),+), $value:expr, $wgsl:literal) => {
        Definition::<$number> { value: |[$($arg,)+ ..]| $value, wgsl: $wgsl }
    };
}

functions! {
    Add(x, y): x + y, "x + y", int x.wrapping_add(y), "x + y";
    Sub(x, y): x - y, "x - y", int x.wrapping_sub(y), "x - y";
    Mul(x, y): x * y, "x * y", int x.wrapping_mul(y), "x * y";
    Div(x, y): x / y, "x / y";
    FloorDiv(x, y): (x / y).floor(), "floor(x / y)",
        int floor_div(x.into(), y.into()) as i32, "floor_div(x, y)";
    Fmod(x, y): x % y, "fmod(x, y)", int x.checked_rem(y).unwrap_or(0), "fmod_i32(x, y)";
    Remainder(x, y): remainder(x, y), "floor_mod(x, y)",
        int if y == 0 { 0 } else { x.wrapping_sub(y.wrapping_mul(floor_div(x.into(), y.into()) as i32)) },
        "select(x - floor_div(x, y) * y, 0, y == 0)";
    Pow(x, y): x.powf(y), "safe_pow(x, y)", int pow(x, y), "pow_i32(x, y)";
    Atan2(x, y): x.atan2(y), "safe_atan2(x, y)";
    Min(x, y): if x < y || x.is_nan() { x } else { y }, "select(y, x, x < y || is_nan(x))",
        int x.min(y), "min(x, y)";
    Max(x, y): max(x, y), "select(y, x, x > y || is_nan(x))",
        int x.max(y), "max(x, y)";
    Less(x, y): f32::from(x < y), "f32((x < y) & is_ordered(x, y))",
        int i32::from(x < y), "i32(x < y)";
    LessEqual(x, y): f32::from(x <= y), "f32((x <= y) & is_ordered(x, y))",
        int i32::from(x <= y), "i32(x <= y)";
    Equal(x, y): f32::from(x == y), "f32(x == y)", int i32::from(x == y), "i32(x == y)";
    Select(x, y, z): if x == 0.0 { z } else { y }, "select(y, z, x == 0.0)",
        int if x == 0 { z } else { y }, "select(y, z, x == 0)";
    Neg(x): -x, "-x", int x.wrapping_neg(), "-x";
    Abs(x): x.abs(), "abs(x)", int x.wrapping_abs(), "abs(x)";
    Relu(x): if x <= 0.0 { 0.0 } else { x }, "select(0.0, x, x > 0.0 || is_nan(x))",
        int x.max(0), "max(x, 0)";
    Floor(x): x.floor(), "floor(x)", int x, "x";
    RoundEven(x): x.round_ties_even(), "round(x)", int x, "x";
    Detach(x): x, "x", int x, "x";
    Sqrt(x): x.sqrt(), "sqrt(x)";
    Rsqrt(x): x.sqrt().recip(), "inverseSqrt(x)";
    Exp(x): x.exp(), "exp(x)";
    Expm1(x): x.exp_m1(), "expm1(x)";
    Log(x): x.ln(), "log(x)";
    Sin(x): x.sin(), "accurate_sin(x)";
    Cos(x): x.cos(), "accurate_cos(x)";
    Tanh(x): x.tanh(), "stable_tanh(x)";
    Erf(x): libm::erff(x), "erf(x)";
    Sigmoid(x): sigmoid(x), "sigmoid(x)";
    Silu(x): x * sigmoid(x), "x * sigmoid(x)";
    Gelu(x): gelu_tanh(x), "gelu_tanh(x)";
    GeluErf(x): gelu_erf(x), "gelu_erf(x)";
    Softplus(x): if x > 20.0 { x } else { x.exp().ln_1p() }, "softplus(x)";

    // Of two `I64`, given as the words `(x, y)` and `(z, w)`. Each gives the low word of its value.
    @wide
    WideSumHigh: |a, b| a.wrapping_add(b) >> 32, "i32(wide_add(wide(x, y), wide(z, w)).y)";
    WideDifferenceHigh: |a, b| a.wrapping_sub(b) >> 32, "i32(wide_sub(wide(x, y), wide(z, w)).y)";
    WideProductHigh: |a, b| a.wrapping_mul(b) >> 32, "i32(wide_mul(wide(x, y), wide(z, w)).y)";
    WideQuotientLow: floor_div, "i32(wide_floor_div(wide(x, y), wide(z, w)).x)";
    WideQuotientHigh: |a, b| floor_div(a, b) >> 32, "i32(wide_floor_div(wide(x, y), wide(z, w)).y)";
    WideLess: |a, b| i64::from(a < b), "i32(wide_is_less(wide(x, y), wide(z, w)))";
}

fn on_words([x, y, z, w]: [i32; 4], function: impl Fn(i64, i64) -> i64) -> i32 {
    let join = |low: i32, high: i32| i64::from(high) << 32 | i64::from(low.cast_unsigned());
    function(join(x, y), join(z, w)) as i32
}

/// NaN wins.
pub(crate) fn max(x: f32, y: f32) -> f32 {
    if x > y || x.is_nan() { x } else { y }
}

/// Division by 0 gives 0.
fn floor_div(x: i64, y: i64) -> i64 {
    if y == 0 {
        return 0;
    }
    x.wrapping_div(y) - i64::from(x.wrapping_rem(y) != 0 && (x < 0) != (y < 0))
}

fn remainder(x: f32, y: f32) -> f32 {
    let rest = x % y;
    if rest != 0.0 && (rest < 0.0) != (y < 0.0) { rest + y } else { rest }
}

/// A negative power is rounded towards zero, and is 0 for a base of 0.
fn pow(x: i32, y: i32) -> i32 {
    if y < 0 && x.unsigned_abs() != 1 { 0 } else { x.wrapping_pow(y.unsigned_abs()) }
}

fn sigmoid(x: f32) -> f32 {
    (1.0 + (-x).exp()).recip()
}

fn gelu_tanh(x: f32) -> f32 {
    // (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel for negative x.
    x * sigmoid(2.0 * FRAC_2_PI.sqrt() as f32 * (x + 0.044715 * x * x * x))
}

fn gelu_erf(x: f32) -> f32 {
    let x = f64::from(x);
    (0.5 * x * libm::erfc(-x * FRAC_1_SQRT_2)) as f32
}
