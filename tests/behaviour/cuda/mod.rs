//! Our CUDA kernels and the host code around them, on the emulated device.

mod bits;
mod commands;
mod emulation;
mod operations;
mod steps;

use std::path::Path;
use std::sync::Arc;

use nextok::internal::backend::cuda::{Emulator, Gpu};
use nextok::internal::decode::Plan;
use nextok::internal::runtime::Runtime;
use nextok::internal::runtime::processor::Processor;
use nextok::{Device, LoadOptions, Weights};
use serde_json::Value;

use crate::support::{best_isa, load, settings};

fn on(device: Device, folder: &Path, weights: Weights) -> Runtime {
    load(folder, LoadOptions::default().device(device).weights(weights), best_isa())
}

fn emulated(folder: &Path, weights: Weights) -> Runtime {
    let runtime = on(Device::CudaEmulated, folder, weights);
    assert_eq!(runtime.processor.name(), "cuda-emulated");
    runtime
}

fn emulated_by(emulator: &Arc<Emulator>, folder: &Path, weights: Weights) -> Runtime {
    let processor = Processor::Cuda(Gpu::emulated_by(Arc::clone(emulator)));
    Runtime::load_onto(folder.to_str().unwrap(), &LoadOptions::default().weights(weights), best_isa(), processor)
        .unwrap()
}

fn plan(runtime: &Runtime, prompt: Vec<u32>, options: Value) -> Arc<Plan> {
    Plan::new(&runtime.language, prompt, &[&settings(options)]).unwrap()
}
