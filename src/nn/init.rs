//! The values that parameters start with.

use std::f64::consts::TAU;

/// How [`Module::initialize`](super::Module::initialize) fills a parameter.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Init {
    /// This value everywhere.
    Constant(f32),
    /// Uniform noise between minus and plus this bound.
    Uniform(f32),
    /// Normal noise with this standard deviation.
    Normal(f32),
}

impl Init {
    /// PyTorch's default for the weight and the bias of a layer that sums so many inputs.
    pub fn fan_in(inputs: usize) -> Self {
        Self::Uniform((inputs as f32).sqrt().recip())
    }

    pub(super) fn values(self, count: usize, mut noise: Noise) -> Vec<f32> {
        let value = |_| match self {
            Self::Constant(value) => value,
            Self::Uniform(bound) => (2.0 * noise.unit() - 1.0) as f32 * bound,
            Self::Normal(deviation) => {
                let radius = (-2.0 * libm::log(1.0 - noise.unit())).sqrt();
                (radius * libm::cos(TAU * noise.unit())) as f32 * deviation
            }
        };
        (0..count).map(value).collect()
    }
}

/// SplitMix64. Each name has its own stream, so adding a layer does not change the others.
pub(super) struct Noise(u64);

impl Noise {
    pub fn new(seed: u64, name: &str) -> Self {
        let start = Self(seed).next();
        Self(name.bytes().fold(start, |state, byte| Self(state ^ u64::from(byte)).next()))
    }

    pub fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9E37_79B9_7F4A_7C15);
        let z = (self.0 ^ self.0 >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        let z = (z ^ z >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
        z ^ z >> 31
    }

    /// In `[0, 1)`.
    fn unit(&mut self) -> f64 {
        (self.next() >> 11) as f64 / (1_u64 << 53) as f64
    }
}
