//! `nextok models rm`.

use std::path::PathBuf;

use nextok::ErrorKind;
use nextok::internal::checkpoint::cache::RepositoryCache;
use nextok::internal::checkpoint::location::{Location, Repository};
use nextok::internal::checkpoint::packed::{CopyFolder, Listed};
use nextok::internal::error::{byte_size, error};

use super::Removal;
use crate::cli::exit::{Outcome, Stop};
use crate::cli::terminal;

/// What one name stands for.
struct Target<'a> {
    name: &'a str,
    /// Its packed copies come from files at or below these.
    paths: Vec<PathBuf>,
    /// `None` for the user's own files.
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
            _ if *packed => format!("removed {removed}"),
            None => format!("removed {removed}; its own files stay"),
            Some(cache) => {
                let bytes = cache.remove(|| terminal::note(&format!("waiting for a download of {name} to finish")))?;
                format!("removed its download ({}) and {removed}", byte_size(bytes))
            }
        };
        terminal::print(&format!("{name}: {line}\n"))?;
    }
    Ok(())
}

impl<'a> Target<'a> {
    fn of(name: &'a str, copies: &CopyFolder) -> Outcome<Self> {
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
        let paths = cache.downloads();
        if paths.is_empty() && copies.copies_of(&[cache.folder()]).is_empty() {
            let message = format!("{name} is not in the cache at {}; see 'nextok models list'", cache.root().display());
            return Err(error(ErrorKind::Model, message).into());
        }
        // Another program may have removed the download, and left its copies.
        let paths = if repository.variant.is_none() { vec![cache.folder()] } else { paths };
        Ok(Self { name, paths, download: Some(cache) })
    }
}

/// Says what was removed.
fn remove_copies(copies: &[Listed]) -> Outcome<String> {
    copies.iter().try_for_each(Listed::remove)?;
    let bytes = byte_size(copies.iter().map(|copy| copy.bytes).sum::<u64>());
    Ok(match copies.len() {
        0 => "no packed copies".into(),
        1 => format!("1 packed copy ({bytes})"),
        count => format!("{count} packed copies ({bytes})"),
    })
}
