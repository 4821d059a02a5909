//! The variables that Python's `huggingface_hub` reads, with the same meanings. An empty one is unset.

use std::env;
use std::path::PathBuf;
use std::time::Duration;

pub const PUBLIC_HUB: &str = "https://huggingface.co";
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);

pub fn text(name: &str) -> Option<String> {
    Some(env::var(name).ok()?.trim().to_owned()).filter(|value| !value.is_empty())
}

fn is_on(name: &str) -> bool {
    text(name).is_some_and(|value| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str()))
}

fn user_home() -> PathBuf {
    env::home_dir().unwrap_or_else(env::temp_dir)
}

/// Expands `~` and `$NAME`, which arrive as they were typed from an `.env` file or a service's definition.
pub fn path(name: &str) -> Option<PathBuf> {
    let value = env::var_os(name).filter(|value| !value.is_empty())?;
    let path = match value.to_str() {
        Some(text) => PathBuf::from(&*shellexpand::env_with_context_no_errors(text, |name| env::var(name).ok())),
        None => PathBuf::from(value),
    };
    Some(path.strip_prefix("~").map_or_else(|_| path.clone(), |rest| user_home().join(rest)))
}

fn hub_home() -> PathBuf {
    let caches = || path("XDG_CACHE_HOME").unwrap_or_else(|| user_home().join(".cache"));
    path("HF_HOME").unwrap_or_else(|| caches().join("huggingface"))
}

pub fn cache_folder() -> PathBuf {
    path("HF_HUB_CACHE").or_else(|| path("HUGGINGFACE_HUB_CACHE")).unwrap_or_else(|| hub_home().join("hub"))
}

/// The token of the variables, or else the one that `hf auth login` saved.
pub fn token() -> Option<String> {
    let saved = || match path("HF_TOKEN_PATH") {
        Some(file) => std::fs::read_to_string(file).ok(),
        // hf-hub looks beside the cache that it is given, but the token stays in HF_HOME when HF_HUB_CACHE is set.
        None => hf_hub::Cache::new(hub_home().join("hub")).token(),
    };
    let token = text("HF_TOKEN").or_else(|| text("HUGGING_FACE_HUB_TOKEN")).or_else(saved)?;
    let token = token.trim().replace(['\r', '\n'], "");
    Some(token).filter(|token| !token.is_empty() && !is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN"))
}

pub fn endpoint() -> String {
    text("HF_ENDPOINT").as_deref().unwrap_or(PUBLIC_HUB).trim_end_matches('/').to_owned()
}

/// The variable that forbids requests, if one does. The first that is set decides.
pub fn offline_variable() -> Option<&'static str> {
    ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"].into_iter().find(|name| text(name).is_some()).filter(|name| is_on(name))
}

/// How long the hub may stay silent.
pub fn timeout() -> Duration {
    let seconds = text("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|seconds| seconds.parse::<f64>().ok());
    seconds
        .filter(|&seconds| seconds > 0.0)
        .map_or(DEFAULT_TIMEOUT, |seconds| Duration::from_secs_f64(seconds.min(1e6)))
}
