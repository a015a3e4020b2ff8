//! How far a result may be from the reference, derived from the rounding that is allowed.
//!
//! Each element's error is divided by its scale. The mean of those may reach the tolerance, and
//! a single one `PEAK` times that.

use std::fmt::Write;

use vkgraph::{DType, Device, DeviceId, Precision};

use crate::scene::Readback;

/// A few units in the last place for a function, or the drift of a sum of 20,000 terms.
const F32: f64 = 5e-6;
/// Two factors, each rounded by up to 2⁻¹¹.
const F16: f64 = 1e-3;
/// One step of 127 in a block's largest activation is about 2% of a typical one, so an activation
/// is off by up to 1%.
const INT8: f64 = 1e-2;
const INT16: f64 = INT8 / 256.0;
/// Rounding errors add up to a bell curve whose deviation is about half the tolerance. This is
/// eight deviations.
const PEAK: f64 = 4.0;
/// The wrong elements that a failure lists.
const SHOWN: usize = 6;

/// What a case may round. The setters are on `Case`.
#[derive(Clone, Default)]
pub struct Tolerance {
    pub exact: bool,
    pub sums: bool,
    pub factors: Vec<DType>,
    /// Those of a plain product.
    pub tokens: Option<usize>,
    /// How far activations beside quantized data are rounded, if less than to 8 bits.
    activations: Option<f64>,
    pub stages: u32,
    pub intermediate: Option<DType>,
    pub least_scale: f64,
}

impl Tolerance {
    /// With what the device's kernel for so many tokens keeps.
    pub fn on(&self, device: &Device) -> Self {
        let activations = match self.tokens {
            _ if device.info().id == DeviceId::Cpu => None,
            Some(2) if device.limits().known_matrix_layout => Some(F16),
            Some(1 | 2) => Some(INT16),
            _ => None,
        };
        Self { activations, ..self.clone() }
    }

    fn of_factors(&self, precision: Precision) -> f64 {
        let rounding = |dtype: &DType| match dtype {
            _ if precision == Precision::Exact => F32,
            DType::F16 | DType::I8 => F16,
            dtype if dtype.is_quantized() => self.activations.unwrap_or(INT8),
            _ => F32,
        };
        self.factors.iter().map(rounding).fold(F32, f64::max)
    }

    /// Returns the largest error as a share of what is allowed, or a report of the wrong elements.
    pub fn check(
        &self,
        got: &Readback,
        want: &Readback,
        precision: Precision,
    ) -> Result<f64, String> {
        let dtype = want.info.dtype;
        let is_exact =
            self.exact || matches!(dtype, DType::I32 | DType::I64 | DType::U8 | DType::Bool);
        let mean_bound = self.of_factors(precision) * f64::from(self.stages.max(1));
        let tipping = self.intermediate.map_or(0.0, relative_step);
        let row_len = want.info.shape.last().copied().unwrap_or(1);
        let overall = self.typical(&want.values).max(self.least_scale);

        let mut wrong = Wrong::default();
        let (mut total, mut coarsest, mut worst) = (0.0, tipping, 0.0_f64);
        for (row, wanted) in want.values.chunks(row_len).enumerate() {
            let typical = if self.sums { self.typical(wanted).max(overall) } else { overall };
            for (column, &expected) in wanted.iter().enumerate() {
                let index = row * row_len + column;
                let actual = got.values[index];
                let error = (actual - expected).abs();
                // Devices may flush subnormal numbers to zero.
                let is_negligible = error < f32::MIN_POSITIVE.into();
                if actual == expected || is_negligible || actual.is_nan() && expected.is_nan() {
                    continue;
                }
                let scale = expected.abs().max(typical);
                let step = storage_step(dtype, wanted, column);
                let allowed =
                    if is_exact { 0.0 } else { (PEAK * mean_bound + tipping) * scale + step };
                if !error.is_finite() || error > allowed {
                    wrong.note(
                        want,
                        index,
                        actual,
                        if expected.is_finite() { allowed } else { 0.0 },
                    );
                }
                total += error / scale;
                coarsest = coarsest.max(step / scale);
                worst = worst.max(error / (allowed + step * PEAK));
            }
        }
        let count = want.values.len() as f64;
        if wrong.count > 0 {
            return Err(format!(
                "{}: {} of {count} are wrong{}",
                want.info, wrong.count, wrong.lines
            ));
        }
        // Rounding to a storage type turns many small errors into a few whole steps, and leaves
        // their mean as it was. Few elements make for a noisy mean.
        let mean_allowed = mean_bound + PEAK * (coarsest + mean_bound) / count;
        if total / count > mean_allowed {
            let mean = total / count;
            return Err(format!(
                "{}: the mean error is {mean:.2e}, above {mean_allowed:.2e}",
                want.info
            ));
        }
        Ok(worst.max(total / count / mean_allowed))
    }

    /// The size of an ordinary element. A sum's error follows the root mean square; elsewhere the
    /// median keeps outliers from excusing anything.
    fn typical(&self, values: &[f64]) -> f64 {
        let sizes = values.iter().filter(|x| x.is_finite() && **x != 0.0).map(|x| x.abs());
        if self.sums {
            let (power, count) = sizes.fold((0.0, 0.0), |(power, n), x| (power + x * x, n + 1.0));
            return (power / f64::max(count, 1.0)).sqrt();
        }
        let mut sizes: Vec<f64> = sizes.collect();
        match sizes.len() {
            0 => 0.0,
            len => *sizes.select_nth_unstable_by(len / 2, f64::total_cmp).1,
        }
    }
}

/// The largest gap between neighbouring numbers of a narrow float type, relative to them.
fn relative_step(dtype: DType) -> f64 {
    match dtype {
        DType::F16 => 1.0 / 1024.0,
        DType::BF16 => 1.0 / 128.0,
        _ => 0.0,
    }
}

/// The gap to the next value that this element's type could store.
fn storage_step(dtype: DType, row: &[f64], column: usize) -> f64 {
    let block = &row[column - column % dtype.block_len()..][..dtype.block_len()];
    let peak = block.iter().fold(0.0, |peak, x| x.abs().max(peak));
    match dtype {
        DType::Q8_0 => peak * (1.0 / 127.0 + relative_step(DType::F16)),
        DType::Q4_0 => peak * (1.0 / 8.0 + relative_step(DType::F16)),
        DType::Q4_1 => peak * (2.0 / 15.0 + 3.0 * relative_step(DType::F16)),
        DType::Q5_0 => peak * (1.0 / 16.0 + relative_step(DType::F16)),
        DType::Q5_1 => peak * (2.0 / 31.0 + 3.0 * relative_step(DType::F16)),
        DType::IQ4_NL => peak * (24.0 / 127.0 + relative_step(DType::F16)),
        DType::F16 => peak.max(vkgraph::f16::MIN_POSITIVE.into()) * relative_step(dtype),
        _ => peak * relative_step(dtype),
    }
}

#[derive(Default)]
struct Wrong {
    count: usize,
    lines: String,
}

impl Wrong {
    fn note(&mut self, want: &Readback, index: usize, actual: f64, allowed: f64) {
        self.count += 1;
        if self.count > SHOWN {
            return;
        }
        let mut stride = want.values.len();
        let coordinate = |extent: &usize| {
            stride /= extent;
            index / stride % extent
        };
        let position: Vec<usize> = want.info.shape.iter().map(coordinate).collect();
        let show = |x: f64| match want.info.dtype {
            DType::I32 | DType::I64 => x.to_string(),
            _ => format!("{:?}", x as f32),
        };
        let (actual, expected) = (show(actual), show(want.values[index]));
        let _ = write!(
            self.lines,
            "\n  {position:?}: got {actual}, expected {expected} ± {allowed:.1e}"
        );
    }
}

#[cfg(test)]
mod tests {
    use vkgraph::TensorInfo;

    use super::*;

    fn passes(tolerance: &Tolerance, dtype: DType, change: impl Fn(usize, f64) -> f64) -> bool {
        let mut values: Vec<f64> = (0..1000).map(|i| f64::from(i % 7) - 2.5).collect();
        (values[0], values[1]) = (f64::NAN, f64::INFINITY);
        let info = TensorInfo::new("y", dtype, [10, 100]);
        let changed = values.iter().enumerate().map(|(i, &x)| change(i, x)).collect();
        let got = Readback { info: info.clone(), values: changed };
        tolerance.check(&got, &Readback { info, values }, Precision::MatchWeights).is_ok()
    }

    #[test]
    fn one_wrong_element_fails() {
        let loosest = Tolerance { sums: true, factors: vec![DType::Q4_0], ..Tolerance::default() };
        assert!(passes(&loosest, DType::F32, |_, x| x * 1.005));
        for (at, value) in [(0, 1.0), (1, f64::MAX), (1, -f64::INFINITY), (2, f64::NAN), (2, -0.6)]
        {
            assert!(!passes(&loosest, DType::F32, |i, x| if i == at { value } else { x }));
        }
    }

    #[test]
    fn rounding_may_tip_now_and_then_but_not_always() {
        let tolerance = Tolerance::default();
        assert!(passes(&tolerance, DType::F16, |i, x| if i == 9 { x * 1.0009 } else { x }));
        assert!(!passes(&tolerance, DType::F16, |_, x| x * 1.0009));
        assert!(!passes(&tolerance, DType::F32, |_, x| x * 1.00001));
    }
}
