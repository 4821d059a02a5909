//! The output file: one writer at a time, and nothing replaced unless the user said so.

use std::fs::{File, OpenOptions, TryLockError};
use std::io::{self, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use same_file::Handle;

use crate::error::{Result, cannot, fail};
use crate::rows::Input;

/// How much work a power cut may cost.
const SYNC_EVERY: Duration = Duration::from_secs(5);

/// What to do with results that are already there.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Existing {
    Refuse,
    Overwrite,
    Resume,
}

pub struct OutputFile {
    pub(super) path: PathBuf,
    pub(super) file: File,
    /// Not a pipe or a device.
    is_regular: bool,
    synced: Instant,
}

fn is_the_input(input: &Input, output: io::Result<Handle>) -> bool {
    let input = match input.is_stdin() {
        true => Handle::stdin().ok(),
        false => input.path.is_file().then(|| Handle::from_path(&input.path).ok()).flatten(),
    };
    let is_regular = |handle: &Handle| handle.as_file().metadata().is_ok_and(|metadata| metadata.is_file());
    input.is_some() && input == output.ok().filter(is_regular)
}

/// Results appended to the input would be read as rows, without end.
pub fn refuse_stdout_onto(input: &Input) -> Result<()> {
    if is_the_input(input, Handle::stdout()) {
        fail!(Input, "standard output goes to the input file; send it to another");
    }
    Ok(())
}

impl OutputFile {
    /// Locks the file, and leaves its contents as they are.
    pub fn open(path: &Path, existing: Existing, input: &Input) -> Result<Self> {
        let (name, is_regular) = (path.display(), path.is_file() || !path.exists());
        if path.is_file() && is_the_input(input, Handle::from_path(path)) {
            fail!(Input, "{name} is also the input; give `output` another name");
        }
        if !is_regular && existing == Existing::Resume {
            fail!(Input, "{name} is not a regular file, so `resume` cannot read it back");
        }
        let file = OpenOptions::new().read(is_regular).write(true).create(true).truncate(false).open(path);
        let file = file.map_err(cannot("write", path))?;
        // Some network file systems have no locks, which is no reason to refuse them.
        if is_regular && matches!(file.try_lock(), Err(TryLockError::WouldBlock)) {
            fail!(Io, "another run is writing {name}; wait for it, or give `output` another name");
        }
        if is_regular && existing == Existing::Refuse && file.metadata().map_err(cannot("read", path))?.len() > 0 {
            fail!(Io, "{name} already exists; add `resume` to go on with it, or `overwrite` to replace it");
        }
        Ok(Self { path: path.to_owned(), file, is_regular, synced: Instant::now() })
    }

    /// Drops everything after the first `bytes`, and writes from there on.
    pub fn keep(&mut self, bytes: u64) -> Result<()> {
        if self.is_regular {
            let cut = self.file.set_len(bytes).and_then(|()| self.file.seek(SeekFrom::Start(bytes)));
            cut.map_err(cannot("write", &self.path))?;
        }
        Ok(())
    }

    pub fn sync(&mut self) -> io::Result<()> {
        self.synced = Instant::now();
        if self.is_regular { self.file.sync_data() } else { Ok(()) }
    }
}

impl Write for OutputFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.file.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        if self.synced.elapsed() > SYNC_EVERY { self.sync() } else { Ok(()) }
    }
}
