//! The kernels stay inside their buffers. Each buffer touches a page that may not be read, so a slip is a crash.
#![cfg(unix)]
#![allow(unsafe_code)]

use nextok::internal::backend::{Activation, Layout};
use nextok::internal::kernels::attention::{self, Context, PAGE_TOKENS, Query, page_len};
use nextok::internal::kernels::formats::Format;
use nextok::internal::kernels::matmul::{Finish, Input, gated_matmul, matmul};
use nextok::internal::kernels::norm::LayerNorm;
use nextok::internal::kernels::simd::LANES;
use nextok::internal::kernels::{Cpu, scan};

use crate::kernels::{everywhere, pack};
use crate::support::{bits, noise};

/// A multiple of every system's page.
const PAGE: usize = 1 << 16;

#[derive(Clone, Copy)]
enum Guard {
    None,
    Before,
    After,
}

impl Guard {
    /// The memory is never freed.
    fn noise(self, count: usize) -> &'static mut [f32] {
        let (values, bytes) = (noise(count as u64, count), count * size_of::<f32>());
        let inner = bytes.next_multiple_of(PAGE);
        let map = Box::leak(Box::new(memmap2::MmapMut::map_anon(inner + 2 * PAGE).unwrap()));
        let (before, rest) = map.split_at_mut(PAGE);
        let (usable, after) = rest.split_at_mut(inner);
        let start = match self {
            Self::None => return values.leak(),
            Self::Before => 0,
            Self::After => inner - bytes,
        };
        for guard in [before, after] {
            // SAFETY: these are whole pages of a mapping of our own, and nothing uses them again.
            assert_eq!(unsafe { libc::mprotect(guard.as_mut_ptr().cast(), PAGE, libc::PROT_NONE) }, 0);
        }
        let buffer = bytemuck::cast_slice_mut(&mut usable[start..][..bytes]);
        buffer.copy_from_slice(&values);
        buffer
    }
}

fn every_kernel(cpu: &Cpu, guard: Guard, rows: usize, size: usize) -> Vec<f32> {
    let (x, mut results) = (&*guard.noise(rows * 2 * size), Vec::new());
    let norm = LayerNorm { gain: noise(1, 2 * size), bias: Some(noise(2, 2 * size)), epsilon: 0.1 };
    for format in [Format::F32, Format::F16, Format::Bf16, Format::Q8, Format::Q4, Format::BlockQ8] {
        let (weights, y) =
            (pack(cpu, &noise(1, 2 * size * size), 2 * size, Layout::OutputsFirst, format), guard.noise(rows * size));
        matmul(
            cpu,
            Input { values: x, norm: rows.is_multiple_of(2).then_some(&norm) },
            &weights,
            Finish { bias: Some(guard.noise(size)), accumulate: true, activation: Activation::GeluTanh },
            y,
        )
        .unwrap();
        results.extend(&*y);
    }

    let gated = guard.noise(rows * size);
    let both =
        pack(cpu, &noise(1, 2 * size * 2 * size.next_multiple_of(32)), 2 * size, Layout::OutputsFirst, Format::F32);
    gated_matmul(cpu, Input::plain(x), &both, None, Activation::Silu, gated).unwrap();
    let weights = guard.noise(gated.len());
    scan::shift_and_divide(cpu.isa, gated, scan::max(cpu.isa, gated), 0.5);
    scan::exponentiate(cpu.isa, gated, 0.0, weights);
    scan::cut_below(cpu.isa, gated, -1.0);
    results.extend(
        [scan::count_and_mass(cpu.isa, gated, weights, -0.5).1, scan::run_masses(cpu.isa, gated, 0.0).sum()]
            .map(|mass| mass as f32),
    );

    let page = |_| bytemuck::cast_slice::<_, attention::Strip<f32>>(guard.noise(page_len(size) * PAGE_TOKENS * LANES));
    let pages: Vec<_> = (0..(2 * rows).div_ceil(PAGE_TOKENS)).map(page).collect();
    let queries: Vec<_> = (1..).zip(x.chunks(size)).map(|(end, vector)| Query { vector, visible: 0..end }).collect();
    attention::attend(
        cpu.isa,
        &queries,
        Context { pages: &pages, first_page: 0, upcoming: &[], segment_pages: attention::SEGMENT_PAGES, scale: 0.5 },
        &mut |_, result| results.extend(result),
    );
    results
}

#[test]
fn guarded_buffers_give_the_bits_of_plain_ones() {
    for (rows, size) in [(1, 1), (2, 15), (5, 17), (7, 33), (9, 64), (1, 65)] {
        let [plain, before, after] = [Guard::None, Guard::Before, Guard::After]
            .map(|guard| bits(&everywhere(|cpu| every_kernel(cpu, guard, rows, size))));
        assert!(plain == before && plain == after, "{rows} rows of {size}");
    }
}
