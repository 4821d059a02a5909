//! Finds the files that one name stands for, on the disk or on the hub.

use std::fmt::Display;
use std::path::{Path, PathBuf};

use super::cache::{RepositoryCache, Snapshot};
use super::environment;
use super::files::{CHAT_TEMPLATE, CONFIG, Files, Role, TOKENIZER_CONFIG, WEIGHT_FILES, Wanted, names_in};
use super::gguf::file_names;
use super::hub::{Download, DownloadObserver};
use super::location::{Location, Repository};
use super::version::Version;
use crate::error::{Error, Result, cannot, fail, fault};

/// When the hub may be asked.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum HubAccess {
    Never,
    IfNotCached,
    /// Also brings the cache up to date and replaces damaged files.
    Always,
}

/// The files of a model, of an adapter or of a tokenizer.
pub struct Place {
    /// The hub id, or the folder's or the file's own name.
    pub name: String,
    pub folder: PathBuf,
    pub files: Files,
    /// What to do about a damaged file.
    pub remedy: String,
    pub warnings: Vec<String>,
    /// False if only its tokenizer is used.
    pub(super) has_weights_in_use: bool,
    /// Set if the files come from the hub.
    pub(super) commit: Option<String>,
    /// Each file's size and times when it was found.
    pub(super) versions: Vec<Option<Version>>,
}

impl Place {
    pub(super) fn open(name: &str, wanted: Wanted, access: HubAccess, observer: &DownloadObserver) -> Result<Self> {
        let option = match wanted.role {
            Role::ModelOrAdapter | Role::Base => "model",
            Role::Adapter => "adapter",
            Role::Tokenizer => "tokenizer",
        };
        let mut place = match Location::of(name, option)? {
            Location::Folder(folder) => Self::in_folder(folder, wanted),
            Location::Gguf(file) => Self::of_gguf(&file),
            Location::Hub(repository) => Self::on_hub(&repository, wanted, access, observer),
        }?;
        if place.files.is_gguf && wanted.role == Role::Adapter {
            fail!(Model, "{name} is a GGUF file, but `adapter` takes the folder that peft saved");
        }
        if wanted.tokenizer && place.files.tokenizer.is_none() && !place.files.is_gguf {
            let unused = [TOKENIZER_CONFIG, CHAT_TEMPLATE].into_iter().filter(|file| place.folder.join(file).is_file());
            place.warnings.extend(unused.map(|file| {
                format!("{name} has {file} but no vocabulary, so the base's tokenizer and template are used; add tokenizer.json")
            }));
        }
        place.has_weights_in_use = wanted.weights.is_some();
        Ok(place)
    }

    fn local(name: &str, folder: PathBuf, files: Files) -> Self {
        Self {
            name: name.to_owned(),
            folder,
            versions: Version::of_all(&files),
            files,
            remedy: "copy or download it again".into(),
            warnings: Vec::new(),
            has_weights_in_use: false,
            commit: None,
        }
    }

    fn in_folder(folder: PathBuf, wanted: Wanted) -> Result<Self> {
        let search = Files::search(&folder.display().to_string(), &mut |name| find_in(&folder, name), wanted)?;
        let files = search.map_err(|missing| match file_names::models(&names_in(&folder)).first() {
            Some(file) if !folder.join(CONFIG).exists() && wanted.role != Role::Adapter => {
                fault!(
                    Model,
                    "{} is a folder of GGUF files; name one, such as {}",
                    folder.display(),
                    folder.join(file).display()
                )
            }
            _ => missing,
        })?;
        let absolute = folder.canonicalize().map_err(cannot("open", &folder))?;
        Ok(Self::local(&absolute.file_name().unwrap_or(absolute.as_os_str()).to_string_lossy(), folder, files))
    }

    fn of_gguf(file: &Path) -> Result<Self> {
        let folder = file.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."));
        let name = file.file_name().unwrap_or_default().to_string_lossy();
        let files = Files::search_gguf(&folder.display().to_string(), &mut |name| find_in(folder, name), &name)??;
        Ok(Self::local(file_names::stem(&name), folder.to_owned(), files))
    }

    fn on_hub(repository: &Repository, wanted: Wanted, access: HubAccess, observer: &DownloadObserver) -> Result<Self> {
        let cache = RepositoryCache::of(repository);
        let offline = environment::offline_variable().or((access == HubAccess::Never).then_some("`offline`"));
        let cached = if access == HubAccess::Always && offline.is_none() { None } else { cache.snapshot(wanted)? };
        let download = || Download::new(repository, &cache, observer);
        let mut warnings = Vec::new();
        let Snapshot { commit, files, .. } = match (cached, offline) {
            (Some(snapshot), _) if snapshot.unknown.is_empty() => snapshot,
            (Some(snapshot), Some(option)) => {
                warnings.push(unknown_files_warning(
                    repository,
                    &snapshot,
                    &format!("{option} forbids asking the hub"),
                ));
                snapshot
            }
            (Some(snapshot), None) => match download().complete(&snapshot, wanted, &mut warnings) {
                Ok(completed) => completed,
                // Some files may have arrived before the failure, and they may show that it is an adapter.
                Err(why) => match cache.snapshot(wanted)? {
                    Some(snapshot) => {
                        warnings.push(unknown_files_warning(repository, &snapshot, &why.to_string()));
                        snapshot
                    }
                    None => download().latest(wanted, &mut warnings)?,
                },
            },
            (None, Some(option)) => fail!(
                Hub,
                "{repository} is not in the cache at {}, and {option} forbids a download; \
                 run 'nextok models pull {repository}' with a network first",
                cache.root().display()
            ),
            (None, None) => download().latest(wanted, &mut warnings)?,
        };
        Ok(Self {
            remedy: format!("run 'nextok models pull {repository}' to replace it"),
            warnings,
            commit: Some(commit.clone()),
            ..Self::local(&repository.name(), cache.snapshot_folder(&commit), files)
        })
    }

    /// Whether a folder on the disk has a whole model beside its adapter.
    pub(super) fn holds_a_model(&self) -> bool {
        let has = |name: &str| self.folder.join(name).is_file();
        self.commit.is_none() && has(CONFIG) && WEIGHT_FILES.into_iter().any(has)
    }

    pub(super) fn damaged(&self, path: &Path, why: impl Display) -> Error {
        fault!(Model, "{} is cut short or damaged ({why}); {}", path.display(), self.remedy)
    }

    /// The path that `model` can be given to open it again: its folder, or its first GGUF file.
    pub fn path(&self) -> &Path {
        if self.files.is_gguf { &self.files.weights[0] } else { &self.folder }
    }
}

fn find_in(folder: &Path, name: &str) -> Result<Option<PathBuf>> {
    Ok(Some(folder.join(name)).filter(|path| path.is_file()))
}

fn unknown_files_warning(repository: &Repository, snapshot: &Snapshot, reason: &str) -> String {
    format!(
        "going on without {}, which {repository} may have but the cache does not ({reason}); \
         run 'nextok models pull {repository}' with a network to settle it",
        snapshot.unknown.join(", ")
    )
}
