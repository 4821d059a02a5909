//! What a stored result may say differently from this run, and still be of the same model.

use crate::api::inside::runtime_of;
use crate::api::{Model, Prepared};
use crate::decode::Settings;
use crate::error::Result;

/// Whether a result's `checkpoint` names this model's files, as this release or an earlier one would.
pub fn is_same_checkpoint(model: &Model, stored: &str) -> Result<bool> {
    runtime_of(model).checkpoint.is_known_as(stored)
}

/// Whether a result's `device` gives the same bits as this model's.
pub fn is_same_device(model: &Model, stored: &str) -> bool {
    runtime_of(model).processor.has_the_bits_of(stored)
}

/// Whether the device gives the same bits every time, as only our own kernels do.
pub fn is_repeatable(model: &Model) -> bool {
    runtime_of(model).processor.has_cpu_bits()
}

/// The request's settings as the first release stored them, if it took other defaults: it read none from `config.json`.
pub fn first_release_settings(model: &Model, given: &[&Settings], request: &Prepared) -> Option<Settings> {
    if runtime_of(model).checkpoint.place().files.generation_config.is_some() {
        return None;
    }
    let defaults = Settings { max_tokens: request.settings().max_tokens, ..Settings::default() };
    let settings = Settings { seed: None, draft: None, ..Settings::resolve(given, &defaults).ok()? };
    Some(settings).filter(|settings| settings != request.settings())
}
