//! Layer and RMS normalisation.

use super::simd::{LANES, Simd};

pub struct LayerNorm {
    pub gain: Vec<f32>,
    /// Without a bias it is RMS norm, which leaves the mean in.
    pub bias: Option<Vec<f32>>,
    pub epsilon: f32,
}

impl LayerNorm {
    /// Normalises each run of `x` that is as long as the gain. `buffer` must be as long too.
    #[inline(always)]
    pub fn apply_in_place<S: Simd>(&self, s: S, x: &mut [f32], buffer: &mut [f32]) {
        for run in x.chunks_mut(buffer.len()) {
            buffer.copy_from_slice(run);
            self.apply(s, buffer, run);
        }
    }

    /// Normalises the row `x` into `y`.
    #[inline(always)]
    pub fn apply<S: Simd>(&self, s: S, x: &[f32], y: &mut [f32]) {
        let (full, tail) = x.as_chunks::<LANES>();
        let mut mean = 0.0;
        if self.bias.is_some() {
            let mut sum = s.zero();
            for lanes in full {
                sum = s.add(sum, s.load(lanes));
            }
            if !tail.is_empty() {
                sum = s.add(sum, s.load_padded(tail, 0.0));
            }
            mean = s.sum_lanes(sum) / x.len() as f32;
        }

        let mut squares = s.zero();
        for lanes in full {
            let centred = s.sub(s.load(lanes), s.splat(mean));
            squares = s.mul_add(centred, centred, squares);
        }
        let centred_tail = s.sub(s.load_padded(tail, mean), s.splat(mean));
        if !tail.is_empty() {
            squares = s.mul_add(centred_tail, centred_tail, squares);
        }
        let scale = s.splat(1.0 / (s.sum_lanes(squares) / x.len() as f32 + self.epsilon).sqrt());

        let (gains, gain_tail) = self.gain.as_chunks();
        let (biases, bias_tail) = self.bias.as_deref().unwrap_or_default().as_chunks();
        let (outputs, output_tail) = y.as_chunks_mut();
        for (index, ((lanes, gain), output)) in full.iter().zip(gains).zip(outputs).enumerate() {
            let unit = s.mul(s.sub(s.load(lanes), s.splat(mean)), scale);
            let bias = if let Some(bias) = biases.get(index) { s.load(bias) } else { s.zero() };
            s.store(s.mul_add(unit, s.load(gain), bias), output);
        }
        if !tail.is_empty() {
            let unit = s.mul(centred_tail, scale);
            s.store_clipped(s.mul_add(unit, s.load_padded(gain_tail, 0.0), s.load_padded(bias_tail, 0.0)), output_tail);
        }
    }
}
