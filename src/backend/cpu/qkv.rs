//! The product that makes queries, keys and values. Each task finishes whole heads: it gives them their positions and
//! writes them to the cache while they are still near.

use super::cache::Cache;
use super::{CpuBackend, Linear, Rows};
use crate::backend::{AttentionShape, Rotation};
use crate::error::Result;
use crate::kernels::matmul::{Finish, Input, Product};
use crate::kernels::memory::with_thread_buffer;
use crate::kernels::norm::LayerNorm;
use crate::kernels::rowwise;
use crate::kernels::simd::{Isa, dispatch};
use crate::kernels::window::Window;

pub fn project(
    backend: &CpuBackend,
    linear: &Linear,
    input: Input,
    rotation: Option<Rotation<CpuBackend>>,
    (cache, layer): (&mut Cache, usize),
    qkv: &mut Rows,
) -> Result<()> {
    let isa = backend.cpu.isa;
    let AttentionShape { heads, kv_heads, head_size, .. } = cache.shape;
    let product = Product::new(&backend.cpu, input, &linear.weights)?;
    let mut whole_heads = (head_size..).step_by(head_size);
    let window_width = whole_heads.find(|width| width % product.alignment() == 0).expect("there is a common multiple");
    let writer = cache.writer(layer);

    product.for_each_window(qkv.values.get_mut(), qkv.width, window_width, |mut window| {
        product.compute(Finish { bias: linear.bias.as_deref(), ..Finish::PLAIN }, &mut window);
        for first in window.columns().step_by(head_size) {
            let window = &mut window.part(first..first + head_size);
            let head = first / head_size;
            let is_query = head < heads;
            let is_key = !is_query && head < heads + kv_heads;
            if let Some(Rotation { angles, norms }) = rotation.as_ref().filter(|_| is_query || is_key) {
                rotate(isa, window, angles, norms.map(|norms| &norms[usize::from(is_key)]));
            }
            if !is_query {
                dispatch!(isa, |s| writer.store(s, window, (head - heads) % kv_heads, is_key));
            }
        }
    });
    Ok(())
}

/// `window` is one head.
fn rotate(isa: Isa, window: &mut Window, [cosines, sines]: &[Rows; 2], norm: Option<&LayerNorm>) {
    with_thread_buffer(window.columns().len(), |before: &mut [f32]| {
        dispatch!(isa, |s| for row in window.rows() {
            let head = window.row(row);
            if let Some(norm) = norm {
                before.copy_from_slice(head);
                norm.apply(s, before, head);
            }
            rowwise::rotate(s, head, cosines.row(row), sines.row(row));
        });
    });
}
