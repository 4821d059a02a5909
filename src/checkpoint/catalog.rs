//! The presets of `models/catalog.toml`.

use serde::{Deserialize, Serialize};

#[derive(Debug, Deserialize, Serialize)]
pub struct Preset {
    pub name: String,
    pub repository: String,
    pub parameters: String,
    pub download_mb: u64,
    pub about: String,
}

pub fn presets() -> Vec<Preset> {
    #[derive(Deserialize)]
    struct Catalog {
        preset: Vec<Preset>,
    }
    toml::from_str::<Catalog>(include_str!("../../models/catalog.toml")).expect("the catalog is valid").preset
}
