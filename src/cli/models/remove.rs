//! `nextok models rm`.

use std::path::PathBuf;

use nextok::ErrorKind;
use nextok::internal::checkpoint::cache::RepositoryCache;
use nextok::internal::checkpoint::location::{Location, Repository};
use nextok::internal::checkpoint::packed::{CopyFolder, Listed};
use nextok::internal::error::error;

use super::{Removal, megabytes, total};
use crate::cli::exit::{Outcome, Stop};
use crate::cli::terminal;

/// What one name stands for.
struct Target<'a> {
    name: &'a str,
    /// Its packed copies come from files at or below these.
    paths: Vec<PathBuf>,
    /// Its place in the hub's cache, or `None` for the user's own files.
    download: Option<RepositoryCache>,
}

pub fn run(Removal { names, packed }: &Removal) -> Outcome {
    let copies = CopyFolder::from_environment()?;
    // Every name is checked before anything is removed.
    let targets = names.iter().map(|name| Target::of(name, &copies)).collect::<Outcome<Vec<_>>>()?;
    copies.remove_abandoned();
    if targets.is_empty() {
        return terminal::print(&format!("removed {}\n", remove_copies(&copies.copies())?));
    }
    for Target { name, paths, download } in targets {
        let removed = remove_copies(&copies.copies_of(&paths))?;
        let line = match download {
            Some(cache) if !packed => {
                let bytes = cache.remove(|| terminal::note(&format!("waiting for a download of {name} to finish")))?;
                format!("removed its download ({} MB) and {removed}", megabytes(bytes))
            }
            None if !packed && paths[0].exists() => format!("removed {removed}; its own files stay"),
            _ => format!("removed {removed}"),
        };
        terminal::print(&format!("{name}: {line}\n"))?;
    }
    Ok(())
}

impl<'a> Target<'a> {
    fn of(name: &'a str, copies: &CopyFolder) -> Outcome<Self> {
        // The name may be that of a deleted file or folder, whose packed copies remain.
        let deleted = vec![PathBuf::from(name)];
        if !deleted[0].exists() && !copies.copies_of(&deleted).is_empty() {
            return Ok(Self { name, paths: deleted, download: None });
        }
        let repository = match Location::of(name, "model")? {
            Location::Folder(path) | Location::Gguf(path) => {
                return Ok(Self { name, paths: vec![path], download: None });
            }
            Location::Hub(repository) => repository,
        };
        if repository.revision != Repository::new(&repository.id, None).revision {
            return Err(Stop::usage(&format!("revisions share their files; name {} to remove all", repository.name())));
        }
        let cache = RepositoryCache::of(&repository);
        let downloads = cache.downloads();
        let is_cached = !downloads.is_empty();
        // Another program may have removed the download, and left its copies.
        let paths = if repository.variant.is_none() { vec![cache.folder()] } else { downloads };
        if !is_cached && copies.copies_of(&paths).is_empty() {
            let message = format!("{name} is not in the cache at {}; see 'nextok models list'", cache.root().display());
            return Err(error(ErrorKind::Model, message).into());
        }
        Ok(Self { name, paths, download: Some(cache) })
    }
}

/// Removes the copies, and returns their number and size in words.
fn remove_copies(copies: &[Listed]) -> Outcome<String> {
    copies.iter().try_for_each(Listed::remove)?;
    let size = megabytes(total(copies));
    Ok(match copies.len() {
        0 => "no packed copies".into(),
        1 => format!("1 packed copy ({size} MB)"),
        count => format!("{count} packed copies ({size} MB)"),
    })
}
