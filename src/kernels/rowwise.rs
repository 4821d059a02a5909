//! What happens to a product's outputs on their way out: rotary positions, gates, and the cap on logits.

use super::formats::SLAB_OUTPUTS;
use super::math::{Activation, exp, times_sigmoid};
use super::simd::{LANES, Lanes, Simd};

/// A gated matrix has this many outputs of the gate, then as many of the values that they multiply, and so on.
pub const GATE_RUN: usize = SLAB_OUTPUTS / 2;

/// With `n` angles, turns element `i` of a head with element `n + i`, by angle `i`. Any later elements stay as they are.
#[inline(always)]
pub fn rotate<S: Simd>(s: S, head: &mut [f32], cosines: &[f32], sines: &[f32]) {
    let (first, second) = head[..2 * cosines.len()].split_at_mut(cosines.len());
    for at in (0..cosines.len()).step_by(LANES) {
        let a = s.load_padded(&first[at..], 0.0);
        let b = s.load_padded(&second[at..], 0.0);
        let cos = s.load_padded(&cosines[at..], 0.0);
        let sin = s.load_padded(&sines[at..], 0.0);
        s.store_clipped(s.sub(s.mul(a, cos), s.mul(b, sin)), &mut first[at..]);
        s.store_clipped(s.add(s.mul(b, cos), s.mul(a, sin)), &mut second[at..]);
    }
}

/// `output = activation(gates) * values`, as far as `output` has room.
#[inline(always)]
pub fn gate<S: Simd>(
    s: S,
    gates: &[f32; GATE_RUN],
    values: &[f32; GATE_RUN],
    activation: Activation,
    output: &mut [f32],
) {
    let gates: &[Lanes; 2] = bytemuck::cast_ref(gates);
    let mut gates = [s.load(&gates[0]), s.load(&gates[1])];
    activation.apply(s, &mut gates);
    for ((gates, values), output) in gates.into_iter().zip(values.as_chunks().0).zip(output.chunks_mut(LANES)) {
        s.store_clipped(s.mul(gates, s.load(values)), output);
    }
}

/// `x *= sigmoid(gate)`, where each of the `gates` is for one value of `x`, or for an equal run of them.
#[inline(always)]
pub fn sigmoid_gate<S: Simd>(s: S, gates: &[f32], x: &mut [f32]) {
    if gates.len() == x.len() {
        for (x, gates) in x.chunks_mut(LANES).zip(gates.chunks(LANES)) {
            s.store_clipped(times_sigmoid(s, s.load_padded(x, 0.0), s.load_padded(gates, 0.0)), x);
        }
        return;
    }
    for (run, &gate) in x.chunks_mut(x.len() / gates.len()).zip(gates) {
        let factor = times_sigmoid(s, s.splat(1.0), s.splat(gate));
        for x in run.chunks_mut(LANES) {
            s.store_clipped(s.mul(s.load_padded(x, 0.0), factor), x);
        }
    }
}

/// `x = cap * tanh(x / cap)`, where `tanh(u)` is `1 - 2 / (1 + exp(2u))`.
#[inline(always)]
pub fn soft_cap<S: Simd>(s: S, values: &mut [f32], cap: f32) {
    for values in values.chunks_mut(LANES) {
        let growth = exp(s, s.mul(s.load_padded(values, 0.0), s.splat(2.0 / cap)));
        s.store_clipped(s.sub(s.splat(cap), s.div(s.splat(2.0 * cap), s.add(s.splat(1.0), growth))), values);
    }
}
