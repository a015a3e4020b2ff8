//! Resizing with the results of Pillow, on which the models were trained: an antialiased filter,
//! one axis after the other, with weights in fixed point and bytes between the two passes.

use std::f64::consts::PI;

use rayon::prelude::*;

use super::picture::Picture;

const FRACTION_BITS: u32 = 22;

#[derive(Clone, Copy, Debug)]
pub(super) enum Filter {
    Bilinear,
    Bicubic,
    Lanczos,
}

/// The weights that make one pixel, from the source's pixel `first` on.
struct Taps {
    first: usize,
    weights: Vec<i32>,
}

impl Filter {
    fn reach(self) -> f64 {
        match self {
            Self::Bilinear => 1.0,
            Self::Bicubic => 2.0,
            Self::Lanczos => 3.0,
        }
    }

    fn weight(self, d: f64) -> f64 {
        let sinc = |x: f64| if x == 0.0 { 1.0 } else { (PI * x).sin() / (PI * x) };
        match self {
            _ if d >= self.reach() => 0.0,
            Self::Bilinear => 1.0 - d,
            Self::Bicubic if d < 1.0 => (1.5 * d - 2.5) * d * d + 1.0,
            Self::Bicubic => -0.5 * (d - 1.0) * (d - 2.0) * (d - 2.0),
            Self::Lanczos => sinc(d) * sinc(d / 3.0),
        }
    }

    fn taps(self, from: usize, to: usize) -> Vec<Taps> {
        let step = from as f64 / to as f64;
        let stretch = step.max(1.0);
        let taps = |index: usize| {
            let (centre, reach) = ((index as f64 + 0.5) * step, self.reach() * stretch);
            let [first, end] = [centre - reach, centre + reach].map(|at| (at + 0.5) as usize);
            let weight = |tap: usize| self.weight((tap as f64 + 0.5 - centre).abs() / stretch);
            let weights = Vec::from_iter((first..end.min(from)).map(weight));
            let scale = f64::from(1 << FRACTION_BITS) / weights.iter().sum::<f64>();
            Taps { first, weights: weights.iter().map(|it| (it * scale).round() as i32).collect() }
        };
        (0..to).map(taps).collect()
    }
}

impl Picture {
    pub fn resized(&self, size: [usize; 2], filter: Filter) -> Self {
        let [rows_lost, columns_lost] =
            [0, 1].map(|axis| self.size[axis].saturating_sub(size[axis]));
        // Pillow 13's order, which keeps the picture between the passes small.
        if rows_lost > 2 * columns_lost {
            self.with_height(size[0], filter).with_width(size[1], filter)
        } else {
            self.with_width(size[1], filter).with_height(size[0], filter)
        }
    }

    fn with_width(&self, width: usize, filter: Filter) -> Self {
        let taps = filter.taps(self.size[1], width);
        let mut pixels = vec![[0; 3]; self.size[0] * width];
        pixels.par_chunks_mut(width).zip(self.pixels.par_chunks(self.size[1])).for_each(|rows| {
            for (pixel, Taps { first, weights }) in rows.0.iter_mut().zip(&taps) {
                let mut sums = [0; 3];
                for (source, weight) in rows.1[*first..].iter().zip(weights) {
                    sums[0] += i32::from(source[0]) * weight;
                    sums[1] += i32::from(source[1]) * weight;
                    sums[2] += i32::from(source[2]) * weight;
                }
                *pixel = sums.map(to_byte);
            }
        });
        Self { size: [self.size[0], width], pixels }
    }

    fn with_height(&self, height: usize, filter: Filter) -> Self {
        let (width, taps) = (self.size[1], filter.taps(self.size[0], height));
        let mut pixels = vec![[0; 3]; height * width];
        pixels.par_chunks_mut(width).zip(taps).for_each(|(row, Taps { first, weights })| {
            let mut sums = vec![0; 3 * width];
            for (source, weight) in self.pixels[first * width..].chunks(width).zip(weights) {
                for (sum, &level) in sums.iter_mut().zip(source.as_flattened()) {
                    *sum += i32::from(level) * weight;
                }
            }
            row.as_flattened_mut().iter_mut().zip(sums).for_each(|(to, sum)| *to = to_byte(sum));
        });
        Self { size: [height, width], pixels }
    }
}

fn to_byte(sum: i32) -> u8 {
    ((sum + (1 << (FRACTION_BITS - 1))) >> FRACTION_BITS).clamp(0, 255) as u8
}
