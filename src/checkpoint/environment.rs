//! The variables that Python's `huggingface_hub` reads, with the same meanings. An empty one is unset.

use std::env;
use std::path::PathBuf;
use std::time::Duration;

pub const PUBLIC_HUB: &str = "https://huggingface.co";
const DEFAULT_PATIENCE: Duration = Duration::from_secs(30);

fn text(name: &str) -> Option<String> {
    Some(env::var(name).ok()?.trim().to_owned()).filter(|value| !value.is_empty())
}

fn is_on(name: &str) -> bool {
    text(name).is_some_and(|value| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str()))
}

fn user_home() -> PathBuf {
    env::home_dir().unwrap_or_else(env::temp_dir)
}

/// A `~` comes unexpanded from an `.env` file or a service's definition.
fn path(name: &str) -> Option<PathBuf> {
    let path = PathBuf::from(env::var_os(name).filter(|value| !value.is_empty())?);
    Some(path.strip_prefix("~").map_or_else(|_| path.clone(), |rest| user_home().join(rest)))
}

fn hub_home() -> PathBuf {
    let caches = || path("XDG_CACHE_HOME").unwrap_or_else(|| user_home().join(".cache"));
    path("HF_HOME").unwrap_or_else(|| caches().join("huggingface"))
}

pub fn cache_folder() -> PathBuf {
    path("HF_HUB_CACHE").or_else(|| path("HUGGINGFACE_HUB_CACHE")).unwrap_or_else(|| hub_home().join("hub"))
}

/// Failing the variables, the one that `hf auth login` saved.
pub fn token() -> Option<String> {
    let saved = || std::fs::read_to_string(path("HF_TOKEN_PATH").unwrap_or_else(|| hub_home().join("token"))).ok();
    let token = text("HF_TOKEN").or_else(|| text("HUGGING_FACE_HUB_TOKEN")).or_else(saved)?.trim().to_owned();
    Some(token).filter(|token| !token.is_empty() && !is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN"))
}

pub fn endpoint() -> String {
    text("HF_ENDPOINT").as_deref().unwrap_or(PUBLIC_HUB).trim_end_matches('/').to_owned()
}

pub fn is_offline() -> bool {
    is_on("HF_HUB_OFFLINE")
}

/// How long the hub may stay silent.
pub fn patience() -> Duration {
    let seconds = text("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|seconds| seconds.parse::<f64>().ok());
    seconds
        .filter(|&seconds| seconds > 0.0)
        .map_or(DEFAULT_PATIENCE, |seconds| Duration::from_secs_f64(seconds.min(1e6)))
}
