//! The search for a K-quant block's scales.
//!
//! Each group of a block is rounded to evenly spaced levels, a [`Grid`]. The search has two
//! steps. First every group finds its ideal grid: it rounds to several trial grids, and refits
//! each by least squares. That fixes the block's f16 unit. A stored scale must be a multiple of
//! the unit, so then every group tries the multiples near its ideal, and keeps the best.

use std::array::from_fn;

use half::f16;

/// The first value of the largest magnitude, or a NaN if there is one.
pub(super) fn peak(values: &[f32]) -> f32 {
    let larger = |a: f32, b: f32| a.abs().to_bits() > b.abs().to_bits();
    values.iter().fold(values[0], |peak, &value| if larger(value, peak) { value } else { peak })
}

/// The smallest and the largest value. The second is a NaN if there is one.
pub(super) fn range(values: &[f32]) -> (f32, f32) {
    values.iter().fold((values[0], values[0]), |(min, max), &value| {
        (min.min(value), if value > max || value.is_nan() { value } else { max })
    })
}

/// `1 / scale`, but 0 for the scale of a block of zeros.
pub(super) fn reciprocal(scale: f32) -> f32 {
    if scale == 0.0 { 0.0 } else { 1.0 / scale }
}

/// A fitted Q4_K or Q5_K block: an element is `d * scale * field - d_min * min`.
pub(super) struct Affine {
    pub(super) d: f32,
    pub(super) d_min: f32,
    pub(super) scales: [u8; 8],
    pub(super) mins: [u8; 8],
    pub(super) fields: [[u8; 32]; 8],
}

/// Fits fields from 0 to `top`, with 6-bit scales and minimums.
pub(super) fn affine(values: &[f32; 256], top: f32) -> Affine {
    let groups: [Group<32>; 8] = from_fn(|n| Group::new(&values[32 * n..], 0.0, top));
    let ideals = groups.each_ref().map(Group::ideal_affine);
    let d = unit(values, peak(&ideals.map(|grid| grid.step)) / 63.0);
    let d_min = unit(values, -peak(&ideals.map(|grid| grid.bias)) / 63.0);

    let mut block = Affine { d, d_min, scales: [0; 8], mins: [0; 8], fields: [[0; 32]; 8] };
    for (n, (group, ideal)) in groups.iter().zip(ideals).enumerate() {
        let grid = |(scale, min): (f32, f32)| Grid { step: d * scale, bias: -d_min * min };
        let mins = multiples_near(-ideal.bias, d_min, 0.0, 63.0);
        let scales = multiples_near(ideal.step, d, 0.0, 63.0);
        let pairs = scales.into_iter().flat_map(|scale| mins.map(|min| (scale, min)));
        let (scale, min) = best(pairs, |pair| group.error(grid(pair)));
        (block.scales[n], block.mins[n]) = (scale as u8, min as u8);
        block.fields[n] = group.round(grid((scale, min))).map(|level| level as u8);
    }
    block
}

/// A fitted Q6_K block: an element is `d * scale * (field - zero)`.
pub(super) struct Symmetric {
    pub(super) d: f32,
    pub(super) scales: [i8; 16],
    pub(super) fields: [[u8; 16]; 16],
}

/// Fits fields from 0 to `2 * zero - 1`, with signed 8-bit scales.
pub(super) fn symmetric(values: &[f32; 256], zero: f32) -> Symmetric {
    let groups: [Group<16>; 16] = from_fn(|n| Group::new(&values[16 * n..], -zero, zero - 1.0));
    let ideals = groups.each_ref().map(|group| group.ideal_symmetric().step);
    let d = unit(values, peak(&ideals) / -128.0);

    let mut block = Symmetric { d, scales: [0; 16], fields: [[0; 16]; 16] };
    for (n, (group, ideal)) in groups.iter().zip(ideals).enumerate() {
        let grid = |scale: f32| Grid { step: d * scale, bias: 0.0 };
        let scale = best(multiples_near(ideal, d, -128.0, 127.0), |scale| group.error(grid(scale)));
        block.scales[n] = scale as i8;
        block.fields[n] = group.round(grid(scale)).map(|level| (level + zero) as u8);
    }
    block
}

/// Rounds a block's unit to f16. Tiny units round away from zero: f16 is coarse there, and a
/// unit that is too small would clip the largest group.
fn unit(values: &[f32], ideal: f32) -> f32 {
    let nearest = f16::from_f32(ideal);
    if !peak(values).is_finite() {
        f32::NAN
    } else if nearest.to_f32().abs() < ideal.abs() * 0.999 {
        f16::from_bits(nearest.to_bits() + 1).to_f32()
    } else {
        nearest.to_f32()
    }
}

/// The three whole numbers of `unit`s that come nearest to `target`.
fn multiples_near(target: f32, unit: f32, lowest: f32, highest: f32) -> [f32; 3] {
    let nearest = (target * reciprocal(unit)).round();
    [nearest, nearest - 1.0, nearest + 1.0].map(|multiple| multiple.clamp(lowest, highest))
}

/// The first of the candidates with the least error.
fn best<T: Copy>(candidates: impl IntoIterator<Item = T>, error: impl Fn(T) -> f32) -> T {
    let scored = candidates.into_iter().map(|candidate| (candidate, error(candidate)));
    scored.reduce(|best, next| if next.1 < best.1 { next } else { best }).expect("a candidate").0
}

/// The values `step * level + bias` for whole levels.
#[derive(Clone, Copy)]
struct Grid {
    step: f32,
    bias: f32,
}

/// Values that share a grid, and the levels that they may take.
struct Group<const LEN: usize> {
    values: [f32; LEN],
    /// How much each value's squared error counts. They sum to 1.
    weights: [f32; LEN],
    lowest: f32,
    highest: f32,
}

impl<const LEN: usize> Group<LEN> {
    fn new(values: &[f32], lowest: f32, highest: f32) -> Self {
        let values: [f32; LEN] = from_fn(|i| values[i]);
        // A model suffers more from errors in its large weights, and plain least squares would
        // clip just those.
        let typical = (sum::<LEN>(|i| values[i] * values[i]) / LEN as f32).sqrt();
        let weights = values.map(|value| typical + value.abs());
        let total = reciprocal(sum::<LEN>(|i| weights[i]));
        Self { values, weights: weights.map(|weight| weight * total), lowest, highest }
    }

    #[inline(always)]
    fn mean(&self, term: impl Fn(usize) -> f32) -> f32 {
        sum::<LEN>(|i| self.weights[i] * term(i))
    }

    /// The nearest level to each value.
    fn round(&self, grid: Grid) -> [f32; LEN] {
        // Adding this drops a float's fraction, and unlike `round` it vectorizes on every CPU.
        const ROUNDER: f32 = (3 << 22) as f32;
        let inverse = reciprocal(grid.step);
        let level = |value: f32| ((value - grid.bias) * inverse).clamp(self.lowest, self.highest);
        from_fn(|i| level(self.values[i]) + ROUNDER - ROUNDER)
    }

    fn error(&self, grid: Grid) -> f32 {
        self.error_at(grid, &self.round(grid))
    }

    fn error_at(&self, grid: Grid, levels: &[f32; LEN]) -> f32 {
        self.mean(|i| {
            let miss = grid.step * levels[i] + grid.bias - self.values[i];
            miss * miss
        })
    }

    /// The grid with no bias that suits these levels best.
    fn through_zero(&self, levels: &[f32; LEN]) -> Grid {
        let square = self.mean(|i| levels[i] * levels[i]);
        Grid { step: self.mean(|i| levels[i] * self.values[i]) * reciprocal(square), bias: 0.0 }
    }

    /// Rounds to each trial grid, refits it to the levels that came out, and keeps the best.
    fn refine(
        &self,
        trials: impl Iterator<Item = Grid>,
        refit: impl Fn(&[f32; LEN]) -> Grid,
    ) -> Grid {
        let refined = trials.map(|trial| {
            let levels = self.round(trial);
            let grid = refit(&levels);
            (grid, self.error_at(grid, &levels))
        });
        best(refined, |(_, error)| error).0
    }

    /// Trials put the peak from four levels inside the long end of the range to one beyond it.
    fn ideal_symmetric(&self) -> Grid {
        let peak = peak(&self.values);
        let trial = |n: i8| Grid { step: peak / (self.lowest + f32::from(n) / 3.0), bias: 0.0 };
        self.refine((-3..=12).map(trial), |levels| self.through_zero(levels))
    }

    /// Trials move either end of the grid a little way in or out. The formats store no bias
    /// above zero.
    fn ideal_affine(&self) -> Grid {
        const SHIFTS: [f32; 4] = [0.0, -0.3, 0.3, 0.6];
        let (min, max) = range(&self.values);
        let min = min.min(0.0);
        let trial = |below: f32, above: f32| {
            let step = (max - min) / (self.highest + below + above);
            Grid { step, bias: min + below * step }
        };
        let mean_value = self.mean(|i| self.values[i]);
        let trials = SHIFTS.into_iter().flat_map(|below| SHIFTS.map(|above| trial(below, above)));
        self.refine(trials, |levels| {
            let mean_level = self.mean(|i| levels[i]);
            let variance = self.mean(|i| (levels[i] - mean_level) * (levels[i] - mean_level));
            let covariance =
                self.mean(|i| (levels[i] - mean_level) * (self.values[i] - mean_value));
            // With all values on one level, the variance is only rounding noise.
            let step = if variance > 1e-6 { covariance / variance } else { 0.0 };
            let bias = mean_value - step * mean_level;
            if bias <= 0.0 { Grid { step, bias } } else { self.through_zero(levels) }
        })
    }
}

/// Sums in 8 separate lanes, which lets the compiler use vector instructions.
#[inline(always)]
fn sum<const LEN: usize>(term: impl Fn(usize) -> f32) -> f32 {
    let mut lanes = [0.0; 8];
    for run in 0..LEN / 8 {
        for (lane, total) in lanes.iter_mut().enumerate() {
            *total += term(8 * run + lane);
        }
    }
    lanes.iter().sum()
}
