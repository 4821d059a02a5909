//! `nextok models`.

use clap::{Args, Subcommand};
use nextok::Weights;
use nextok::internal::api::load::{format_for, open_checkpoint, vet};
use nextok::internal::checkpoint::cache::cached_models;
use nextok::internal::checkpoint::catalog::presets;
use nextok::internal::checkpoint::tensors::Tensors;
use nextok::internal::checkpoint::{Checkpoint, Files, HubAccess};
use nextok::internal::error::byte_size;
use nextok::internal::model::Architecture;
use serde_json::json;

use super::exit::Outcome;
use super::options::{Source, print_warnings};
use super::table::Table;
use super::terminal;

#[derive(Subcommand)]
pub enum Command {
    /// The presets, and the other models in the cache that can be run
    List {
        /// Print a line of JSON for each
        #[arg(long)]
        json: bool,
    },
    /// Download a model, or check and update the cached copy, and print its folder
    Pull(Target),
    /// Describe a model, downloading it if need be
    Info {
        /// Print one line of JSON
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        target: Target,
    },
}

#[derive(Args)]
pub struct Target {
    /// The same as --model
    #[arg(value_name = "MODEL")]
    name: Option<String>,
    #[command(flatten)]
    source: Source,
}

impl Target {
    fn open(&self, access: HubAccess) -> Outcome<Checkpoint> {
        let name = self.name.clone().unwrap_or_else(|| self.source.model());
        let checkpoint = open_checkpoint(&name, &self.source.load_options(), access)?;
        print_warnings(&checkpoint);
        Ok(checkpoint)
    }
}

pub fn run(command: Command) -> Outcome {
    match command {
        Command::List { json } => list(json),
        Command::Pull(target) => terminal::print(&format!("{}\n", target.open(HubAccess::Always)?.folder.display())),
        Command::Info { json, target } => info(&target.open(HubAccess::IfNotCached)?, json),
    }
}

fn size_on_disk(files: &Files) -> u64 {
    files.all().filter_map(|path| path.metadata().ok()).map(|metadata| metadata.len()).sum()
}

fn list(as_json: bool) -> Outcome {
    let (presets, cached) = (presets(), cached_models(&vet));
    let is_cached = |id: &str| cached.iter().any(|(other, _)| other == id);
    let mut models: Vec<_> = (presets.iter())
        .map(|preset| (&preset.name, &preset.repository, preset.parameters.clone(), preset.download_mb, &*preset.about))
        .collect();
    for (id, files) in cached.iter().filter(|(id, _)| presets.iter().all(|preset| preset.repository != *id)) {
        let parameters = format!("{:.0}M", Architecture::read(&files.config)?.shape().parameters as f64 / 1e6);
        models.push((id, id, parameters, size_on_disk(files).div_ceil(1_000_000), ""));
    }
    let mut table = Table::new(["name", "parameters", "size", "cached", "about"]);
    for (name, repository, parameters, size_mb, about) in models {
        let cached = is_cached(repository);
        if as_json {
            terminal::print_json(&json!({
                "name": name, "repository": repository, "parameters": parameters, "size_mb": size_mb, "cached": cached,
            }))?;
        }
        table.push([
            name.clone(),
            parameters,
            format!("{size_mb} MB"),
            if cached { "yes" } else { "no" }.into(),
            about.into(),
        ]);
    }
    if as_json { Ok(()) } else { terminal::print(&table.plain()) }
}

fn info(checkpoint: &Checkpoint, as_json: bool) -> Outcome {
    let architecture = Architecture::read(&checkpoint.files.config)?;
    let shape = architecture.shape();
    let facts = json!({
        "model": checkpoint.name,
        "checkpoint": checkpoint.identity()?,
        "folder": checkpoint.folder.to_string_lossy(),
        "architecture": architecture.name(),
        "parameters": shape.parameters,
        "layers": shape.attention.layers,
        "width": shape.width,
        "heads": shape.attention.heads,
        "context": shape.context,
        "vocabulary": shape.vocabulary,
        "stored_weights": format_for(Weights::Auto, &Tensors::open(checkpoint)?).name(),
        "file_bytes": size_on_disk(&checkpoint.files),
        "cache_bytes_per_token": shape.attention.cache_bytes_per_token(),
    });
    if as_json {
        return terminal::print_json(&facts);
    }
    facts.as_object().into_iter().flatten().try_for_each(|(name, value)| {
        let value = match (value.as_str(), value.as_u64()) {
            (Some(text), _) => text.to_owned(),
            (_, Some(bytes)) if name.contains("bytes") => byte_size(bytes),
            _ => value.to_string(),
        };
        terminal::print(&format!("{:22}{value}\n", name.replace("bytes", "size").replace('_', " ")))
    })
}
