//! A folder as transformers saves it, on the disk or in the hub's cache.

mod pytorch;
mod weights;

use std::sync::Arc;

pub(super) use weights::read_weights;

use super::config::Document;
use super::files::CONFIG;
use super::place::Place;
use super::source::{SavedTokenizer, Source};
use super::tensors::Tensors;
use crate::error::{Result, fail, fault};

pub(super) struct Folder(pub Arc<Place>);

impl Source for Folder {
    fn config(&self) -> Result<Document> {
        // Only a tokenizer may be saved without one.
        let none = || Ok(Document { path: self.0.folder.clone(), json: Default::default() });
        self.0.files.config.as_deref().map_or_else(none, Document::read)
    }

    fn generation_config(&self) -> Result<Option<Document>> {
        self.0.files.generation_config.as_deref().map(Document::read).transpose()
    }

    fn tokenizer(&self) -> Result<SavedTokenizer<'_>> {
        let files = self.0.files.tokenizer.as_ref();
        files.map(SavedTokenizer::Files).ok_or_else(|| fault!(Model, "{} has no tokenizer", self.0.name))
    }

    fn tensors(&self) -> Result<Tensors> {
        let entries = read_weights(&self.0)?;
        if let Some(name) = entries.keys().filter(|name| name.contains(".lora_")).min() {
            fail!(
                Model,
                "the weights of {} hold a LoRA adapter ({name}) among the model's own; save the adapter alone with \
                 peft's save_pretrained(), or merge it with merge_and_unload() and save that",
                self.0.name
            );
        }
        Ok(Tensors::new(&self.0.name, CONFIG, entries))
    }
}
