//! Shrinking and cropping a picture as transformers does.

use image::RgbImage;

/// Rows of RGB pixels.
pub struct Picture {
    width: usize,
    pixels: Vec<[u8; 3]>,
}

impl Picture {
    pub fn new(image: &RgbImage) -> Self {
        Self { width: image.width() as usize, pixels: image.pixels().map(|it| it.0).collect() }
    }

    /// The middle `side × side` pixels, after the shorter side was brought to `shorter`.
    pub fn square(&self, shorter: usize, side: usize) -> Vec<[u8; 3]> {
        let height = self.pixels.len() / self.width;
        let scaled = |len: usize| shorter * len / height.min(self.width);
        self.resized_and_turned(scaled(self.width), side)
            .resized_and_turned(scaled(height), side)
            .pixels
    }

    /// Resizes the rows to `len` with an antialiased cubic, in Pillow's fixed point. The middle
    /// `kept` columns become the rows of the result.
    fn resized_and_turned(&self, len: usize, kept: usize) -> Self {
        const ONE: f64 = (1 << 22) as f64;
        let step = self.width as f64 / len as f64;
        let stretch = step.max(1.0);
        let mut pixels = Vec::new();
        for column in (len - kept) / 2..(len - kept) / 2 + kept {
            let center = (column as f64 + 0.5) * step;
            let [start, end] = [-2.0, 2.0].map(|reach| (center + reach * stretch + 0.5) as usize);
            let taps = start..end.min(self.width);
            let weights =
                taps.clone().map(|tap| cubic((tap as f64 + 0.5 - center).abs() / stretch));
            let total: f64 = weights.clone().sum();
            let weights: Vec<f64> = weights.map(|it| (it / total * ONE).round() / ONE).collect();
            pixels.extend(self.pixels.chunks(self.width).map(|row| {
                let terms = || row[taps.clone()].iter().zip(&weights);
                [0, 1, 2].map(|c| terms().fold(0.5, |sum, (x, w)| sum + f64::from(x[c]) * w) as u8)
            }));
        }
        Self { width: self.pixels.len() / self.width, pixels }
    }
}

fn cubic(distance: f64) -> f64 {
    match distance {
        d @ ..1.0 => (1.5 * d - 2.5) * d * d + 1.0,
        d @ ..2.0 => -0.5 * (d - 1.0) * (d - 2.0) * (d - 2.0),
        _ => 0.0,
    }
}
