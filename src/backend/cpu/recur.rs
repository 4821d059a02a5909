//! Shares one recurrent layer out among the threads. A task is one part of the layer for one sequence.
//!
//! It copies that part's state from the cache, works on the copy, and writes it to each place where the step saves it.
//! So a fork, a snapshot or a state to go back to costs one more write, and nothing else.

use super::cache::Cache;
use super::{CpuBackend, Rows};
use crate::backend::{Recurrence, Recurring};
use crate::kernels::Cpu;
use crate::kernels::memory::with_thread_buffer;
use crate::kernels::recurrence::Inputs;
use crate::kernels::simd::{LANES, Lanes};

pub fn recur(cpu: &Cpu, cache: &mut Cache, recurrence: &Recurrence, rows: &Recurring<CpuBackend>, output: &mut Rows) {
    let Recurring { step, layer, inputs, rates } = rows;
    let inputs = Inputs { values: inputs.as_ref(), rates: rates.as_ref().map_or(&[], Rows::as_ref) };
    let states = cache.states(step, layer);
    let (part_outputs, len) = (recurrence.part_outputs(), recurrence.part_state());
    for wave in step.waves() {
        let cuts: Vec<_> = [wave[0].rows.start].into_iter().chain(wave.iter().map(|span| span.rows.end)).collect();
        cpu.pool.for_each_window(output.values.get_mut(), output.width, (&cuts, part_outputs), |mut window| {
            let span = &wave[window.band()];
            let first = layer.values.start + window.columns().start / part_outputs * len;
            cpu.pool.report_read(len * size_of::<f32>());
            with_thread_buffer(len / LANES, |own: &mut [Lanes]| {
                match &span.state.from {
                    Some(state) => states.read(state, first, own.as_flattened_mut()),
                    None => own.fill([0.0; LANES]),
                }
                for (rows, state) in span.runs_between_saves() {
                    recurrence.advance(cpu.isa, inputs, rows, own, &mut window);
                    states.write(state, first, own.as_flattened());
                }
            });
        });
    }
}
