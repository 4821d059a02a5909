//! Writes a user's file whole or not at all.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

/// Who may read a file that did not exist before. One that did keeps its permissions.
#[derive(Clone, Copy, PartialEq)]
pub enum Readers {
    Owner,
    /// Whoever the user's umask allows.
    Usual,
}

/// The file that writing to `path` changes: through a link, its target.
fn target(path: &Path) -> io::Result<PathBuf> {
    path.canonicalize().or_else(|_| std::path::absolute(path))
}

/// Says why no file can be made at `path`, before any work is spent on it.
pub fn check_folder(path: &Path) -> Result<(), &'static str> {
    match path.parent() {
        Some(folder) if folder != Path::new("") && !folder.is_dir() => Err("its folder does not exist; make it first"),
        _ => Ok(()),
    }
}

/// A file without a name, which vanishes even if the program is killed. It lies beside `path`, since the system's
/// temporary folder is often in memory.
pub fn scratch_beside(path: &Path) -> io::Result<File> {
    let path = target(path)?;
    tempfile::tempfile_in(path.parent().unwrap_or(&path))
}

/// Fills a new file with `write`, and then gives it the name `path` in one step. Returns that file.
pub fn replace(path: &Path, readers: Readers, write: impl FnOnce(&File) -> io::Result<()>) -> io::Result<File> {
    let path = target(path)?;
    let folder = path.parent().unwrap_or(&path);
    let temporary = match readers {
        Readers::Owner => tempfile::NamedTempFile::new_in(folder)?,
        Readers::Usual => tempfile::Builder::new().make_in(folder, |name| File::create_new(name))?,
    };
    if let Ok(existing) = path.metadata() {
        temporary.as_file().set_permissions(existing.permissions())?;
    }
    write(temporary.as_file())?;
    temporary.as_file().sync_all()?;
    Ok(temporary.persist(&path)?)
}
