//! What the library has to tell the user, short of an error.

use std::fmt;

use crate::decode::{Draft, Settings, idle_keywords};
use crate::runtime::Runtime;
use crate::text::Template;
use crate::wording::Wording;

/// A line for the user. See [`Model::notices`](crate::Model::notices).
#[derive(Debug, Clone, PartialEq)]
pub struct Notice {
    kind: NoticeKind,
    wording: Wording,
}

/// What a [`Notice`] is about.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum NoticeKind {
    /// The result may not be what the user expects.
    Warning,
    /// Which GPU the model runs on, or why a build that supports one uses none.
    Device,
    /// The library has begun to keep files in a new folder. It says so only once.
    Disk,
}

impl Notice {
    fn new(kind: NoticeKind, marked: impl fmt::Display) -> Self {
        Self { kind, wording: Wording::new(marked) }
    }

    /// What it is about.
    pub fn kind(&self) -> NoticeKind {
        self.kind
    }

    /// Its text, with each option as `spell` writes it. See [`Error::spelled`](crate::Error::spelled).
    pub fn spelled(&self, spell: impl Fn(&str) -> String) -> String {
        self.wording.spelled(spell)
    }
}

impl fmt::Display for Notice {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.wording.fmt(f)
    }
}

pub(super) fn of_loading(runtime: &Runtime) -> Vec<Notice> {
    let warnings = runtime.checkpoint.warnings.iter().map(|warning| Notice::new(NoticeKind::Warning, warning));
    let disk = runtime.copy_writers().find_map(|writer| writer.new_folder.as_ref()).map(|folder| {
        let (path, limit) = (folder.path.display(), bytesize::ByteSize(folder.limit).display().si());
        format!("keeping packed weights in {path} for a faster start, up to {limit}; NEXTOK_CACHE_LIMIT=0 keeps none")
    });
    let device = match (runtime.processor.description(), &runtime.why_no_gpu) {
        (Some(gpu), _) => Some(format!("running on {gpu}")),
        (None, why) => why.as_ref().map(|why| format!("running on the CPU: {why}")),
    };
    warnings
        .chain(disk.map(|text| Notice::new(NoticeKind::Disk, text)))
        .chain(device.map(|text| Notice::new(NoticeKind::Device, text)))
        .collect()
}

pub(super) fn of_settings(runtime: &Runtime, settings: &Settings) -> Vec<Notice> {
    let mut warnings = Vec::new();
    if let Some(names) = settings.json_schema.as_deref().and_then(idle_keywords) {
        warnings.push(format!(
            "`json_schema` allows any JSON, since none of these is a keyword that narrows it: {names:.200}; \
             give the schema itself, such as {{\"type\": \"integer\"}}"
        ));
    }
    for (family, switch) in [("dry_", "dry_multiplier"), ("xtc_", "xtc_probability")] {
        let given: Vec<_> = settings.given_options().filter(|option| option.starts_with(family)).collect();
        if let Some(option) = given.first().filter(|_| !given.contains(&switch)) {
            warnings.push(format!("`{option}` has no effect without `{switch}`"));
        }
    }
    let thinks =
        |template: &Template| template.markup().thinking.is_some() || template.source.contains("enable_thinking");
    if settings.asks_to_think() && !runtime.template().is_ok_and(thinks) {
        let model = &runtime.checkpoint.name;
        warnings
            .push(format!("`think` may have no effect, since the chat template of {model} says nothing of thinking"));
    }
    let draft = settings.draft.unwrap_or_default();
    let has_beams = settings.beams > Some(1);
    if let (Draft::NarrowCopy, Err(why)) = (draft, &runtime.narrow_copy_bytes) {
        warnings.push(format!("`draft` self will guess only by earlier text: {why}"));
    }
    if draft == Draft::NarrowCopy && has_beams {
        warnings.push("`draft` self guesses only without `beams`".into());
    }
    if runtime.draft_model.is_some() && (draft != Draft::Auto || has_beams) {
        warnings.push("`draft_model` guesses only with `draft` auto, and without `beams`".into());
    }
    warnings.into_iter().map(|warning| Notice::new(NoticeKind::Warning, warning)).collect()
}
