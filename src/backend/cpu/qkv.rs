//! The product that makes queries, keys and values. Each task finishes whole heads: it gives them their norms and their
//! positions, and writes them to the cache while they are still near.

use super::cache::{Cache, Writer};
use super::{CpuBackend, Linear, ROWS_PER_TASK, Rows};
use crate::backend::{CacheLayer, Qkv, Role};
use crate::error::Result;
use crate::kernels::matmul::{Finish, Input, Product, matmul};
use crate::kernels::memory::with_thread_buffer;
use crate::kernels::rowwise;
use crate::kernels::simd::{Isa, dispatch};
use crate::kernels::window::Window;

pub fn project(
    backend: &CpuBackend,
    linear: &Linear,
    input: Input,
    qkv: Qkv<CpuBackend>,
    (cache, layer): (&mut Cache, CacheLayer),
    output: &mut Rows,
) -> Result<()> {
    let cpu = &backend.cpu;
    let with_bias = Finish { bias: linear.bias.as_deref(), ..Finish::PLAIN };
    let writer = cache.writer(layer);

    // A norm over all heads together has to wait until the whole product is there.
    if qkv.norms.iter().flatten().any(|norm| norm.gain.len() > qkv.heads.size) {
        matmul(cpu, input, linear.matrix(backend), with_bias, output.values.get_mut())?;
        let cuts: Vec<_> = (0..output.count()).step_by(ROWS_PER_TASK).chain([output.count()]).collect();
        cpu.pool.for_each_window(output.values.get_mut(), output.width, (&cuts, output.width), |mut window| {
            finish_heads(cpu.isa, &qkv, &writer, &mut window);
        });
        return Ok(());
    }

    let product = Product::new(cpu, input, linear.matrix(backend))?;
    let mut whole_heads = (qkv.heads.size..).step_by(qkv.heads.size);
    let window_width = whole_heads.find(|width| width % product.alignment() == 0).expect("there is a common multiple");
    product.for_each_window(output.values.get_mut(), output.width, window_width, |mut window| {
        product.compute(with_bias, &mut window);
        finish_heads(cpu.isa, &qkv, &writer, &mut window);
    });
    Ok(())
}

/// `window` is whole heads, and has all the columns that any of their norms takes.
fn finish_heads(isa: Isa, qkv: &Qkv<CpuBackend>, writer: &Writer, window: &mut Window) {
    let size = qkv.heads.size;
    for (role, all_columns) in qkv.heads.columns() {
        let columns = all_columns.start.max(window.columns().start)..all_columns.end.min(window.columns().end);
        if columns.is_empty() {
            continue;
        }
        if let Some(norm) = &qkv.norms[role as usize] {
            let window = &mut window.part(columns.clone());
            with_thread_buffer(norm.gain.len(), |room: &mut [f32]| {
                dispatch!(isa, |s| for row in window.rows() {
                    norm.apply_in_place(s, window.row(row), room);
                });
            });
        }
        for first in columns.step_by(size) {
            let head = &mut window.part(first..first + size);
            if let Some([cosines, sines]) = qkv.angles.filter(|_| role != Role::Value) {
                dispatch!(isa, |s| for row in head.rows() {
                    rowwise::rotate(s, head.row(row), cosines.row(row), sines.row(row));
                });
            }
            if role != Role::Query {
                dispatch!(isa, |s| writer.store(s, head, (first - all_columns.start) / size, role == Role::Key));
            }
        }
    }
}
