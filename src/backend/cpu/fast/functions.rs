//! Activation functions without calls or branches, which the compiler vectorizes.

use std::f32::consts::{FRAC_1_SQRT_2, LOG2_E};

use super::simd::{Job, Wide};
use crate::graph::func::Func;

pub(super) const VECTORIZED: [Func; 5] =
    [Func::Exp, Func::Sigmoid, Func::Silu, Func::Gelu, Func::GeluErf];

pub(super) struct Apply<'a> {
    pub func: Func,
    pub values: &'a mut [f32],
}

impl Job for Apply<'_> {
    #[inline(always)]
    fn run<W: Wide>(self, _: W) {
        macro_rules! each {
            ($x:ident => $value:expr) => {
                for value in self.values {
                    let $x = *value;
                    *value = $value;
                }
            };
        }

        match self.func {
            Func::Exp => each!(x => exp(x)),
            Func::Sigmoid => each!(x => sigmoid(x)),
            Func::Silu => each!(x => x * sigmoid(x)),
            Func::Gelu => each!(x => x * sigmoid(1.595_769_2 * (x + 0.044715 * x * x * x))),
            Func::GeluErf => each!(x => x * normal_distribution(x)),
            other => unreachable!("{other:?} has no vector form"),
        }
    }
}

/// Within 2 ulp.
#[inline(always)]
fn exp(x: f32) -> f32 {
    // Adding this leaves the nearest integer in the lowest bits.
    const ROUNDER: f32 = (3 << 22) as f32;
    // ln 2 in two parts, of which the first is so short that its products are exact.
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
    let x = x.clamp(-105.0, 89.0);
    let shifted = x * LOG2_E + ROUNDER;
    let rest = x - (shifted - ROUNDER) * LN_2[0] - (shifted - ROUNDER) * LN_2[1];
    let tail = 1.0 / 24.0 + rest * (1.0 / 120.0 + rest * (1.0 / 720.0 + rest * (1.0 / 5040.0)));
    let series = 1.0 + (rest + rest * rest * (0.5 + rest * (1.0 / 6.0 + rest * tail)));
    // The power of two comes in halves, so that the result can be subnormal or infinite.
    let exponent = shifted.to_bits().wrapping_sub(ROUNDER.to_bits()).cast_signed();
    let power = |n: i32| f32::from_bits(n.wrapping_add(127).cast_unsigned() << 23);
    series * power(exponent >> 1) * power(exponent.wrapping_sub(exponent >> 1))
}

#[inline(always)]
fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x))
}

/// By Abramowitz and Stegun's formula 7.1.26 for erf, as in the kernels: within 1.5e-7.
#[inline(always)]
fn normal_distribution(x: f32) -> f32 {
    let t = 1.0 / (1.0 + 0.327_591_1 * FRAC_1_SQRT_2 * x.abs());
    let high = 1.421_413_8 + t * (-1.453_152_1 + t * 1.061_405_4);
    let tail = 0.5 * t * (0.254_829_6 + t * (-0.284_496_72 + t * high)) * exp(-0.5 * x * x);
    if x >= 0.0 { 1.0 - tail } else { tail }
}
