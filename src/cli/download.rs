//! A download's progress, on standard error.

use nextok::internal::error::byte_size;
use parking_lot::Mutex;

use super::terminal;

const WORTH_A_BAR: u64 = 4 << 20;
const TEMPLATE: &str = "{msg} [{wide_bar}] {bytes}/{total_bytes}, {bytes_per_sec}, {eta} left";

/// A bar on a terminal, and elsewhere a line for each large file.
pub fn progress(quiet: bool) -> impl Fn(&str, u64, u64) + Send + Sync {
    let shown = Mutex::new(None);
    move |file, received, size| {
        let mut shown = shown.lock();
        if quiet || size < WORTH_A_BAR || received >= size {
            *shown = None;
            return;
        }
        let bar = shown.get_or_insert_with(|| {
            let bar = terminal::progress_bar(TEMPLATE, quiet);
            if bar.is_hidden() {
                terminal::note(&format!("downloading {file} ({})", byte_size(size)));
            }
            bar.with_message(format!("downloading {file}"))
        });
        bar.set_length(size);
        bar.set_position(received);
    }
}
