//! The rotation of a block: fixed random signs, and then the Walsh-Hadamard transform.
//!
//! With `S` for the signs and `H` for the transform, activations become `H S x` and weights `H S w / 64`. Since
//! `Hᵀ H = 64 I`, their product is still `w · x`. The signs keep a regular pattern, such as a constant, from gathering in
//! one element.

use super::BLOCK_INPUTS;
use crate::kernels::simd::{LANES, Lanes, Simd};

/// Bit `i` is set where input `i` of a block is negated. Part of the format: changing it changes results.
const SIGNS: u64 = 0x9e37_79b9_7f4a_7c15;
const BLOCK_VECTORS: usize = BLOCK_INPUTS / LANES;

/// What each activation of a block is multiplied by before the transform. Its weights are divided by the same.
pub type Multipliers = [Lanes; BLOCK_VECTORS];

/// Each input's sign, times its scale if there are any.
pub fn input_multipliers(blocks: usize, scales: Option<&[f32]>) -> Vec<Multipliers> {
    let multiplier = |input: usize| {
        let scale = scales.and_then(|scales| scales.get(input)).copied().unwrap_or(1.0);
        if SIGNS >> (input % BLOCK_INPUTS) & 1 == 1 { -scale } else { scale }
    };
    let block =
        |block: usize| -> [f32; BLOCK_INPUTS] { std::array::from_fn(|at| multiplier(block * BLOCK_INPUTS + at)) };
    (0..blocks).map(block).map(bytemuck::cast).collect()
}

/// Rotates one row's block, whose inputs lie across the lanes.
#[inline(always)]
pub fn rotate_activations<S: Simd>(
    s: S,
    block: &[Lanes; BLOCK_VECTORS],
    multipliers: &Multipliers,
) -> [S::Vector; BLOCK_VECTORS] {
    let mut vectors = [s.zero(); BLOCK_VECTORS];
    for at in 0..BLOCK_VECTORS {
        let vector = s.mul(s.load(&block[at]), s.load(&multipliers[at]));
        let vector = butterfly::<S, 2>(s, butterfly::<S, 1>(s, vector));
        vectors[at] = butterfly::<S, 8>(s, butterfly::<S, 4>(s, vector));
    }
    let [a, b, c, d] = vectors;
    let [a, b, c, d] = [s.add(a, b), s.sub(a, b), s.add(c, d), s.sub(c, d)];
    [s.add(a, c), s.add(b, d), s.sub(a, c), s.sub(b, d)]
}

/// Each two lanes that are `DISTANCE` apart become their sum and their difference.
#[inline(always)]
fn butterfly<S: Simd, const DISTANCE: usize>(s: S, vector: S::Vector) -> S::Vector {
    let signs = const {
        let mut signs = [1.0; LANES];
        let mut lane = 0;
        while lane < LANES {
            signs[lane] = if lane & DISTANCE == 0 { 1.0 } else { -1.0 };
            lane += 1;
        }
        signs
    };
    s.mul_add(vector, s.load(&signs), s.swap_lanes(vector, DISTANCE))
}

/// Rotates a block of 16 outputs' weights, which has one vector for each input.
#[inline(always)]
pub fn rotate_weights<S: Simd>(s: S, block: &mut [Lanes; BLOCK_INPUTS], multipliers: &Multipliers) {
    for (weights, multiplier) in block.iter_mut().zip(multipliers.as_flattened()) {
        s.store(s.mul(s.load(weights), s.splat(1.0 / (BLOCK_INPUTS as f32 * multiplier))), weights);
    }
    transform(
        block,
        #[inline(always)]
        |a, b| (s.lanes(s.add(s.load(&a), s.load(&b))), s.lanes(s.sub(s.load(&a), s.load(&b)))),
    );
}

/// Turns one output's rotated block back into its weights.
pub fn unrotate(block: &mut [f32; BLOCK_INPUTS], multipliers: &Multipliers) {
    transform(block, |a, b| (a + b, a - b));
    block.iter_mut().zip(multipliers.as_flattened()).for_each(|(weight, multiplier)| *weight *= multiplier);
}

#[inline(always)]
fn transform<T: Copy>(block: &mut [T; BLOCK_INPUTS], sum_and_difference: impl Fn(T, T) -> (T, T)) {
    for distance in [1, 2, 4, 8, 16, 32] {
        for pair in block.chunks_exact_mut(2 * distance) {
            let (low, high) = pair.split_at_mut(distance);
            for (a, b) in low.iter_mut().zip(high) {
                (*a, *b) = sum_and_difference(*a, *b);
            }
        }
    }
}
