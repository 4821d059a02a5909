//! The emulation finds the faults that it is there to find.
#![allow(unsafe_code)]

use std::ffi::CString;
use std::path::Path;
use std::sync::Arc;

use nextok::Weights;
use nextok::internal::backend::cuda::launch::{Columns, Launch, Operands, RowOperations, Scale};
use nextok::internal::backend::cuda::{Buffer, Driver, Emulator};
use nextok::internal::runtime::Runtime;
use nextok::internal::step::Shortlist;

use super::emulated_by;
use crate::bit_identity::tokens;
use crate::support::sequence::Sequence;
use crate::support::{assert_mentions, bits, seeded_model};

/// Each barrier's file and line. One block runs at a time, so a barrier that only keeps order between blocks is left out.
fn barriers() -> Vec<String> {
    let mut places = Vec::new();
    for file in Path::new(env!("CARGO_MANIFEST_DIR")).join("src/backend/cuda/kernels").read_dir().unwrap() {
        let file = file.unwrap();
        for (number, line) in (1..).zip(std::fs::read_to_string(file.path()).unwrap().lines()) {
            if line.contains("__syncthreads()") && !line.contains("// Between blocks") {
                places.push(format!("{}:{number}", file.file_name().display()));
            }
        }
    }
    places
}

/// Whether a prompt and four more steps give other logits than `expected` has, or fail. It stops at the first that does.
fn goes_wrong(runtime: &Runtime, expected: &mut Vec<Vec<u32>>) -> bool {
    let mut forward = runtime.network.clone().start(usize::MAX);
    let mut sequence = Sequence::new(&runtime.network.shape().cache.groups);
    [40, 1, 1, 1, 1].into_iter().enumerate().any(|(index, count)| {
        let mut step = sequence.step(&tokens(count, index as u32), 1);
        step.shortlists = Some(vec![Shortlist::new(60, (0..331).step_by(2).collect())]);
        let Ok(logits) = forward(&step) else { return true };
        let logits = bits((*logits).as_ref());
        expected.resize(expected.len().max(index + 1), logits.clone());
        logits != expected[index]
    })
}

#[test]
fn a_result_goes_wrong_without_any_one_of_the_barriers() {
    // Its sums take several rounds, and so does its attention, whose heads are large.
    let folder = seeded_model::gpt2(320, 2600, 1, 1);
    let mut runs = [(Weights::F32, Vec::new()), (Weights::Q8, Vec::new())];
    let mut is_noticed = |emulator: &Arc<Emulator>| {
        runs.iter_mut().any(|(weights, expected)| goes_wrong(&emulated_by(emulator, folder.path(), *weights), expected))
    };
    // The first run sets what is expected, and the second takes the threads in other orders.
    let with_all_barriers = Arc::default();
    assert!(!is_noticed(&with_all_barriers) && !is_noticed(&with_all_barriers));

    let mut unnoticed = barriers();
    assert!(unnoticed.len() > 10);
    unnoticed.retain(|place| !is_noticed(&Emulator::without_barrier(CString::new(place.as_str()).unwrap()).into()));
    assert_eq!(unnoticed, [""; 0]);
}

/// Doubles `count` floats of each of `rows` rows, all of which start at the buffer's start.
fn doubling(buffer: &Buffer, rows: usize, count: u32) -> Launch {
    let mut operations = RowOperations::default();
    operations.push(Scale { factor: 2.0 }.on(Columns { first: buffer.address(), stride: 0, count }));
    Launch::new("rowwise", [rows, 1], operations)
}

#[test]
fn a_launch_past_cudas_limits_is_refused() {
    let driver: Arc<dyn Driver> = Arc::new(Emulator::default());
    let buffer = Buffer::with(&driver, &[3f32; 4]).unwrap();
    let good = doubling(&buffer, 1, 4);
    let refused = [
        (Launch { grid: [0, 1], ..good.clone() }, "empty"),
        (Launch { grid: [1, 65_536], ..good.clone() }, "too large"),
        (Launch { grid: [1 << 31, 1], ..good.clone() }, "too large"),
        (Launch { argument_bytes: 8, ..good.clone() }, "wrong size"),
        (Launch { kernel: "product_f64_1", ..good.clone() }, "no such kernel"),
    ];
    for (launch, reason) in refused {
        // SAFETY: the launch touches only the four floats of the buffer.
        assert_mentions(
            unsafe { driver.launch(&launch) }.and_then(|()| driver.synchronize()).unwrap_err(),
            &[launch.kernel, reason],
        );
    }
    // SAFETY: as above.
    unsafe { driver.launch(&good) }.unwrap();
    let mut values = [0f32; 4];
    buffer.download(&mut values).unwrap();
    assert_eq!(values, [6.0; 4]);
}

#[test]
fn fresh_memory_is_poisoned() {
    let driver: Arc<dyn Driver> = Arc::new(Emulator::default());
    let mut values = [0f32; 100];
    Buffer::new(&driver, size_of_val(&values)).unwrap().download(&mut values).unwrap();
    assert!(values.iter().all(|value| value.is_nan()));
}

/// The overrun ends the process, so the test starts a second copy of itself to make it.
#[test]
#[cfg(sanitized_emulation)]
fn the_sanitizer_stops_a_kernel_that_overruns_its_buffer() {
    const IS_THE_COPY: &str = "NEXTOK_TEST_OVERRUN";
    if std::env::var_os(IS_THE_COPY).is_some() {
        let driver: Arc<dyn Driver> = Arc::new(Emulator::default());
        let buffer = Buffer::with(&driver, &[3f32; 4]).unwrap();
        // SAFETY: the sanitizer ends the process before the fifth float is touched.
        return unsafe { driver.launch(&doubling(&buffer, 1, 5)) }.and_then(|()| driver.synchronize()).unwrap();
    }
    let mut copy = std::process::Command::new(std::env::current_exe().unwrap());
    let output = copy.arg("overruns_its_buffer").env(IS_THE_COPY, "1").output().unwrap();
    assert!(!output.status.success());
    assert_mentions(String::from_utf8_lossy(&output.stderr), &["heap-buffer-overflow"]);
}
