//! A download's progress, on standard error.

use std::sync::Arc;

use indicatif::ProgressBar;
use nextok::LoadOptions;
use nextok::internal::error::byte_size;
use parking_lot::Mutex;

use super::terminal;

const MIN_BYTES_FOR_BAR: u64 = 4 << 20;
const TEMPLATE: &str = "{msg} [{wide_bar}] {bytes}/{total_bytes}, {bytes_per_sec}, {eta} left";

/// Shows a bar on a terminal, and elsewhere a line for each large file. Each wait gets a line too.
pub fn show_progress(options: LoadOptions) -> LoadOptions {
    let for_progress = Arc::new(Display::default());
    let for_waits = Arc::clone(&for_progress);
    options
        .on_download(move |file, received, size| for_progress.advance(file, received, size))
        .on_download_wait(move |notice| for_waits.note(notice))
}

#[derive(Default)]
struct Display {
    bar: Mutex<Option<ProgressBar>>,
}

impl Display {
    fn advance(&self, file: &str, received: u64, size: u64) {
        let mut shown = self.bar.lock();
        if size < MIN_BYTES_FOR_BAR || received >= size {
            *shown = None;
            return;
        }
        let bar = shown.get_or_insert_with(|| {
            let bar = terminal::progress_bar(TEMPLATE, false);
            if bar.is_hidden() {
                terminal::note(&format!("downloading {file} ({})", byte_size(size)));
            }
            bar.with_message(format!("downloading {}", terminal::escape_controls(file)))
        });
        bar.set_length(size);
        bar.set_position(received);
    }

    fn note(&self, notice: &str) {
        match &*self.bar.lock() {
            Some(bar) => bar.suspend(|| terminal::note(notice)),
            None => terminal::note(notice),
        }
    }
}
