//! What results name as their `checkpoint`, and the proof that it is the one that was loaded.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use super::version::Version;
use super::{Checkpoint, Files, Place};
use crate::error::{Result, cannot, fail};

pub(super) struct Identity {
    current: String,
    /// The first release read fewer of a folder's files, and stored this in its results.
    first_release: String,
}

impl Identity {
    fn of(places: &[Arc<Place>]) -> Result<Self> {
        let of_one = |place: &Arc<Place>| match &place.commit {
            Some(commit) => Ok(Self { current: commit.clone(), first_release: commit.clone() }),
            None => Self::of_folder(&place.files),
        };
        if let [only] = places {
            return of_one(only);
        }
        let all = places.iter().map(|place| Ok(of_one(place)?.current)).collect::<Result<String>>()?;
        let current = fingerprint(blake3::hash(all.as_bytes()));
        Ok(Self { first_release: current.clone(), current })
    }

    fn of_folder(files: &Files) -> Result<Self> {
        let mut current = blake3::Hasher::new();
        let mut first_release = blake3::Hasher::new();
        for path in files.all() {
            let hash = hash_file(path)?;
            current.update(hash.as_bytes());
            if files.was_always_read(path) {
                first_release.update(hash.as_bytes());
            }
        }
        Ok(Self { current: fingerprint(current.finalize()), first_release: fingerprint(first_release.finalize()) })
    }
}

/// A fingerprint has as many digits as a hub commit.
fn fingerprint(hash: blake3::Hash) -> String {
    hash.to_hex()[..40].to_owned()
}

fn hash_file(path: &Path) -> Result<blake3::Hash> {
    let mut hasher = blake3::Hasher::new();
    File::open(path).and_then(|file| hasher.update_reader(file)).map_err(cannot("read", path))?;
    Ok(hasher.finalize())
}

impl Checkpoint {
    /// The hub commit, or a fingerprint of the contents of a folder's files, or one of these for the model, the adapter
    /// and the tokenizer together. A command asks for it as soon as the model is loaded, since the files are free to
    /// change after that.
    pub fn identity(&self) -> Result<&str> {
        Ok(&self.identities()?.current)
    }

    /// Whether this or an earlier release would write `stored` as the identity of these files.
    pub fn is_known_as(&self, stored: &str) -> Result<bool> {
        self.identities().map(|identity| stored == identity.current || stored == identity.first_release)
    }

    fn identities(&self) -> Result<&Identity> {
        if let Some(known) = self.identity.get() {
            return Ok(known);
        }
        let identity = Identity::of(&self.places);
        self.places.iter().filter(|place| place.commit.is_none()).try_for_each(|place| place.refuse_if_changed())?;
        identity.map(|identity| self.identity.get_or_init(|| identity))
    }

    /// Refuses files that were written since they were found: what was read of them may be from two checkpoints.
    pub fn refuse_if_changed(&self) -> Result<()> {
        self.places.iter().try_for_each(|place| place.refuse_if_changed())
    }
}

impl Place {
    fn refuse_if_changed(&self) -> Result<()> {
        let now = Version::of_all(&self.files);
        // The hub's files are named by their contents, and a second download may put an equal copy in the place of one.
        let size = |version: &Option<Version>| version.as_ref().map(|version| version.size);
        let differ = |now, before| if self.commit.is_some() { size(now) != size(before) } else { now != before };
        let mut compared = self.files.all().zip(now.iter().zip(&self.versions));
        if let Some((path, _)) = compared.find(|(_, (now, before))| differ(now, before)) {
            fail!(Model, "{} changed while the model was loading; run this again once it is saved", path.display());
        }
        Ok(())
    }
}
