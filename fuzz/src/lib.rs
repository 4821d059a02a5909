//! What the targets share.

#[path = "../../tests/behaviour/support/sequence.rs"]
pub mod sequence;

use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use nextok::internal::api::inside::model_of;
use nextok::internal::runtime::Runtime;
use nextok::{LoadOptions, Model};

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures").join(name)
}

pub fn load(model: &Path) -> nextok::Result<Runtime> {
    Runtime::load(&model.to_string_lossy(), &LoadOptions::default().threads(1))
}

pub static GPT2: LazyLock<Model> = LazyLock::new(|| model_of(load(&fixture("tiny-gpt2")).unwrap()));
pub static CHAT: LazyLock<Model> = LazyLock::new(|| model_of(load(&fixture("tiny-qwen3")).unwrap()));
