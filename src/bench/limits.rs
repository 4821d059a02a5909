//! The most that this machine can read and compute, and how near a phase came to it.

use std::hint::black_box;
use std::time::{Duration, Instant};

use candle_core::{DType, Tensor};
use serde::Serialize;

use crate::backend::Cost;
use crate::backend::candle::Accelerator;
use crate::encoding::MIB;
use crate::error::Result;
use crate::kernels::Cpu;
use crate::kernels::formats::Format;
use crate::kernels::memory::{Arena, CACHE_LINE};
use crate::kernels::simd::{Dot, LANES, Lanes, Simd, dispatch, dispatch_dot};
use crate::runtime::Runtime;
use crate::runtime::processor::Processor;

/// The memory that is read to measure the bandwidth. It is far more than most CPUs' caches hold.
const READ_BYTES: usize = 256 * MIB;
/// Not a power of two, so that streams do not share the caches' sets.
const READ_TASK_BYTES: usize = 1_000_000;
const ROUNDS: usize = 20_000;
const TASKS_PER_THREAD: usize = 8;

#[derive(Debug, Clone, Copy, Serialize)]
pub struct Limits {
    pub gb_per_s: f64,
    pub gflop_per_s: f64,
    /// The rate of operations on 8-bit integers, on the matrix unit if one is in use.
    pub gop_per_s: f64,
}

/// What one phase achieved.
#[derive(Debug, Clone, Copy, Default, Serialize)]
pub struct Achieved {
    pub gb_per_s: f64,
    /// Integer operations included.
    pub gflop_per_s: f64,
    /// The limit that would take longer, `memory` or `arithmetic`.
    pub bound_by: Option<&'static str>,
    pub share_of_limit: f64,
    /// The same limit in words, which also tell the kinds of arithmetic apart.
    #[serde(skip)]
    limit: &'static str,
}

impl Achieved {
    pub fn share_in_words(&self) -> String {
        format!("{:.0}% of {}", self.share_of_limit * 100.0, self.limit)
    }
}

impl Limits {
    pub fn measure(cpu: &Cpu) -> Result<Self> {
        let mut memory = Arena::default().take(READ_BYTES)?;
        cpu.pool.for_each(memory.get_mut::<u8>().chunks_mut(READ_TASK_BYTES), |bytes| bytes.fill(1));
        let (parts, tasks) =
            (memory.get::<Lanes>().chunks(READ_TASK_BYTES / CACHE_LINE), cpu.pool.threads() * TASKS_PER_THREAD);
        let arithmetic = |kernel: &(dyn Fn() -> usize + Sync)| {
            best_rate(tasks * kernel(), || cpu.pool.run(tasks, &|_| _ = kernel()))
        };
        let reading =
            |kernel: &(dyn Fn(&[Lanes]) + Sync)| best_rate(READ_BYTES, || cpu.pool.for_each(parts.clone(), kernel));
        Ok(Self {
            // Some CPUs read fastest in one stream, and some need several.
            gb_per_s: f64::max(
                reading(&|part| dispatch!(cpu.isa, |s| read::<_, 1>(s, part))),
                reading(&|part| dispatch!(cpu.isa, |s| read::<_, 4>(s, part))),
            ),
            gflop_per_s: arithmetic(&|| dispatch!(cpu.isa, |s| multiply_floats(s))),
            gop_per_s: match cpu.isa.matrix_unit {
                Some(unit) => arithmetic(&|| unit.spin(ROUNDS / 10)),
                None => arithmetic(&|| dispatch_dot!(cpu.isa, |d| multiply_integers(d))),
            },
        })
    }

    /// The limits of the device that runs the model. `self` holds the CPU's.
    pub fn for_device(self, runtime: &Runtime) -> Result<Self> {
        match &runtime.processor {
            Processor::Cpu => Ok(self),
            // Our kernels multiply in f32 at every float width.
            Processor::Cuda(gpu) => Self::of_accelerator(&gpu.accelerator, Format::F32),
            Processor::Candle(accelerator) => Self::of_accelerator(accelerator, runtime.weights.format),
        }
    }

    /// Measures through candle: the bandwidth by scaling a matrix, and the arithmetic by a square product in the type
    /// that `format` is multiplied in.
    fn of_accelerator(accelerator: &Accelerator, format: Format) -> Result<Self> {
        const LONG_ENOUGH: Duration = Duration::from_millis(5);
        let kind = accelerator.arithmetic(format);
        accelerator.run(|device| {
            let square = |side: usize, kind| Tensor::rand(-1f32, 1.0, (side, side), device)?.to_dtype(kind);
            // Doubles the side until a run outlasts the launch of its kernels.
            let rate = |kind, work: fn(&Tensor) -> candle_core::Result<Tensor>, count: fn(usize) -> usize| {
                let run = |x: &Tensor| work(x).and_then(|_| device.synchronize());
                let mut side = 64;
                loop {
                    let x = square(side, kind)?;
                    run(&x)?;
                    let started = Instant::now();
                    run(&x)?;
                    if started.elapsed() > LONG_ENOUGH || side == 8192 {
                        return Ok::<_, candle_core::Error>(best_rate(count(side), || _ = run(&x)));
                    }
                    side *= 2;
                }
            };
            let gflop_per_s = rate(kind, |x| x.matmul(&x.t()?), |side| 2 * side.pow(3))?;
            let gb_per_s = rate(DType::F32, |x| x * 2.0, |side| 2 * side * side * size_of::<f32>())?;
            Ok(Self { gb_per_s, gflop_per_s, gop_per_s: gflop_per_s })
        })
    }

    pub fn compare(&self, cost: Cost, seconds: f64) -> Achieved {
        if seconds <= 0.0 {
            return Achieved::default();
        }
        let [bytes, floats, integers] =
            [cost.bytes, cost.float_operations, cost.integer_operations].map(|count| count as f64 / 1e9 / seconds);
        let memory = bytes / self.gb_per_s;
        let of_floats = floats / self.gflop_per_s;
        let arithmetic = of_floats + integers / self.gop_per_s;
        let limit = match of_floats / arithmetic {
            _ if memory > arithmetic => "memory bandwidth",
            ..0.1 => "8-bit arithmetic",
            ..0.9 => "mixed arithmetic",
            _ => "float arithmetic",
        };
        Achieved {
            gb_per_s: bytes,
            gflop_per_s: floats + integers,
            bound_by: Some(if memory > arithmetic { "memory" } else { "arithmetic" }),
            share_of_limit: memory.max(arithmetic),
            limit,
        }
    }
}

/// The rate of `count` in billions a second, in the fastest of the runs that fit in 150 ms.
fn best_rate(count: usize, run: impl Fn()) -> f64 {
    let (started, mut best) = (Instant::now(), Duration::MAX);
    while best == Duration::MAX || started.elapsed() < Duration::from_millis(150) {
        let lap = Instant::now();
        run();
        best = best.min(lap.elapsed());
    }
    count as f64 / best.as_nanos().max(1) as f64
}

#[inline(always)]
fn read<S: Simd, const STREAMS: usize>(s: S, lines: &[Lanes]) {
    let (length, mut highest) = (lines.len() / STREAMS, [s.zero(); STREAMS]);
    for at in 0..length {
        for (stream, highest) in highest.iter_mut().enumerate() {
            s.prefetch_near(lines.as_ptr().wrapping_add(stream * length + at + 64 / STREAMS).cast());
            *highest = s.max(*highest, s.load(&lines[stream * length + at]));
        }
    }
    black_box(highest);
}

/// As many independent sums as hide the instructions' latency and still fit in the registers.
const fn chains(registers: usize) -> usize {
    if registers >= 32 { 12 } else { 6 }
}

/// Returns the number of operations that it did.
#[inline(always)]
fn multiply_floats<S: Simd>(s: S) -> usize {
    let (factor, mut sums) = (s.splat(black_box(0.5)), black_box([s.zero(); 12]));
    for _ in 0..ROUNDS {
        for sum in &mut sums[..chains(S::REGISTERS)] {
            *sum = s.mul_add(factor, factor, *sum);
        }
    }
    black_box(sums);
    ROUNDS * chains(S::REGISTERS) * LANES * 2
}

#[inline(always)]
fn multiply_integers<D: Dot>(d: D) -> usize {
    // Each sum is also its own weights, or the products would be computed only once.
    let (quad, mut sums) = (black_box(0), black_box([d.splat_int(0); 12]));
    for _ in 0..ROUNDS {
        for sum in &mut sums[..chains(D::REGISTERS)] {
            *sum = d.add_small_products(*sum, *sum, quad);
        }
    }
    black_box(sums);
    ROUNDS * chains(D::REGISTERS) * LANES * 8
}
