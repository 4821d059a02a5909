//! The `nextok` program.

mod cli;

fn main() -> std::process::ExitCode {
    switch_off_telemetry();
    cli::main()
}

/// The hub's transfer library reports usage unless its environment says not to.
#[allow(unsafe_code)]
fn switch_off_telemetry() {
    // SAFETY: no other thread exists yet.
    unsafe {
        std::env::set_var("HF_HUB_DISABLE_TELEMETRY", "1");
        std::env::set_var("HF_XET_TELEMETRY_ENABLED", "0");
    }
}
