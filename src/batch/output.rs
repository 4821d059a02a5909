//! The output file: one writer at a time, nothing replaced unless the user said so, and an error if another program
//! changes it. The lock is only advisory, so the file is checked as well.

use std::cmp::Ordering;
use std::fs::{File, OpenOptions, TryLockError};
use std::io::{self, BufReader, BufWriter, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use same_file::Handle;

use crate::error::{Result, cannot, fail};
use crate::replace::{Readers, replace};
use crate::rows::Input;

/// How often the file is synced to disk, which bounds the work that a power cut can lose.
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
    /// How many bytes the file should have.
    length: u64,
    /// The digest of what was kept and written.
    digest: blake3::Hasher,
}

fn changed(how: &str) -> io::Error {
    io::Error::other(format!("it was {how} during the run; `resume` goes on from the results that are left in it"))
}

fn is_the_input(input: &Input, output: io::Result<Handle>) -> bool {
    let input = match input.is_stdin() {
        true => Handle::stdin().ok(),
        false => input.path.is_file().then(|| Handle::from_path(&input.path).ok()).flatten(),
    };
    let is_regular = |handle: &Handle| handle.as_file().metadata().is_ok_and(|metadata| metadata.is_file());
    input.is_some() && input == output.ok().filter(is_regular)
}

/// Fails if `path`, which `option` names, is the input file.
pub(super) fn refuse_file_onto(input: &Input, path: &Path, option: &str) -> Result<()> {
    if path.is_file() && is_the_input(input, Handle::from_path(path)) {
        fail!(Input, "{} is also the input; give `{option}` another name", path.display());
    }
    Ok(())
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
        refuse_file_onto(input, path, "output")?;
        if !is_regular && existing == Existing::Resume {
            fail!(Input, "{name} is not a regular file, so `resume` cannot read it back");
        }
        let file = OpenOptions::new().read(is_regular).write(true).create(true).truncate(false).open(path);
        let file = file.map_err(cannot("write", path))?;
        // Some network file systems have no locks, which is no reason to refuse them.
        if is_regular && matches!(file.try_lock(), Err(TryLockError::WouldBlock)) {
            fail!(Io, "another run is writing {name}; wait for it, or give `output` another name");
        }
        let length = file.metadata().map_err(cannot("read", path))?.len();
        if is_regular && existing == Existing::Refuse && length > 0 {
            fail!(Io, "{name} already exists; add `resume` to go on with it, or `overwrite` to replace it");
        }
        Ok(Self {
            path: path.to_owned(),
            file,
            is_regular,
            synced: Instant::now(),
            length,
            digest: blake3::Hasher::new(),
        })
    }

    pub(super) fn is_empty(&self) -> bool {
        self.length == 0
    }

    /// Drops everything after the first `bytes`, and writes from there on.
    pub fn keep(&mut self, bytes: u64) -> Result<()> {
        if self.is_regular {
            self.confirm_length().and_then(|()| self.file.set_len(bytes)).map_err(cannot("write", &self.path))?;
            self.length = bytes;
            self.digest = self.read_digest().map_err(cannot("read", &self.path))?;
        }
        Ok(())
    }

    /// Replaces the file, in one step, with what `edit` makes of its contents.
    pub(super) fn rewrite(
        &mut self,
        edit: impl FnOnce(&mut BufReader<&File>, &mut BufWriter<&File>) -> io::Result<()>,
    ) -> Result<()> {
        let rewrite = |this: &mut Self| {
            this.confirm_contents()?;
            this.file.rewind()?;
            this.file = replace(&this.path, Readers::Usual, |new| {
                new.try_lock().ok();
                let mut edited = BufWriter::new(new);
                edit(&mut BufReader::new(&this.file), &mut edited)?;
                edited.flush()
            })?;
            this.length = this.file.metadata()?.len();
            this.digest = this.read_digest()?;
            Ok(())
        };
        rewrite(self).map_err(cannot("write", &self.path))
    }

    /// Reads the file from its start, which leaves the position at its end.
    fn read_digest(&mut self) -> io::Result<blake3::Hasher> {
        let mut digest = blake3::Hasher::new();
        self.file.seek(SeekFrom::Start(0))?;
        digest.update_reader((&self.file).take(self.length))?;
        Ok(digest)
    }

    /// Fails unless the name still leads to our file, and that has the length that we gave it.
    fn confirm_length(&self) -> io::Result<()> {
        let named = match self.path.is_file().then(|| Handle::from_path(&self.path)) {
            Some(Err(why)) if why.kind() != io::ErrorKind::NotFound => return Err(why),
            Some(Ok(named)) => named,
            _ => return Err(changed("moved or deleted")),
        };
        if named != Handle::from_file(self.file.try_clone()?)? {
            return Err(changed("replaced"));
        }
        match self.file.metadata()?.len().cmp(&self.length) {
            Ordering::Less => Err(changed("cut short")),
            Ordering::Greater => Err(io::Error::other(
                "it was written by another program during the run; remove what that added, and `resume` goes on",
            )),
            Ordering::Equal => Ok(()),
        }
    }

    /// Fails unless the file holds exactly what was kept and written.
    pub fn confirm_contents(&mut self) -> io::Result<()> {
        if self.is_regular {
            self.confirm_length()?;
            if self.read_digest()?.finalize() != self.digest.finalize() {
                return Err(io::Error::other(
                    "another program wrote over it during the run; run again with `overwrite`",
                ));
            }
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
        if self.is_regular {
            self.confirm_length()?;
        }
        let count = self.file.write(bytes)?;
        self.length += count as u64;
        self.digest.update(&bytes[..count]);
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        if self.synced.elapsed() > SYNC_EVERY { self.sync() } else { Ok(()) }
    }
}
