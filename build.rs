//! Compiles our CUDA kernels: to PTX for the `cuda` feature, and as host C++ for `cuda-emulated`.

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

const KERNELS: &str = "src/backend/cuda/kernels";

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-check-cfg=cfg(sanitized_emulation)");
    if cfg!(feature = "cuda") {
        compile_to_ptx();
    }
    #[cfg(feature = "cuda-emulated")]
    compile_for_the_host();
}

/// The driver turns the PTX into code for whichever GPU it has.
fn compile_to_ptx() {
    println!("cargo::rerun-if-changed={KERNELS}");
    println!("cargo::rerun-if-env-changed=NVCC");
    let options = format!("{KERNELS}/nvcc.options");
    let options = fs::read_to_string(&options).unwrap_or_else(|why| panic!("cannot read {options}: {why}"));
    let ptx = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets it")).join("kernels.ptx");
    let mut nvcc = Command::new(env::var_os("NVCC").unwrap_or_else(|| "nvcc".into()));
    nvcc.args(options.split_whitespace()).arg(format!("{KERNELS}/kernels.cu")).arg("-o").arg(ptx);
    match nvcc.status() {
        Ok(status) => assert!(status.success(), "nvcc could not compile the kernels"),
        Err(why) => panic!("cannot run nvcc ({why}); put the CUDA toolkit on PATH, or name the compiler in NVCC"),
    }
}

#[cfg(feature = "cuda-emulated")]
fn compile_for_the_host() {
    const EMULATION: &str = "src/backend/cuda/emulation";
    println!("cargo::rerun-if-changed={KERNELS}");
    println!("cargo::rerun-if-changed={EMULATION}");
    println!("cargo::rerun-if-env-changed=NEXTOK_SANITIZE");
    let mut build = cc::Build::new();
    build.cpp(true).std("c++17").opt_level(2).file(format!("{EMULATION}/emulation.cpp"));
    build.flags(["-ffp-contract=off", "-fno-strict-aliasing", "-Wno-unknown-pragmas"]);
    // A shadow stack would not follow the fibers.
    build.flag_if_supported("-fcf-protection=none");
    if env::var_os("NEXTOK_SANITIZE").is_some() {
        build.flags(["-fsanitize=address,alignment,bounds,integer-divide-by-zero,shift,signed-integer-overflow"]);
        build.flags(["-fno-sanitize-recover=all", "-g1"]);
        // AddressSanitizer's library must be the first that the program loads.
        println!("cargo::rustc-link-lib=asan");
        println!("cargo::rustc-link-lib=ubsan");
        println!("cargo::rustc-cfg=sanitized_emulation");
    }
    build.compile("cuda_emulation");
}
