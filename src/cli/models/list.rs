//! `nextok models list`.

use nextok::LoadOptions;
use nextok::internal::checkpoint::HubAccess;
use nextok::internal::checkpoint::cache::{cache_folder, cached_names};
use nextok::internal::checkpoint::catalog::presets;
use nextok::internal::checkpoint::packed::CopyFolder;
use nextok::internal::model::Architecture;
use nextok::internal::runtime::load::open_checkpoint;
use serde::Serialize;

use super::{megabytes, total};
use crate::cli::exit::Outcome;
use crate::cli::table::Table;
use crate::cli::terminal;

#[derive(Serialize)]
struct Row {
    name: String,
    repository: String,
    parameters: String,
    size_mb: u64,
    cached: bool,
    folder: Option<String>,
    packed_mb: u64,
    #[serde(skip)]
    about: String,
}

/// The row of a cached model, or `None` if it cannot be run from the cache alone.
fn cached_row(name: String, copies: &CopyFolder) -> Option<Row> {
    let checkpoint = open_checkpoint(&name, &LoadOptions::default(), HubAccess::Never).ok()?;
    let parameters = Architecture::of(&checkpoint.source.config().ok()?).ok()?.parameters();
    let (place, base) = (checkpoint.place(), &checkpoint.places()[0]);
    Some(Row {
        repository: name.clone(),
        name,
        parameters: format!("{:.0}M", parameters as f64 / 1e6),
        size_mb: megabytes(place.files.bytes()),
        cached: true,
        folder: Some(place.folder.to_string_lossy().into_owned()),
        packed_mb: megabytes(total(&copies.copies_of(&[place.path().to_owned()]))),
        about: if base.name == place.name { String::new() } else { format!("An adapter for {}", base.name) },
    })
}

pub fn run(as_json: bool) -> Outcome {
    let copies = CopyFolder::from_environment()?;
    let mut cached: Vec<_> = cached_names().into_iter().filter_map(|name| cached_row(name, &copies)).collect();
    let (count, downloaded_mb) = (cached.len(), cached.iter().map(|row| row.size_mb).sum::<u64>());
    let mut rows = Vec::new();
    for preset in presets() {
        let found = cached.extract_if(.., |row| row.repository == preset.repository).next();
        rows.push(Row {
            name: preset.name,
            repository: preset.repository,
            parameters: preset.parameters,
            size_mb: preset.download_mb,
            cached: found.is_some(),
            packed_mb: found.as_ref().map_or(0, |row| row.packed_mb),
            folder: found.and_then(|row| row.folder),
            about: preset.about,
        });
    }
    rows.append(&mut cached);
    if as_json {
        return rows.iter().try_for_each(terminal::print_json);
    }
    let mut table = Table::new(["name", "parameters", "size", "cached", "packed", "about"]);
    for Row { name, parameters, size_mb, cached, packed_mb, about, .. } in rows {
        let packed = if packed_mb == 0 { String::new() } else { format!("{packed_mb} MB") };
        table.push([
            name,
            parameters,
            format!("{size_mb} MB"),
            if cached { "yes" } else { "no" }.into(),
            packed,
            about,
        ]);
    }
    let all_copies = copies.copies();
    terminal::print(&format!(
        "{}\ncached models: {count}, taking {downloaded_mb} MB in {}\npacked copies: {}, taking {} MB of at most {} MB in {}\n",
        table.plain(),
        cache_folder().display(),
        all_copies.len(),
        megabytes(total(&all_copies)),
        megabytes(copies.limit),
        copies.path.display()
    ))
}
