//! Layer and RMS normalisation.

use super::simd::{LANES, Simd};

pub struct LayerNorm {
    pub gain: Vec<f32>,
    /// Without one it is RMS norm, which leaves the mean in.
    pub bias: Option<Vec<f32>>,
    pub epsilon: f32,
}

impl LayerNorm {
    /// Normalises the row `x` into `y`.
    #[inline(always)]
    pub fn apply<S: Simd>(&self, s: S, x: &[f32], y: &mut [f32]) {
        let mut sum = s.zero();
        for chunk in x.chunks(LANES) {
            sum = s.add(sum, s.load_padded(chunk, 0.0));
        }
        let mean = if self.bias.is_some() { s.sum_lanes(sum) / x.len() as f32 } else { 0.0 };

        let mut squares = s.zero();
        for chunk in x.chunks(LANES) {
            let centred = s.sub(s.load_padded(chunk, mean), s.splat(mean));
            squares = s.mul_add(centred, centred, squares);
        }
        let scale = 1.0 / (s.sum_lanes(squares) / x.len() as f32 + self.epsilon).sqrt();

        for at in (0..x.len()).step_by(LANES) {
            let unit = s.mul(s.sub(s.load_padded(&x[at..], 0.0), s.splat(mean)), s.splat(scale));
            let bias = if let Some(bias) = &self.bias { s.load_padded(&bias[at..], 0.0) } else { s.zero() };
            s.store_clipped(s.mul_add(unit, s.load_padded(&self.gain[at..], 0.0), bias), &mut y[at..]);
        }
    }
}
