//! What the Llama family does to each row between its products: rotary positions, and the MLP's gate.

use super::Cpu;
use super::math::Activation;
use super::norm::{LayerNorm, ROWS_PER_TASK};
use super::simd::{LANES, Simd, dispatch};

/// The heads at the start of each row that are turned.
#[derive(Clone, Copy)]
pub struct Heads<'a> {
    pub size: usize,
    /// How many queries and then keys there are.
    pub counts: [usize; 2],
    /// For each query and each key, applied first.
    pub norms: Option<&'a [LayerNorm; 2]>,
}

/// Turns element `i` of a head's first half with element `i` of its second, by the row's angle `i`.
pub fn rotate(cpu: &Cpu, rows: &mut [f32], width: usize, heads: Heads, [cos, sin]: [&[f32]; 2]) {
    let (half, [queries, keys]) = (heads.size / 2, heads.counts);
    cpu.pool.for_each(rows.chunks_mut(ROWS_PER_TASK * width).enumerate(), |(task, rows)| {
        let mut unnormed = Vec::new();
        dispatch!(cpu.isa, |s| for (index, row) in (task * ROWS_PER_TASK..).zip(rows.chunks_mut(width)) {
            let (cos, sin) = (&cos[index * half..][..half], &sin[index * half..][..half]);
            for (number, head) in row.chunks_mut(heads.size).take(queries + keys).enumerate() {
                if let Some(norms) = heads.norms {
                    head.clone_into(&mut unnormed);
                    norms[usize::from(number >= queries)].row(s, &unnormed, head);
                }
                let (first, second) = head.split_at_mut(half);
                for at in (0..half).step_by(LANES) {
                    let (a, b) = (s.load_padded(&first[at..], 0.0), s.load_padded(&second[at..], 0.0));
                    let (cos, sin) = (s.load_padded(&cos[at..], 0.0), s.load_padded(&sin[at..], 0.0));
                    s.store_clipped(s.sub(s.mul(a, cos), s.mul(b, sin)), &mut first[at..]);
                    s.store_clipped(s.add(s.mul(b, cos), s.mul(a, sin)), &mut second[at..]);
                }
            }
        });
    });
}

/// Each row of `output` is the activation of its input row's first half, times the second half.
pub fn gate(cpu: &Cpu, input: &[f32], activation: Activation, output: &mut [f32], width: usize) {
    let tasks = input.chunks(ROWS_PER_TASK * 2 * width).zip(output.chunks_mut(ROWS_PER_TASK * width));
    cpu.pool.for_each(tasks, |(input, output)| {
        dispatch!(cpu.isa, |s| for (x, y) in input.chunks(2 * width).zip(output.chunks_mut(width)) {
            let (gates, values) = x.split_at(width);
            for at in (0..width).step_by(LANES) {
                let mut gate = [s.load_padded(&gates[at..], 0.0)];
                activation.apply(s, &mut gate);
                s.store_clipped(s.mul(gate[0], s.load_padded(&values[at..], 0.0)), &mut y[at..]);
            }
        });
    });
}
