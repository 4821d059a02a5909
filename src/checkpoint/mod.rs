//! From a model's name to its configuration, its tokenizer and its tensors.
//!
//! A [`Source`] gives those, and nothing outside this module knows which kind it is: a [`folder`], a [`gguf`] file, an
//! [`adapter`] over either, or any of them with its [`packed`] copy.

mod adapter;
pub mod cache;
pub mod catalog;
pub mod config;
mod environment;
mod files;
mod folder;
pub mod gguf;
pub mod hub;
mod identity;
pub mod location;
pub mod mapping;
mod names;
pub mod packed;
mod place;
pub mod source;
mod stored;
mod tensor;
pub mod tensors;
mod version;

use std::sync::{Arc, OnceLock};

use adapter::{Adapter, AdapterConfig};
use config::Document;
use files::{ConfigCheck, Role, Wanted};
pub use files::{Files, TokenizerFiles, VocabularyFiles};
pub use hub::DownloadObserver;
use identity::Identity;
pub use place::{HubAccess, Place};
use source::{Source, WithTokenizer};

use crate::error::{Result, fail};

/// What to open. Each name is a folder, a file, a preset or a hub id.
#[derive(Clone, Copy)]
pub struct Opening<'a> {
    /// It may be an adapter, whose configuration then names the base.
    pub model: &'a str,
    /// An adapter to merge into `model`. Naming it in both fields is the same as naming it only in `model`.
    pub adapter: Option<&'a str>,
    pub tokenizer: Option<&'a str>,
    /// A check of `config.json`, which runs before the weights are downloaded. `None` if no weights are needed.
    pub weights: Option<ConfigCheck<'a>>,
    pub access: HubAccess,
    pub observer: &'a DownloadObserver,
}

pub struct Checkpoint {
    /// The name of the place that was given as the model.
    pub name: String,
    /// What the user should know about a checkpoint that runs all the same. The library prints none of them.
    pub warnings: Vec<String>,
    pub source: Box<dyn Source>,
    /// The model, and then any adapter and any tokenizer from elsewhere.
    places: Vec<Arc<Place>>,
    /// The index in `places` of the one that was given as the model.
    named: usize,
    identity: OnceLock<Identity>,
}

impl Checkpoint {
    pub fn open(opening: Opening) -> Result<Self> {
        let open_tokenizer = |name| Opening { weights: None, ..opening }.place(name, Role::Tokenizer, true);
        let other_tokenizer = opening.tokenizer.map(open_tokenizer).transpose()?;
        let role = if opening.adapter.is_some() { Role::Adapter } else { Role::ModelOrAdapter };
        let first = opening.place(opening.adapter.unwrap_or(opening.model), role, other_tokenizer.is_none())?;

        let (mut source, mut places) = match &first.files.adapter_config {
            None => (source_of(&first)?, vec![first]),
            Some(path) => {
                let config = AdapterConfig::read(path)?;
                let base =
                    opening.base_of(&first, &config, other_tokenizer.is_none() && first.files.tokenizer.is_none())?;
                let adapter = Adapter::open(source_of(&base)?, Arc::clone(&first), config)?;
                (Box::new(adapter) as Box<dyn Source>, vec![base, first])
            }
        };
        let named = if opening.names_the_base() { 0 } else { places.len() - 1 };
        if let Some(place) = other_tokenizer {
            source = Box::new(WithTokenizer { model: source, tokenizer: source_of(&place)? });
            places.push(place);
        }
        let warnings = places.iter().flat_map(|place| place.warnings.clone()).collect();
        Ok(Self { name: places[named].name.clone(), warnings, source, places, named, identity: OnceLock::new() })
    }

    /// The model, and then any adapter and any tokenizer from elsewhere.
    pub fn places(&self) -> &[Arc<Place>] {
        &self.places
    }

    /// The place that was given as the model.
    pub fn place(&self) -> &Place {
        &self.places[self.named]
    }

    pub fn tokenizer_place(&self) -> &Place {
        let has_tokenizer = |place: &&Arc<Place>| place.files.tokenizer.is_some() || place.files.is_gguf;
        self.places.iter().rfind(has_tokenizer).unwrap_or(&self.places[0])
    }

    /// The `config.json` that decides the tokenizer's class: the one beside it, or else the model's.
    pub fn tokenizer_model_config(&self) -> Result<Document> {
        self.tokenizer_place().files.config.as_deref().map_or_else(|| self.source.config(), Document::read)
    }

    /// Whether the tokenizer comes from another place than the model's weights.
    pub fn borrows_tokenizer(&self) -> bool {
        !std::ptr::eq(self.tokenizer_place(), &*self.places[0])
    }
}

fn source_of(place: &Arc<Place>) -> Result<Box<dyn Source>> {
    let place = Arc::clone(place);
    Ok(if place.files.is_gguf { Box::new(gguf::Gguf::open(place)?) } else { Box::new(folder::Folder(place)) })
}

impl Opening<'_> {
    fn place(self, name: &str, role: Role, tokenizer: bool) -> Result<Arc<Place>> {
        Place::open(name, Wanted { role, weights: self.weights, tokenizer }, self.access, self.observer).map(Arc::new)
    }

    fn names_the_base(self) -> bool {
        let is_model = |adapter| adapter == self.model || same_file::is_same_file(adapter, self.model).unwrap_or(false);
        self.adapter.is_some_and(|adapter| !is_model(adapter))
    }

    /// The model under an adapter. As in transformers, a folder that holds both is its own base.
    fn base_of(self, adapter: &Place, config: &AdapterConfig, needs_tokenizer: bool) -> Result<Arc<Place>> {
        const NAME_IT: &str = "give the base with `model`, and the adapter with `adapter`";
        let open = |name: &str| self.place(name, Role::Base, needs_tokenizer);
        let base = match config.base() {
            _ if self.names_the_base() => open(self.model)?,
            _ if adapter.holds_a_model() => open(&adapter.folder.to_string_lossy())?,
            Some(base) => open(&base).map_err(|why| {
                why.prefixed(format!("{} is an adapter for {base:.200}, but ", adapter.name))
                    .suffixed(format!("; or {NAME_IT}"))
            })?,
            None => fail!(Model, "{} names no base model; {NAME_IT}", config.document.path.display()),
        };
        if base.files.adapter_config.is_some()
            && !same_file::is_same_file(&base.folder, &adapter.folder).unwrap_or(false)
        {
            fail!(Model, "{} has an adapter of its own (adapter_config.json), and only one can be applied", base.name);
        }
        Ok(base)
    }
}
